//! The names by which the engine knows namespaces and values.

use xxhash_rust::xxh3::xxh3_128_with_seed;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest key, in bytes.
pub const MAX_KEY_BYTES: usize = 1024;

/// The hash of a namespace's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct NamespaceId([u8; 16]);

/// The start of a [`NamespaceId`], which every index entry carries for `ls` and `purge`.
pub type Tag = u32;

impl NamespaceId {
    pub fn of(name: &str) -> Self {
        Self(*blake3::hash(name.as_bytes()).as_bytes().first_chunk().expect("a hash is longer"))
    }

    pub fn tag(self) -> Tag {
        (u128::from_be_bytes(self.0) >> 96) as Tag
    }

    pub fn id(self, key: &[u8]) -> Id {
        let hash = xxh3_128_with_seed(key, u128::from_be_bytes(self.0) as u64);
        Id((u128::from(self.tag()) << 96 | hash >> 32).to_be_bytes())
    }
}

/// A value's name in an index: its namespace's tag, and 96 bits of its key's hash.
///
/// A read compares the whole namespace and key, so a collision can only cause a miss.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(transparent)]
pub struct Id([u8; 16]);

impl Id {
    pub fn tag(self) -> Tag {
        (u128::from_be_bytes(self.0) >> 96) as Tag
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(|bits| Self(bits.to_be_bytes()))
    }

    /// Bits that are already well mixed.
    pub fn bits(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}
