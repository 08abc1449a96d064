//! The header of a safetensors file, wherever the file is.

use std::fmt::Display;
use std::ops::Range;

use hashbrown::HashSet;
use safetensors::tensor::TensorInfo;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = 8;
/// Most headers are shorter, and so take one read.
const FIRST_READ_BYTES: u64 = 64 << 10;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A tensor's description.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its element type as safetensors spells it, such as `BF16`.
    pub dtype: String,
    /// Its extent along each axis.
    pub shape: Vec<usize>,
    /// Where it lies in its file.
    pub bytes: Range<u64>,
}

impl Tensor {
    /// The memory that it takes.
    pub fn size_bytes(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

fn malformed(file: &str, cause: impl Display) -> Error {
    Error::Invalid(format!("{file} is not a safetensors file: {cause}"))
}

/// All the bytes of `file` before its first tensor.
pub(super) fn read(
    file: &str,
    size_bytes: u64,
    read_at: impl Fn(u64, &mut [u8]) -> Result<()>,
) -> Result<Vec<u8>> {
    let Some(rest_bytes) = size_bytes.checked_sub(LENGTH_BYTES as u64) else {
        return Err(malformed(file, "it is too short to hold a header"));
    };
    let mut header = vec![0; size_bytes.min(FIRST_READ_BYTES) as usize];
    read_at(0, &mut header)?;
    if header.starts_with(LFS_POINTER) {
        return Err(malformed(file, "it is a Git LFS pointer: run `git lfs pull` to get the file"));
    }
    let claimed = u64::from_le_bytes(*header.first_chunk().expect("the size was checked"));
    if claimed > MAX_HEADER_BYTES.min(rest_bytes) {
        let cause = format_args!("it claims a header of {claimed} bytes, and has {size_bytes}");
        return Err(malformed(file, cause));
    }
    let read_bytes = header.len();
    header.resize(LENGTH_BYTES + claimed as usize, 0);
    if header.len() > read_bytes {
        read_at(read_bytes as u64, &mut header[read_bytes..])?;
    }
    Ok(header)
}

/// The tensors that `header` lists, in the order of their bytes. They leave no gaps.
pub(super) fn tensors(file: &str, size_bytes: u64, header: &[u8]) -> Result<Vec<Tensor>> {
    let mut json = serde_json::Deserializer::from_slice(&header[LENGTH_BYTES..]);
    let parsed = json.deserialize_map(Listed).and_then(|listed| json.end().map(|()| listed));
    let mut described = parsed.map_err(|cause| malformed(file, cause))?;
    described.sort_unstable_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let listed = check(&described).map_err(|cause| malformed(file, cause))? as u64;
    let held = size_bytes - header.len() as u64;
    if listed != held {
        let hint = if listed > held { ", so it was cut short" } else { "" };
        return Err(malformed(
            file,
            format_args!("it lists {listed} bytes and holds {held}{hint}"),
        ));
    }
    let position = |offset: usize| (header.len() + offset) as u64;
    let tensor = |(name, info): (String, TensorInfo)| Tensor {
        name,
        dtype: info.dtype.to_string(),
        shape: info.shape,
        bytes: position(info.data_offsets.0)..position(info.data_offsets.1),
    };
    Ok(described.into_iter().map(tensor).collect())
}

/// The size of tensors that follow one another, each with a name of its own and its shape's size.
fn check(described: &[(String, TensorInfo)]) -> std::result::Result<usize, String> {
    let mut names = HashSet::with_capacity(described.len());
    described.iter().try_fold(0, |expected, (name, info)| {
        let (start, end) = info.data_offsets;
        let elements = info.shape.iter().copied().try_fold(1, usize::checked_mul);
        let bits = elements.and_then(|elements| elements.checked_mul(info.dtype.bitsize()));
        let fault = if !names.insert(name) {
            "is listed twice"
        } else if start != expected || end < start {
            "has offsets that do not follow those of the tensor before it"
        } else if bits.is_none() || bits != (end - start).checked_mul(8) {
            "has a shape that does not fit its bytes"
        } else {
            return Ok(end);
        };
        Err(format!("{name:.200} {fault}"))
    })
}

/// Reads the tensors in one pass. The format's own `Metadata` takes several times as long.
struct Listed;

impl<'de> Visitor<'de> for Listed {
    type Value = Vec<(String, TensorInfo)>;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("a map of tensors")
    }

    fn visit_map<M: MapAccess<'de>>(
        self,
        mut map: M,
    ) -> std::result::Result<Self::Value, M::Error> {
        let mut described = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            match &*name {
                "__metadata__" => _ = map.next_value::<IgnoredAny>()?,
                _ => described.push((name, map.next_value()?)),
            }
        }
        Ok(described)
    }
}
