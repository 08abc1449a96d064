//! The bodies that pass through, piece by piece.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::gate::Ticket;
use super::stall::Stall;
use super::upstream::Link;

/// How much of a waiting request is held in memory. The rest stays with the client.
const HELD_BYTES: usize = 1 << 20;
/// What a piece costs beyond its bytes.
const PIECE_OVERHEAD_BYTES: usize = 64;

/// A request's body.
pub struct Upload {
    held: VecDeque<Frame<Bytes>>,
    held_bytes: usize,
    rest: Option<Incoming>,
    stall: Stall,
}

/// vLLM's answer. Dropping it closes the connection, and vLLM then aborts the request.
pub struct Download {
    pub body: Incoming,
    pub _link: Link,
    pub _ticket: Option<Ticket>,
}

impl Upload {
    pub fn new(body: Incoming, patience: Duration) -> Self {
        let rest = Some(body).filter(|body| !body.is_end_stream());
        Self { held: VecDeque::new(), held_bytes: 0, rest, stall: Stall::new(patience) }
    }

    fn poll_rest(&mut self, context: &mut Context) -> Poll<std::io::Result<Option<Frame<Bytes>>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(Ok(None)) };
        let poll = Pin::new(rest).poll_frame(context).map(Option::transpose);
        let poll = self.stall.watch(context, poll.map_err(std::io::Error::other));
        if matches!(poll, Poll::Ready(Ok(None))) {
            self.rest = None;
        }
        poll
    }

    /// Reads ahead, since a client's leaving shows only after its body. Ends only if that fails.
    pub async fn read_ahead(&mut self) -> std::io::Error {
        while self.held_bytes < HELD_BYTES {
            match poll_fn(|context| self.poll_rest(context)).await {
                Ok(Some(frame)) => {
                    self.held_bytes +=
                        frame.data_ref().map_or(0, Bytes::len) + PIECE_OVERHEAD_BYTES;
                    // A piece would otherwise keep all of the buffer that it was read into.
                    self.held.push_back(frame.map_data(|data| Bytes::copy_from_slice(&data)));
                }
                Ok(None) => break,
                Err(error) => return error,
            }
        }
        std::future::pending().await
    }
}

/// Most clients send all of a body before they read, and would see a reset in place of a refusal.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.rest.take().filter(|rest| !rest.is_end_stream()) {
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            tokio::spawn(tokio::time::timeout(self.stall.patience, discard));
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<std::io::Result<Frame<Bytes>>>> {
        match self.held.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => self.poll_rest(context).map(Result::transpose),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
