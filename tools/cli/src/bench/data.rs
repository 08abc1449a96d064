//! The bytes that every side moves.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use memmap2::{Advice, MmapMut};
use rewarm::Dtype;

/// Generated values repeat after this much, which is far more than the codec looks at.
const GENERATED_BYTES: usize = 16 << 20;

pub struct Data {
    pub bytes: MmapMut,
    pub dtype: Dtype,
    pub origin: String,
}

/// Page-aligned memory that has been touched, as an inference engine's is.
pub fn memory(bytes: usize) -> std::io::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(bytes)?;
    let _ = memory.advise(Advice::HugePage);
    memory.fill(1);
    Ok(memory)
}

impl Data {
    pub fn new(total_bytes: usize, dtype: Dtype, file: Option<&Path>) -> anyhow::Result<Self> {
        let mut bytes = memory(total_bytes)?;
        let mut random = fastrand::Rng::with_seed(0);
        let (sample, origin) = match file {
            Some(path) => (read(path, total_bytes)?, path.display().to_string()),
            None if dtype == Dtype::Bytes => {
                random.fill(&mut bytes);
                return Ok(Self { bytes, dtype, origin: "random".into() });
            }
            None => (normal(dtype, &mut random), "normally distributed".into()),
        };
        for part in bytes.chunks_mut(sample.len()) {
            part.copy_from_slice(&sample[..part.len()]);
        }
        Ok(Self { bytes, dtype, origin })
    }
}

fn read(path: &Path, most_bytes: usize) -> anyhow::Result<Vec<u8>> {
    let mut sample = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(most_bytes as u64).read_to_end(&mut sample));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!sample.is_empty(), "{} is empty", path.display());
    Ok(sample)
}

/// Values of a standard normal distribution, cut to `dtype`.
fn normal(dtype: Dtype, random: &mut fastrand::Rng) -> Vec<u8> {
    let (exponent_bits, mantissa_bits) = match dtype {
        Dtype::Bf16 => (8, 7),
        Dtype::F16 => (5, 10),
        Dtype::F8E4M3 => (4, 3),
        Dtype::F8E5M2 => (5, 2),
        Dtype::F32 | Dtype::Bytes => (8, 23),
    };
    let (bits, bias) = (exponent_bits + mantissa_bits, (1 << (exponent_bits - 1)) - 1);
    let mut sample = Vec::with_capacity(GENERATED_BYTES);
    while sample.len() < GENERATED_BYTES {
        let radius = (-2.0 * (1.0 - random.f32()).ln()).sqrt();
        let value = radius * (std::f32::consts::TAU * random.f32()).cos();
        let magnitude =
            value.abs().to_bits().saturating_sub((127 - bias) << 23) >> (23 - mantissa_bits);
        let element = u32::from(value < 0.0) << bits | magnitude;
        sample.extend_from_slice(&element.to_le_bytes()[..(bits + 1) / 8]);
    }
    sample
}
