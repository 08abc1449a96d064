//! What sources across a network have in common: blocking calls, a deadline, and ranged reads.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};

use super::failure;
use crate::{Error, Result};

/// How long a server may send nothing.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a request is made while none brings a byte. The pause between them doubles.
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// It is made for at least this long, of a server that is busy or that has answered before.
const OUTAGE: Duration = Duration::from_secs(60);
/// How soon a request notices that it has been abandoned.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// Why a request failed. The text holds no credentials.
pub enum Refusal {
    /// It may work the next time.
    Passing(String),
    /// The server is there, and throttles or fails.
    Busy(String),
    Final(String),
}

pub struct Network {
    runtime: Option<Runtime>,
    process: u32,
    has_worked: AtomicBool,
}

/// Awaits `step` within the deadline.
pub async fn promptly<T>(step: impl Future<Output = T>) -> Result<T, Refusal> {
    let late = |_| Refusal::Passing(format!("the server sent nothing for {PATIENCE:?}"));
    timeout(PATIENCE, step).await.map_err(late)
}

/// Appends `body` to the first `filled` bytes of `out`, which it must fill exactly.
pub async fn receive(
    body: impl Stream<Item = Result<Bytes, Refusal>>,
    out: &mut [u8],
    filled: &mut usize,
) -> Result<(), Refusal> {
    let mut body = pin!(body);
    while let Some(chunk) = promptly(body.next()).await?.transpose()? {
        let room = out.get_mut(*filled..*filled + chunk.len());
        room.ok_or_else(|| Refusal::Final("the server sent more than was asked for".into()))?
            .copy_from_slice(&chunk);
        *filled += chunk.len();
    }
    let early = || Refusal::Passing("the server's answer ended early".into());
    (*filled == out.len()).then_some(()).ok_or_else(early)
}

impl Network {
    pub fn start(label: &str) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(crate::machine::worker_threads()).thread_name("rewarm-source");
        let runtime = builder.enable_all().build().map_err(|cause| failure(label, cause))?;
        Ok(Self { runtime: Some(runtime), process: std::process::id(), has_worked: false.into() })
    }

    /// Whether any request has.
    pub fn has_worked(&self) -> bool {
        self.has_worked.load(Ordering::Relaxed)
    }

    /// Makes `request` until it works. An attempt that raises its argument has made progress.
    pub fn insist<T>(
        &self,
        label: &str,
        request: impl AsyncFnMut(&mut usize) -> Result<T, Refusal>,
    ) -> Result<T> {
        self.insist_unless(&AtomicBool::new(false), label, request)
    }

    /// As `insist`, but gives up soon after `abandoned` is set.
    pub fn insist_unless<T>(
        &self,
        abandoned: &AtomicBool,
        label: &str,
        request: impl AsyncFnMut(&mut usize) -> Result<T, Refusal>,
    ) -> Result<T> {
        let runtime = self.runtime.as_ref().expect("it is taken only by `drop`");
        runtime.block_on(async {
            let mut attempts = pin!(self.repeat(request));
            while !abandoned.load(Ordering::Relaxed) {
                if let Ok(outcome) = timeout(WATCH_INTERVAL, &mut attempts).await {
                    return outcome.map_err(|why| failure(label, why));
                }
            }
            Err(Error::Closed)
        })
    }

    async fn repeat<T>(
        &self,
        mut request: impl AsyncFnMut(&mut usize) -> Result<T, Refusal>,
    ) -> Result<T, String> {
        let (mut progress, mut failures, mut since) = (0, 0, Instant::now());
        loop {
            let before = progress;
            let (why, is_there) = match request(&mut progress).await {
                Ok(value) => {
                    self.has_worked.store(true, Ordering::Relaxed);
                    return Ok(value);
                }
                Err(Refusal::Final(why)) => return Err(why),
                Err(Refusal::Passing(why)) => (why, self.has_worked()),
                Err(Refusal::Busy(why)) => (why, true),
            };
            if progress > before {
                (failures, since) = (0, Instant::now());
                continue;
            }
            if failures + 1 >= ATTEMPTS && !(is_there && since.elapsed() < OUTAGE) {
                return Err(why);
            }
            // Hosts that were refused together must not all come back together.
            let pause = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << failures.min(8)));
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            failures += 1;
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        match self.runtime.take() {
            Some(runtime) if std::process::id() == self.process => runtime.shutdown_background(),
            // After a fork, its threads are the parent's.
            runtime => std::mem::forget(runtime),
        }
    }
}
