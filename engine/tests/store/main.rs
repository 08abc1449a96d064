//! The engine through its public interface, on real files and real shared memory.

mod budgets;
mod damage;
mod faults;
mod fixture;
mod format;
mod layers;
mod policy;
mod polling;
mod rig;
mod round_trip;
mod sharing;
mod weights;
