//! A drive's log, as an opener replays it, evicts by it, and replaces it with a snapshot.
//!
//! The checksum of each event is made right, unless its first byte is 0.

use std::sync::Arc;

use crate::catalog::{Claim, EVENT_BYTES, Entry, Event, Purge};
use crate::io::{Os, System};
use crate::policy::{Usage, Wear};
use crate::record::identity::NamespaceId;
use crate::tier::Tier;
use crate::tier::disk::{Volume, merge};
use crate::tier::names::INDEX;

const GENERATION: u64 = 1;
const BUDGET_BYTES: u64 = 64 << 10;

pub fn seeds() -> Vec<Vec<u8>> {
    let (namespace, address, born_ms) = (NamespaceId::of("model"), 7 << 32, 1_800_000_000_000);
    let entry = |at: u8| {
        let (id, usage) = (namespace.id(&[at]), Usage::new(1, at.into()));
        Entry { id, address: address + u64::from(at) * 20_032, born_ms, bytes: 20_032, usage }
    };
    let events = [
        Event::Base { events: 2, digest: 0 },
        Event::Budget { bytes: Some(1 << 30) },
        Event::Wear(Wear { bytes: 1 << 20, at_ms: born_ms }),
        Event::Claim(Claim { token: 5, address, bytes: 81_920, born_ms }),
        Event::Put { entry: entry(0), token: 5 },
        Event::Put { entry: entry(1), token: 5 },
        Event::Put { entry: entry(2), token: 5 },
        Event::Put { entry: entry(3), token: 5 },
        Event::Touch { id: entry(0).id, usage: Usage { is_demand: true, ..Usage::new(2, 0) } },
        entry(1).dropped(),
        Event::Claim(Claim { token: 6, address: 9 << 32, bytes: 4096, born_ms }),
        Event::Release { token: 6 },
        Event::Purge(Purge { tag: Some(namespace.tag()), at_ms: born_ms }),
        Event::Seal,
    ];
    let log = |count| events[..count].iter().flat_map(|event| event.encode(GENERATION)).collect();
    [4, 8, events.len() - 1, events.len()].map(log).into()
}

fn contents(volume: &Volume) -> Vec<Entry> {
    let mut entries = volume.ledger().view().entries().to_vec();
    entries.sort_by_key(|entry| entry.address);
    entries
}

pub fn check(input: &[u8]) -> bool {
    let mut log = input.to_vec();
    for event in log.chunks_exact_mut(EVENT_BYTES).filter(|event| event[0] != 0) {
        let crc = crc32fast::hash(&event[4..]) ^ GENERATION as u32;
        event[..4].copy_from_slice(&crc.to_le_bytes());
    }
    let decode = |bytes: &[u8]| Event::decode(bytes.first_chunk()?, GENERATION);
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(INDEX.name(GENERATION)), &log).unwrap();
    let directory = Os.directory(dir.path(), false).unwrap();
    let open = || Volume::open(directory.clone(), Some(BUDGET_BYTES), Arc::new(Os)).unwrap();

    let volume = open();
    let entries = contents(&volume);
    assert!(entries.windows(2).all(|pair| pair[0].range().end <= pair[1].address));
    for (read, _) in merge(entries.into_iter().enumerate().collect(), usize::MAX) {
        assert!(read.end - read.start < 1 << 31, "a read is too long for the kernel");
    }
    assert!(volume.ledger().view().tick() < 1 << 63, "the ticks could run out");
    // A writer would wait a while for whoever sealed the log.
    if log.windows(EVENT_BYTES).all(|bytes| decode(bytes) != Some(Event::Seal)) {
        volume.collect().and_then(|()| volume.ledger().shorten()).unwrap();
        assert!(volume.used_bytes() <= BUDGET_BYTES);
        assert_eq!(contents(&open()), contents(&volume));
    }
    log.chunks(EVENT_BYTES).all(|bytes| decode(bytes).is_some())
}
