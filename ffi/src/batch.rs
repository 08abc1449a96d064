//! The keys and the memory of one call.

use std::ffi::c_void;

use rewarm::{Blocks, Span};

use crate::pointer::{array, growing};
use crate::status::{Result, invalid};

/// A key names its block's content: putting one that is present keeps the first value.
#[repr(C)]
pub struct Key {
    /// Any bytes.
    pub data: *const c_void,
    /// From 1 to 1,024.
    pub bytes: usize,
}

/// A range of memory, on the host or a GPU.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fragment {
    /// Its first byte. A put only reads it.
    pub address: *mut c_void,
    /// Its length.
    pub bytes: usize,
}

/// The blocks of a put or a get. Zero it, then set `struct_bytes` and what you need.
#[repr(C)]
pub struct Batch {
    /// sizeof(rewarm_batch), so that later versions can add fields.
    pub struct_bytes: usize,
    /// One key a block, in prefix order.
    pub keys: *const Key,
    /// The length of `keys`.
    pub key_count: usize,
    /// The first block's fragments, then the second's, and so on. A block has 1 byte to 1 GiB.
    pub fragments: *const Fragment,
    /// The length of `fragments`.
    pub fragment_count: usize,
    /// How many fragments each block has, or NULL if all have as many.
    pub fragments_per_key: *const usize,
    /// The keys of the chain before these, so that its head stays warm and the remote can find it.
    pub after: *const Key,
    /// The length of `after`.
    pub after_count: usize,
    /// 1 if the fragments lie on a GPU, 0 if on the host.
    pub on_gpu: u32,
    /// That GPU's ordinal.
    pub gpu: u32,
    /// The cudaStream_t or hipStream_t whose queued work comes first. NULL is the default stream.
    /// It must outlive the transfer.
    pub stream: *mut c_void,
}

impl Fragment {
    pub fn span(&self) -> Span {
        Span { address: self.address as usize, bytes: self.bytes }
    }
}

/// The GPU and the stream that a struct's fields name.
#[inline]
pub fn device(on_gpu: u32, gpu: u32, stream: *mut c_void) -> Result<Option<(u32, usize)>> {
    match (on_gpu, gpu, stream as usize) {
        (0, 0, 0) => Ok(None),
        (1, gpu, stream) => Ok(Some((gpu, stream))),
        // The host would fault on a GPU's addresses.
        (0, ..) => Err(invalid("gpu or stream is set, and on_gpu is not")),
        _ => Err(invalid(format!("on_gpu is {on_gpu}: it must be 0 or 1"))),
    }
}

/// A key that describes readable memory. The caller's array is used where it lies.
#[repr(transparent)]
pub struct CheckedKey(Key);

impl AsRef<[u8]> for CheckedKey {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match self.0.bytes {
            0 => &[],
            // SAFETY: only `checked_keys` makes one.
            bytes => unsafe { std::slice::from_raw_parts(self.0.data.cast(), bytes) },
        }
    }
}

/// # Safety
/// `keys` is null, or points to `count` keys, each null or readable.
#[inline]
pub unsafe fn checked_keys<'a>(
    keys: *const Key,
    count: usize,
    name: &str,
) -> Result<&'a [CheckedKey]> {
    // SAFETY: the caller vouches for the keys.
    unsafe {
        let keys = array(keys.cast::<CheckedKey>(), count, name)?;
        keys.iter()
            .try_for_each(|key| array(key.0.data.cast::<u8>(), key.0.bytes, "a key").map(drop))?;
        Ok(keys)
    }
}

/// A batch as the engine takes it.
pub struct Call<'a> {
    pub after: &'a [CheckedKey],
    pub keys: &'a [CheckedKey],
    pub blocks: Blocks,
}

impl Call<'_> {
    /// # Safety
    /// `batch` is null, or points to a batch whose arrays are as long as it says.
    #[inline]
    pub unsafe fn of(batch: *const Batch) -> Result<Self> {
        // SAFETY: the caller vouches for the batch.
        unsafe {
            let batch = growing(batch, "batch")?;
            let after = checked_keys(batch.after, batch.after_count, "batch.after")?;
            let keys = checked_keys(batch.keys, batch.key_count, "batch.keys")?;
            let fragments = array(batch.fragments, batch.fragment_count, "batch.fragments")?;
            let spans = fragments.iter().map(Fragment::span);
            let mut blocks = if batch.fragments_per_key.is_null() {
                Blocks::evenly(spans, keys.len())?
            } else {
                let counts = array(batch.fragments_per_key, keys.len(), "batch.fragments_per_key")?;
                Blocks::counted(spans, counts.iter().copied())?
            };
            if let Some((gpu, stream)) = device(batch.on_gpu, batch.gpu, batch.stream)? {
                blocks = blocks.on_gpu(gpu, stream);
            }
            Ok(Self { after, keys, blocks })
        }
    }
}
