//! What one seed stands for: the hosts, their settings, the values, and the faults that are on.
//!
//! Each run has only some kinds of fault. With all at once, one would excuse the harm of another.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use rewarm::DailyWrites;
use rewarm::codec::FRAME_BYTES;

use crate::scheduler::Habits;

pub const KIB: u64 = 1 << 10;
pub const READ_PATIENCE: Duration = Duration::from_secs(2);
pub const WRITE_PATIENCE: Duration = Duration::from_secs(4);

/// Declares the kinds of fault, each in one list.
macro_rules! faults {
    ($($(#[$about:meta])* $list:ident = [$($fault:ident),*];)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault {
            $($($fault,)*)*
        }
        $($(#[$about])* pub const $list: &[Fault] = &[$(Fault::$fault),*];)*
    };
}

faults! {
    /// These come at any step of any thread.
    STRIKES = [
        Kill, PowerLoss, Stop, ClockJump, HungDisk, FullDisk, ReadOnlyDisk, FlippedBit,
        ZeroedRange, BadSector, CutOrDeletedFile, RemoteOutage
    ];
    /// These come with an operation.
    MISHAPS = [
        SlowIo, ShortIo, ReadError, WriteError, FailedWriteback, CorruptRead, TornWrite,
        LostWrite, MisdirectedWrite, RemoteError, RemoteStall, RemoteLie
    ];
}

use Fault::*;

const WEAK_SPOTS: [&str; 14] = [
    "append",
    "draft",
    "fstat",
    "link",
    "list",
    "lock",
    "open",
    "punch",
    "read",
    "remove",
    "resize",
    "sync",
    "sync names",
    "write",
];

#[derive(Clone, Debug)]
pub struct Plan {
    pub habits: Habits,
    pub faults: Vec<Fault>,
    /// How many operations pass between two mishaps of one kind, on average.
    pub mishap_one_in: u32,
    pub most_steps_between_strikes: u64,
    pub hosts: usize,
    pub drives: usize,
    /// The processes that run at once, over all hosts.
    pub openers: usize,
    pub callers_per_opener: usize,
    pub calls_per_opener: usize,
    /// Whether the disk holds all values, so that nothing may be refused or evicted.
    pub is_roomy: bool,
    pub disk_bytes: Option<u64>,
    pub file_system_bytes: u64,
    pub dram_bytes: u64,
    pub buffer_bytes: usize,
    pub has_remote: bool,
    pub max_age: Option<Duration>,
    pub daily_writes: Option<DailyWrites>,
    /// Whether callers never pause, so that their calls overlap.
    pub is_busy: bool,
    /// Whether callers move from chain to chain together, and so race for the same new keys.
    pub is_herd: bool,
    /// One call in this many is a `gc`, which replaces the logs.
    pub collect_one_in: u32,
    /// A kind of call to a drive, before which threads are often held up, and often struck.
    pub weak_spot: &'static str,
    pub purges: bool,
    pub punches_holes: bool,
    /// Whether the file system can say that a read would wait.
    pub reads_cached: bool,
    /// Whether processes have IPC namespaces of their own.
    pub are_apart: bool,
    pub chains: usize,
    pub chain_blocks: usize,
    pub value_bytes: RangeInclusive<usize>,
    pub are_floats: bool,
}

impl Plan {
    /// Whether a put that was flushed must be on disk.
    pub fn keeps_puts(&self) -> bool {
        self.max_age.is_none() && self.daily_writes.is_none()
    }

    pub fn new(random: &mut Rng) -> Self {
        fn pick<T: Copy>(random: &mut Rng, options: &[T]) -> T {
            options[random.usize(..options.len())]
        }
        let mut one_in = |count| random.u32(..count) == 0;
        let (has_remote, is_roomy, has_large_values) = (one_in(4), one_in(2), one_in(20));
        let (purges, punches_holes, reads_cached) = (one_in(10), !one_in(6), !one_in(4));
        let (are_apart, are_floats, names_budget) = (one_in(6), one_in(2), !one_in(6));
        let rarity = pick(random, &[3, 8, 8, 20]);
        let odds = |fault| if matches!(fault, Kill | PowerLoss) { 2 } else { rarity };
        let is_on = |&fault: &Fault| {
            let is_remote = matches!(fault, RemoteOutage | RemoteError | RemoteStall | RemoteLie);
            if is_remote {
                has_remote && random.u32(..3) == 0
            } else {
                random.u32(..odds(fault)) == 0
            }
        };
        let mut faults: Vec<_> = STRIKES.iter().chain(MISHAPS).copied().filter(is_on).collect();
        // Few runs can afford values of several frames, so each damages some.
        faults.extend([CorruptRead, FlippedBit].into_iter().filter(|_| has_large_values));
        let (drives, scale) = (pick(random, &[1, 1, 2]), if has_large_values { 16 } else { 1 });
        let drive_bytes =
            scale * KIB * if is_roomy { 1536 } else { pick(random, &[16, 24, 48, 96]) };
        Self {
            habits: Habits {
                slice_steps: pick(random, &[10, 60, 60, 1000]),
                starve_one_in: pick(random, &[4, 30, 300, u32::MAX]),
                pool_threads: pick(random, &[1, 2, 2]),
            },
            faults,
            mishap_one_in: if has_large_values { 8 } else { pick(random, &[8, 30, 120]) },
            most_steps_between_strikes: pick(random, &[4000, 15_000, 40_000]),
            hosts: if has_remote { pick(random, &[1, 2]) } else { 1 },
            drives,
            openers: pick(random, &[2, 3, 3, 4]),
            callers_per_opener: pick(random, &[1, 1, 2]),
            calls_per_opener: random.usize(6..28),
            is_roomy,
            disk_bytes: names_budget.then_some(drive_bytes * drives as u64),
            file_system_bytes: if names_budget { 1 << 40 } else { 2 * drive_bytes },
            dram_bytes: scale * KIB * pick(random, &[0, 0, 0, 16, 16, 40, 256]),
            buffer_bytes: (scale * KIB) as usize * pick(random, &[24, 64, 512]),
            has_remote,
            max_age: (random.u32(..16) == 0).then(|| Duration::from_millis(random.u64(20..2000))),
            daily_writes: (random.u32(..30) == 0).then_some(DailyWrites::Bytes(200 * KIB)),
            is_busy: random.u8(..3) != 0,
            is_herd: random.bool(),
            collect_one_in: pick(random, &[4, 10, 50]),
            weak_spot: pick(random, &WEAK_SPOTS),
            purges,
            punches_holes,
            reads_cached,
            are_apart,
            chains: if has_large_values { 2 } else { random.usize(2..12) },
            chain_blocks: if has_large_values { 3 } else { random.usize(3..9) },
            value_bytes: if has_large_values {
                FRAME_BYTES + 1..=150_000
            } else {
                1..=pick(random, &[300, 3000, 6000])
            },
            are_floats,
        }
    }
}
