//! What a proxy and its keeper tell each other, as lines of JSON.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The names in a keeper's private folder.
pub const SOCKET: &str = "vllm.sock";
pub const CONFIG: &str = "config.yaml";

/// From the proxy. When the line closes, the proxy is dead, and the keeper stops by itself.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Stop vLLM, flush and exit, within this time.
    Stop(Duration),
    /// vLLM is needed again, so leave long uploads to its next run.
    Hurry,
}

/// From the keeper.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// vLLM's process has been started.
    Launched { has_compile_cache: bool },
    /// The weights are as near as they can be brought, after this long.
    Weights(Duration),
    /// The hottest prefixes are in DRAM, after this long.
    Prefixes(Duration),
    /// vLLM has exited unasked, with this status.
    Exited(i32),
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages are valid JSON");
    line.push(b'\n');
    line
}
