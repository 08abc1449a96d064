//! What a store keeps for each GPU that it has met: pinned memory, and the HBM tier.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Once, Weak};

use super::direct_reads::DirectReads;
use crate::device::{Fence, Gpu, PIN_SLICE_BYTES, Pinned};
use crate::io::{Staging, System, Threads};
use crate::sync::{Mutex, RwLock};
use crate::tier::memory::{Dram, Hbm};
use crate::{Error, Result, Span};

/// The GPU side of one call.
pub struct OnGpu {
    pub gpu: Arc<Gpu>,
    pub fence: Fence,
    pub hbm: Option<Arc<Hbm>>,
}

pub struct Gpus {
    pub direct: DirectReads,
    hbm_bytes: Option<u64>,
    /// `None` for a GPU that had no room.
    tiers: RwLock<BTreeMap<u32, Option<Arc<Hbm>>>>,
    pins: Arc<Pins>,
    pinning: Once,
    system: Arc<dyn System>,
    threads: Threads,
}

/// Registrations, which are dropped before the memory that they cover.
struct Pins {
    pinned: Mutex<Vec<(Pinned, usize)>>,
    staging: Arc<Staging>,
    dram: Option<Arc<Dram>>,
}

impl Gpus {
    pub fn new(
        hbm_bytes: Option<u64>,
        staging: Arc<Staging>,
        dram: Option<Arc<Dram>>,
        system: Arc<dyn System>,
        threads: Threads,
    ) -> Result<Self> {
        if hbm_bytes.is_some() {
            Gpu::count().map_err(|why| Error::Invalid(format!("hbm: there is no GPU: {why}")))?;
        }
        let pins = Arc::new(Pins { pinned: Mutex::default(), staging, dram });
        Ok(Self {
            direct: DirectReads::new(threads.clone()),
            hbm_bytes,
            tiers: RwLock::default(),
            pins,
            pinning: Once::new(),
            system,
            threads,
        })
    }

    /// Starts a call that follows the work on `stream`.
    pub fn fence(&self, ordinal: u32, stream: usize) -> Result<OnGpu> {
        let gpu = Gpu::open(ordinal)?;
        self.pinning.call_once(|| {
            let (gpu, pins) = (gpu.clone(), Arc::downgrade(&self.pins));
            let _ = self.threads.spawn("pin", move || pin(&gpu, &pins));
        });
        Ok(OnGpu { fence: gpu.fence(stream)?, hbm: self.tier(&gpu), gpu })
    }

    pub fn hbm_bytes(&self) -> Option<u64> {
        self.hbm_bytes
    }

    /// The HBM tier of `gpu`, whose memory is taken at its first use.
    pub fn tier(&self, gpu: &Arc<Gpu>) -> Option<Arc<Hbm>> {
        let budget_bytes = self.hbm_bytes?;
        let open = || {
            let opened = Hbm::open(gpu, budget_bytes, self.system.clone());
            let without = |error: &Error| tracing::warn!("{error}; going on without an HBM tier");
            opened.inspect_err(without).ok().map(Arc::new)
        };
        self.tiers.write().entry(gpu.ordinal()).or_insert_with(open).clone()
    }

    pub fn tiers(&self) -> Vec<Arc<Hbm>> {
        self.tiers.read().values().flatten().cloned().collect()
    }

    /// How much host memory is pinned so far.
    pub fn pinned_bytes(&self) -> u64 {
        self.pins.pinned.lock().iter().map(|&(_, bytes)| bytes as u64).sum()
    }
}

/// Pins the staging buffers, then the DRAM pool slice by slice. Transfers work meanwhile, slower.
fn pin(gpu: &Arc<Gpu>, pins: &Weak<Pins>) {
    let Some(first) = pins.upgrade() else { return };
    gpu.prefer_near(first.staging.span());
    let pool = first.dram.as_ref().map(|dram| dram.span()).unwrap_or_default();
    let slice =
        |at| Span { address: pool.address + at, bytes: PIN_SLICE_BYTES.min(pool.bytes - at) };
    let slices = (0..pool.bytes).step_by(PIN_SLICE_BYTES).map(slice);
    let spans = std::iter::once(first.staging.span()).chain(slices);
    drop(first);
    for span in spans {
        let Some(pins) = pins.upgrade() else { return };
        if let Some(dram) = &pins.dram
            && let Some(at) = span.address.checked_sub(pool.address).filter(|&at| at < pool.bytes)
        {
            dram.populate(at..at + span.bytes);
        }
        // SAFETY: `pins` keeps the memory mapped, and outlives the engine's transfers.
        match unsafe { gpu.pin(span) } {
            Ok(pinned) => pins.pinned.lock().push((pinned, span.bytes)),
            Err(error) => return tracing::warn!("{error}; copies to the GPU will be slower"),
        }
    }
}
