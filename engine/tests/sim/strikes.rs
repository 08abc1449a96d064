//! Faults that come at any step of any thread: to a process, to a host, or to bytes at rest.

use std::cell::Cell;

use crate::drive::PAGE;
use crate::plan::{Fault, STRIKES};
use crate::scheduler::{self, MS, OUTSIDE, SECOND, Thread, now_ns, thread};
use crate::world::{self, World};

/// Longer than any deadline, so that a call which waits a spell out is caught.
const AGES_NS: u64 = 5000 * SECOND;
/// How long the engine may take to see that a hang is over.
const RECOVERY_NS: u64 = 100 * MS;

thread_local! {
    static STEPS_LEFT: Cell<u64> = const { Cell::new(0) };
}

/// Sets the time of the next strike.
pub fn arm(world: &mut World) {
    STEPS_LEFT.set(world.random.u64(..world.plan.most_steps_between_strikes));
}

/// Brings the next strike nearer. Steps that change a file weigh more, to be struck more often.
pub fn approach(steps: u64) {
    if let Some(left) = STEPS_LEFT.get().checked_sub(steps) {
        return STEPS_LEFT.set(left);
    }
    world::with(|world| {
        arm(world);
        let on: Vec<_> =
            STRIKES.iter().copied().filter(|it| world.plan.faults.contains(it)).collect();
        world.random.choice(on).inspect(|&fault| world.strike(fault));
    });
    scheduler::give_way();
}

impl World {
    pub fn strike(&mut self, fault: Fault) {
        if self.is_calm || self.spells.contains(&fault) {
            return;
        }
        let (process, host) = (thread().process, self.process().host);
        let drive = self.random.usize(..self.plan.drives);
        self.fired(fault);
        match fault {
            Fault::Kill => self.kill(process),
            Fault::PowerLoss => self.cut_power(host),
            Fault::ClockJump => {
                let bits = self.random.u32(8..36);
                self.host().clock_ahead_ms = self.random.i64(-1 << bits..1 << bits);
            }
            Fault::Stop => self.spell(fault, move |world, is_on| {
                let stopped = &mut world.processes[process];
                stopped.stopped_until_ns =
                    Some(if is_on { u64::MAX } else { now_ns() + RECOVERY_NS });
                scheduler::freeze(process, is_on || stopped.is_dead);
            }),
            Fault::HungDisk => self.spell(fault, move |world, is_on| {
                let host = &mut world.hosts[host];
                (host.drives[drive].is_hung, host.has_failed) = (is_on, true);
                host.blind_until_ns = Some(if is_on { u64::MAX } else { now_ns() + RECOVERY_NS });
            }),
            Fault::FullDisk => self.spell(fault, move |world, is_on| {
                let (host, left_bytes) = (&mut world.hosts[host], world.random.u64(..3) * PAGE);
                let taken_bytes = host.drives[drive].free_bytes().saturating_sub(left_bytes);
                let taken_bytes = if is_on { taken_bytes } else { 0 };
                host.drives[drive].capacity_bytes = world.plan.file_system_bytes - taken_bytes;
                host.has_failed = true;
                // With no budget, the store gives way to whoever fills the disk.
                host.model.is_roomy &= world.plan.disk_bytes.is_some();
            }),
            Fault::ReadOnlyDisk => self.spell(fault, move |world, is_on| {
                let host = &mut world.hosts[host];
                (host.drives[drive].is_read_only, host.has_failed) = (is_on, true);
            }),
            Fault::RemoteOutage => self.spell(fault, |world, is_on| {
                (world.bucket.is_down, world.bucket.has_failed) = (is_on, true);
            }),
            _ => self.damage(fault, host, drive),
        }
    }

    /// Turns a fault on, and off again after some time or some calls.
    fn spell(&mut self, fault: Fault, switch: impl Fn(&mut World, bool) + 'static) {
        switch(self, true);
        self.spells.push(fault);
        let lasts_ns = [3 * MS, 300 * MS, 12 * SECOND, AGES_NS][self.random.usize(..4)];
        let (until_ns, calls) = (now_ns() + lasts_ns, self.calls_ended + self.random.usize(3..14));
        scheduler::spawn(Thread { process: OUTSIDE, role: "fault" }, move || {
            let is_over = || world::with(|world| world.is_calm || world.calls_ended >= calls);
            scheduler::wait_until(until_ns, is_over);
            scheduler::stir();
            world::with(|world| {
                world.note("END OF", &format!("{fault:?}"), &[]);
                world.spells.retain(|&other| other != fault);
                switch(world, false);
            });
        });
    }

    /// Its threads never run again, and the kernel takes back its locks and its shared memory.
    pub fn kill(&mut self, process: usize) {
        self.processes[process].is_dead = true;
        scheduler::freeze(process, true);
        let host = &mut self.hosts[self.processes[process].host];
        host.drives.iter_mut().for_each(|drive| drive.unlock(process));
        host.pools.iter_mut().for_each(|pool| pool.users.retain(|&user| user != process));
    }

    pub fn cut_power(&mut self, host: usize) {
        for process in OUTSIDE + 1..self.processes.len() {
            if self.processes[process].host == host {
                self.kill(process);
            }
        }
        self.hosts[host].drives.iter_mut().for_each(|drive| drive.lose_power(&mut self.random));
    }

    fn damage(&mut self, fault: Fault, host: usize, at: usize) {
        let (host, random) = (&mut self.hosts[host], &mut self.random);
        let drive = &mut host.drives[at];
        let suffix = ["-data", "-data", "-index", ""][random.usize(..4)];
        let Some(inode) = random.choice(drive.files(suffix).collect::<Vec<_>>()) else { return };
        let file = &mut drive.inodes[inode];
        let page = random.choice(file.offsets().collect::<Vec<_>>());
        // A power cut may leave a page past the end.
        let Some(page) = page.filter(|&page| page < file.bytes) else { return };
        let start = random.u64(page..file.bytes.min(page + PAGE));
        let range = match fault {
            Fault::FlippedBit => start..start + 1,
            Fault::ZeroedRange => start..file.bytes.min(start + random.u64(1..600)),
            Fault::BadSector => page..page + PAGE,
            _ => [0, start][random.usize(..2)]..1 << 31,
        };
        host.model.wound(&self.values, at, file, range.clone());
        let (name, bit) = (file.name.clone(), 1 << random.u8(..8));
        match fault {
            Fault::FlippedBit => file.rot(range.clone(), |byte| *byte ^= bit),
            Fault::ZeroedRange => file.rot(range.clone(), |byte| *byte = 0),
            Fault::BadSector => file.bad_pages.push(page),
            _ if range.start == 0 => drive.link(&name, None),
            _ => file.resize(start),
        }
        if fault == Fault::CutOrDeletedFile {
            host.has_failed = true;
            name.ends_with("-index").then(|| host.model.lose_the_log());
        }
        self.note("damage", &name, &[at as u64, range.start, range.end]);
    }
}
