//! rewarm's C ABI. It checks and translates arguments, and holds no logic of its own.
//!
//! The comments on its types and functions become `include/rewarm.h`. Every function is unsafe in
//! one way: each pointer that is not null must point to what the header says, and stay so for as
//! long as it says. That is the contract which the `SAFETY` comments cite.
#![allow(unsafe_code)]

mod handle;
mod pointer;
mod signals;

// The header lists the functions in this order.
mod status;

mod store;

mod report;

mod namespace;

mod batch;
mod blocks;
mod chains;
mod transfer;

mod model;

mod load;
