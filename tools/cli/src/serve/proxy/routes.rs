//! What becomes of each request: which wake vLLM, and which never do.

use std::time::Duration;

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode, header};
use tokio::net::UnixStream;
use tokio::time::Instant;

use super::answers::{self, Answer};
use super::body::Upload;
use super::gate::{Refusal, State};
use super::{Proxy, upstream};
use crate::serve::say;

/// vLLM asks for a key under these, and for none elsewhere.
const GUARDED: [&str; 4] = ["/v1", "/v2", "/inference", "/cohere"];
/// These load and unload adapters. The last is SageMaker's.
const ADAPTER_CHANGES: [&str; 3] =
    ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/adapters"];
/// After this many failed runs in a row, a new container may do better.
const FAILURES_TO_DIE: u32 = 5;
const RECONNECT_AFTER: Duration = Duration::from_millis(100);
/// The paths whose answers outlast vLLM.
pub const REMEMBERED: [&str; 2] = ["/v1/models", "/version"];

/// A question that vLLM answers if it is up, and the proxy otherwise.
enum Passive {
    Health,
    Load,
    Remembered(&'static str),
    Preflight,
    Absent,
}

fn passive(method: &Method, path: &str) -> Option<Passive> {
    match (method, path) {
        (&Method::OPTIONS, _) => Some(Passive::Preflight),
        (_, "/health" | "/health_generate" | "/ping") => Some(Passive::Health),
        (_, "/load") => Some(Passive::Load),
        (_, "" | "/favicon.ico" | "/robots.txt" | "/healthz") => Some(Passive::Absent),
        _ if path.starts_with("/v1/models/") => Some(Passive::Absent),
        _ => REMEMBERED.into_iter().find(|known| *known == path).map(Passive::Remembered),
    }
}

impl Proxy {
    pub async fn answer(&'static self, request: Request<Incoming>) -> Answer {
        let origin = request.headers().get(header::ORIGIN).cloned();
        let mut answer = self.route(request.map(|it| Upload::new(it, self.client_timeout))).await;
        if matches!(answer.body(), Either::Left(_)) {
            answers::share(&self.frontend.cors, origin, &mut answer);
        }
        answer
    }

    async fn route(&'static self, request: Request<Upload>) -> Answer {
        let (status, path) = (self.gate.status(), self.frontend.route(request.uri().path()));
        match path {
            "/startupz" => return answers::probe(&status, status.has_started),
            "/readyz" => return answers::probe(&status, status.is_ready()),
            "/livez" => {
                let is_failing = matches!(status.state, State::BackingOff);
                return answers::probe(&status, !is_failing || status.failures < FAILURES_TO_DIE);
            }
            "/metrics" => return self.scrape().await,
            _ => {}
        }
        let has_key = self.frontend.admits(request.headers());
        let is_guarded = GUARDED.iter().any(|start| path.starts_with(start));
        if !has_key && is_guarded && request.method() != Method::OPTIONS {
            return self.refuse(Refusal::Unauthorized);
        }
        match passive(request.method(), path) {
            Some(question) => self.ask_without_waking(question, request).await,
            // Waking needs a key even where vLLM asks for none.
            None if !has_key && status.socket.is_none() => self.refuse(Refusal::Unauthorized),
            None if ADAPTER_CHANGES.iter().any(|start| path.starts_with(start)) => {
                self.change_adapters(request, has_key).await
            }
            None => self.pass(request, has_key).await,
        }
    }

    async fn change_adapters(&'static self, request: Request<Upload>, has_key: bool) -> Answer {
        // vLLM goes on with the change if its client gives up, so we hear it out too.
        let change = tokio::spawn(async move {
            let answer = self.pass(request, has_key).await;
            if answer.status().is_success() && !self.gate.status().has_changed_adapters {
                say(
                    "vLLM stays awake from now on, since a sleep would undo this change of adapters",
                );
                self.gate.change(|status| status.has_changed_adapters = true);
            }
            answer
        });
        change.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    fn refuse(&self, refusal: Refusal) -> Answer {
        self.metrics.refuse(refusal);
        answers::refusal(&self.gate.status(), refusal)
    }

    async fn scrape(&self) -> Answer {
        let mut text = Vec::new();
        if let Some(socket) = self.gate.status().socket {
            text.extend(
                upstream::fetch(&self.frontend, &socket, "/metrics").await.unwrap_or_default(),
            );
            text.truncate(text.strip_suffix(b"# EOF\n").unwrap_or(&text).len());
        }
        text.extend(self.metrics.text(&self.gate).into_bytes());
        answers::typed(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text)
    }

    async fn ask_without_waking(&self, question: Passive, request: Request<Upload>) -> Answer {
        let (status, headers) = (self.gate.status(), request.headers().clone());
        if let Some(socket) = status.socket.filter(|_| status.close_by.is_none())
            && let Ok(stream) = UnixStream::connect(socket).await
            && let Ok(answer) = upstream::forward(stream, request, None).await
        {
            return answer;
        }
        let status = self.gate.status();
        match question {
            Passive::Health => {
                answers::probe(&status, status.is_ready() && status.socket.is_none())
            }
            Passive::Load => {
                answers::json(StatusCode::OK, format!(r#"{{"server_load":{}}}"#, status.queued))
            }
            Passive::Preflight => answers::preflight(&self.frontend.cors, &headers),
            Passive::Absent => answers::json(StatusCode::NOT_FOUND, r#"{"detail":"Not Found"}"#),
            Passive::Remembered(path) => {
                let known = self.remembered.lock().expect("no holder panics").get(path).cloned();
                match known
                    .or_else(|| (path == "/v1/models").then(|| answers::models(&self.frontend)))
                {
                    Some(body) => answers::json(StatusCode::OK, body),
                    None => answers::unavailable(&status, "asleep", "vLLM has not run yet."),
                }
            }
        }
    }

    /// A request with no key does not keep vLLM awake, or any scanner would.
    async fn pass(&'static self, mut request: Request<Upload>, has_key: bool) -> Answer {
        let (arrived_at, must_wait) = (Instant::now(), self.gate.status().socket.is_none());
        let deadline = arrived_at + self.queue_timeout;
        let connect = async {
            loop {
                let ticket = self.gate.admit(deadline, has_key).await?;
                // vLLM has just died or is swamped. Nothing has been sent, so the request can wait.
                match UnixStream::connect(&ticket.socket).await {
                    Ok(stream) => return Ok((ticket, stream)),
                    Err(_) if Instant::now() >= deadline => return Err(Refusal::QueueTimeout),
                    Err(_) => tokio::time::sleep(RECONNECT_AFTER).await,
                }
            }
        };
        let connected = tokio::select! {
            biased;
            connected = connect => connected,
            error = request.body_mut().read_ahead() => return unread(&error),
        };
        let (ticket, stream) = match connected {
            Ok(both) => both,
            Err(refusal) => return self.refuse(refusal),
        };
        self.metrics.passed.inc();
        if must_wait {
            self.metrics.waits.observe(arrived_at.elapsed().as_secs_f64());
        }
        upstream::forward(stream, request, Some(ticket)).await.unwrap_or_else(|error| {
            match std::error::Error::source(&error).filter(|_| error.is_user()) {
                Some(cause) => unread(cause),
                None => {
                    answers::error(StatusCode::BAD_GATEWAY, "bad_gateway", "vLLM gave no answer.")
                }
            }
        })
    }
}

fn unread(cause: &dyn std::error::Error) -> Answer {
    answers::error(
        StatusCode::BAD_REQUEST,
        "bad_request",
        &format!("Cannot read the body: {cause}."),
    )
}
