//! The changes that a tier's log records, and their 64-byte form.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Claim, Entry, Purge};
use crate::policy::{Usage, Wear};
use crate::record::MAX_VALUE_BYTES;
use crate::record::identity::Id;

pub const EVENT_BYTES: usize = size_of::<Stored>();

/// Beside the count of reuses, marks a use that was a demand.
const DEMAND: u8 = 1 << 7;
/// The most that one claim or entry covers: the largest value, and the run before it.
const MAX_RANGE_BYTES: u64 = MAX_VALUE_BYTES as u64 + (64 << 20);
const MAX_TICK: u64 = 1 << 62;

/// A change to a catalog. Applying one twice in a row is the same as applying it once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Starts a generation: the next `events` rebuild the catalog that had `digest`.
    Base { events: u64, digest: u64 },
    /// Reserves a free range for one writer. Void if any of it is taken.
    Claim(Claim),
    /// Frees a claim's range.
    Release { token: u64 },
    /// Releases the claim `token`, and adds an entry. Void if its id or its range is taken.
    Put { entry: Entry, token: u64 },
    /// Counts a use. The policy learns from some uses of absent values too.
    Touch { id: Id, usage: Usage },
    /// Removes an entry, if it is still at `address`.
    Drop { id: Id, address: u64 },
    /// Asks the openers to erase values from the tiers that the purging process cannot reach.
    Purge(Purge),
    /// The budget that was named last, for the commands that name none.
    Budget { bytes: Option<u64> },
    /// How much had been written when a snapshot was made. Each later claim adds to it.
    Wear(Wear),
    /// Ends a generation. What follows it is void.
    Seal,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    crc: U32,
    kind: u8,
    reuses: u8,
    depth: U16,
    id: Id,
    address: U64,
    bytes: U64,
    tick: U64,
    token: U64,
    born_ms: U64,
}

/// The generation is mixed in, so that no event is valid in another's place.
fn checksum(stored: &[u8], generation: u64) -> u32 {
    crc32fast::hash(&stored[4..]) ^ generation as u32
}

impl Stored {
    fn set_usage(&mut self, usage: Usage) {
        (self.tick, self.depth) = (usage.tick.into(), usage.depth.into());
        self.reuses = usage.reuses | if usage.is_demand { DEMAND } else { 0 };
    }
}

impl Event {
    /// The value that it concerns.
    pub fn id(&self) -> Option<Id> {
        match *self {
            Self::Put { entry: Entry { id, .. }, .. }
            | Self::Touch { id, .. }
            | Self::Drop { id, .. } => Some(id),
            _ => None,
        }
    }

    pub fn encode(self, generation: u64) -> [u8; EVENT_BYTES] {
        let mut out = Stored::new_zeroed();
        out.kind = match self {
            Self::Base { events, digest } => {
                (out.bytes, out.token) = (events.into(), digest.into());
                1
            }
            Self::Claim(claim) => {
                (out.address, out.bytes) = (claim.address.into(), claim.bytes.into());
                (out.token, out.born_ms) = (claim.token.into(), claim.born_ms.into());
                2
            }
            Self::Release { token } => {
                out.token = token.into();
                3
            }
            Self::Put { entry, token } => {
                (out.id, out.address) = (entry.id, entry.address.into());
                (out.bytes, out.token) = (u64::from(entry.bytes).into(), token.into());
                out.born_ms = entry.born_ms.into();
                out.set_usage(entry.usage);
                4
            }
            Self::Touch { id, usage } => {
                out.id = id;
                out.set_usage(usage);
                5
            }
            Self::Drop { id, address } => {
                (out.id, out.address) = (id, address.into());
                6
            }
            Self::Purge(purge) => {
                out.token = purge.tag.map_or(u64::MAX, u64::from).into();
                out.born_ms = purge.at_ms.into();
                7
            }
            Self::Budget { bytes } => {
                out.bytes = bytes.unwrap_or(0).into();
                8
            }
            Self::Seal => 9,
            Self::Wear(wear) => {
                (out.bytes, out.born_ms) = (wear.bytes.into(), wear.at_ms.into());
                10
            }
        };
        out.crc = checksum(out.as_bytes(), generation).into();
        zerocopy::transmute!(out)
    }

    /// `None` if the bytes are damaged, or past a limit.
    pub fn decode(bytes: &[u8; EVENT_BYTES], generation: u64) -> Option<Self> {
        let stored: Stored = zerocopy::transmute!(*bytes);
        if !(1..=10).contains(&stored.kind) || stored.crc != checksum(bytes, generation) {
            return None;
        }
        let (id, address, bytes) = (stored.id, stored.address.get(), stored.bytes.get());
        let (token, born_ms) = (stored.token.get(), stored.born_ms.get());
        let (reuses, is_demand) = (stored.reuses & !DEMAND, stored.reuses & DEMAND != 0);
        let usage = Usage { tick: stored.tick.get(), depth: stored.depth.get(), reuses, is_demand };
        let most_bytes = match stored.kind {
            1 => u32::MAX.into(),
            2 | 4 => MAX_RANGE_BYTES,
            _ => u64::MAX,
        };
        if bytes > most_bytes || usage.tick > MAX_TICK || address.checked_add(bytes).is_none() {
            return None;
        }
        Some(match stored.kind {
            1 => Self::Base { events: bytes, digest: token },
            2 => Self::Claim(Claim { token, address, bytes, born_ms }),
            3 => Self::Release { token },
            4 => {
                let entry = Entry { id, address, born_ms, bytes: bytes.try_into().ok()?, usage };
                Self::Put { entry, token }
            }
            5 => Self::Touch { id, usage },
            6 => Self::Drop { id, address },
            7 => Self::Purge(Purge { tag: token.try_into().ok(), at_ms: born_ms }),
            8 => Self::Budget { bytes: (bytes > 0).then_some(bytes) },
            9 => Self::Seal,
            _ => Self::Wear(Wear { bytes, at_ms: born_ms }),
        })
    }
}
