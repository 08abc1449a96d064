//! What the processes of one host tell each other about one model: a file of slots, and locks on it.
//!
//! A slot holds 32 bytes and a check of them. There are two for the remote copy, one
//! for each file that has passed its SHA-256, and one for each piece's hash. Those that follow hold the
//! count of each batch's [`Turn`]. All of it only saves
//! work, so a lost slot or a refused lock costs time alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use blake3::{Hash, OUT_LEN};
use parking_lot::Mutex;

use super::turn::Turn;
use crate::io::{Access, Directory, File};
use crate::record::identity::Tag;
use crate::tier::names::NOTES;

const SLOT_BYTES: usize = OUT_LEN + 8;
/// Each load locks a byte of its own from here on. The bytes before stand for batches.
const FIRST_SEAT: u64 = 1 << 40;
const SEATS: u64 = 1024;

#[derive(Clone, Copy)]
pub enum Slot {
    RemoteIsWrong,
    /// The tiers may hold pieces of the remote copy, which no SHA-256 has covered yet.
    RemoteWasRead,
    Verified {
        file: usize,
    },
    Piece(usize),
}

pub struct Notes {
    directory: Arc<dyn Directory>,
    name: String,
    file: Option<Arc<dyn File>>,
    /// Names the model's version, so that no other's slots pass their checks.
    version: Hash,
    files: usize,
    pieces: usize,
    /// The slots that the disk refused, by offset.
    unwritten: Mutex<BTreeMap<u64, Hash>>,
}

/// Tells other loads of one, until it is dropped or its process dies.
pub struct Seat(Option<Arc<dyn File>>);

impl Seat {
    /// Whether another load of the model is under way.
    pub fn has_company(&self) -> bool {
        self.0.as_ref().is_some_and(|file| file.is_locked_from(FIRST_SEAT).unwrap_or(false))
    }
}

impl Notes {
    /// The notes on a `version` that has this many `files` and `pieces`.
    pub fn open(
        directory: Arc<dyn Directory>,
        tag: Tag,
        version: Hash,
        (files, pieces): (usize, usize),
    ) -> Self {
        let name = NOTES.name(tag);
        let open = || directory.open(&name, Access::Bytes);
        let file = open()
            .or_else(|_| directory.publish_once(&name, &mut |_| Ok(())).and_then(|()| open()))
            .inspect_err(|cause| {
                let path = directory.path().display();
                tracing::warn!("cannot share a load through {path}: {cause}");
            });
        Self {
            directory,
            name,
            file: file.ok(),
            version,
            files,
            pieces,
            unwritten: Mutex::default(),
        }
    }

    fn offset(&self, slot: Slot) -> u64 {
        let index = match slot {
            Slot::RemoteIsWrong => 0,
            Slot::RemoteWasRead => 1,
            Slot::Verified { file } => 2 + file,
            Slot::Piece(piece) => 2 + self.files + piece,
        };
        (index * SLOT_BYTES) as u64
    }

    fn seal(&self, offset: u64, hash: Hash) -> [u8; SLOT_BYTES] {
        let mut slot = [0; SLOT_BYTES];
        slot[..OUT_LEN].copy_from_slice(hash.as_bytes());
        slot[OUT_LEN..].copy_from_slice(&offset.to_le_bytes());
        let check = blake3::keyed_hash(self.version.as_bytes(), &slot);
        slot[OUT_LEN..].copy_from_slice(&check.as_bytes()[..SLOT_BYTES - OUT_LEN]);
        slot
    }

    pub fn get(&self, slot: Slot) -> Option<Hash> {
        self.get_from(slot, 1)[0]
    }

    /// The `count` slots from `first` on, in one read.
    pub fn get_from(&self, first: Slot, count: usize) -> Vec<Option<Hash>> {
        let (mut stored, start) = (vec![0; count * SLOT_BYTES], self.offset(first));
        let _ = self.file.as_ref().map(|file| file.read_at(&mut stored, start));
        let unwritten = self
            .unwritten
            .lock()
            .range(start..)
            .take(count)
            .map(|(&at, &hash)| (at, hash))
            .collect::<BTreeMap<_, _>>();
        let hash = |(offset, stored): (u64, &[u8; SLOT_BYTES])| {
            let hash = Hash::from_bytes(*stored.first_chunk()?);
            let is_sound = || *stored != [0; SLOT_BYTES] && self.seal(offset, hash) == *stored;
            unwritten.get(&offset).copied().or_else(|| is_sound().then_some(hash))
        };
        (start..).step_by(SLOT_BYTES).zip(stored.as_chunks().0).map(hash).collect()
    }

    /// Fills the slots from `first` on, in one write.
    pub fn set_from(&self, first: Slot, hashes: &[Hash]) {
        let start = self.offset(first);
        let placed = (start..).step_by(SLOT_BYTES).zip(hashes.iter().copied());
        let sealed: Vec<_> = placed.clone().flat_map(|(at, hash)| self.seal(at, hash)).collect();
        let written = self.file.as_ref().and_then(|file| file.write_at(&sealed, start).ok());
        if written != Some(sealed.len()) {
            self.unwritten.lock().extend(placed);
        }
    }

    pub fn mark(&self, slot: Slot) {
        self.set_from(slot, &[self.version]);
    }

    /// Forgets what is known of the files and their pieces, but not of the remote copy.
    pub fn clear(&self) {
        let kept_bytes = self.offset(Slot::Verified { file: 0 });
        self.unwritten.lock().split_off(&kept_bytes);
        let _ = self.file.as_ref().map(|file| file.resize(kept_bytes));
    }

    /// Waits until no other load is fetching `batch`, and keeps them from it.
    pub fn turn(&self, batch: usize, is_wanted: impl Fn() -> bool) -> Option<Turn> {
        let offset = self.offset(Slot::Piece(self.pieces + batch));
        Turn::take(self.reopen()?, batch as u64, offset, is_wanted)
    }

    /// Tells other loads that one has begun.
    pub fn attend(&self) -> Seat {
        Seat(self.reopen().inspect(|file| {
            // The first free seat ends the search, and so does a file system with no locks.
            (FIRST_SEAT..FIRST_SEAT + SEATS).find(|&seat| file.try_lock_byte(seat).unwrap_or(true));
        }))
    }

    /// A lock belongs to one opening of the file, and ends with it.
    fn reopen(&self) -> Option<Arc<dyn File>> {
        self.directory.open(&self.name, Access::Bytes).ok()
    }
}
