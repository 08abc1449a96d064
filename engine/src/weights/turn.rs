//! One load's turn at a batch, which the host's other loads wait out and then find in the tiers.
//!
//! A turn is a lock on one byte, so it ends with its process. A stopped process keeps its locks, so
//! a holder also counts up in the file, and the others go ahead once that count stands still.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::io::File;

const RETRY_INTERVAL: Duration = Duration::from_millis(2);
const PULSE_INTERVAL: Duration = Duration::from_millis(500);
/// A holder whose count has stood still for this long is stopped.
const SILENCE: Duration = Duration::from_secs(3);
/// A holder that lives, and has had a batch for this long, may have a hung source.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Turn {
    _lock: Arc<dyn File>,
    _pulse: Sender<()>,
}

fn count(file: &dyn File, offset: u64) -> u64 {
    let mut bytes = [0; 8];
    let _ = file.read_at(&mut bytes, offset);
    u64::from_le_bytes(bytes)
}

impl Turn {
    /// Waits for the lock on `byte` of `file`, whose holder counts at `offset`. `None` if it gave up.
    pub fn take(
        file: Arc<dyn File>,
        byte: u64,
        offset: u64,
        is_wanted: impl Fn() -> bool,
    ) -> Option<Self> {
        let began_at = Instant::now();
        let (mut heard, mut heard_at) = (None, began_at);
        while !file.try_lock_byte(byte).ok()? {
            let count = Some(count(&*file, offset));
            if heard != count {
                (heard, heard_at) = (count, Instant::now());
            }
            if heard_at.elapsed() > SILENCE || began_at.elapsed() > PATIENCE || !is_wanted() {
                return None;
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        let ((pulse, ended), held) = (mpsc::channel(), Arc::downgrade(&file));
        let beat = move || {
            while ended.recv_timeout(PULSE_INTERVAL) == Err(RecvTimeoutError::Timeout)
                && let Some(file) = held.upgrade()
            {
                let _ = file.write_at(&count(&*file, offset).wrapping_add(1).to_le_bytes(), offset);
            }
        };
        // With no thread, the others merely fetch the batch too.
        let _ = std::thread::Builder::new().name("rewarm-turn".into()).spawn(beat);
        Some(Self { _lock: file, _pulse: pulse })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::{Access, Os, System};

    #[test]
    fn a_live_holder_counts_and_a_silent_one_is_passed() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("notes"), []).unwrap();
        let directory = Os.directory(dir.path(), false).unwrap();
        let open = || directory.open("notes", Access::Bytes).unwrap();
        let (watched, live) = (open(), Turn::take(open(), 0, 0, || true).unwrap());
        assert!(Turn::take(open(), 0, 0, || count(&*watched, 0) < 2).is_none());
        assert!(count(&*watched, 0) > 0);
        drop(live);

        let stopped = open();
        assert!(stopped.try_lock_byte(1).unwrap());
        let began_at = Instant::now();
        let is_wanted = || began_at.elapsed() < PATIENCE / 2 || panic!("it was waited for");
        assert!(Turn::take(open(), 1, 8, is_wanted).is_none());
    }
}
