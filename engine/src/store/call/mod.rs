//! What a put and a get have in common: a chain of keys, and the caller's memory.

mod blocks;
mod chain;
mod gpu_frames;
mod payload;

pub use blocks::Blocks;
pub use chain::{Chain, ids};
pub use gpu_frames::{CAPTURE_BYTES, RESTORE_BYTES};
pub use payload::{Payload, Route};
