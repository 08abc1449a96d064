//! The hits of LRU, and of the best policy there can be.

use std::collections::BTreeSet;

use crate::input::trace::Trace;

/// Evicts the least recently used chain, from its tail.
pub fn lru(trace: &Trace, capacity: usize) -> usize {
    hits(trace, capacity, |request, _| request)
}

/// Belady's rule: evicts the block whose next use is furthest off.
pub fn optimum(trace: &Trace, capacity: usize) -> usize {
    let (count, mut next_use) = (trace.requests.len(), vec![0; trace.distinct_blocks]);
    let mut nearness = vec![Vec::new(); count];
    for (at, request) in trace.requests.iter().enumerate().rev() {
        let swap = |&block: &u32| std::mem::replace(&mut next_use[block as usize], count - at);
        nearness[at] = request.blocks.iter().map(swap).collect();
    }
    hits(trace, capacity, |request, depth| nearness[request][depth])
}

/// Keeps the blocks of most `worth`, which is given for each request and depth.
fn hits(trace: &Trace, capacity: usize, worth: impl Fn(usize, usize) -> usize) -> usize {
    let (mut worths, mut held, mut hits) = (vec![None; trace.distinct_blocks], BTreeSet::new(), 0);
    for (at, request) in trace.requests.iter().enumerate() {
        hits +=
            request.blocks.iter().take_while(|&&block| worths[block as usize].is_some()).count();
        // A block's number is above its parent's, so of equal worths the tail goes first.
        for (depth, &block) in request.blocks.iter().enumerate() {
            if let Some(old) = worths[block as usize].replace(worth(at, depth)) {
                held.remove(&(old, !block));
            }
            held.insert((worth(at, depth), !block));
        }
        while held.len() > capacity
            && let Some((_, flipped)) = held.pop_first()
        {
            worths[!flipped as usize] = None;
        }
    }
    hits
}
