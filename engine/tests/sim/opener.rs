//! One process's store, with each call checked against the model and against its deadline.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rewarm::codec::FRAME_BYTES;
use rewarm::{Blocks, Dtype, Environment, Namespace, Settings, Span, Stats, Store, Transfer};

use crate::machine::{self, Machine};
use crate::model::Model;
use crate::plan::{Fault, Plan, READ_PATIENCE, WRITE_PATIENCE};
use crate::scheduler::{self, MS, SECOND, now_ns, step};
use crate::values::{NAMESPACES, VARIANTS, Values};
use crate::world::{self, World};

/// What a buffer is filled with once its transfer has ended.
pub const RETIRED: u8 = 0xEE;
/// For a call that returns at once: a quarter of a second a hung drive, and a starved thread.
pub const PROMPT_NS: u64 = 1500 * MS;
pub const READ_NS: u64 = 30 * SECOND;
pub const WRITE_NS: u64 = 400 * SECOND;

/// How a transfer is started and ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Waits,
    Polls,
    Cancels,
}

pub struct Opener {
    pub store: Store,
    pub namespaces: [Namespace; 2],
    pub plan: Rc<Plan>,
    pub values: Rc<Values>,
    /// Whether it may have passed a drive over, and so cannot find all that is owed.
    is_partial: bool,
    /// Puts that have ended since the last flush: a chain, a part of it, and when each began.
    unflushed: RefCell<Vec<(usize, Range<usize>, u64)>>,
    flush_failed_at: Cell<u64>,
    /// Whether a put was cancelled or has failed, which may still write at any time.
    has_stray_put: Cell<bool>,
}

impl World {
    fn was_stopped_since(&mut self, start_ns: u64) -> bool {
        self.process().stopped_until_ns >= Some(start_ns)
    }

    fn could_read_since(&mut self, start_ns: u64) -> bool {
        self.host().blind_until_ns < Some(start_ns) && !self.was_stopped_since(start_ns)
    }

    /// Whether anything has happened that a write may report.
    fn excuses_errors(&mut self) -> bool {
        let is_remote_unwell = self.bucket.has_failed || self.bucket.has_lied;
        self.host().has_failed || self.was_stopped_since(0) || is_remote_unwell
    }
}

/// Makes a call that must return within `limit_ns`, unless its own process is stopped.
pub fn timed<T>(what: &str, limit_ns: u64, call: impl FnOnce() -> T) -> T {
    let start_ns = now_ns();
    scheduler::stir();
    world::with(|world| world.note("BEGIN", what, &[]));
    let outcome = call();
    scheduler::stir();
    world::with(|world| {
        world.note("END", what, &[]);
        let is_in_time = now_ns() - start_ns <= limit_ns || world.was_stopped_since(start_ns);
        world.require(is_in_time, || format!("{what} took {} ms", (now_ns() - start_ns) / MS));
    });
    outcome
}

/// Checks that a call has failed only if a fault, or a disk that is too small, can explain it.
pub fn excused<T>(what: &str, outcome: rewarm::Result<T>) -> Option<T> {
    let check = |error: &rewarm::Error| {
        let text = error.to_string();
        world::with(|world| {
            world.note("ERROR", &text, &[]);
            world.count("calls that failed", 1);
            let is_crowded =
                text.contains("left DRAM") || (text.contains("80%") && !world.plan.is_roomy);
            let is_excused = world.excuses_errors() || is_crowded;
            world.require(is_excused, || format!("{what} failed for no reason: {text}"));
        });
    };
    outcome.inspect_err(check).ok()
}

impl Opener {
    pub fn open() -> Option<Self> {
        let (plan, values) = world::with(|world| (world.plan.clone(), world.values.clone()));
        let settings = Settings {
            dirs: (0..plan.drives).map(machine::path).collect(),
            hbm: Some(0),
            dram: Some(plan.dram_bytes),
            disk: plan.disk_bytes,
            remote: plan.has_remote.then(|| "file:///simulated".into()),
            max_age: plan.max_age,
            daily_writes: plan.daily_writes,
        };
        let (read_patience, write_patience) = (READ_PATIENCE, WRITE_PATIENCE);
        let environment = Environment { system: Arc::new(Machine), read_patience, write_patience };
        let is_marked = |drive: &crate::drive::Drive| drive.files("-format").count() > 0;
        let existed = world::with(|world| world.host().drives.iter().any(is_marked));
        let start_ns = now_ns();
        let opened = timed("open", WRITE_NS, || Store::open_on(&settings, environment));
        let could_read = world::with(|world| {
            let could_read = world.could_read_since(start_ns);
            world.count("opens", 1);
            world.require(opened.is_ok() || !(existed && could_read), || {
                format!(
                    "a store that can be read does not open: {}",
                    opened.as_ref().err().unwrap()
                )
            });
            could_read
        });
        let store = excused("open", opened)?;
        let dtype = if plan.are_floats { Dtype::Bf16 } else { Dtype::Bytes };
        let namespaces = NAMESPACES
            .map(|name| timed("namespace", READ_NS, || store.namespace(name, dtype).unwrap()));
        let is_partial = !could_read || store.dirs().unwrap().len() < plan.drives;
        let (unflushed, flush_failed_at, has_stray_put) = Default::default();
        Some(Self {
            store,
            namespaces,
            plan,
            values,
            is_partial,
            unflushed,
            flush_failed_at,
            has_stray_put,
        })
    }

    /// Runs a put or a get of `part` of a chain. `None` if it was cancelled.
    fn transfer(
        &self,
        is_put: bool,
        (chain, part): (usize, Range<usize>),
        buffers: &mut [Vec<u8>],
        manner: Manner,
    ) -> Option<rewarm::Result<Vec<bool>>> {
        let chain = &self.values.chains[chain];
        let (namespace, keys) =
            (&self.namespaces[chain.namespace], self.values.keys(&chain.blocks));
        let mut blocks = Blocks::new();
        for buffer in buffers {
            blocks.push([Span::of_mut(buffer)]);
        }
        let (after, keys, waits) =
            (&keys[..part.start], &keys[part.clone()], manner == Manner::Waits);
        let numbers: Vec<_> = chain.blocks[part].iter().map(|&block| block as u64).collect();
        let (what, limit_ns) = if is_put { ("put", WRITE_NS) } else { ("get", READ_NS) };
        world::with(|world| world.note(what, "of", &numbers));
        // SAFETY: the buffers outlive the transfer, which ends or is dropped below.
        let begin = || unsafe {
            if is_put {
                namespace.begin_put(after, keys, blocks, waits)
            } else {
                namespace.begin_get(after, keys, blocks, waits)
            }
        };
        let transfer: Transfer = match timed(what, if waits { limit_ns } else { PROMPT_NS }, begin)
        {
            Ok(transfer) => transfer,
            Err(error) => return Some(Err(error)),
        };
        if manner == Manner::Cancels {
            (0..world::with(|world| world.random.u8(..6))).for_each(|_| scheduler::give_way());
            timed("cancel", PROMPT_NS, || drop(transfer));
            return None;
        }
        Some(timed("wait", limit_ns, || transfer.wait()))
    }

    pub fn put(&self, chain: usize, part: Range<usize>, manner: Manner) {
        let blocks = &self.values.chains[chain].blocks[part.clone()];
        let mut buffers: Vec<_> = world::with(|world| {
            let variant = world.random.usize(..VARIANTS);
            blocks.iter().for_each(|&block| world.offered[block][variant] = true);
            blocks
                .iter()
                .map(|&block| self.values.blocks[block].variants[variant].clone())
                .collect()
        });
        let since = step();
        let outcome = self.transfer(true, (chain, part.clone()), &mut buffers, manner);
        retire(buffers);
        if let Some(accepted) = outcome.and_then(|outcome| excused("put", outcome)) {
            let count = accepted.iter().take_while(|&&accepted| accepted).count();
            self.unflushed.borrow_mut().push((chain, part.start..part.start + count, since));
        } else {
            self.has_stray_put.set(true);
        }
    }

    /// Returns which blocks hit.
    pub fn get(&self, chain: usize, part: Range<usize>, manner: Manner) -> Vec<bool> {
        let blocks = &self.values.chains[chain].blocks[part.clone()];
        let mut buffers: Vec<_> =
            blocks.iter().map(|&block| vec![0; self.values.bytes(block)]).collect();
        let owed: Vec<_> = world::with(|world| {
            blocks.iter().map(|&it| world.host().model.owed_since(it)).collect()
        });
        let start_ns = now_ns();
        let outcome = self.transfer(false, (chain, part), &mut buffers, manner);
        let hits = world::with(|world| {
            let refusal = |error: &_| world.require(false, || format!("a get failed: {error}"));
            let hits = outcome.and_then(|it| it.inspect_err(refusal).ok()).unwrap_or_default();
            // A get that may not wait gives way to a snapshot.
            let must_find =
                !self.is_partial && manner == Manner::Waits && world.could_read_since(start_ns);
            for (at, (&hit, &block)) in hits.iter().zip(blocks).enumerate() {
                world.note("got", "", &[block as u64, hit.into()]);
                let variants = self.values.blocks[block].variants.iter().zip(world.offered[block]);
                let is_exact =
                    variants.into_iter().any(|(it, was_put)| was_put && *it == buffers[at]);
                world.require(!hit || is_exact, || format!("block {block:#x} has wrong bytes"));
                let is_owed = must_find
                    && owed[at].is_some_and(|since| world.host().model.still_owes(block, since));
                world.require(hit || !is_owed, || {
                    format!("block {block:#x} was flushed, and is lost")
                });
                world.count("hits compared", hit.into());
                let is_long = buffers[at].len() > FRAME_BYTES;
                world.count("hits of several frames", (hit && is_long).into());
                world.count("hits that were owed", is_owed.into());
            }
            hits
        });
        retire(buffers);
        hits
    }

    /// Runs `flush` or `close`. A failure reports the loss of any put so far.
    pub fn flush_by(&self, what: &str, flush: impl FnOnce(&Store) -> rewarm::Result<()>) -> bool {
        let (mut puts, began_at) = (self.unflushed.take(), step());
        if excused(what, timed(what, WRITE_NS, || flush(&self.store))).is_none() {
            self.flush_failed_at.set(step());
            return false;
        }
        puts.retain(|put| put.2 > self.flush_failed_at.get() && self.plan.keeps_puts());
        let mut blocks = Vec::new();
        for (chain, part, since) in puts.iter().cloned() {
            blocks
                .extend(self.values.chains[chain].blocks[part].iter().map(|&block| (block, since)));
        }
        let is_alone =
            self.plan.callers_per_opener == 1 && !self.plan.has_remote && !self.has_stray_put.get();
        world::with(|world| {
            // A full drive may have refused what only the drive that it cannot see lists.
            blocks.retain(|_| !self.is_partial || world.host().model.is_roomy);
            let (host, own_until) = (world.host(), if is_alone { step() } else { began_at });
            host.model.flushed(&self.values, &host.drives, &blocks, own_until);
            let is_exposed =
                !blocks.is_empty() && Model::is_exposed(&self.values, &host.drives, &blocks);
            let from_the_start = puts.iter().filter(|put| put.1.start == 0 && what == "flush");
            world.bucket.owed.extend(from_the_start.map(|(chain, part, _)| (*chain, part.end)));
            world.count("flushes", 1);
            if world.plan.faults.contains(&Fault::PowerLoss)
                && (is_exposed || world.random.u8(..20) == 0)
            {
                world.strike(Fault::PowerLoss);
            }
        });
        scheduler::give_way();
        true
    }

    /// Adds this process's counters to the run's.
    pub fn tally(&self) {
        let Stats { dram, disk, remote, stalls, .. } =
            timed("stats", PROMPT_NS, || self.store.stats().unwrap());
        let remote = remote.unwrap_or_default().traffic;
        let counts = [
            ("dram hits", dram.hits),
            ("dram evictions", dram.evictions),
            ("disk hits", disk.hits),
            ("disk evictions", disk.evictions),
            ("disk blocks found damaged", disk.damaged),
            ("remote hits", remote.hits),
            ("remote objects found damaged", remote.damaged),
            ("transfers cut off", stalls),
        ];
        world::with(|world| counts.into_iter().for_each(|(what, times)| world.count(what, times)));
    }
}

/// Overwrites buffers, which shows a put that reads one late, and keeps them for a late write to show.
fn retire(mut buffers: Vec<Vec<u8>>) {
    buffers.iter_mut().for_each(|buffer| buffer.fill(RETIRED));
    world::with(|world| world.retired.extend(buffers));
}
