//! Applies `max_age`.

use std::time::Duration;

use super::Engine;
use crate::catalog::Entry;
use crate::tier::Tier;
use crate::tier::disk::holds;

/// A value that is dated further ahead was put under a wrong clock, and may be of any age.
const MAX_SKEW_MS: u64 = 3_600_000;

impl Engine {
    /// The moment before which a value is past `max_age`.
    pub fn oldest_ms(&self) -> u64 {
        let age_ms = |age: Duration| age.as_millis().try_into().unwrap_or(u64::MAX);
        self.max_age.map_or(0, |age| self.system.now_ms().saturating_sub(age_ms(age)))
    }

    /// Says of an entry whether it is within `max_age` now.
    pub fn is_young(&self) -> impl Fn(&Entry) -> bool + Copy + use<> {
        let oldest_ms = self.oldest_ms();
        let newest_ms = self.max_age.map_or(u64::MAX, |_| self.system.now_ms() + MAX_SKEW_MS);
        move |entry| (oldest_ms..=newest_ms).contains(&entry.born_ms)
    }

    /// Says of an entry whether it is young, or spared by `max_age`.
    pub fn is_fresh(&self) -> impl Fn(&Entry) -> bool + Copy + use<'_> {
        let is_young = self.is_young();
        move |entry| is_young(entry) || self.ageless.read().contains(&entry.id.tag())
    }

    /// Looks again at which models are open or pinned.
    pub fn heed_holds(&self) {
        let held = self.directories.iter().map(|directory| holds::held(&**directory));
        if self.max_age.is_some()
            && let Ok(held) = held.collect::<Result<Vec<_>, _>>()
        {
            *self.ageless.write() = held.concat();
        }
    }

    pub fn erase_expired(&self, tier: &dyn Tier) -> std::io::Result<()> {
        self.heed_holds();
        let is_fresh = self.is_fresh();
        tier.erase_where(&|entry| !is_fresh(entry))
    }

    /// Makes way for new values of keys whose old ones have expired.
    pub fn erase_expired_among(&self, new: &[Entry]) {
        if self.max_age.is_none() {
            return;
        }
        let is_fresh = self.is_fresh();
        let expired = |tier: &dyn Tier| -> Vec<Entry> {
            let catalog = tier.ledger().view();
            let old = new.iter().filter_map(|entry| catalog.get(entry.id));
            old.filter(|entry| !is_fresh(entry)).copied().collect()
        };
        self.memory_tiers().iter().for_each(|tier| tier.report(tier.erase(&expired(&**tier))));
        for drive in &self.drives {
            drive.erase(expired(&*drive.volume));
        }
    }
}
