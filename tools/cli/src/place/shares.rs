//! A fingerprint: how much of each of a GPU's four resources is in use.

use serde::ser::{Serialize, SerializeMap, Serializer};

/// The shares' names, in their order.
pub const NAMES: [&str; 4] = ["memory", "bandwidth", "compute", "link"];
/// Shares are counted in these parts of the whole, so that their sums are exact.
pub const WHOLE: u32 = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shares(pub [u32; 4]);

impl Shares {
    pub fn from_fractions(fractions: [f64; 4]) -> Self {
        Self(fractions.map(|fraction| (fraction * f64::from(WHOLE)).round() as u32))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|share| self.0[share] + other.0[share]))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(std::array::from_fn(|share| self.0[share].saturating_sub(other.0[share])))
    }

    pub fn within(self, limits: Self) -> bool {
        (0..4).all(|share| self.0[share] <= limits.0[share])
    }

    /// The place of the largest share.
    pub fn busiest(self) -> usize {
        (0..4).rev().max_by_key(|&share| self.0[share]).unwrap_or_default()
    }

    pub fn most(self) -> u32 {
        self.0[self.busiest()]
    }

    pub fn sum(self) -> u64 {
        self.0.iter().map(|&share| u64::from(share)).sum()
    }

    pub fn percent(self, share: usize) -> String {
        format!("{}%", f64::from(self.0[share]) / f64::from(WHOLE / 100))
    }
}

impl Serialize for Shares {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(4))?;
        for (name, share) in NAMES.iter().zip(self.0) {
            map.serialize_entry(name, &(f64::from(share) / f64::from(WHOLE)))?;
        }
        map.end()
    }
}
