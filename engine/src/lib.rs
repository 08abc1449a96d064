//! Tiered storage for LLM KV blocks and model weights: exact bytes, or a miss.
//!
//! ```
//! # let dir = tempfile::tempdir().unwrap();
//! let settings = rewarm::Settings {
//!     dirs: vec![dir.path().into()],
//!     disk: Some(1 << 30),
//!     ..Default::default()
//! };
//! let store = rewarm::Store::open(&settings)?;
//! let kv = store.namespace("my-model", rewarm::Dtype::Bf16)?;
//! kv.put(&[b"first", b"other"], &[[1; 4096], [2; 4096]])?;
//! store.flush()?;
//!
//! let mut out = [[0; 4096]; 2];
//! assert_eq!(kv.get(&[b"first", b"never"], &mut out)?, [true, false]);
//! assert_eq!(out[0], [1; 4096]);
//! # Ok::<(), rewarm::Error>(())
//! ```

mod catalog;
pub mod codec;
pub mod device;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod io;
mod policy;
mod record;
mod span;
mod store;
mod sync;
mod tier;
pub mod weights;

pub use catalog::Replay;
pub use codec::Dtype;
pub use error::{Error, Result};
pub use io::log::log_to_stderr;
pub use io::machine;
pub use record::MAX_VALUE_BYTES;
pub use record::identity::MAX_KEY_BYTES;
pub use span::Span;
pub use store::settings::{DailyWrites, Settings, parse_duration, parse_size};
pub use store::{
    Blocks, Description, Difference, Environment, Listing, Namespace, Nearest, RemoteStats,
    Removed, Stats, Store, Tally, TierStats, Transfer, Verdict, Watch, advice,
};
pub use tier::TierKind;
pub use tier::names::FORMAT_VERSION;
pub use tier::remote::RemoteTally;
