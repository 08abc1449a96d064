//! The thread that keeps a drive busy with reads.
#![allow(unsafe_code)]

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::segments::split;
use super::{Volume, run_bytes};
use crate::Span;
use crate::catalog::Entry;
use crate::io::{Allowance, Buffer, Direction, Operation, PAGE_BYTES, Permit, Queue, Staging};
use crate::sync::Instant;
use crate::sync::channel::Receiver;

/// Skipping this much costs less than another read.
const SKIP_BYTES: u64 = 16 << 10;
/// What may be in flight or waiting to be decoded.
pub const WINDOW_BYTES: usize = 48 << 20;

/// Someone who waits for pages of a drive.
pub trait Reading: Send {
    /// Whether the read is still of use.
    fn is_wanted(&self) -> bool;
    /// Takes the outcome. It runs on the drive's thread, so it must be quick unless that `is_idle`.
    fn finish(self: Box<Self>, pages: Result<Pages>, is_idle: bool);
}

pub struct Request {
    pub addresses: Range<u64>,
    pub reading: Box<dyn Reading>,
}

/// Pages that were read. Until they are dropped they count against the drive's window.
pub struct Pages {
    pub buffer: Buffer,
    /// The address on the drive of the buffer's first byte.
    pub address: u64,
    _permit: Permit,
}

fn pages(entry: &Entry) -> Range<u64> {
    let page = PAGE_BYTES as u64;
    entry.address / page * page..entry.range().end.next_multiple_of(page)
}

/// Entries, each with its place in the caller's list.
pub type Found = Vec<(usize, Entry)>;

/// Groups entries into large reads.
pub fn merge(mut found: Found, most_bytes: usize) -> Vec<(Range<u64>, Found)> {
    // The margin lets whole blocks of a round size share a read in spite of their heads.
    let limit_bytes =
        run_bytes(found.iter().map(|(_, entry)| entry.bytes as usize).sum()) as u64 * 65 / 64;
    let limit_bytes = limit_bytes.min(most_bytes as u64);
    found.sort_by_key(|(_, entry)| entry.address);
    let mut reads: Vec<(Range<u64>, Vec<_>)> = Vec::new();
    for (item, entry) in found {
        let wanted = pages(&entry);
        match reads.last_mut() {
            Some((read, members))
                if wanted.start <= read.end + SKIP_BYTES
                    && wanted.end - read.start <= limit_bytes =>
            {
                read.end = read.end.max(wanted.end);
                members.push((item, entry));
            }
            _ => reads.push((wanted, vec![(item, entry)])),
        }
    }
    reads
}

pub(super) struct Reader {
    pub volume: Arc<Volume>,
    pub staging: Arc<Staging>,
    pub urgent: Receiver<Request>,
    pub background: Receiver<Request>,
    pub queue: Queue<(Box<dyn Reading>, Pages)>,
}

impl Reader {
    pub fn run(mut self) {
        let window = Allowance::new(WINDOW_BYTES);
        let mut held = None;
        loop {
            while !self.queue.is_full() {
                let idle = self.queue.is_empty();
                let Some(request) = held.take().or_else(|| self.next(idle)) else {
                    if idle {
                        return;
                    }
                    break;
                };
                if !request.reading.is_wanted() {
                    continue;
                }
                let bytes = (request.addresses.end - request.addresses.start) as usize;
                held = match window.take(bytes, Duration::from_secs(idle.into())) {
                    Some(permit) => self.start(request, bytes, permit),
                    None => Some(request),
                };
                if held.is_some() {
                    break;
                }
            }
            let ended = self.queue.wait();
            *self.volume.reading_since.lock() = (!self.queue.is_empty()).then(Instant::now);
            let is_idle = ended.len() == 1 && self.queue.is_empty() && self.urgent.len() == 0;
            for ((reading, pages), outcome) in ended {
                let pages = match outcome {
                    // Of a file that was cut, the checks show which values are whole.
                    Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
                    _ => Ok(pages),
                };
                reading.finish(pages, is_idle);
            }
        }
    }

    /// The next request. When `idle` this waits, and `None` means that the drive is closed.
    fn next(&self, idle: bool) -> Option<Request> {
        if !idle {
            return self.urgent.try_recv().or_else(|_| self.background.try_recv()).ok();
        }
        *self.volume.reading_since.lock() = None;
        self.urgent.recv_before(&self.background).ok()
    }

    /// Gives the request back if it must wait for a descriptor that a read in flight holds.
    fn start(&mut self, request: Request, bytes: usize, permit: Permit) -> Option<Request> {
        let Request { addresses, reading } = request;
        let (segment, offset) = split(addresses.start);
        self.volume.reading_since.lock().get_or_insert_with(Instant::now);
        let opened = self.volume.segments.get(segment);
        let (file, mut buffer) = match opened.and_then(|file| Ok((file, self.staging.take(bytes)?)))
        {
            Ok(ready) => ready,
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) && !self.queue.is_empty() => {
                return Some(Request { addresses, reading });
            }
            Err(error) => {
                reading.finish(Err(error), false);
                return None;
            }
        };
        let memory = Span::of_mut(&mut buffer);
        let operation = Operation { direction: Direction::Read, file, offset, memory };
        let pages = Pages { buffer, address: addresses.start, _permit: permit };
        // SAFETY: `pages` owns the buffer, and nobody sees it until the read is reported.
        unsafe { self.queue.push(operation, (reading, pages)) };
        None
    }
}
