//! One batch: from this host's tiers, else from the pushed copy, else from the source.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::atomic::Ordering;

use blake3::Hash;

use super::layout::{BATCH_BYTES, Batch, Key, key};
use super::load::{Aim, Shared, Traffic};
use super::model::{Opened, Purpose};
use super::notes::Slot;
use super::source::File;
use crate::device::Gpu;
use crate::io::{PAGE_BYTES, uncache};
use crate::{Blocks, Error, Namespace, Result, Span, TierKind, codec};

/// A batch, with the rest of its first and last pages.
pub const BUFFER_BYTES: usize = BATCH_BYTES + 2 * PAGE_BYTES;
/// How many bytes of a batch the page cache is asked about.
const SAMPLES: usize = 3;

/// A piece, and its destination if it has one.
#[derive(Clone, Copy)]
pub struct Want {
    pub piece: usize,
    pub to: Option<Span>,
}

pub struct Fetch<'a> {
    load: &'a Shared,
    model: &'a Opened,
    namespace: Namespace,
    index: usize,
    batch: &'a Batch,
    file: &'a File,
    /// A picture of the file, from the start of the batch's first page.
    buffer: &'a mut [u8],
    /// Whether another load of the model is under way on this host.
    has_company: bool,
    is_in_page_cache: OnceCell<bool>,
}

fn runs(wants: &[Want]) -> impl Iterator<Item = &[Want]> {
    wants.chunk_by(|left, right| left.piece + 1 == right.piece)
}

/// Whether `wants`, which are in order, have that piece.
fn has(wants: &[Want], want: &Want) -> bool {
    wants.binary_search_by_key(&want.piece, |it| it.piece).is_ok()
}

fn keys(wants: &[Want]) -> Vec<Key> {
    wants.iter().map(|want| key(want.piece)).collect()
}

impl<'a> Fetch<'a> {
    pub fn new(load: &'a Shared, index: usize, buffer: &'a mut [u8], has_company: bool) -> Self {
        let (model, batch) = (&*load.model, &load.model.layout.batches[index]);
        // Most models are loaded once, and a copy in DRAM would only slow that.
        let namespace = model.namespace.skipping_dram(load.aim != Aim::Lift && !has_company);
        // What this host holds has been checked, and what the remote holds has not.
        let namespace = namespace.reading_remote(false);
        let file = &model.files[batch.file];
        let is_in_page_cache = OnceCell::new();
        Self { load, model, namespace, index, batch, file, buffer, has_company, is_in_page_cache }
    }

    /// # Safety
    /// The destinations are writable, on the plan's device, and unused until this returns.
    pub unsafe fn run(mut self, wants: &[Want], verifies: bool) -> Result<Traffic> {
        let is_unhashed = |run| self.noted(run).contains(&None);
        let looks = verifies || self.load.plan.hashes && runs(wants).any(is_unhashed);
        // SAFETY: the caller vouches for the destinations.
        if !looks && let Some(traffic) = unsafe { self.deliver_directly(wants) }? {
            return Ok(traffic);
        }
        let traffic = self.stage(wants)?;
        if verifies {
            self.load.verify(self.index, &self.buffer[self.place(&self.batch.bytes)])?;
        }
        if let Some((ordinal, stream)) = self.load.plan.gpu {
            let staged = |want: &Want| Some((Span::of(self.staged(want)), want.to?.address));
            let copies: Vec<_> = wants.iter().filter_map(staged).collect();
            let gpu = Gpu::open(ordinal)?;
            // SAFETY: the sources are our buffer, and the caller vouches for the targets.
            return unsafe { gpu.upload_after(&gpu.fence(stream)?, &copies) }.map(|()| traffic);
        }
        for (from, to) in wants.iter().filter_map(|want| Some((self.staged(want), want.to?))) {
            // SAFETY: the caller vouches for the destinations.
            unsafe { codec::stream(from, to.address as *mut u8) };
            if self.is_read_in_place() {
                uncache(from);
            }
        }
        Ok(traffic)
    }

    /// Whether what is read from the source stays off the drives, being on one already.
    fn is_read_in_place(&self) -> bool {
        self.model.purpose == Purpose::Load && self.file.reader.is_near()
    }

    /// Whether the file in place is what names this version, and not a copy that may differ from it.
    fn is_its_own_source(&self) -> bool {
        self.is_read_in_place() && self.file.sha256.is_none()
    }

    /// Whether a read through the page cache is, or will serve, more than a read of the disk.
    fn shares_pages(&self) -> bool {
        // Not fixed bytes, which an earlier load's question may have brought in. A fast disk may
        // even answer one before the question has returned.
        let is_cached = |_| self.file.reader.is_in_memory(fastrand::u64(self.batch.bytes.clone()));
        let is_shared = self.has_company && self.load.aim != Aim::Lift;
        self.load.aim == Aim::ReadAhead
            || is_shared
            || *self.is_in_page_cache.get_or_init(|| (0..SAMPLES).all(is_cached))
    }

    /// The ways that need no buffer of ours. `None` if neither works.
    unsafe fn deliver_directly(&self, wants: &[Want]) -> Result<Option<Traffic>> {
        let (bytes, gpu) = (self.bytes(wants), self.load.plan.gpu);
        let delivers = wants.iter().all(|want| want.to.is_some());
        if self.absent(wants)?.is_empty() {
            if self.load.aim == Aim::Lift || delivers && self.has_company {
                self.lift(wants)?;
            }
            let to = |want: &Want| want.to.expect("every piece has a destination");
            // SAFETY: the caller vouches for the destinations.
            let hit = !delivers || unsafe { self.get(wants, to, gpu) }?.is_empty();
            return Ok(hit.then_some(Traffic { cache_bytes: bytes, ..Traffic::default() }));
        }
        if !(delivers && gpu.is_none() && self.is_its_own_source() && self.shares_pages()) {
            return Ok(None);
        }
        for (want, to) in wants.iter().filter_map(|want| Some((want, want.to?))) {
            // SAFETY: the caller vouches for the destinations.
            let out = unsafe { std::slice::from_raw_parts_mut(to.address as *mut u8, to.bytes) };
            self.file.reader.read(self.extent(&[*want]).start, out)?;
        }
        Ok(Some(Traffic { source_bytes: bytes, ..Traffic::default() }))
    }

    /// Moves pieces from disk to DRAM, where the host's other processes find them.
    fn lift(&self, wants: &[Want]) -> Result<()> {
        let (namespace, keys) = (&self.model.namespace, keys(wants));
        if self.model.has_dram && namespace.locate(&keys)?.contains(&Some(TierKind::Disk)) {
            let _turn = self.model.notes.turn(self.index, || self.load.is_wanted());
            namespace.lift(&keys)?;
        }
        Ok(())
    }

    /// Brings `wants` into the buffer, and leaves them in the tiers for the next process.
    fn stage(&mut self, wants: &[Want]) -> Result<Traffic> {
        let (load, notes) = (self.load, &self.model.notes);
        let keeps = (!self.is_read_in_place() || load.aim == Aim::Lift)
            && !load.cache_failed.load(Ordering::Relaxed);
        let may_fetch = keeps && !self.absent(wants)?.is_empty();
        let turn = may_fetch.then(|| notes.turn(self.index, || load.is_wanted()));
        let absent = self.absent(wants)?;
        let _turn = turn.filter(|_| !absent.is_empty());
        let is_held = |want: &&Want| !has(&absent, want);
        let held: Vec<_> = wants.iter().filter(is_held).copied().collect();
        let mut foreign = [self.get_staged(&held)?, absent].concat();
        foreign.sort_unstable_by_key(|want| want.piece);
        let asks_remote = !foreign.is_empty() && !self.is_read_in_place() && self.model.is_pushed();
        let missing = if asks_remote { self.get_pushed(&foreign)? } else { foreign.clone() };
        for run in runs(&missing) {
            let (extent, reader) = (self.extent(run), &self.file.reader);
            if !load.is_wanted() {
                return Err(Error::Closed);
            }
            // Whole pages would overwrite neighbours that came from the tiers.
            if missing.len() == wants.len() && reader.is_near() && !self.shares_pages() {
                let pages = self.place(&whole_pages(&extent));
                reader.read_pages(extent, &mut self.buffer[pages])?;
            } else {
                let place = self.place(&extent);
                reader.read_unless(&load.abandoned, extent.start, &mut self.buffer[place])?;
            }
        }
        self.hash(wants, if self.is_its_own_source() { &[] } else { &foreign })?;
        if keeps {
            // The rest of a file that is read in place was needed for its SHA-256 alone.
            let tensor = |want: &Want| &self.model.layout.pieces[want.piece].tensor;
            let is_kept = |want: &&Want| {
                !self.is_read_in_place() || load.plan.tensors.binary_search(tensor(want)).is_ok()
            };
            self.keep(&foreign.iter().filter(is_kept).copied().collect::<Vec<_>>())?;
        }
        let [all, foreign, missing] = [wants, &foreign, &missing].map(|part| self.bytes(part));
        Ok(Traffic {
            cache_bytes: all - foreign,
            remote_bytes: foreign - missing,
            source_bytes: missing,
        })
    }

    /// Notes the hashes that the digest lacks, and holds `foreign` pieces to those already noted.
    fn hash(&self, wants: &[Want], foreign: &[Want]) -> Result<()> {
        let is_due = |want: &&Want| self.load.plan.hashes || has(foreign, want);
        let due: Vec<_> = wants.iter().filter(is_due).copied().collect();
        for run in runs(&due) {
            let noted = self.noted(run);
            let hash = |(want, &noted): (&Want, &Option<Hash>)| match noted {
                Some(noted) if !has(foreign, want) => Some(noted),
                _ => Some(blake3::hash(self.staged(want))).filter(|&it| noted.unwrap_or(it) == it),
            };
            let Some(hashes) = run.iter().zip(&noted).map(hash).collect::<Option<Vec<_>>>() else {
                let why = "its bytes differ from those of an earlier read of this version";
                return Err(self.model.reject(self.batch.file, why));
            };
            if noted.contains(&None) {
                self.model.notes.set_from(Slot::Piece(run[0].piece), &hashes);
            }
        }
        Ok(())
    }

    fn noted(&self, run: &[Want]) -> Vec<Option<Hash>> {
        self.model.notes.get_from(Slot::Piece(run[0].piece), run.len())
    }

    /// Puts staged pieces in the tiers. Only a pull fails with them.
    fn keep(&self, wants: &[Want]) -> Result<()> {
        let layout = &self.model.layout;
        let dtype = |want: &Want| &layout.tensors[layout.pieces[want.piece].tensor].dtype;
        let namespace = self.namespace.skipping_drives(self.is_read_in_place());
        let put = |run: &[Want]| {
            let namespace = namespace.with_dtype(dtype(&run[0]).parse().unwrap_or_default());
            let blocks = run.iter().map(|want| Span::of(self.staged(want))).collect();
            // SAFETY: the buffer is borrowed until the transfer has ended.
            unsafe { namespace.begin_put(&self.before(run), &keys(run), blocks, true) }?.wait()
        };
        let mut alike = runs(wants).flat_map(|run| run.chunk_by(|a, b| dtype(a) == dtype(b)));
        match alike.try_for_each(|run| put(run).map(drop)) {
            Err(error) if self.model.purpose == Purpose::Load => {
                if !self.load.cache_failed.swap(true, Ordering::Relaxed) {
                    tracing::warn!("{error}; the weights load on, and are not cached");
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Those of `wants` that no tier of this host lists.
    fn absent(&self, wants: &[Want]) -> Result<Vec<Want>> {
        let tiers = self.model.namespace.locate(&keys(wants))?;
        let is_absent = |tier: Option<TierKind>| tier.is_none_or(|tier| tier > TierKind::Disk);
        Ok(wants
            .iter()
            .zip(tiers)
            .filter_map(|(&it, tier)| is_absent(tier).then_some(it))
            .collect())
    }

    fn get_pushed(&mut self, wants: &[Want]) -> Result<Vec<Want>> {
        self.model.notes.mark(Slot::RemoteWasRead);
        self.namespace = self.namespace.reading_remote(true);
        let missing = self.get_staged(wants);
        self.namespace = self.namespace.reading_remote(false);
        missing
    }

    fn get_staged(&mut self, wants: &[Want]) -> Result<Vec<Want>> {
        let base = Span::of_mut(self.buffer).address;
        let to = |want: &Want| {
            let place = self.place(&self.extent(&[*want]));
            Span { address: base + place.start, bytes: place.len() }
        };
        // SAFETY: each piece has its own part of the buffer, which is borrowed uniquely.
        unsafe { self.get(wants, to, None) }
    }

    /// Gets each piece into the memory that `to` names, and returns those that missed.
    unsafe fn get(
        &self,
        wants: &[Want],
        to: impl Fn(&Want) -> Span,
        gpu: Option<(u32, usize)>,
    ) -> Result<Vec<Want>> {
        let mut missed = Vec::new();
        for run in runs(wants) {
            let mut blocks: Blocks = run.iter().map(&to).collect();
            if let Some((ordinal, stream)) = gpu {
                blocks = blocks.on_gpu(ordinal, stream);
            }
            let (namespace, before) = (&self.namespace, self.before(run));
            // SAFETY: the caller vouches for the memory, and the transfer ends here.
            let hits = unsafe { namespace.begin_get(&before, &keys(run), blocks, true) }?.wait()?;
            missed.extend(run.iter().zip(hits).filter(|(_, hit)| !hit).map(|(want, _)| *want));
        }
        Ok(missed)
    }

    /// The keys of the batch's chain that come before `run`.
    fn before(&self, run: &[Want]) -> Vec<Key> {
        (self.batch.pieces.start..run[0].piece).map(key).collect()
    }

    fn bytes(&self, wants: &[Want]) -> u64 {
        wants.iter().map(|want| self.model.layout.pieces[want.piece].size_bytes() as u64).sum()
    }

    /// Where a run of neighbours lies in the file.
    fn extent(&self, run: &[Want]) -> Range<u64> {
        let pieces = &self.model.layout.pieces;
        pieces[run[0].piece].bytes.start..pieces[run[run.len() - 1].piece].bytes.end
    }

    /// Where part of the file lies in the buffer.
    fn place(&self, bytes: &Range<u64>) -> Range<usize> {
        let origin = whole_pages(&self.batch.bytes).start;
        (bytes.start - origin) as usize..(bytes.end - origin) as usize
    }

    fn staged(&self, want: &Want) -> &[u8] {
        &self.buffer[self.place(&self.extent(&[*want]))]
    }
}

fn whole_pages(bytes: &Range<u64>) -> Range<u64> {
    let page = PAGE_BYTES as u64;
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}
