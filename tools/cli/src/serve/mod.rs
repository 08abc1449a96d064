//! `rewarm serve`: `vllm serve` with the plug-in, and with `--idle-timeout` behind a proxy.
//!
//! Each run of vLLM has a [`keeper`] as its parent. With no proxy, that is this process. With one,
//! this process holds the port, and starts a keeper at each wake.

mod arguments;
mod compiled;
mod family;
mod keeper;
mod launch;
mod options;
mod proxy;

use std::ffi::OsString;
use std::io::Write;

use anyhow::bail;
use arguments::Arguments;
pub use options::{Options, split};

use crate::Outcome;

pub fn run(options: &Options, for_vllm: Vec<OsString>) -> Outcome {
    let settings = options.store.settings()?;
    if for_vllm.is_empty() {
        bail!("name a model: rewarm serve MODEL [vLLM's flags]");
    }
    if options.compile_cache == compiled::Scope::Shared && settings.remote.is_none() {
        bail!("--compile-cache shared needs a --remote to share through");
    }
    let secret = std::env::var(compiled::SECRET).unwrap_or_default();
    if options.compile_cache == compiled::Scope::Shared && secret.trim().is_empty() {
        bail!(
            "--compile-cache shared runs code from the remote: set {} alike on every host",
            compiled::SECRET
        );
    }
    let arguments = Arguments::read(for_vllm)?;
    // With `--start-asleep`, only the first request would find this out.
    launch::find_vllm()?;
    if options.idle_timeout.is_some() && options.keeper.is_none() {
        return proxy::run(options, &arguments);
    }
    // Threads that a hung disk or remote has caught must not hold up the exit.
    std::process::exit(keeper::run(options, settings, arguments)?)
}

/// Puts a line beside vLLM's own, whatever the log's level.
fn say(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("rewarm: {line}\n").as_bytes());
}
