//! Requests to vLLM, each on a connection of its own to vLLM's private socket.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Empty, Limited};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::task::AbortHandle;

use super::answers::Answer;
use super::body::{Download, Upload};
use super::frontend::Frontend;
use super::gate::Ticket;

const ASK_PATIENCE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// A connection, which closes when this is dropped.
pub struct Link(AbortHandle);

impl Drop for Link {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn send<B>(
    stream: UnixStream,
    request: Request<B>,
) -> hyper::Result<(Response<Incoming>, Link)>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let link = Link(tokio::spawn(connection.with_upgrades()).abort_handle());
    Ok((sender.send_request(request).await?, link))
}

/// The proxy's own `GET`. `None` if there is no whole answer in time.
pub async fn ask(frontend: &Frontend, socket: &Path, path: &str) -> Option<(StatusCode, Bytes)> {
    let mut request = Request::get(path).header(header::HOST, "localhost");
    if let Some(key) = frontend.authorization() {
        request = request.header(header::AUTHORIZATION, key);
    }
    let exchange = async {
        let stream = UnixStream::connect(socket).await.ok()?;
        let (answer, _link) = send(stream, request.body(Empty::new()).ok()?).await.ok()?;
        let status = answer.status();
        Some((status, Limited::new(answer, MAX_ANSWER_BYTES).collect().await.ok()?.to_bytes()))
    };
    tokio::time::timeout(ASK_PATIENCE, exchange).await.ok()?
}

/// As [`ask`], for the body of a success.
pub async fn fetch(frontend: &Frontend, socket: &Path, path: &str) -> Option<Bytes> {
    let (status, body) = ask(frontend, socket, path).await?;
    status.is_success().then_some(body)
}

/// Removes what concerns one connection alone.
fn strip(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "proxy-connection", "upgrade", "http2-settings"] {
        headers.remove(name);
    }
}

/// Passes a request on, and its answer back. A WebSocket keeps the ticket for as long as it lasts.
pub async fn forward(
    stream: UnixStream,
    mut request: Request<Upload>,
    ticket: Option<Ticket>,
) -> hyper::Result<Answer> {
    let protocol = request.headers().get(header::UPGRADE);
    let is_websocket = protocol.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let client = is_websocket.then(|| hyper::upgrade::on(&mut request));
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    if !is_websocket {
        strip(headers);
    }
    headers.remove(header::EXPECT);
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));

    let (mut answer, link) = send(stream, request).await?;
    if let Some(client) = client.filter(|_| answer.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let server = hyper::upgrade::on(&mut answer);
        tokio::spawn(async move {
            let _held = (link, ticket);
            let (client, server) =
                (TokioIo::new(client.await.ok()?), TokioIo::new(server.await.ok()?));
            let (mut client, mut server) = (tokio::io::split(client), tokio::io::split(server));
            // The protocol has no half-closed state, so the first end ends it.
            tokio::select! {
                _ = tokio::io::copy(&mut client.0, &mut server.1) => Some(()),
                _ = tokio::io::copy(&mut server.0, &mut client.1) => Some(()),
            }
        });
        return Ok(answer.map(|_| Either::Left(Default::default())));
    }
    strip(answer.headers_mut());
    answer.headers_mut().remove(header::TRANSFER_ENCODING);
    Ok(answer.map(|body| Either::Right(Download { body, _link: link, _ticket: ticket })))
}
