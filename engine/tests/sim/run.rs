//! One run: processes make random calls under faults, the faults end, and the store is audited.

use std::cell::Cell;
use std::rc::Rc;

use rewarm::Store;

use crate::opener::{Manner, Opener, PROMPT_NS, READ_NS, RETIRED, WRITE_NS, excused, timed};
use crate::plan::{Fault, Plan};
use crate::scheduler::{self, MS, OUTSIDE, SECOND, Thread, thread};
use crate::strikes;
use crate::values::NAMESPACES;
use crate::world::{self, Counts, Process};

pub struct Report {
    pub plan: Rc<Plan>,
    pub failure: Option<String>,
    pub trace: u64,
    pub counts: Counts,
}

pub fn run(seed: u64, prints_trace: bool) -> Report {
    world::begin(seed, prints_trace);
    let plan = world::with(|world| world.plan.clone());
    let outcome = scheduler::run(seed, plan.habits, direct, world::has_failed);
    world::with(|world| {
        let mut counts: Counts =
            world.counts.iter().map(|(what, n)| (what.to_string(), *n)).collect();
        for fault in &world.faults {
            *counts.entry(format!("fault {fault:?}")).or_default() += 1;
        }
        Report { plan, failure: world::failure().or(outcome.err()), trace: world.trace, counts }
    })
}

fn direct() {
    let plan = world::with(|world| {
        strikes::arm(world);
        world.plan.clone()
    });
    let running = Rc::new(Cell::new(plan.openers));
    for host in (0..plan.hosts).cycle().take(plan.openers) {
        let (running, calls_left) = (running.clone(), Rc::new(Cell::new(plan.calls_per_opener)));
        scheduler::spawn(Thread { process: OUTSIDE, role: "init" }, move || {
            while take(&calls_left) {
                let calls_left = calls_left.clone();
                in_a_process(host, move || serve(&calls_left));
            }
            running.update(|running| running - 1);
        });
    }
    scheduler::wait(|| running.get() == 0);
    world::with(|world| world.is_calm = true);
    scheduler::wait(|| world::with(|world| world.spells.is_empty()));
    scheduler::sleep(SECOND);
    for host in 0..plan.hosts {
        world::with(|world| {
            if plan.faults.contains(&Fault::PowerLoss) {
                world.fired(Fault::PowerLoss);
                world.cut_power(host);
            }
        });
        in_a_process(host, audit);
    }
    if plan.has_remote {
        in_a_process(plan.hosts, audit_the_remote);
    }
    world::with(|world| {
        let is_untouched = world.retired.iter().all(|it| *it == vec![RETIRED; it.len()]);
        world.require(is_untouched, || "a buffer was written to after its transfer".into());
        world.is_over = true;
        (0..world.processes.len()).for_each(|process| scheduler::freeze(process, false));
    });
}

fn take(left: &Cell<usize>) -> bool {
    left.replace(left.get().saturating_sub(1)) > 0
}

/// Runs `main` in a new process, until it exits or is killed.
fn in_a_process(host: usize, main: impl FnOnce() + 'static) {
    let process = world::with(|world| {
        world.processes.push(Process { host, ..Process::default() });
        world.processes.len() - 1
    });
    let has_ended = Rc::new(Cell::new(false));
    let ended = has_ended.clone();
    scheduler::spawn(Thread { process, role: "caller" }, move || {
        main();
        ended.set(true);
    });
    scheduler::wait(|| has_ended.get() || world::with(|world| world.processes[process].is_dead));
    world::with(|world| world.kill(process));
}

fn serve(calls_left: &Rc<Cell<usize>>) {
    let Some(opener) = Opener::open().map(Rc::new) else {
        return world::with(|world| world.calls_ended += 1);
    };
    let (others, exits) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
    let call_on = |opener: &Opener, calls_left: &Cell<usize>, exits: &Cell<bool>, flushes| {
        while !exits.get() && take(calls_left) {
            call(opener, flushes);
            exits.set(exits.get() || world::with(|world| world.random.u8(..30) == 0));
        }
    };
    for _ in 1..opener.plan.callers_per_opener {
        let shared = (opener.clone(), calls_left.clone(), exits.clone(), others.clone());
        others.update(|others| others + 1);
        scheduler::spawn(thread(), move || {
            call_on(&shared.0, &shared.1, &shared.2, false);
            shared.3.update(|others| others - 1);
        });
    }
    call_on(&opener, calls_left, &exits, true);
    scheduler::wait(|| others.get() == 0);
    opener.tally();
    opener.flush_by("close", Store::close);
}

/// One random call. Only one thread of a process `flushes`, since the store cannot tell coroutines apart.
fn call(opener: &Opener, flushes: bool) {
    let Opener { store, plan, values, .. } = opener;
    let mut random = world::with(|world| world.random.fork());
    let herds_chain = world::with(|world| world.calls_ended / (2 * plan.openers) % plan.chains);
    let chain = if plan.is_herd { herds_chain } else { random.usize(..plan.chains) };
    let end = random.usize(1..=plan.chain_blocks);
    let part = if random.bool() { 0 } else { random.usize(..end) }..end;
    let manner = match random.u8(..10) {
        0 => Manner::Cancels,
        1..4 => Manner::Polls,
        _ => Manner::Waits,
    };
    let namespace = &opener.namespaces[values.chains[chain].namespace];
    let keys = values.keys(&values.chains[chain].blocks[..end]);
    match random.u8(..100) {
        _ if random.u32(..plan.collect_one_in) == 0 => {
            excused("gc", timed("gc", WRITE_NS, || store.gc(None)));
        }
        0..34 => opener.put(chain, part, manner),
        34..56 if flushes => _ = opener.flush_by("flush", Store::flush),
        34..78 => _ = opener.get(chain, part, manner),
        78..82 => _ = timed("locate", PROMPT_NS, || namespace.locate(&keys).unwrap()),
        82..85 => _ = timed("prefix", READ_NS, || namespace.prefix(&keys).unwrap()),
        85..88 => timed("touch", PROMPT_NS, || namespace.touch(&keys).unwrap()),
        88..91 => timed("prefetch", PROMPT_NS, || namespace.prefetch(&keys).unwrap()),
        91 => timed("warm", PROMPT_NS, || namespace.warm().unwrap()),
        92 => _ = excused("verify", timed("verify", WRITE_NS, || store.verify(|_| {}))),
        93 => _ = excused("ls", timed("ls", WRITE_NS, || store.namespaces())),
        94.. if plan.purges && flushes => purge(opener, values.chains[chain].namespace),
        _ => opener.put(chain, part, manner),
    }
    world::with(|world| world.calls_ended += 1);
    match random.u8(..100) {
        _ if plan.is_busy => {}
        0 => scheduler::sleep(6 * SECOND),
        1..8 => scheduler::sleep(300 * MS),
        8..40 => scheduler::sleep(random.u64(..3 * MS)),
        _ => {}
    }
}

fn purge(opener: &Opener, namespace: usize) {
    // Where only whole files can be freed, the other namespace's blocks go too.
    let is_hit =
        |chain: &&crate::values::Chain| chain.namespace == namespace || !opener.plan.punches_holes;
    let blocks =
        || opener.values.chains.iter().filter(is_hit).flat_map(|chain| chain.blocks.clone());
    world::with(|world| world.host().model.begin_purge(blocks()));
    let outcome = timed("purge", WRITE_NS, || opener.store.purge(Some(NAMESPACES[namespace])));
    let is_unknown = matches!(outcome, Err(rewarm::Error::Invalid(_)));
    // One that timed out may go on.
    if is_unknown || excused("purge", outcome).is_some() {
        world::with(|world| world.host().model.end_purge(blocks()));
    }
}

/// Finds all that is owed, and checks that the store works again and is within its budget.
fn audit() {
    world::with(|world| {
        world.host().has_failed = false;
        world.count("audits", 1);
    });
    let Some(opener) = Opener::open() else { return };
    let (plan, whole) = (opener.plan.clone(), 0..opener.plan.chain_blocks);
    for chain in 0..plan.chains {
        opener.get(chain, whole.clone(), Manner::Waits);
    }
    let chain = world::with(|world| world.random.usize(..plan.chains));
    opener.put(chain, whole.clone(), Manner::Waits);
    opener.flush_by("flush", Store::flush);
    opener.get(chain, whole, Manner::Waits);
    opener.tally();
    opener.flush_by("close", Store::close);
    world::with(|world| {
        let bytes: u64 =
            world.host().drives.iter().map(|drive| drive.allocated_bytes("-data")).sum();
        let is_within = !plan.punches_holes || plan.disk_bytes.is_none_or(|budget| bytes <= budget);
        world.require(is_within, || format!("{bytes} bytes of values are over the budget"));
    });
}

/// A new host must find on the remote the chains that were flushed, unless it has lied, or they
/// could leave their hosts before they were sent.
fn audit_the_remote() {
    let Some(opener) = Opener::open() else { return };
    let (plan, owed, is_sure) = world::with(|world| {
        let is_harmless = |fault: &Fault| {
            use Fault::*;
            matches!(
                fault,
                Kill | PowerLoss
                    | Stop
                    | SlowIo
                    | ShortIo
                    | RemoteOutage
                    | RemoteError
                    | RemoteStall
            )
        };
        (world.plan.clone(), world.bucket.owed.clone(), world.faults.iter().all(is_harmless))
    });
    for chain in 0..plan.chains {
        let hits = opener.get(chain, 0..plan.chain_blocks, Manner::Waits);
        let ends =
            owed.iter().filter(|it| it.0 == chain && is_sure && plan.is_roomy && !plan.purges);
        let end = ends.map(|it| it.1).max().unwrap_or(0);
        world::with(|world| {
            world.count("remote hits that were owed", end as u64);
            world.require(!hits[..end].contains(&false), || {
                format!(
                    "the remote lacks part of the first {end} blocks of chain {chain}: {hits:?}"
                )
            });
        });
    }
    opener.tally();
}
