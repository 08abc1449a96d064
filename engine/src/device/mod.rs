//! GPUs, through CUDA or HIP.
//!
//! Every call blocks, may come from any thread, and has a deadline. Once it has returned, even
//! with an error, nothing touches its memory, but for a GPU that hung and revives: the caller's
//! stream then waits for what is left.
#![allow(unsafe_code)]

mod api;
mod direct;
mod driver;
mod frames;
mod kernels;
mod lanes;
mod library;
mod memory;
mod pin;
mod plain;
mod stream;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub use self::direct::DIRECT_READ_BYTES;
use self::direct::Direct;
use self::driver::{Context, Driver};
use self::frames::Packer;
use self::kernels::Kernels;
use self::lanes::Lanes;
pub use self::library::Vendor;
pub use self::memory::DeviceMemory;
pub use self::pin::Pinned;
use self::plain::PlainLane;
pub use self::stream::Fence;
use self::stream::{Direction, Stream};
use crate::codec::{Dtype, Frame};
use crate::{Result, Span};

/// How much of a large pool to pin in one call, since other driver calls wait meanwhile.
pub const PIN_SLICE_BYTES: usize = 64 << 20;

/// How many threads copy at once before the next has to wait.
const CALLERS: usize = 16;

/// Where stored frames are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In host memory, pinned or not.
    Host,
    /// In this GPU's memory.
    Device,
}

/// A stored value, and where it goes.
#[derive(Clone, Copy, Debug)]
pub struct Restore<'a> {
    /// Whose address `stored` is.
    pub place: Place,
    /// The address of the first frame, a multiple of 64.
    pub stored: usize,
    /// The frames that lie there.
    pub frames: &'a [Frame],
    /// The GPU memory to fill, of any sizes and alignments.
    pub fragments: &'a [Span],
}

/// A value to store.
#[derive(Clone, Copy, Debug)]
pub struct Capture<'a> {
    /// The room to leave before its frames, a multiple of 64.
    pub head_bytes: usize,
    /// The GPU memory to read, of any sizes and alignments.
    pub fragments: &'a [Span],
}

/// Whether a fast path is in use.
#[derive(Clone, Debug, serde::Serialize)]
pub struct FastPath {
    /// Whether it is.
    pub in_use: bool,
    /// What is in use, or why it is not.
    pub why: String,
}

/// What a GPU offers, and what is falling back.
#[derive(Clone, Debug, serde::Serialize)]
pub struct GpuReport {
    /// Its number in this process.
    pub ordinal: u32,
    /// Its model.
    pub name: String,
    /// Its driver.
    pub vendor: Vendor,
    /// Whether kernels run the codec. Otherwise the CPU does, with plain copies.
    pub kernels: FastPath,
    /// Whether the driver takes many copies in one call.
    pub batch_copy: bool,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// Whether reads go straight into its memory, from any directory that [`Gpu::direct_reads`] has
    /// probed.
    pub direct_reads: FastPath,
}

/// One GPU.
pub struct Gpu {
    context: Context,
    name: String,
    numa_node: Option<u32>,
    streams: Lanes<Stream>,
    plain: Lanes<PlainLane>,
    direct: Direct,
    /// Set at first use: the kernels, or why they cannot run here.
    kernels: OnceLock<Result<Kernels>>,
    starting_kernels: Mutex<()>,
}

impl Gpu {
    /// The GPU with this ordinal, opened once for the process.
    pub fn open(ordinal: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<u32, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let context = Context::open(ordinal)?;
        let gpu = Self {
            context,
            name: context.name()?,
            numa_node: memory::numa_node(context),
            streams: Lanes::new(context, CALLERS),
            plain: Lanes::new(context, CALLERS),
            direct: Direct::new(context),
            kernels: OnceLock::new(),
            starting_kernels: Mutex::new(()),
        };
        Ok(open.entry(ordinal).or_insert(Arc::new(gpu)).clone())
    }

    /// How many GPUs the process sees. The error says why it sees none.
    pub fn count() -> Result<u32> {
        Ok(Driver::get()?.gpu_count)
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> u32 {
        self.context.ordinal
    }

    fn kernels(&self) -> Result<&Result<Kernels>> {
        let _starting = self.kernels.get().is_none().then(|| self.starting_kernels.lock());
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        let kernels = Kernels::start(self.context)?;
        if let Err(why) = &kernels {
            let gpu = self.ordinal();
            tracing::warn!("GPU {gpu} uses plain copies, with the codec on the CPU: {why}");
        }
        Ok(self.kernels.get_or_init(|| kernels))
    }

    /// Checks whose memory a transfer has, and returns the kernels if they run here.
    fn prepare(&self, first_value: Option<&[Span]>) -> Result<Option<&Kernels>> {
        if let Some(fragment) = first_value.into_iter().flatten().find(|span| span.bytes > 0) {
            self.context.check_owns(fragment.address)?;
        }
        Ok(self.kernels()?.as_ref().ok())
    }

    /// What it offers, and what is falling back. This tests the kernels, if nothing has yet.
    pub fn report(&self) -> GpuReport {
        GpuReport {
            ordinal: self.ordinal(),
            name: self.name.clone(),
            vendor: self.context.driver.vendor,
            kernels: match self.kernels().as_ref() {
                Ok(Ok(_)) => {
                    FastPath { in_use: true, why: "they passed their known-answer test".into() }
                }
                Ok(Err(why)) | Err(why) => FastPath { in_use: false, why: why.to_string() },
            },
            batch_copy: self.context.driver.batches.load(Ordering::Relaxed),
            numa_node: self.numa_node,
            direct_reads: self.direct.summary(),
        }
    }

    /// Whether files in `dir` can be read straight into this GPU. The first call probes it.
    pub fn direct_reads(&self, dir: &Path) -> FastPath {
        self.direct.status(dir)
    }

    /// Reads whole pages of a file into GPU memory, which is lent to `take`. `bytes` is at most
    /// [`DIRECT_READ_BYTES`]. Only the drive bounds the wait.
    pub fn read_direct<T>(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        bytes: usize,
        take: impl FnOnce(Span) -> T,
    ) -> Result<T> {
        self.direct.read(file, offset, bytes, take)
    }

    /// Marks the work queued so far on the caller's `stream`; 0 is the default stream.
    pub fn fence(&self, stream: usize) -> Result<Fence> {
        Fence::new(self.context, stream)
    }

    /// Registers `host` for every GPU. Pinning the very same span again shares the registration.
    ///
    /// # Safety
    /// `host` stays mapped until the result is dropped, and no transfer uses it at that moment.
    pub unsafe fn pin(self: &Arc<Self>, host: Span) -> Result<Pinned> {
        // SAFETY: the caller vouches for `host`.
        unsafe { Pinned::new(self.context, host) }
    }

    /// Asks that the untouched pages of `host` come from the GPU's NUMA node.
    pub fn prefer_near(&self, host: Span) {
        if let Some(node) = self.numa_node {
            memory::prefer_node(host, node);
        }
    }

    /// Allocates GPU memory.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<DeviceMemory> {
        DeviceMemory::new(self.context, bytes)
    }

    /// Copies each host span to a GPU address.
    ///
    /// # Safety
    /// The sources are readable and the targets writable.
    pub unsafe fn upload(&self, copies: &[(Span, usize)]) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and `with` waits for the copies.
        self.streams.with(|stream| unsafe { stream.copy(Direction::Upload, copies) })
    }

    /// As [`Gpu::upload`], into the caller's memory.
    ///
    /// # Safety
    /// The sources are readable and the targets writable.
    pub unsafe fn upload_after(&self, after: &Fence, copies: &[(Span, usize)]) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        after.guard(|| unsafe { self.upload(copies) })
    }

    /// Copies each GPU span to a host address.
    ///
    /// # Safety
    /// The sources are readable and the targets writable.
    pub unsafe fn download(&self, copies: &[(Span, usize)]) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and `with` waits for the copies.
        self.streams.with(|stream| unsafe { stream.copy(Direction::Download, copies) })
    }

    /// Verifies, decodes and scatters `values`, and says for each whether all its frames were
    /// sound. The checksums are of the bytes that were decoded, so the sources may change meanwhile.
    ///
    /// # Safety
    /// Each value's padded frames are readable, and its fragments writable.
    pub unsafe fn restore(&self, after: &Fence, values: &[Restore<'_>]) -> Result<Vec<bool>> {
        let mut sound: Vec<bool> = values.iter().map(frames::plausible).collect();
        let kernels = self.prepare(values.first().map(|value| value.fragments))?;
        // SAFETY: the caller vouches for the memory, and the lanes wait for their work.
        after.guard(|| unsafe {
            match kernels {
                Some(kernels) => kernels.restore(values, &mut sound),
                None => self.plain.with(|lane| lane.restore(values, &mut sound)),
            }
        })?;
        Ok(sound)
    }

    /// Gathers, encodes and checksums `values` into `out`, one after another from its start: room
    /// for the head, then the padded frames. `out` must be large enough for raw frames.
    ///
    /// # Safety
    /// The fragments are readable.
    pub unsafe fn capture(
        &self,
        after: &Fence,
        dtype: Dtype,
        values: &[Capture<'_>],
        out: &mut [u8],
    ) -> Result<Vec<Vec<Frame>>> {
        let mut packer = Packer::new(values, out.len())?;
        let kernels = self.prepare(values.first().map(|value| value.fragments))?;
        after.wait()?;
        // SAFETY: the caller vouches for the memory, and the lanes wait for their work.
        unsafe {
            match kernels {
                Some(kernels) => kernels.capture(dtype, values, &mut packer, out)?,
                None => self.plain.with(|lane| lane.capture(dtype, values, &mut packer, out))?,
            }
        }
        Ok(packer.into_frames())
    }
}
