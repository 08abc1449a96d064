//! What each event does to a catalog.

use super::{Catalog, Entry, Event, Standing};

const FORESEEN_EVENTS: usize = 128;

impl Catalog {
    pub(super) fn apply_all(&mut self, events: &[Event]) {
        for events in events.chunks(FORESEEN_EVENTS) {
            self.table.foresee(events.iter().filter_map(Event::id));
            events.chunk_by(are_neighbours).for_each(|run| self.apply_run(run));
        }
    }

    /// Applies one event, or puts that lie end to end. Those take their range in one step.
    fn apply_run(&mut self, run: &[Event]) {
        if let [Event::Put { entry: first, token }, .., Event::Put { entry: last, .. }] = run {
            self.release(*token);
            if self.gaps.take(first.address..last.range().end) {
                for event in run {
                    match *event {
                        Event::Put { entry, .. } if self.get(entry.id).is_none() => self.add(entry),
                        Event::Put { entry, .. } => self.gaps.give(entry.range()),
                        _ => unreachable!("only puts are neighbours"),
                    }
                }
                return;
            }
        }
        run.iter().for_each(|&event| self.apply(event));
    }

    /// Lists an entry whose id is absent, and whose range has been taken.
    fn add(&mut self, entry: Entry) {
        let standing = if self.live { Standing::Sound } else { Standing::Inherited };
        self.table.insert(entry, standing);
        self.candidates.get_mut().offer(&entry, self.table.entries().len());
        self.duel.stored(entry.id.bits(), entry.usage, self.table.entries().len());
        self.digest ^= digest(&entry);
        self.tick = self.tick.max(entry.usage.tick);
    }

    pub(super) fn apply(&mut self, event: Event) {
        match event {
            Event::Claim(claim) => {
                if !self.has_claim(claim.token) && self.gaps.take(claim.range()) {
                    self.claims.insert(claim.token, claim);
                    self.digest ^= claim.token;
                    self.wear.add(claim.bytes, claim.born_ms);
                }
            }
            Event::Release { token } => self.release(token),
            Event::Put { entry, token } => {
                self.release(token);
                if self.get(entry.id).is_none() && self.gaps.take(entry.range()) {
                    self.add(entry);
                }
            }
            Event::Touch { id, usage } => {
                let entries = self.entries().len();
                let candidates = self.candidates.get_mut();
                self.duel.used(id.bits(), usage, entries);
                candidates.reorder(self.duel.order());
                if let Some(entry) = self.table.get_mut(id)
                    && entry.usage.touch(usage)
                {
                    candidates.offer(entry, entries);
                    self.uses += 1;
                }
                self.tick = self.tick.max(usage.tick);
            }
            Event::Drop { id, address } => {
                if let Some(&entry) = self.get(id).filter(|entry| entry.address == address) {
                    self.table.remove(id);
                    self.gaps.give(entry.range());
                    self.digest ^= digest(&entry);
                }
            }
            Event::Purge(purge) if self.live => self.purges.push(purge),
            Event::Budget { bytes } => self.budget_bytes = bytes,
            Event::Wear(wear) => self.wear = wear,
            Event::Purge(_) | Event::Base { .. } | Event::Seal => {}
        }
    }

    fn release(&mut self, token: u64) {
        if let Some(claim) = self.claims.remove(&token) {
            self.gaps.give(claim.range());
            self.digest ^= token;
        }
    }
}

fn are_neighbours(left: &Event, right: &Event) -> bool {
    let (Event::Put { entry: left, token }, Event::Put { entry: right, token: next }) =
        (left, right)
    else {
        return false;
    };
    token == next && left.range().end == right.address && left.bytes.min(right.bytes) > 0
}

fn digest(entry: &Entry) -> u64 {
    (entry.id.bits() | 1).wrapping_mul(entry.address.rotate_left(1) | 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Claim;
    use crate::io::gaps::Gaps;
    use crate::policy::Usage;
    use crate::record::identity::NamespaceId;

    #[test]
    fn events_do_together_what_they_do_one_by_one() {
        let (mut random, mut address) = (fastrand::Rng::with_seed(1), 0);
        let [mut together, mut singly] = [(); 2].map(|()| Catalog::new(Gaps::endless(4)));
        for _ in 0..500 {
            let mut events: Vec<_> = singly.entries().iter().map(Entry::dropped).collect();
            events.retain(|_| random.bool());
            for _ in 0..20 {
                address = if random.u8(..5) == 0 { random.u64(..400) } else { address };
                let (id, token) =
                    (NamespaceId::of("a").id(&[random.u8(..60)]), random.u64(..8) / 7);
                let (bytes, usage) = (random.u32(..9), Usage::default());
                let entry = Entry { id, address, born_ms: 0, bytes, usage };
                events.push(match random.u8(..10) {
                    0 => Event::Claim(Claim { token, address, bytes: 12, born_ms: 0 }),
                    _ => Event::Put { entry, token },
                });
                address += u64::from(bytes);
            }
            together.apply_all(&events);
            events.iter().for_each(|&event| singly.apply(event));
            assert!(together.snapshot().eq(singly.snapshot()));
            assert_eq!(format!("{:?}", together.gaps), format!("{:?}", singly.gaps));
        }
    }
}
