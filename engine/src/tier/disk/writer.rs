//! The thread that writes to a drive: claim, evict, write, and only then list.
#![allow(unsafe_code)]

use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Volume;
use super::courtesy::{Courtesy, PIECE_BYTES};
use super::segments::{addresses, is_deleted, split};
use crate::Span;
use crate::catalog::{Claim, Entry, Event, Plan};
use crate::io::{Direction, File, Operation, PAGE_BYTES, Queue};
use crate::policy::Usage;
use crate::record::identity::Id;
use crate::sync::channel::{Receiver, Sender};
use crate::tier::{Run, Tier, total_bytes};

/// Enough to keep a drive busy.
const WINDOW_BYTES: u64 = 64 << 20;
const MAX_SEGMENT_BYTES: u64 = 1 << 30;
const SEGMENTS_PER_BUDGET: u64 = 16;

/// Told that a run is listed, or was refused as worth less than all that the drive holds.
pub type Written = Box<dyn FnOnce(Result<()>) + Send>;

/// Uses of values that the drive holds.
pub type Touches = Vec<(Id, Usage)>;

pub enum Order {
    Write(Arc<Run>, Written),
    Erase(Vec<Entry>),
    /// Only wakes the thread, for the touches.
    Wake,
    CloseDeleted,
    Flush(Sender<Result<()>>),
}

/// The segment being written. Its lock is held until its last write has landed.
struct Segment {
    number: u32,
    file: Arc<dyn File>,
    end: AtomicU64,
    limit_bytes: u64,
}

pub(super) struct Flight {
    run: Arc<Run>,
    admitted: usize,
    claim: Claim,
    segment: Arc<Segment>,
    written: Written,
}

pub(super) struct Writer {
    volume: Arc<Volume>,
    queue: Queue<Flight>,
    /// They pass the orders, or a waiting write would evict what has been used since.
    touches: Receiver<Touches>,
    courtesy: Courtesy,
    flying_bytes: u64,
    segment: Option<Arc<Segment>>,
}

impl Writer {
    pub fn new(
        volume: Arc<Volume>,
        queue: Queue<Flight>,
        touches: Receiver<Touches>,
        courtesy: Courtesy,
    ) -> Self {
        Self { volume, queue, touches, courtesy, flying_bytes: 0, segment: None }
    }

    pub fn run(mut self, orders: Receiver<Order>) {
        while let Ok(first) = orders.recv() {
            self.obey(first);
            while !self.queue.is_empty() {
                let has_room =
                    !self.makes_way() && !self.queue.is_full() && self.flying_bytes < WINDOW_BYTES;
                match has_room.then(|| orders.try_recv()) {
                    Some(Ok(order)) => self.obey(order),
                    _ => self.land(),
                }
            }
        }
        let last = self.segment.take();
        self.finish(last);
    }

    /// Whether reads come first for now. It sets the size of the next pieces to match.
    fn makes_way(&mut self) -> bool {
        let makes_way = self.courtesy.is_due(self.volume.ledger().view().uses());
        self.queue.piece_bytes = if makes_way { PIECE_BYTES } else { usize::MAX };
        makes_way
    }

    fn obey(&mut self, order: Order) {
        self.touch(self.touches.try_iter().take(self.touches.len()).flatten().collect());
        match order {
            Order::Write(run, written) => match self.claim(&run) {
                Ok(Some((claim, admitted))) => self.start(run, admitted, claim, written),
                refused => {
                    self.volume.rely_on(run.entries.iter().map(|entry| entry.id));
                    written(refused.map(drop));
                }
            },
            Order::Erase(entries) => {
                if let Err(error) = self.volume.erase(&entries) {
                    self.volume.counters().failed(&format_args!("cannot erase a block: {error}"));
                }
            }
            Order::Wake => {}
            Order::CloseDeleted => {
                self.segment.take_if(|segment| is_deleted(&*segment.file));
                self.volume.segments.close_deleted();
            }
            Order::Flush(reply) => _ = reply.send(self.flush()),
        }
    }

    fn touch(&self, uses: Touches) {
        let ledger = self.volume.ledger();
        let events = ledger.view().touches(uses.into_iter());
        // A drive that cannot log a use fails its writes too, and they say so.
        let _ = ledger.commit_all(&events);
    }

    /// Claims addresses for the leading records that the policy admits, and frees as much space.
    fn claim(&mut self, run: &Run) -> Result<Option<(Claim, usize)>> {
        let volume = self.volume.clone();
        let Plan { victims, admitted, .. } = loop {
            volume.ledger().settle()?;
            let limit = volume.limit();
            let padding = (run.buffer.len() - total_bytes(&run.entries)) as u64;
            let log_bytes = run.entries.len() as u64 * limit.overhead_bytes;
            volume.heed_holds(limit, run.buffer.len() as u64 + log_bytes);
            let plan = volume.ledger().view().make_room(limit, &run.entries, padding);
            if !plan.is_hasty || self.queue.is_empty() {
                break plan;
            }
            // What is in flight cannot be evicted until it is listed.
            volume.ledger().view().spare(&plan.victims);
            self.drain();
        };
        if admitted == 0 {
            let starved = volume.named_budget_bytes().is_none()
                && volume.limit().bytes < run.buffer.len() as u64;
            let why = "the file system is over 80% full: free some space, or set `disk`";
            return if starved { Err(Error::new(ErrorKind::StorageFull, why)) } else { Ok(None) };
        }
        let bytes = total_bytes(&run.entries[..admitted]).next_multiple_of(PAGE_BYTES) as u64;
        let (token, born_ms) = (volume.system.random(), volume.system.now_ms());
        let spare = |_: &Error| volume.ledger().view().spare(&victims);
        let address = self.next_address(bytes).inspect_err(spare)?;
        let claim = Claim { token, address, bytes, born_ms };
        // The claim comes first, so that space not yet freed is never counted as free.
        volume.ledger().commit(&[Event::Claim(claim)]).inspect_err(spare)?;
        match volume.evict(&victims).and_then(|()| volume.trim()) {
            Ok(()) => Ok(Some((claim, admitted))),
            Err(error) => volume.ledger().commit(&[claim.released()]).and(Err(error)),
        }
    }

    fn next_address(&mut self, bytes: u64) -> Result<u64> {
        let usable = |segment: &Segment| {
            segment.end.load(Relaxed) + bytes <= segment.limit_bytes
                && segment.file.status().is_ok_and(|status| !status.deleted)
        };
        let segment = match self.segment.take() {
            Some(segment) if usable(&segment) => segment,
            last => {
                self.finish(last);
                Arc::new(self.create_segment(bytes)?)
            }
        };
        let segment = self.segment.insert(segment);
        Ok(addresses(segment.number).start + segment.end.fetch_add(bytes, Relaxed))
    }

    /// Lets go of a segment. The last to do so cuts it to its length, or deletes it if all that it
    /// held was evicted while it was locked.
    fn finish(&self, segment: Option<Arc<Segment>>) {
        let Some(Segment { number, file, end, .. }) = segment.and_then(Arc::into_inner) else {
            return;
        };
        let _ = file.resize(end.into_inner());
        drop(file);
        let _ = self.volume.remove_if_vacant(number);
    }

    fn create_segment(&self, least_bytes: u64) -> Result<Segment> {
        let share = self.volume.budget_bytes() / SEGMENTS_PER_BUDGET;
        let limit_bytes = share.min(MAX_SEGMENT_BYTES).max(least_bytes);
        let (number, file) = self.volume.segments.create(&*self.volume.system)?;
        // File systems run direct writes one at a time if they lengthen the file.
        file.resize(limit_bytes)?;
        Ok(Segment { number, file, end: 0.into(), limit_bytes })
    }

    fn start(&mut self, run: Arc<Run>, admitted: usize, claim: Claim, written: Written) {
        let segment = self.segment.clone().expect("a claim has a segment");
        let file = segment.file.clone();
        let flight = Flight { run, admitted, claim, segment, written };
        let memory = Span::of(&flight.run.buffer[..flight.claim.bytes as usize]);
        let offset = split(flight.claim.address).1;
        self.flying_bytes += flight.claim.bytes;
        let operation = Operation { direction: Direction::Write, file, offset, memory };
        self.makes_way();
        // SAFETY: the flight holds the run, whose buffer nobody changes.
        unsafe { self.queue.push(operation, flight) };
    }

    fn land(&mut self) {
        for (flight, outcome) in self.queue.wait() {
            self.end(flight, outcome);
        }
    }

    fn drain(&mut self) {
        while !self.queue.is_empty() {
            self.land();
        }
    }

    fn end(&mut self, flight: Flight, outcome: Result<()>) {
        let Flight { run, admitted, claim, segment, written } = flight;
        self.flying_bytes -= claim.bytes;
        let placed = |entry: &Entry| Entry { address: claim.address + entry.address, ..*entry };
        let mut entries: Vec<_> = run.entries[..admitted].iter().map(placed).collect();
        // The last takes the rest of its page, so that no gap is kept for it.
        let last = entries.last_mut().expect("a claim has an entry");
        last.bytes = (claim.range().end - last.address) as u32;
        let ledger = self.volume.ledger();
        let puts: Vec<_> =
            entries.iter().map(|&entry| Event::Put { entry, token: claim.token }).collect();
        let outcome = outcome.and_then(|()| ledger.commit(&puts));
        if outcome.is_ok() {
            self.volume.counters().wrote(&entries);
        } else {
            let _ = ledger.commit(&[claim.released()]);
        }
        // Another process may have listed some of the same keys first.
        self.volume.rely_on(run.entries.iter().map(|entry| entry.id));
        let catalog = ledger.view();
        let void = entries.iter().filter(|entry| !catalog.holds(entry)).map(Entry::range).collect();
        drop(catalog);
        let _ = self.volume.free(void);
        self.finish(Some(segment));
        written(outcome);
    }

    fn flush(&mut self) -> Result<()> {
        self.drain();
        self.volume.sync()
    }
}
