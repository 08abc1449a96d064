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

    fn seal(&self, slot: Slot, hash: &[u8; OUT_LEN]) -> Vec<u8> {
        let placed = [&hash[..], &self.offset(slot).to_le_bytes()].concat();
        let check = blake3::keyed_hash(self.version.as_bytes(), &placed);
        [hash, &check.as_bytes()[..SLOT_BYTES - OUT_LEN]].concat()
    }

    pub fn get(&self, slot: Slot) -> Option<Hash> {
        if let Some(&hash) = self.unwritten.lock().get(&self.offset(slot)) {
            return Some(hash);
        }
        let mut stored = [0; SLOT_BYTES];
        self.file.as_ref()?.read_at(&mut stored, self.offset(slot)).ok()?;
        let hash = stored.first_chunk()?;
        (self.seal(slot, hash) == stored).then(|| Hash::from_bytes(*hash))
    }

    pub fn set(&self, slot: Slot, hash: Hash) {
        let (sealed, offset) = (self.seal(slot, hash.as_bytes()), self.offset(slot));
        if self.file.as_ref().and_then(|file| file.write_at(&sealed, offset).ok())
            != Some(SLOT_BYTES)
        {
            self.unwritten.lock().insert(offset, hash);
        }
    }

    pub fn mark(&self, slot: Slot) {
        self.set(slot, self.version);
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
