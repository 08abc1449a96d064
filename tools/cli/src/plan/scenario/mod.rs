//! Every figure that the simulation needs, and how a plan's file gives them.

mod file;
mod inputs;
mod measurements;
mod resolve;

pub use inputs::{Basis, Input};
use serde::Serialize;

use super::traffic::{Hours, Traffic};

pub const MAX_REPLICAS: usize = 1000;

pub struct Scenario {
    pub title: String,
    pub sla: Sla,
    pub traffic: Traffic,
    /// Shares of the traffic to plan for as well.
    pub sweep: Vec<f64>,
    pub replica: Replica,
    /// Without rewarm, and with it.
    pub stacks: [Stack; 2],
    pub scaling: Scaling,
    pub prices: Prices,
}

#[derive(Clone, Copy, Serialize)]
pub struct Sla {
    pub first_token_seconds: f64,
    /// The share of requests that must have their first token by then.
    pub percentile: f64,
    pub output_tokens_per_second: f64,
    pub concurrency: u32,
}

pub struct Replica {
    pub gpus: f64,
    pub watts_per_gpu: f64,
    pub weights_bytes: f64,
    /// Requests at once.
    pub slots: usize,
    pub prefill_token_seconds: f64,
    pub output_token_seconds: f64,
    pub kv_bytes_per_token: f64,
    pub gpu_hit_rate: f64,
    /// How long after its start its own cache reaches that rate.
    pub warm_up_seconds: f64,
    pub provision_seconds: f64,
}

/// What rewarm changes. Rates are bytes a second.
#[derive(Clone, Copy)]
pub struct Stack {
    pub rewarm: bool,
    pub engine_start_seconds: f64,
    /// From shared storage, for one replica and for all together.
    pub own_rate: f64,
    pub shared_rate: f64,
    /// From the node's own disk, if that outlives a stop.
    pub disk_rate: Option<f64>,
    pub hit_rate: f64,
    pub restore_rate: f64,
    pub store_bytes: f64,
}

pub struct Scaling {
    pub business_hours: Hours,
    pub prewarm_seconds: Option<f64>,
    pub scheduled_replicas: usize,
    pub cool_down_seconds: f64,
    pub base_replicas: Option<usize>,
    pub max_replicas: usize,
    pub spot_lifetime_seconds: f64,
}

#[derive(Default)]
pub struct Prices {
    pub currency: String,
    pub gpu_hour: f64,
    pub reserved_gpu_hour: Option<f64>,
    pub spot_gpu_hour: Option<f64>,
    pub kwh: f64,
    pub storage_gb_month: f64,
    pub network_gb: f64,
    pub support_gpu_hour: f64,
    pub operations_year: f64,
}
