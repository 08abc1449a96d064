//! Reads one generation of a log into a catalog.

use std::io::Result;
use std::sync::Arc;

use crate::catalog::{Catalog, EVENT_BYTES, Event, Generation, Tail};
use crate::sync::RwLock;

/// The most reads that a lookup makes of a log.
const GLANCE_READS: usize = 2;

/// Whether `generation` has `event` after `cursor`, and is sealed only after that.
pub fn precedes_seal(generation: &dyn Generation, mut cursor: u64, event: Event) -> bool {
    let mut bytes = Vec::new();
    while let Ok(Tail::More) = generation.read(&mut cursor, &mut bytes) {}
    let find = |event: Event| {
        let encoded = event.encode(generation.number());
        bytes.windows(EVENT_BYTES).position(|found| found == encoded)
    };
    find(event).zip(find(Event::Seal)).is_some_and(|(event, seal)| event < seal)
}

/// A process's place in a generation.
pub struct Follower {
    pub generation: Arc<dyn Generation>,
    pub cursor: u64,
    /// Bytes that were read and are not yet applied.
    unread: Vec<u8>,
    /// Bytes of a snapshot that the catalog already equals.
    pub skip_bytes: usize,
    pub seen_bytes: usize,
    /// Bytes since the last sound event.
    unsound_bytes: usize,
    pub is_sealed: bool,
    /// Whether it has lost a whole event, which may have been its seal. Then nothing that is
    /// added to it is safe, and it must be replaced.
    pub is_damaged: bool,
}

impl Follower {
    pub fn new(generation: Arc<dyn Generation>) -> Self {
        let (cursor, unread, skip_bytes, seen_bytes, unsound_bytes) = Default::default();
        let (is_sealed, is_damaged) = (false, false);
        Self {
            generation,
            cursor,
            unread,
            skip_bytes,
            seen_bytes,
            unsound_bytes,
            is_sealed,
            is_damaged,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.is_sealed || self.is_damaged
    }

    /// Reads the event that starts the generation, and leaves it to be read again.
    pub fn base(&mut self) -> Result<Option<Event>> {
        self.generation.read(&mut self.cursor, &mut self.unread)?;
        let first = self.unread.first_chunk();
        Ok(first.and_then(|bytes| Event::decode(bytes, self.generation.number())))
    }

    /// Applies all that is new. Returns whether the generation is still open.
    pub fn follow(&mut self, catalog: &RwLock<Catalog>) -> Result<bool> {
        while !self.is_sealed {
            let tail = self.generation.read(&mut self.cursor, &mut self.unread)?;
            self.apply_unread(catalog);
            if tail != Tail::More {
                return Ok(tail == Tail::End && !self.has_ended());
            }
        }
        Ok(false)
    }

    /// Applies a little that is new, and waits for no disk. Returns whether that was all.
    pub fn glance(&mut self, catalog: &RwLock<Catalog>) -> bool {
        for _ in 0..GLANCE_READS {
            if self.has_ended() {
                break;
            }
            let tail = self.generation.read_cached(&mut self.cursor, &mut self.unread);
            self.apply_unread(catalog);
            match tail {
                Ok(Tail::More) => {}
                Ok(Tail::End) => return !self.has_ended(),
                Ok(Tail::Gone) | Err(_) => break,
            }
        }
        false
    }

    fn apply_unread(&mut self, catalog: &RwLock<Catalog>) {
        if self.unread.len() < EVENT_BYTES {
            return;
        }
        let number = self.generation.number();
        let mut at = self.skip_bytes.min(self.unread.len());
        self.skip_bytes -= at;
        let mut events = Vec::with_capacity((self.unread.len() - at) / EVENT_BYTES);
        while let Some(bytes) = self.unread[at..].first_chunk().filter(|_| !self.is_sealed) {
            // Past damage, the next sound event may start at any byte.
            let event = Event::decode(bytes, number);
            at += if event.is_some() { EVENT_BYTES } else { 1 };
            self.unsound_bytes = if event.is_some() { 0 } else { self.unsound_bytes + 1 };
            self.is_damaged |= self.unsound_bytes >= EVENT_BYTES;
            self.is_sealed = matches!(event, Some(Event::Seal));
            events.extend(event);
        }
        catalog.write().apply_all(&events);
        self.seen_bytes += at;
        self.unread.drain(..at);
    }
}
