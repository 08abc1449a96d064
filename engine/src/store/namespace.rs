//! The calls that store and fetch blocks.
#![allow(unsafe_code)]

use super::call::{self, Chain, Payload, Route};
use super::engine::Engine;
use super::{Blocks, Store, Transfer, load, save};
use crate::codec::Dtype;
use crate::policy::Access;
use crate::record::identity::NamespaceId;
use crate::tier::remote::Remote;
use crate::tier::{Tier, TierKind};
use crate::{Error, Result, Span};

/// One model's blocks.
///
/// Keys come in prefix order, and name their content: putting one that is present keeps the first
/// value. Where a call takes `after`, that is the chain of keys before its own, whose use it counts.
#[derive(Clone)]
pub struct Namespace {
    pub(super) store: Store,
    pub(super) id: NamespaceId,
    pub(super) dtype: Dtype,
    pub(super) route: Route,
}

fn required_remote(engine: &Engine) -> Result<&Remote> {
    let unset = || Error::Invalid("there is no remote to upload to: set remote".into());
    engine.remote_tier().ok_or_else(unset)
}

impl Namespace {
    /// The same blocks, with another hint for the codec.
    pub fn with_dtype(&self, dtype: Dtype) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// The same blocks, through a handle that reads from the remote and sends nothing there unasked.
    pub fn without_uploads(&self) -> Self {
        self.by(Route { uploads: false, ..self.route })
    }

    /// The same blocks, through a handle whose puts reach the disk whatever `daily_writes` says.
    pub fn unrationed(&self) -> Self {
        self.by(Route { is_rationed: false, ..self.route })
    }

    /// The same blocks, through a handle that may keep new ones on the drives alone.
    pub(crate) fn skipping_dram(&self, skips_dram: bool) -> Self {
        self.by(Route { skips_dram, ..self.route })
    }

    /// The same blocks, through a handle that may keep new ones in memory alone.
    pub(crate) fn skipping_drives(&self, skips_drives: bool) -> Self {
        self.by(Route { skips_drives, ..self.route })
    }

    /// The same blocks, through a handle whose gets do or do not go as far as the remote.
    pub(crate) fn reading_remote(&self, reads_remote: bool) -> Self {
        self.by(Route { reads_remote, ..self.route })
    }

    fn by(&self, route: Route) -> Self {
        Self { route, ..self.clone() }
    }

    /// Checks that the remote works, and leaves the description there.
    pub(crate) fn announce(&self) -> Result<()> {
        let engine = self.store.engine()?;
        let (remote, tag) = (required_remote(&engine)?, self.id.tag());
        let describe =
            |()| engine.descriptions.text(tag).map_or(Ok(()), |it| remote.describe(tag, it));
        remote
            .link
            .check()
            .and_then(describe)
            .map_err(|fault| remote.link.error("upload to", fault))
    }

    /// Sends a chain of an announced namespace to the remote, and waits until all of it is there.
    pub(crate) fn send(&self, keys: &[impl AsRef<[u8]>]) -> Result<()> {
        let (engine, ids) = (self.store.engine()?, call::ids(self.id, keys)?);
        let link = &required_remote(&engine)?.link;
        engine.upload(&ids).map_err(|fault| link.error("upload to", fault))?;
        match engine.locate(&ids).iter().filter(|tier| tier.is_none()).count() {
            0 => Ok(()),
            absent => Err(Error::Invalid(format!(
                "{absent} of the blocks are not on this host: raise the disk budget"
            ))),
        }
    }

    /// Queues a chain for the remote, if there is one: for blocks that were put `without_uploads`.
    pub fn upload_later(&self, keys: &[impl AsRef<[u8]>]) -> Result<()> {
        if let Some(remote) = &self.store.engine()?.remote {
            remote.uploads.add(call::ids(self.id, keys)?.into(), false, None);
        }
        Ok(())
    }

    /// Stores one block a key. Waits when the disk is behind.
    pub fn put<K: AsRef<[u8]>>(&self, keys: &[K], blocks: &[impl AsRef<[u8]>]) -> Result<()> {
        let blocks = blocks.iter().map(|block| Span::of(block.as_ref())).collect();
        // SAFETY: the blocks are borrowed until the transfer has ended.
        unsafe { self.begin_put(&[], keys, blocks, true) }?.wait().map(drop)
    }

    /// Fills `out`, and says which keys hit. A miss leaves its block's bytes unspecified.
    pub fn get<K: AsRef<[u8]>>(
        &self,
        keys: &[K],
        out: &mut [impl AsMut<[u8]>],
    ) -> Result<Vec<bool>> {
        let blocks = out.iter_mut().map(|block| Span::of_mut(block.as_mut())).collect();
        // SAFETY: the blocks are borrowed until the transfer has ended.
        unsafe { self.begin_get(&[], keys, blocks, true) }?.wait()
    }

    /// Starts storing fragments of host or GPU memory.
    ///
    /// With `caller_waits` this is `put`: it may do part of the work, it waits when the disk is
    /// behind, and other processes see the blocks when it ends. Without, it returns at once, and
    /// with a DRAM tier the transfer never waits for a write: the disk catches up from DRAM.
    ///
    /// # Safety
    /// The blocks stay readable until the transfer has ended or is dropped.
    pub unsafe fn begin_put<K: AsRef<[u8]>>(
        &self,
        after: &[K],
        keys: &[K],
        blocks: Blocks,
        caller_waits: bool,
    ) -> Result<Transfer> {
        let engine = self.store.engine()?;
        let chain = self.chain(&engine, after, keys, Access::Write)?;
        let payload = Payload::new(&engine, self.id, keys, blocks, self.route)?;
        let remote = engine.remote.as_ref().filter(|_| self.route.uploads);
        let upload = remote.map(|remote| (remote.uploads.clone(), chain.whole().into()));
        // SAFETY: the caller vouches for the blocks.
        let transfer = unsafe { save::start(engine, chain, payload, self.dtype, caller_waits) }?;
        if let Some((uploads, ids)) = upload {
            uploads.add(ids, false, Some(transfer.0.clone()));
        }
        Ok(transfer)
    }

    /// Starts filling fragments of host or GPU memory. With `caller_waits` it may do the work
    /// itself; without, it returns at once.
    ///
    /// # Safety
    /// The blocks stay writable, and unused, until the transfer has ended or is dropped.
    pub unsafe fn begin_get<K: AsRef<[u8]>>(
        &self,
        after: &[K],
        keys: &[K],
        blocks: Blocks,
        caller_waits: bool,
    ) -> Result<Transfer> {
        let engine = self.store.engine()?;
        let chain = self.chain(&engine, after, keys, Access::Read)?;
        let payload = Payload::new(&engine, self.id, keys, blocks, self.route)?;
        payload.blocks.check_disjoint()?;
        self.reuse(&engine, &chain);
        // SAFETY: the caller vouches for the blocks.
        Ok(unsafe { load::fill(engine, chain, payload, caller_waits) })
    }

    /// How many leading keys are present, in any tier. A hint: `get` may still miss.
    ///
    /// With a remote, this waits up to three seconds for its answer.
    pub fn prefix(&self, keys: &[impl AsRef<[u8]>]) -> Result<usize> {
        Ok(match self.has_remote() {
            true => self.begin_lookup(keys)?.wait()?.iter().take_while(|&&found| found).count(),
            false => self.locate(keys)?.iter().take_while(|tier| tier.is_some()).count(),
        })
    }

    /// Starts asking which keys of a chain are present, in any tier. It returns at once, and once
    /// it has ended, [`Namespace::locate`] knows what the remote said.
    pub fn begin_lookup(&self, keys: &[impl AsRef<[u8]>]) -> Result<Transfer> {
        Ok(self.store.engine()?.begin_lookup(call::ids(self.id, keys)?))
    }

    /// Whether a lookup may have to wait for a remote.
    pub fn has_remote(&self) -> bool {
        self.store.engine().is_ok_and(|engine| engine.remote.is_some())
    }

    /// The fastest tier that holds each key. A hint, which touches memory only.
    pub fn locate(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<TierKind>>> {
        Ok(self.store.engine()?.locate(&call::ids(self.id, keys)?))
    }

    /// Counts a use of a chain, for eviction, without reading it.
    pub fn touch<K: AsRef<[u8]>>(&self, keys: &[K]) -> Result<()> {
        let engine = self.store.engine()?;
        let chain = self.chain(&engine, &[], keys, Access::Read)?;
        chain.touch(&engine);
        self.reuse(&engine, &chain);
        Ok(())
    }

    /// Starts moving a chain into DRAM.
    pub fn prefetch<K: AsRef<[u8]>>(&self, keys: &[K]) -> Result<()> {
        let engine = self.store.engine()?;
        let chain = self.chain(&engine, &[], keys, Access::Move)?;
        load::prefetch(engine, chain);
        Ok(())
    }

    /// Starts moving the most recently used blocks into DRAM, until that is half full. An engine
    /// calls this as it starts, so that its first requests need not wait for the disk.
    pub fn warm(&self) -> Result<()> {
        self.store.engine().map(|engine| _ = load::warm(engine, &[self.id.tag()]))
    }

    /// As `prefetch`, with a transfer to follow it. Its outcome says which keys it moved.
    pub fn begin_prefetch<K: AsRef<[u8]>>(&self, keys: &[K]) -> Result<Transfer> {
        let engine = self.store.engine()?;
        let chain = self.chain(&engine, &[], keys, Access::Move)?;
        Ok(Transfer(load::prefetch(engine, chain)))
    }

    /// As `prefetch`, but waits for the copies.
    pub(crate) fn lift<K: AsRef<[u8]>>(&self, keys: &[K]) -> Result<()> {
        self.begin_prefetch(keys)?.wait().map(drop)
    }

    /// Whether a drive lists each key.
    pub(crate) fn on_drives(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let engine = self.store.engine()?;
        engine.refresh();
        Ok(engine.on_drives(&call::ids(self.id, keys)?))
    }

    /// Has the next flush write to a drive those of `keys` that only DRAM holds.
    pub(crate) fn write_down(&self, keys: &[impl AsRef<[u8]>]) -> Result<()> {
        let engine = self.store.engine()?;
        let mut ids = engine.unwritten(&call::ids(self.id, keys)?);
        let mut tiers = engine.locate(&ids).into_iter();
        ids.retain(|_| tiers.next() == Some(Some(TierKind::Dram)));
        if !ids.is_empty() && !engine.drives.is_empty() {
            engine.defer(ids);
        }
        Ok(())
    }

    /// The room that these keys take in DRAM.
    pub(crate) fn dram_bytes(&self, keys: &[impl AsRef<[u8]>]) -> Result<u64> {
        let (engine, ids) = (self.store.engine()?, call::ids(self.id, keys)?);
        let Some(catalog) = engine.dram.as_ref().map(|dram| dram.ledger().view()) else {
            return Ok(0);
        };
        Ok(ids.into_iter().filter_map(|id| catalog.get(id)).map(|it| u64::from(it.bytes)).sum())
    }

    /// Erases every block from this host's tiers, and leaves the remote's.
    pub(crate) fn erase_here(&self) -> Result<()> {
        let engine = self.store.engine()?;
        engine.write_out()?;
        engine.tiers().iter().try_for_each(|tier| {
            let erased = tier.erase_where(&|entry| entry.id.tag() == self.id.tag());
            erased.map_err(Error::io("erase from", &engine.home))
        })
    }

    fn reuse(&self, engine: &Engine, chain: &Chain) {
        if self.route.uploads {
            engine.upload_reused(chain.whole());
        }
        if self.route.is_rationed {
            engine.write_reused(chain.whole());
        }
    }

    fn chain<K: AsRef<[u8]>>(
        &self,
        engine: &Engine,
        after: &[K],
        keys: &[K],
        access: Access,
    ) -> Result<Chain> {
        Ok(Chain::new(engine, call::ids(self.id, after.iter().chain(keys))?, after.len(), access))
    }
}
