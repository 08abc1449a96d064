//! The answers that the proxy gives itself, in vLLM's forms.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::json;
use tokio::time::Instant;

use super::body::Download;
use super::frontend::{Cors, Frontend};
use super::gate::{Refusal, Status};

/// The `openai` client ignores a longer `Retry-After`.
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// For when no start has been timed, or this one is late.
const GUESSED_RETRY: Duration = Duration::from_secs(5);
/// Browsers may always send these.
const SAFE_HEADERS: [&str; 4] = ["accept", "accept-language", "content-language", "content-type"];

pub type Answer = Response<Either<Full<Bytes>, Download>>;

pub fn typed(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Answer {
    let mut answer = Response::new(Either::Left(Full::new(body.into())));
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    answer
}

pub fn json(status: StatusCode, body: impl Into<Bytes>) -> Answer {
    typed(status, "application/json", body)
}

pub fn error(status: StatusCode, kind: &str, message: &str) -> Answer {
    let error = json!({"message": message, "type": kind, "param": null, "code": status.as_u16()});
    json(status, json!({"error": error}).to_string())
}

pub fn unavailable(status: &Status, kind: &str, message: &str) -> Answer {
    let left = status.expected_at.and_then(|at| at.checked_duration_since(Instant::now()));
    let seconds = left.unwrap_or(GUESSED_RETRY).min(LONGEST_RETRY).as_secs_f64().ceil() as u64;
    let mut answer = error(StatusCode::SERVICE_UNAVAILABLE, kind, message);
    answer.headers_mut().insert(header::RETRY_AFTER, seconds.max(1).into());
    answer
}

pub fn refusal(status: &Status, refusal: Refusal) -> Answer {
    let message = match refusal {
        Refusal::Unauthorized => {
            return json(StatusCode::UNAUTHORIZED, r#"{"error":"Unauthorized"}"#);
        }
        Refusal::QueueFull => "The model is starting, and too many requests are waiting for it.",
        Refusal::QueueTimeout => "The model has not started in time.",
        Refusal::ShuttingDown => "This server is shutting down.",
    };
    let mut answer = unavailable(status, refusal.name(), message);
    if refusal == Refusal::ShuttingDown {
        answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    answer
}

pub fn probe(status: &Status, passes: bool) -> Answer {
    let code = if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let is_closing = status.close_by.is_some();
    json(code, json!({"state": status.state.name(), "shutting_down": is_closing}).to_string())
}

/// The list of models, for before vLLM has given its own.
pub fn models(frontend: &Frontend) -> Bytes {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let card = |name| json!({"id": name, "object": "model", "created": created, "owned_by": "vllm", "root": frontend.model});
    let cards: Vec<_> = frontend.served_names.iter().map(card).collect();
    json!({"object": "list", "data": cards}).to_string().into()
}

fn allows(list: &[String], wanted: &str) -> bool {
    list.iter().any(|item| item == "*" || item.eq_ignore_ascii_case(wanted))
}

/// Lets a page of an allowed origin read an answer.
pub fn share(cors: &Cors, origin: Option<HeaderValue>, answer: &mut Answer) {
    let is_allowed = |it: &HeaderValue| it.to_str().is_ok_and(|it| allows(&cors.origins, it));
    let Some(origin) = origin.filter(is_allowed) else { return };
    let headers = answer.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    if cors.allows_credentials {
        headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
}

/// A browser asks this, with no key, before it sends the request that may wake vLLM.
pub fn preflight(cors: &Cors, asked: &HeaderMap) -> Answer {
    let text = |name| asked.get(name).and_then(|value| value.to_str().ok());
    let Some((origin, method)) =
        text(header::ORIGIN).zip(text(header::ACCESS_CONTROL_REQUEST_METHOD))
    else {
        return json(StatusCode::METHOD_NOT_ALLOWED, r#"{"detail":"Method Not Allowed"}"#);
    };
    let mut names =
        text(header::ACCESS_CONTROL_REQUEST_HEADERS).into_iter().flat_map(|it| it.split(','));
    let is_allowed = |name: &str| allows(&cors.headers, name) || SAFE_HEADERS.contains(&name);
    if !(allows(&cors.origins, origin)
        && allows(&cors.methods, method)
        && names.all(|name| is_allowed(&name.trim().to_lowercase())))
    {
        return typed(StatusCode::BAD_REQUEST, "text/plain", "Disallowed CORS request");
    }
    let mut answer = typed(StatusCode::OK, "text/plain", "OK");
    for (question, reply) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        answer.headers_mut().extend(asked.get(question).map(|value| (reply, value.clone())));
    }
    answer
}
