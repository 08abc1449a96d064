//! Runs a scenario's traffic through each way of scaling, and prices the result.

mod costs;
mod pool;
mod queue;
mod strategy;
#[cfg(test)]
mod tests;

pub use costs::Costs;
pub use pool::Pool;
pub use strategy::{Strategy, cheapest, compare};
