//! The `rewarm` command, which is both a program and part of the Python wheel.

mod bench;
mod doctor;
mod flags;
mod input;
mod maintain;
mod output;
mod place;
mod plan;
mod pull;
mod replay;
mod serve;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use flags::Report;

/// Keeps vLLM's KV cache across restarts: exact bytes, or a miss.
#[derive(Parser)]
#[command(name = "rewarm", bin_name = "rewarm", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs `vllm serve` with rewarm plugged in
    #[command(override_usage = "rewarm serve MODEL [OPTIONS] [vLLM's flags]")]
    Serve(serve::Options),
    /// Copies a model's weights into the store, ahead of its first load
    Pull(pull::Options),
    /// Lists the namespaces of a store
    Ls(Report),
    /// Shows how full each tier is
    Stats(Report),
    /// Checks every block, and removes those that are damaged (exit status 1 if any was)
    Verify(Report),
    /// Erases what is too old or over the budget, and frees what killed processes left
    Gc {
        /// Delete the remote's oldest packs until it holds no more than this
        #[arg(long, value_name = "SIZE", value_parser = rewarm::parse_size)]
        remote_size: Option<u64>,
        #[command(flatten)]
        report: Report,
    },
    /// Erases one namespace, or all, on the remote too if one is set
    Purge {
        /// The namespace's name or id, as `ls` shows them
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        namespace: Option<String>,
        /// Erase every namespace
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Says what this machine offers, what is falling back, and how to fix it
    Doctor(Report),
    /// Shows what tiers of several sizes would hit and write on a trace of requests
    Replay(replay::Options),
    /// Measures rewarm beside its peers
    #[command(subcommand)]
    Bench(Bench),
    /// Compares what ways of scaling cost, and whether they keep an SLA (exit status 1 if none does)
    Plan(plan::Options),
    /// Chooses GPUs for workloads, by their fingerprints (exit status 1 if one is refused)
    Place(place::Options),
}

#[derive(Subcommand)]
enum Bench {
    /// Stores and loads KV blocks, beside fio and vLLM's file tier if they are installed
    Kv(bench::Options),
    /// Loads a model straight from its source, and through each tier
    Load(bench::load::Options),
}

/// Runs the command with `arguments`, the program's name first, and returns its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    rewarm::log_to_stderr();
    let (ours, for_vllm) = serve::split(arguments.into_iter().collect());
    let command = match Cli::try_parse_from(ours) {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let outcome = match command {
        Command::Serve(options) => serve::run(&options, for_vllm),
        Command::Pull(options) => pull::run(&options),
        Command::Ls(report) => maintain::ls(&report),
        Command::Stats(report) => maintain::stats(&report),
        Command::Verify(report) => maintain::verify(&report),
        Command::Gc { remote_size, report } => maintain::gc(&report, remote_size),
        Command::Purge { namespace, report, .. } => maintain::purge(&report, namespace.as_deref()),
        Command::Doctor(report) => doctor::run(&report),
        Command::Replay(options) => replay::run(&options),
        Command::Bench(Bench::Kv(options)) => bench::run(&options),
        Command::Bench(Bench::Load(options)) => bench::load::run(&options),
        Command::Plan(options) => plan::run(&options),
        Command::Place(options) => place::run(&options),
    };
    match outcome {
        Ok(healthy) => (!healthy).into(),
        Err(error) => {
            eprintln!("rewarm: {error:#}");
            2
        }
    }
}

/// Whether a command found all well, or why it could not run.
type Outcome = anyhow::Result<bool>;
