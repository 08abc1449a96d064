//! Model weights in safetensors files.
//!
//! A [`Model`] is one version of a [`Source`]. Its tensors are cut into pieces, which are ordinary
//! values of a namespace, so they take the same codec, checksum, tiers and GPU path as KV blocks.

mod digest;
mod fetch;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod hashes;
mod header;
mod layout;
mod load;
mod memo;
mod model;
mod notes;
mod pull;
mod shard;
mod source;
mod turn;

pub use digest::{Checkpoint, Digest};
pub use header::Tensor;
pub use load::{Load, Plan, Traffic};
pub use model::{Model, Purpose};
pub use source::Source;
