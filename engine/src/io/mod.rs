//! Everything that the engine asks of the operating system.
//!
//! Files, memory, the remote, the clock and randomness reach the engine through [`System`], so a
//! test can stand between the real engine and the machine.

mod alarm;
mod allowance;
pub(crate) mod backend;
mod caller;
mod errand;
mod files;
pub(crate) mod gaps;
mod huge_pages;
pub(crate) mod log;
pub mod machine;
mod mapping;
mod os;
mod parallel;
mod patient;
mod queue;
mod shm;
mod staging;
mod system;
mod threads;
mod uring;

pub(crate) use alarm::Alarm;
pub(crate) use allowance::{Allowance, Permit};
pub use backend::{Backend, Fault, Object};
pub use caller::Caller;
pub(crate) use caller::process_id;
pub(crate) use errand::Errand;
pub use files::{Abilities, Access, Directory, File, Owners, PAGE_BYTES, Room, Status};
pub(crate) use huge_pages::HugePages;
pub use huge_pages::{fault_in, prefer_huge_pages};
pub(crate) use mapping::HUGE_PAGE_BYTES;
pub use mapping::Mapping;
pub use os::Os;
pub(crate) use os::{NETWORK_TYPES, is_a_groups, is_on_a_network};
pub(crate) use parallel::in_parallel;
pub(crate) use patient::{Deadlines, patient};
pub(crate) use queue::{Direction, Operation, Queue};
pub(crate) use staging::{Buffer, Staging, uncache};
pub use system::System;
pub(crate) use threads::Threads;

pub use crate::sync::{Scheduler, install_scheduler};
