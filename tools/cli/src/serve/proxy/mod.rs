//! Holds the port, and runs vLLM only while it is needed.

mod answers;
mod body;
mod connections;
mod frontend;
mod gate;
mod metrics;
mod routes;
mod run;
mod stall;
mod supervisor;
mod tls;
mod upstream;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use frontend::Frontend;
use gate::Gate;
use metrics::Metrics;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::time::Instant;

use super::arguments::Arguments;
use super::{Options, say};
use crate::Outcome;

/// What vLLM raises its own limit to.
const OPEN_FILES: u64 = 65_535;

/// What the connections share with the supervisor.
struct Proxy {
    frontend: Frontend,
    gate: Gate,
    metrics: Metrics,
    /// vLLM's last answers to the questions that must not wake it, by path.
    remembered: Mutex<HashMap<&'static str, Bytes>>,
    queue_timeout: Duration,
    client_timeout: Duration,
}

pub fn run(options: &Options, arguments: &Arguments) -> Outcome {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(OPEN_FILES);
    setrlimit(
        Resource::Nofile,
        Rlimit { current: limit.current.map(|it| it.max(wanted)), ..limit },
    )?;
    // Every task may use it until the process ends.
    let proxy: &Proxy = Box::leak(Box::new(Proxy {
        frontend: Frontend::read(arguments)?,
        gate: Gate::new(options.queue_size, options.start_asleep),
        metrics: Metrics::new(),
        remembered: Mutex::default(),
        queue_timeout: options.queue_timeout,
        client_timeout: options.client_timeout,
    }));
    let grace = options.grace(arguments);
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?;
    std::thread::spawn(move || {
        for (earlier, _) in signals.forever().enumerate() {
            proxy.gate.close_by(Instant::now() + if earlier == 0 { grace } else { Duration::ZERO });
        }
    });
    // One thread passes bytes on far faster than a model makes them, and with no hand-over.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let connections = connections::listen(proxy, arguments)?;
        say(format!("listening on {}", connections.url));
        let outcome = supervisor::run(proxy, options, arguments).await;
        connections.close(proxy.gate.close_by(Instant::now() + grace)).await;
        outcome
    })
}
