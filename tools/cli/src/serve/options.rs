//! The flags of `serve` that are not vLLM's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rewarm::Settings;

use super::arguments::{Arguments, flag_name};
use super::compiled::Scope;
use crate::flags::StoreFlags;

const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// No sum of this and the present overflows.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);
/// Those that take a value. Each has a `REWARM_*` variable too.
const NAMES: [&str; 7] = [
    "compile_cache",
    "grace_period",
    "idle_timeout",
    "queue_size",
    "queue_timeout",
    "start_timeout",
    "client_timeout",
];

#[derive(Args)]
pub struct Options {
    /// Where vLLM's compile caches are kept. They are code
    #[arg(long, value_name = "WHERE", default_value = "local")]
    pub compile_cache: Scope,
    /// The time for finishing requests, stopping vLLM and flushing [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    grace_period: Option<Duration>,
    /// Hold the port, and stop vLLM after this long with no request, such as 5m; or `never`
    #[arg(long, value_name = "TIME", value_parser = idle_time, help_heading = "Scale to zero")]
    pub idle_timeout: Option<Duration>,
    /// Leave vLLM stopped until the first request
    #[arg(long, requires = "idle_timeout", help_heading = "Scale to zero")]
    pub start_asleep: bool,
    /// How many requests may wait for vLLM
    #[arg(long, value_name = "COUNT", default_value = "256", requires = "idle_timeout")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..), help_heading = "Scale to zero")]
    pub queue_size: u32,
    /// How long each may wait
    #[arg(long, value_name = "TIME", default_value = "5m", requires = "idle_timeout")]
    #[arg(value_parser = positive_time, help_heading = "Scale to zero")]
    pub queue_timeout: Duration,
    /// A start that takes longer has failed
    #[arg(long, value_name = "TIME", default_value = "1h", requires = "idle_timeout")]
    #[arg(value_parser = positive_time, help_heading = "Scale to zero")]
    pub start_timeout: Duration,
    /// Drop a client that for this long sends nothing, or reads nothing, when it should
    #[arg(long, value_name = "TIME", default_value = "75s", requires = "idle_timeout")]
    #[arg(value_parser = positive_time, help_heading = "Scale to zero")]
    pub client_timeout: Duration,
    /// Be the keeper of the proxy that is on standard input, with this private folder
    #[arg(long, hide = true)]
    pub keeper: Option<PathBuf>,
    /// Restore no compile cache, since starts with it have failed
    #[arg(long, hide = true)]
    pub recompile: bool,
    #[command(flatten)]
    pub store: StoreFlags,
}

impl Options {
    /// By default it leaves room for the drain that the user has asked of vLLM.
    pub fn grace(&self, arguments: &Arguments) -> Duration {
        let drain = arguments.value("shutdown-timeout").and_then(|it| positive_time(&it).ok());
        self.grace_period.unwrap_or(DEFAULT_GRACE.max(2 * drain.unwrap_or_default()))
    }
}

fn positive_time(text: &str) -> Result<Duration, String> {
    match rewarm::parse_duration(text).map_err(|error| error.to_string())? {
        Duration::ZERO => Err("give a time above 0".into()),
        time => Ok(time.min(FOREVER)),
    }
}

fn idle_time(text: &str) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(FOREVER);
    }
    positive_time(text).map_err(|error| format!("{error}, or `never`"))
}

/// Parts the arguments of `serve` into ours and vLLM's. Other commands' are all ours.
pub fn split(arguments: Vec<OsString>) -> (Vec<OsString>, Vec<OsString>) {
    if arguments.get(1).is_none_or(|command| command != "serve") {
        return (arguments, Vec::new());
    }
    let (mut rest, mut for_vllm, mut unset) = (arguments.into_iter(), Vec::new(), NAMES.to_vec());
    let mut ours: Vec<_> = rest.by_ref().take(2).collect();
    while let Some(argument) = rest.next() {
        let dashed = flag_name(&argument).unwrap_or_default();
        let name = &*dashed.replace('-', "_");
        let has_value = argument.to_string_lossy().contains('=');
        if argument == "--" {
            for_vllm.extend(rest.by_ref());
        } else if Settings::NAMES.contains(&name) || name == "keeper" {
            ours.push(argument);
            ours.extend(rest.by_ref().take((!has_value).into()));
        } else if NAMES.contains(&name) || ["start_asleep", "recompile"].contains(&name) {
            unset.retain(|other| *other != name);
            ours.push(argument.to_string_lossy().replacen(name, &dashed, 1).into());
            ours.extend(rest.by_ref().take((!has_value && NAMES.contains(&name)).into()));
        } else if argument == "--help" || argument == "-h" {
            ours.push(argument);
        } else {
            for_vllm.push(argument);
        }
    }
    for name in unset {
        let value = std::env::var(Settings::variable(name)).ok().filter(|it| !it.is_empty());
        ours.extend(value.map(|value| format!("--{}={value}", name.replace('_', "-")).into()));
    }
    (ours, for_vllm)
}
