//! The blocks of a run: chains that branch off one another, in two namespaces with the same keys.

use fastrand::Rng;

use crate::plan::Plan;

pub const NAMESPACES: [&str; 2] = ["first", "second"];
/// Two computations of one key may differ, and a hit must be all of one or all of the other.
pub const VARIANTS: usize = 2;

pub struct Block {
    pub key: [u8; 2],
    pub id: [u8; 16],
    pub variants: [Vec<u8>; VARIANTS],
}

pub struct Chain {
    pub namespace: usize,
    pub blocks: Vec<usize>,
}

pub struct Values {
    pub blocks: Vec<Block>,
    pub chains: Vec<Chain>,
}

impl Values {
    pub fn new(plan: &Plan, random: &mut Rng) -> Self {
        let (mut blocks, mut chains) = (Vec::<Block>::new(), Vec::<Chain>::new());
        for number in 0..plan.chains {
            let shared = if number > 1 { random.usize(..plan.chain_blocks) } else { 0 };
            let namespace = usize::from(number == 1);
            let mut own = chains.first().map_or(vec![], |first| first.blocks[..shared].to_vec());
            for depth in shared..plan.chain_blocks {
                // The second namespace has the first chain's keys and sizes, and other bytes.
                let (key, bytes) = match namespace {
                    1 => (blocks[depth].key, blocks[depth].variants[0].len()),
                    _ => ([number as u8, depth as u8], random.usize(plan.value_bytes.clone())),
                };
                let variants = [(); VARIANTS].map(|()| value(bytes, plan.are_floats, random));
                own.push(blocks.len());
                blocks.push(Block { key, id: id(NAMESPACES[namespace], &key), variants });
            }
            chains.push(Chain { namespace, blocks: own });
        }
        Self { blocks, chains }
    }

    pub fn by_id(&self, id: [u8; 16]) -> Option<usize> {
        self.blocks.iter().position(|block| block.id == id)
    }

    pub fn keys(&self, blocks: &[usize]) -> Vec<[u8; 2]> {
        blocks.iter().map(|&block| self.blocks[block].key).collect()
    }

    pub fn bytes(&self, block: usize) -> usize {
        self.blocks[block].variants[0].len()
    }
}

/// Noise, or bf16 numbers of four sizes, which the codec shrinks.
fn value(bytes: usize, are_floats: bool, random: &mut Rng) -> Vec<u8> {
    let mut value = vec![0; bytes];
    random.fill(&mut value);
    if are_floats {
        value.as_chunks_mut::<2>().0.iter_mut().for_each(|[_, high]| *high = *high & 0x81 | 0x3E);
    }
    value
}

/// A value's id, as the format defines it.
fn id(namespace: &str, key: &[u8]) -> [u8; 16] {
    let hash = blake3::hash(namespace.as_bytes());
    let namespace = u128::from_be_bytes(*hash.as_bytes().first_chunk().unwrap());
    let key = xxhash_rust::xxh3::xxh3_128_with_seed(key, namespace as u64);
    (namespace >> 96 << 96 | key >> 32).to_be_bytes()
}
