//! The engine's log, for programs that have no `tracing` subscriber of their own.

use tracing::level_filters::LevelFilter;

/// Sends warnings to standard error, or the level that `REWARM_LOG` names (`off` to `trace`).
pub fn log_to_stderr() {
    let level = std::env::var("REWARM_LOG").ok().filter(|level| !level.is_empty());
    let level = level.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::WARN);
    // A subscriber that is already set stays.
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).try_init();
}
