//! What a run costs in a year.

use serde::Serialize;

use super::pool::Usage;
use crate::plan::scenario::{Scenario, Stack};

pub const YEAR_HOURS: f64 = 8760.0;

#[derive(Clone, Copy, Serialize)]
pub struct Costs {
    gpu_hours: f64,
    electricity: f64,
    storage: f64,
    network: f64,
    operations: f64,
}

impl Costs {
    pub const NAMES: [&str; 5] = ["GPU hours", "Electricity", "Storage", "Network", "Operations"];

    /// `usage` is for all the traffic's weeks. The prices are a GPU's hour in each pool.
    pub fn yearly(
        scenario: &Scenario,
        stack: &Stack,
        usage: &Usage,
        [base, elastic]: [f64; 2],
    ) -> Self {
        let Scenario { prices, replica, traffic, .. } = scenario;
        let years = traffic.hours as f64 / YEAR_HOURS;
        let hours = |seconds: f64| seconds / 3600.0 * replica.gpus / years;
        let gpu_hours = hours(usage.base_seconds + usage.elastic_seconds);
        // Beside the source, rewarm keeps the weights on each node's disk, or once on the remote.
        let copies =
            1 + if stack.disk_rate.is_some() { usage.most_replicas } else { stack.rewarm.into() };
        let stored_bytes = replica.weights_bytes * copies as f64 + stack.store_bytes;
        Self {
            gpu_hours: hours(usage.base_seconds) * base + hours(usage.elastic_seconds) * elastic,
            electricity: gpu_hours * replica.watts_per_gpu / 1e3 * prices.kwh,
            storage: stored_bytes / 1e9 * prices.storage_gb_month * 12.0,
            network: usage.network_bytes / 1e9 * prices.network_gb / years,
            operations: gpu_hours * prices.support_gpu_hour + prices.operations_year,
        }
    }

    pub fn parts(&self) -> [f64; 5] {
        [self.gpu_hours, self.electricity, self.storage, self.network, self.operations]
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().sum()
    }

    pub fn per(&self, count: f64) -> Self {
        let [gpu_hours, electricity, storage, network, operations] =
            self.parts().map(|it| it / count);
        Self { gpu_hours, electricity, storage, network, operations }
    }
}
