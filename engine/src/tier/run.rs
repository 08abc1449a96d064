//! Runs: records that are encoded, copied and written together.

use crate::catalog::Entry;
use crate::io::Buffer;

/// Records back to back from the start of a buffer. Each entry's address is its offset.
pub struct Run {
    pub buffer: Buffer,
    pub entries: Vec<Entry>,
}

impl Run {
    /// A run of the records that lie back to back in `buffer`, with the sizes of `entries`.
    pub fn packed(mut buffer: Buffer, mut entries: Vec<Entry>) -> Self {
        let mut at = 0;
        for entry in &mut entries {
            entry.address = at;
            at += u64::from(entry.bytes);
        }
        buffer.truncate(at as usize);
        Self { buffer, entries }
    }
}

pub fn total_bytes(entries: &[Entry]) -> usize {
    entries.iter().map(Entry::size_bytes).sum()
}

/// Cuts `items` into runs of about `limit_bytes`.
pub fn groups<T>(items: Vec<T>, limit_bytes: usize, bytes: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let (mut groups, mut held) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        held += bytes(&item);
        match groups.last_mut() {
            Some(group) if held <= limit_bytes => group.push(item),
            _ => {
                held = bytes(&item);
                groups.push(vec![item]);
            }
        }
    }
    groups
}
