//! Downloads: merged ranges of packs, verified, delivered, and kept on this host.

use std::sync::Arc;
use std::time::Duration;

use super::deliver::{Batch, Memory};
use super::{Goal, Load};
use crate::catalog::Entry;
use crate::io::backend::Fault;
use crate::io::{Access, File};
use crate::record::Head;
use crate::store::engine::remote::RemoteAccess;
use crate::sync::{self, Instant};
use crate::tier::Run;
use crate::tier::disk::Found;
use crate::tier::remote::{Pack, pack_name};
use crate::tier::{TierKind, names};

/// One request covers the wanted records that start within this much of a pack.
const PIECE_BYTES: u64 = 8 << 20;
/// How long another process may take over a piece before we fetch it too.
const TURN_PATIENCE: Duration = Duration::from_secs(4);
/// How long a download waits for the disk before it is served without being kept there.
const KEEP_PATIENCE: Duration = Duration::from_secs(2);

struct Piece {
    pack: Arc<Pack>,
    number: u64,
    found: Vec<(usize, Entry)>,
}

impl Load {
    /// Looks for `indexes` on the remote, which is the source `source`.
    pub fn fetch(self: &Arc<Self>, remote: &RemoteAccess, source: usize, indexes: Vec<usize>) {
        let load = self.clone();
        remote.seekers.spawn(move || {
            match load.engine.working_remote().filter(|_| load.is_wanted()) {
                Some(remote) => load.plan(remote, source, indexes),
                None => load.seek(source + 1, indexes, false),
            }
        });
    }

    fn plan(self: &Arc<Self>, remote: &RemoteAccess, source: usize, indexes: Vec<usize>) {
        let (whole, own) = (self.chain.whole(), self.chain.ids().len());
        self.engine.discover(remote, whole, true);
        if self.engine.locate(&whole[..whole.len() - own]).contains(&None) {
            self.engine.discover_window(remote, whole, own, true);
        }
        let slots = remote.tier.slots(self.chain.ids(), self.engine.is_fresh());
        let (mut pieces, mut absent) = (Vec::<Piece>::new(), Vec::new());
        for index in indexes {
            let Some(slot) = &slots[index] else {
                absent.push(index);
                continue;
            };
            let entry = Entry { usage: self.chain.usage(index), ..*slot.entry() };
            let number = entry.address / PIECE_BYTES;
            let follows = |piece: &&mut Piece| {
                let last = piece.found[piece.found.len() - 1].1;
                piece.pack.check == slot.pack.check
                    && piece.number == number
                    && last.address < entry.address
            };
            match pieces.last_mut().filter(follows) {
                Some(piece) => piece.found.push((index, entry)),
                None => pieces.push(Piece {
                    pack: slot.pack.clone(),
                    number,
                    found: vec![(index, entry)],
                }),
            }
        }
        for piece in pieces {
            let load = self.clone();
            remote.fetchers.spawn(move || load.download(source, piece));
        }
        // Another process may have fetched them meanwhile, which made the walk end early.
        let absent = self.take_arrived(absent);
        self.seek(source + 1, absent, false);
    }

    /// Sends back to the local tiers those keys that have arrived there, and returns the others.
    fn take_arrived(self: &Arc<Self>, indexes: Vec<usize>) -> Vec<usize> {
        let ids: Vec<_> = indexes.iter().map(|&index| self.chain.ids()[index]).collect();
        let mut tiers = self.engine.locate(&ids).into_iter();
        let is_local = |tier: Option<TierKind>| tier.is_some_and(|tier| tier != TierKind::Remote);
        // Once a key, or a local copy that can be neither read nor removed would go round for ever.
        let arrived = |&index: &usize| {
            is_local(tiers.next().flatten()) && self.sought_twice.lock().insert(index)
        };
        let (arrived, others): (Vec<_>, _) = indexes.into_iter().partition(arrived);
        if !arrived.is_empty() {
            self.seek(0, arrived, false);
        }
        others
    }

    /// Waits until no other thread or process of this host is fetching `piece`. The turn is a
    /// lock on one byte of a file, so it ends when the file is dropped or its process dies.
    fn take_turn(&self, piece: &Piece) -> Option<Arc<dyn File>> {
        let first = self.engine.drives.first();
        if first.is_some_and(|drive| drive.volume.is_stuck(self.engine.read_patience)) {
            return None;
        }
        let marker = names::FORMAT.name(names::FORMAT_VERSION);
        let file = self.engine.directories[0].open(&marker, Access::Append).ok()?;
        let (byte, start) = ((piece.pack.first().bits() >> 2) + piece.number, Instant::now());
        while !file.try_lock_byte(byte).ok()? && start.elapsed() < TURN_PATIENCE {
            sync::sleep(Duration::from_millis(5));
        }
        Some(file)
    }

    fn download(self: &Arc<Self>, source: usize, mut piece: Piece) {
        let indexes =
            |found: &[(usize, Entry)]| found.iter().map(|&(index, _)| index).collect::<Vec<_>>();
        if !self.is_wanted() {
            return;
        }
        let turn = self.take_turn(&piece);
        let wanted = self.take_arrived(indexes(&piece.found));
        let mut rest = wanted.iter().peekable();
        piece.found.retain(|(index, _)| rest.next_if_eq(&index).is_some());
        let Some((run, found)) = self.read_piece(&piece) else {
            return self.seek(source + 1, wanted, false);
        };
        let mut sound = found.iter().map(|(index, _)| index).peekable();
        self.seek(
            source + 1,
            wanted.into_iter().filter(|index| sound.next_if_eq(&index).is_none()).collect(),
            false,
        );
        self.keep_on_host(&run, turn);
        self.deliver(Batch { source, found, memory: Memory::Run(run) });
    }

    /// The sound records of a piece, moved together, and which key each is.
    fn read_piece(&self, piece: &Piece) -> Option<(Arc<Run>, Found)> {
        let RemoteAccess { tier: remote, pace, .. } = self.engine.remote.as_ref()?;
        let start = piece.found.first()?.1.address;
        let bytes = (piece.found.last()?.1.range().end - start) as usize;
        let mut buffer = self.engine.buffer(bytes).ok()?;
        let read = || remote.link.read(&pack_name(piece.pack.first()), start, &mut buffer[..bytes]);
        let filled = match pace.during(remote, read) {
            Ok((filled, _)) => filled,
            Err(Fault::Absent | Fault::Denied(_)) => {
                remote.known.lock().forget(&piece.pack);
                return None;
            }
            Err(_) => return None,
        };
        let (mut sound, mut end) = (Vec::new(), 0);
        for &(index, entry) in &piece.found {
            let at = (entry.address - start) as usize;
            let record = buffer[..filled].get(at..at + entry.bytes as usize);
            if record.is_some_and(|record| Head::verified(record, entry.id).is_ok()) {
                if at != end {
                    buffer.copy_within(at..at + entry.bytes as usize, end);
                }
                sound.push((index, Entry { address: end as u64, ..entry }));
                end += entry.bytes as usize;
            }
        }
        if sound.len() < piece.found.len() {
            remote.link.counters.found_damaged(piece.found.len() - sound.len(), "remote");
            remote.known.lock().spoil(&piece.pack);
        }
        let entries = sound.iter().map(|&(_, entry)| entry).collect();
        (!sound.is_empty()).then(|| (Arc::new(Run::packed(buffer, entries)), sound))
    }

    /// Holds the turn until the other processes can see the run.
    fn keep_on_host(&self, run: &Arc<Run>, turn: Option<Arc<dyn File>>) {
        let engine = &self.engine;
        engine.erase_expired_among(&run.entries);
        let skips_dram = matches!(&self.goal, Goal::Fill(payload) if payload.route.skips_dram);
        let in_dram = engine
            .dram
            .as_ref()
            .filter(|_| !skips_dram)
            .map_or(0, |dram| dram.insert(&run.entries, &run.buffer));
        let turn = turn.filter(|_| in_dram < run.entries.len());
        // A download that is not kept is still on the remote, so no flush need hear of it.
        let receipt = Box::new(move |_| drop(turn));
        if !engine.drives.is_empty() {
            engine.send(run.clone(), KEEP_PATIENCE, Some(receipt));
        }
    }
}
