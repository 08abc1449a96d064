//! The calls that store and fetch blocks.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use rewarm::TierKind;

use crate::blocks::{Held, Role};
use crate::error::raise;
use crate::keys::Keys;
use crate::transfer::Transfer;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A lookup of fewer keys takes less time than getting the GIL back can.
const DETACH_KEYS: usize = 4096;

/// One model's blocks.
#[pyclass(frozen, module = "rewarm")]
pub struct Namespace {
    pub inner: rewarm::Namespace,
    /// Whether each put takes its dtype from its blocks.
    pub infers_dtype: bool,
}

impl Namespace {
    fn begin(
        &self,
        (role, caller_waits): (Role, bool),
        keys: Object<'_, '_>,
        blocks: Object<'_, '_>,
        after: Option<Object<'_, '_>>,
        stream: Option<usize>,
    ) -> PyResult<Transfer> {
        let py = keys.py();
        let (keys, after) =
            (Keys::new(keys)?, after.map(Keys::new).transpose()?.unwrap_or_default());
        let (keys, after) = (keys.slices(), after.slices());
        let Held { blocks, dtype, holds } = Held::new(blocks, keys.len(), role, stream)?;
        let inner = if self.infers_dtype { &self.inner.with_dtype(dtype) } else { &self.inner };
        // SAFETY: the transfer holds the buffers; the caller keeps what `Fragments` names.
        let running = py.detach(|| unsafe {
            match role {
                Role::Source => inner.begin_put(&after, &keys, blocks, caller_waits),
                Role::Destination => inner.begin_get(&after, &keys, blocks, caller_waits),
            }
        });
        Ok(Transfer::new(running.map_err(raise)?, holds))
    }

    fn with_keys<T: Send>(
        keys: Object<'_, '_>,
        may_wait: bool,
        call: impl FnOnce(&[&[u8]]) -> rewarm::Result<T> + Send,
    ) -> PyResult<T> {
        let held = Keys::new(keys)?;
        let slices = held.slices();
        let call = || call(&slices);
        if slices.len() < DETACH_KEYS && !may_wait { call() } else { keys.py().detach(call) }
            .map_err(raise)
    }
}

#[pymethods]
impl Namespace {
    /// Stores `blocks`, and returns when they may be reused. Waits when the disk is behind.
    #[pyo3(signature = (keys, blocks, *, after=None, stream=None))]
    fn put(
        &self,
        keys: Object<'_, '_>,
        blocks: Object<'_, '_>,
        after: Option<Object<'_, '_>>,
        stream: Option<usize>,
    ) -> PyResult<()> {
        self.begin((Role::Source, true), keys, blocks, after, stream)?.wait(keys.py()).map(drop)
    }

    /// Fills `out`, and says which keys hit. A miss leaves its block's bytes unspecified.
    #[pyo3(signature = (keys, out, *, after=None, stream=None))]
    fn get(
        &self,
        keys: Object<'_, '_>,
        out: Object<'_, '_>,
        after: Option<Object<'_, '_>>,
        stream: Option<usize>,
    ) -> PyResult<Vec<bool>> {
        self.begin((Role::Destination, true), keys, out, after, stream)?.wait(keys.py())
    }

    /// `put` that returns at once. With a DRAM tier, it ends without waiting for the disk.
    #[pyo3(signature = (keys, blocks, *, after=None, stream=None))]
    fn start_put(
        &self,
        keys: Object<'_, '_>,
        blocks: Object<'_, '_>,
        after: Option<Object<'_, '_>>,
        stream: Option<usize>,
    ) -> PyResult<Transfer> {
        self.begin((Role::Source, false), keys, blocks, after, stream)
    }

    /// `get` that returns at once.
    #[pyo3(signature = (keys, out, *, after=None, stream=None))]
    fn start_get(
        &self,
        keys: Object<'_, '_>,
        out: Object<'_, '_>,
        after: Option<Object<'_, '_>>,
        stream: Option<usize>,
    ) -> PyResult<Transfer> {
        self.begin((Role::Destination, false), keys, out, after, stream)
    }

    /// How many leading keys are present, in any tier. A hint: `get` may still miss.
    fn prefix(&self, keys: Object<'_, '_>) -> PyResult<usize> {
        Self::with_keys(keys, self.inner.has_remote(), |keys| self.inner.prefix(keys))
    }

    /// Starts asking which keys of a chain are present, on the remote too.
    fn start_lookup(&self, keys: Object<'_, '_>) -> PyResult<Transfer> {
        let running = Self::with_keys(keys, false, |keys| self.inner.begin_lookup(keys))?;
        Ok(Transfer::new(running, Vec::new()))
    }

    /// The fastest tier that holds each key, or `None`. A hint.
    fn locate(&self, keys: Object<'_, '_>) -> PyResult<Vec<Option<&'static str>>> {
        let tiers = Self::with_keys(keys, false, |keys| self.inner.locate(keys))?;
        Ok(tiers.into_iter().map(|tier| tier.map(TierKind::name)).collect())
    }

    /// Counts a use of the chain `keys`, for eviction, without reading it.
    fn touch(&self, keys: Object<'_, '_>) -> PyResult<()> {
        Self::with_keys(keys, false, |keys| self.inner.touch(keys))
    }

    /// The same blocks, through a handle that sends nothing to the remote.
    fn without_uploads(&self) -> Self {
        Self { inner: self.inner.without_uploads(), infers_dtype: self.infers_dtype }
    }

    /// Queues the chain `keys` for the remote, if there is one.
    fn upload_later(&self, keys: Object<'_, '_>) -> PyResult<()> {
        Self::with_keys(keys, false, |keys| self.inner.upload_later(keys))
    }

    /// Starts moving the most recently used blocks into DRAM, until that is half full.
    fn warm(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.inner.warm()).map_err(raise)
    }

    /// Starts moving `keys` into DRAM.
    fn prefetch(&self, keys: Object<'_, '_>) -> PyResult<()> {
        Self::with_keys(keys, false, |keys| self.inner.prefetch(keys))
    }
}
