//! Streams, events and waits with a deadline. The caller has entered the context.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::api::{self, CopyAttributes, Handle, Status};
use super::driver::{Context, call};
use super::library::Function;
use super::pin;
use crate::{Error, Result, Span};

/// How long the caller's earlier work may take. Nothing of ours is queued behind it meanwhile.
const FENCE_DEADLINE: Duration = Duration::from_secs(10);
/// How long our own work may take, which waits for nothing but the GPU.
pub const HUNG_DEADLINE: Duration = Duration::from_secs(60);

/// The end of the work on each stream that has hung. Drivers cannot cancel it, so it may yet run.
static ABANDONED: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Upload,
    Download,
}

/// A stream of the highest priority that does not wait for the default stream.
pub struct Stream {
    context: Context,
    pub handle: Handle,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        let (mut handle, mut highest) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(context.driver, priority_range(&mut 0, &mut highest))?;
            call!(context.driver, create_stream(&mut handle, api::STREAM_NON_BLOCKING, highest))?;
        }
        Ok(Self { context, handle })
    }

    /// Queues copies, each of a span to an address, in no order among themselves.
    ///
    /// # Safety
    /// Both sides stay valid until the stream has finished, even after an error.
    pub unsafe fn copy(&self, direction: Direction, copies: &[(Span, usize)]) -> Result<()> {
        let pins = pin::registry();
        let (mut to, mut from, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
        let mut all_pinned = true;
        for &(source, target) in copies {
            let host = if direction == Direction::Upload { source.address } else { target };
            let mut done = 0;
            while done < source.bytes {
                let (bytes, pinned) = pins.uniform_run(host + done, source.bytes - done);
                to.push(target + done);
                from.push(source.address + done);
                sizes.push(bytes);
                all_pinned &= pinned;
                done += bytes;
            }
        }
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if all_pinned && sizes.len() > 1 && self.batch(&mut to, &mut from, &mut sizes) {
                return Ok(());
            }
            let driver = self.context.driver;
            (0..sizes.len()).try_for_each(|i| match direction {
                Direction::Upload => call!(driver, upload(to[i], from[i], sizes[i], self.handle)),
                _ => call!(driver, download(to[i], from[i], sizes[i], self.handle)),
            })
        }
    }

    /// Queues the copies in one call, or says that the driver cannot.
    unsafe fn batch(&self, to: &mut [usize], from: &mut [usize], sizes: &mut [usize]) -> bool {
        let driver = self.context.driver;
        if !driver.batches.load(Ordering::Relaxed) {
            return false;
        }
        let mut how = CopyAttributes {
            source_order: api::READ_IN_STREAM_ORDER,
            flags: api::COPY_BESIDE_COMPUTE,
            ..CopyAttributes::default()
        };
        let (count, mut first) = (sizes.len(), 0usize);
        let (to, from, sizes) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr());
        // HIP 7.1 refuses attributes.
        let (how, first, kinds) = driver.vendor.pick([
            (&raw mut how, &raw mut first, 1),
            (std::ptr::null_mut(), std::ptr::null_mut(), 0),
        ]);
        // SAFETY: the arrays hold `count` items, and the caller vouches for the memory.
        let status = unsafe {
            match (driver.api.copy_batch.pointer, driver.api.copy_batch_v1.pointer) {
                (Some(copy), _) => copy(to, from, sizes, count, how, first, kinds, self.handle),
                (_, Some(copy)) => {
                    copy(to, from, sizes, count, how, first, kinds, &mut 0, self.handle)
                }
                _ => api::NOT_SUPPORTED,
            }
        };
        if status == api::NOT_SUPPORTED {
            driver.batches.store(false, Ordering::Relaxed);
        }
        // Single copies follow any refusal: they either work or name the real cause.
        driver.check("the batch copy", Some(status)).is_ok()
    }

    /// Makes later work wait for `event`.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are ours.
        unsafe { call!(self.context.driver, wait_event(self.handle, event.handle, 0)) }
    }

    /// Waits for all that was queued.
    pub fn finish(&self) -> Result<()> {
        if poll(self.context, &self.context.driver.api.query_stream, self.handle, HUNG_DEADLINE)? {
            return Ok(());
        }
        let end = Event::new(self.context)?;
        end.record(self.handle)?;
        ABANDONED.lock().push(end);
        Err(hung(self.context))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        self.context.release(|driver| unsafe { call!(driver, destroy_stream(self.handle)) });
    }
}

/// A point in a stream.
pub struct Event {
    context: Context,
    pub handle: Handle,
}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(context.driver, create_event(&mut handle, api::EVENT_UNTIMED))? };
        Ok(Self { context, handle })
    }

    /// Moves the event to the present end of `stream`.
    pub fn record(&self, stream: Handle) -> Result<()> {
        // SAFETY: the event is ours, and the driver checks the stream.
        unsafe { call!(self.context.driver, record_event(self.handle, stream)) }
    }

    pub fn wait(&self) -> Result<()> {
        self.reached_within(HUNG_DEADLINE)?.then_some(()).ok_or_else(|| hung(self.context))
    }

    fn reached_within(&self, deadline: Duration) -> Result<bool> {
        poll(self.context, &self.context.driver.api.query_event, self.handle, deadline)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        self.context.release(|driver| unsafe { call!(driver, destroy_event(self.handle)) });
    }
}

/// The work that was queued on the caller's stream before a transfer.
pub struct Fence {
    event: Event,
    stream: Handle,
}

impl Fence {
    pub(super) fn new(context: Context, stream: Handle) -> Result<Self> {
        let _entered = context.enter()?;
        let event = Event::new(context)?;
        event.record(stream)?;
        Ok(Self { event, stream })
    }

    /// Runs a restore. If that fails, the caller's stream waits for all work that was abandoned, so
    /// a GPU that revives cannot overwrite what the caller puts in the same memory next.
    pub(super) fn guard<T>(&self, transfer: impl FnOnce() -> Result<T>) -> Result<T> {
        self.wait()?;
        transfer().or_else(|error| self.hold_back().and(Err(error)))
    }

    fn hold_back(&self) -> Result<()> {
        let (context, abandoned) = (self.event.context, ABANDONED.lock());
        abandoned.iter().filter(|end| end.context.ordinal == context.ordinal).try_for_each(|end| {
            let _entered = context.enter()?;
            // SAFETY: the event is ours, and the caller's stream outlives its transfer.
            unsafe { call!(context.driver, wait_event(self.stream, end.handle, 0)) }
        })
    }

    /// Waits on the host: work queued behind the caller's stream could not be taken back at a
    /// deadline, and would touch the caller's memory later.
    pub(super) fn wait(&self) -> Result<()> {
        let _entered = self.event.context.enter()?;
        self.event.reached_within(FENCE_DEADLINE)?.then_some(()).ok_or_else(|| {
            Error::Device(format!(
                "the work queued on the caller's stream did not end within {FENCE_DEADLINE:?}"
            ))
        })
    }
}

pub fn hung(context: Context) -> Error {
    Error::Device(format!("GPU {} made no progress for {HUNG_DEADLINE:?}", context.ordinal))
}

/// The drivers' own waits have no deadline, and spin. This one sleeps, longer as time goes by.
fn poll(
    context: Context,
    query: &Function<unsafe extern "C" fn(Handle) -> Status>,
    handle: Handle,
    deadline: Duration,
) -> Result<bool> {
    let start = Instant::now();
    loop {
        // SAFETY: the handle is a live object of the kind that `query` takes.
        let status = query.pointer.map(|query| unsafe { query(handle) });
        if status != Some(api::NOT_READY) {
            return context.driver.check(query.name, status).map(|()| true);
        }
        let waited = start.elapsed();
        if waited > deadline {
            return Ok(false);
        }
        std::thread::sleep(
            (waited / 32).clamp(Duration::from_micros(10), Duration::from_millis(2)),
        );
    }
}
