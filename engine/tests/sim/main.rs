//! Runs the real engine against a model, with several openers, over a machine that fails.
//!
//! A run is a function of its seed. `SEEDS=7` replays one and prints its trace, and `SEEDS=0..9000`
//! runs a range. `docs/promise.md` says what is checked.

mod bucket;
mod drive;
mod file;
mod log;
mod machine;
mod memory;
mod model;
mod opener;
mod plan;
mod run;
mod scheduler;
mod strikes;
mod values;
mod world;

use std::ops::Range;
use std::path::Path;
use std::sync::Once;

use run::{Report, run};
use world::Counts;

const QUICK_SEEDS: Range<u64> = 0..1000;
const MAX_FAILURES: usize = 20;

/// What a sample of runs must reach, beside every kind of fault, to be worth anything.
const LANDMARKS: [&str; 15] = [
    "disk blocks found damaged",
    "disk evictions",
    "disk hits",
    "dram evictions",
    "dram hits",
    "flushes",
    "hits of several frames",
    "hits that were owed",
    "holes punched",
    "index snapshots",
    "remote hits",
    "remote hits that were owed",
    "remote objects found damaged",
    "segments deleted",
    "transfers cut off",
];

fn simulate(seed: u64, prints_trace: bool) -> Report {
    static SET_UP: Once = Once::new();
    SET_UP.call_once(|| {
        memory::economise();
        rewarm::io::install_scheduler(&scheduler::Hooks);
        // The engine's workers survive a panic, and it must fail the run all the same.
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            world::fail(panic.to_string());
            print(panic);
        }));
    });
    let report = std::panic::catch_unwind(|| run(seed, prints_trace));
    report.unwrap_or_else(|_| panic!("seed {seed} panicked"))
}

#[test]
fn the_promise_holds_under_faults() {
    let chosen = std::env::var("SEEDS").ok().map(|text| {
        let number = |text: &str| text.parse::<u64>().expect("SEEDS is like 7, or 0..9000");
        text.split_once("..")
            .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
    });
    let seeds = chosen.clone().unwrap_or(QUICK_SEEDS);
    let mut all_traces = 0u64;
    let (mut totals, mut failures, is_replay) = (Counts::new(), 0, seeds.end == seeds.start + 1);
    for seed in seeds {
        let Report { plan, failure, counts, trace } = simulate(seed, is_replay);
        all_traces = all_traces.rotate_left(1) ^ trace;
        if is_replay {
            println!("{plan:?}");
        }
        for (what, times) in counts.into_iter().chain([("runs".into(), 1)]) {
            *totals.entry(what).or_default() += times;
        }
        if let Some(why) = failure {
            println!("seed {seed}: {why} (with {:?})", plan.faults);
            failures += 1;
            assert!(failures < MAX_FAILURES, "replay one with `make simulate SEEDS={seed}`");
        }
    }
    totals.iter().for_each(|(what, times)| println!("{times:12} {what}"));
    println!("the hash of all traces is {all_traces:016x}");
    assert_eq!(failures, 0, "replay one with `make simulate SEEDS=<its seed>`");
    let faults = plan::STRIKES.iter().chain(plan::MISHAPS).map(|fault| format!("fault {fault:?}"));
    for what in faults.chain(LANDMARKS.map(String::from)).filter(|_| chosen.is_none()) {
        assert!(totals.get(&what) > Some(&0), "no run has reached: {what}");
    }
}

#[test]
fn a_seed_gives_the_same_trace_after_any_other_runs() {
    let traces = |seeds: Vec<u64>| -> Vec<_> {
        seeds.into_iter().map(|seed| (seed, simulate(seed, false).trace)).collect()
    };
    let first = traces((0..100).collect());
    let again = std::thread::spawn(move || traces((0..100).rev().collect())).join().unwrap();
    first.iter().zip(again.iter().rev()).for_each(|(first, again)| assert_eq!(first, again));
    assert!(first.windows(2).all(|pair| pair[0].1 != pair[1].1));
}

/// A real lock that is held across a switch would hang the simulator, and a real clock or thread
/// would make it differ from run to run.
#[test]
fn the_store_waits_only_through_its_scheduler() {
    const UNSCHEDULED: [&str; 5] =
        ["parking_lot", "crossbeam", "std::thread", "time::Instant", "Duration, Instant}"];
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut paths = ["catalog", "store", "tier"].map(|folder| source.join(folder)).to_vec();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let text = std::fs::read_to_string(&path).unwrap();
        let found = UNSCHEDULED.iter().find(|name| text.contains(**name));
        assert_eq!(found, None, "{}: use crate::sync", path.display());
    }
}
