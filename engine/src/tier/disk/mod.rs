//! The disk tier: one directory a drive, each whole in itself, so a lost one costs only its share.

mod courtesy;
pub mod holds;
mod journal;
mod reader;
mod reclaim;
mod segments;
mod volume;
mod writer;

use std::io::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use courtesy::Courtesy;
use reader::Reader;
pub use reader::{Found, Pages, Reading, Request, WINDOW_BYTES, merge};
pub use volume::Volume;
pub use writer::Written;
use writer::{Order, Touches, Writer};

use super::{Run, Tier};
use crate::catalog::Entry;
use crate::io::{PAGE_BYTES, Queue, Staging, Threads};
use crate::sync::channel::{self, Receiver, Sender};
use crate::sync::{Instant, Mutex};

/// Past this many waiting orders, uses go uncounted and prefetches undone.
const MAX_OPTIONAL_ORDERS: usize = 4096;
/// Waking the writer for each small get would take as long as the get.
const TOUCH_INTERVAL: Duration = Duration::from_millis(1);
/// How long a drive is passed over after a failed write.
const REST: Duration = Duration::from_secs(5);

/// How much one read or write of a transfer moves: large for the drive's sake, but small enough
/// that a short transfer is still shared among threads and drives.
pub fn run_bytes(transfer_bytes: usize) -> usize {
    (transfer_bytes / 8).clamp(1 << 20, 4 << 20)
}

type Repair = Box<dyn FnOnce() + Send>;

/// A volume with its threads, which end when this is dropped.
pub struct Drive {
    pub volume: Arc<Volume>,
    urgent: Sender<Request>,
    background: Sender<Request>,
    orders: Sender<Order>,
    touches: Sender<Touches>,
    repairs: Sender<Repair>,
    queued_bytes: Arc<AtomicUsize>,
    woken_at: Mutex<Option<Instant>>,
    failed_at: Mutex<Option<Instant>>,
}

impl Drive {
    pub fn start(volume: Arc<Volume>, staging: &Arc<Staging>, threads: &Threads) -> Result<Self> {
        let (urgent, background) = (channel::unbounded(), channel::unbounded());
        let reader = Reader {
            volume: volume.clone(),
            staging: staging.clone(),
            urgent: urgent.1,
            background: background.1,
            queue: Queue::new(threads.clone()),
        };
        threads.spawn("read", move || reader.run())?;
        let (orders, inbox) = channel::unbounded();
        let (touches, touched) = channel::unbounded();
        let queued_bytes = Arc::<AtomicUsize>::default();
        let courtesy = Courtesy::new(queued_bytes.clone(), volume.ledger().view().uses());
        let writer = Writer::new(volume.clone(), Queue::new(threads.clone()), touched, courtesy);
        threads.spawn("write", move || writer.run(inbox))?;
        let (urgent, background) = (urgent.0, background.0);
        Ok(Self {
            volume,
            urgent,
            background,
            orders,
            touches,
            repairs: threads.pool("mend", 1, |repair: Repair| repair())?,
            queued_bytes,
            woken_at: Mutex::new(None),
            failed_at: Mutex::new(None),
        })
    }

    /// How much of the buffers its transfers are likely to use. Tiny blocks use next to none.
    pub fn likely_buffer_bytes(&self) -> usize {
        let blocks = self.volume.ledger().view().entries().len() as u64;
        let are_tiny = self.volume.used_bytes() < blocks * 2 * PAGE_BYTES as u64;
        if are_tiny { 0 } else { WINDOW_BYTES.min(self.volume.budget_bytes() as usize / 8) }
    }

    /// Queues a read that a caller waits for.
    pub fn read(&self, request: Request) {
        let _ = self.urgent.send(request);
    }

    /// Queues a read that yields to the others.
    pub fn read_later(&self, request: Request) {
        let _ = self.background.send(request);
    }

    /// Whether so many of those wait that a new prefetch should pass this drive over.
    pub fn is_backed_up(&self) -> bool {
        self.background.len() >= MAX_OPTIONAL_ORDERS
    }

    pub fn write(&self, run: Arc<Run>, written: Written) {
        let (queued, bytes) = (self.queued_bytes.clone(), run.buffer.len());
        queued.fetch_add(bytes, Ordering::Relaxed);
        let written = move |outcome| {
            queued.fetch_sub(bytes, Ordering::Relaxed);
            written(outcome);
        };
        let _ = self.orders.send(Order::Write(run, Box::new(written)));
    }

    /// Erases entries, before any later write.
    pub fn erase(&self, entries: Vec<Entry>) {
        if !entries.is_empty() {
            let _ = self.orders.send(Order::Erase(entries));
        }
    }

    /// Runs work that writes to the log on a thread that no other tier needs, should it hang.
    pub fn mend(&self, repair: impl FnOnce() + Send + 'static) {
        let _ = self.repairs.send(Box::new(repair));
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes.load(Ordering::Relaxed)
    }

    /// Has uses logged: at once after a pause, and otherwise together with those that follow.
    pub fn touch(&self, uses: Touches) {
        if self.touches.len() < MAX_OPTIONAL_ORDERS {
            let _ = self.touches.send(uses);
        }
        if self.woken_at.lock().is_none_or(|at| at.elapsed() >= TOUCH_INTERVAL) {
            self.log_touches();
        }
    }

    /// Starts logging the uses that wait.
    pub fn log_touches(&self) {
        if self.touches.len() > 0 && self.orders.len() < MAX_OPTIONAL_ORDERS {
            *self.woken_at.lock() = Some(Instant::now());
            let _ = self.orders.send(Order::Wake);
        }
    }

    /// Starts making all earlier writes durable.
    pub fn flush(&self) -> Receiver<Result<()>> {
        let (reply, outcome) = channel::bounded(1);
        let _ = self.orders.send(Order::Flush(reply));
        outcome
    }

    /// Starts letting go of files that were deleted under the store, so that their space is freed.
    pub fn close_deleted(&self) {
        let _ = self.orders.send(Order::CloseDeleted);
    }

    pub fn rest(&self) {
        *self.failed_at.lock() = Some(Instant::now());
    }

    pub fn is_resting(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < REST)
    }
}
