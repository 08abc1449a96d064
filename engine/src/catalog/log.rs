//! What a tier's log must offer, on a drive or in memory.

use std::io::Result;
use std::sync::Arc;

use super::EVENT_BYTES;

/// Events that every process reads in the same order.
pub trait Log: Send + Sync {
    /// The latest generation, or `None` if there is none.
    fn newest(&self) -> Result<Option<Arc<dyn Generation>>>;
    /// Starts generation `number` with `count` events, unless another process has.
    fn publish(
        &self,
        number: u64,
        count: usize,
        events: &mut dyn Iterator<Item = [u8; EVENT_BYTES]>,
    ) -> Result<()>;
}

/// One generation of a log.
pub trait Generation: Send + Sync {
    fn number(&self) -> u64;
    /// Adds events, all next to one another. A full generation fails with `FileTooLarge`.
    fn append(&self, events: &[u8]) -> Result<()>;
    /// Appends to `out` some of the bytes after `cursor`, which starts at 0, and advances that.
    fn read(&self, cursor: &mut u64, out: &mut Vec<u8>) -> Result<Tail>;
    /// As `read`, but fails where that could wait for a disk.
    fn read_cached(&self, cursor: &mut u64, out: &mut Vec<u8>) -> Result<Tail> {
        self.read(cursor, out)
    }
    /// Its length, if that is large enough to matter and can be had.
    fn size_bytes(&self) -> Option<u64> {
        None
    }
    /// Makes what was appended durable, if the medium can.
    fn sync(&self) -> Result<()>;
}

/// What follows the bytes that were read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    More,
    End,
    /// Nothing, and nothing ever will: the generation was deleted or replaced.
    Gone,
}
