//! Requests to the remote, with deadlines, and what is known of its health.
//!
//! After a failure nobody waits for it again until a check in the background has succeeded.

use std::time::Duration;

use bytes::Bytes;

use crate::Error;
use crate::io::backend::{Backend, Fault};
use crate::sync::{Instant, Mutex};
use crate::tier::{Counter, Counters};

/// How long each try of a read may go without a byte. The second resumes the first.
const PATIENCES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// It need not exist: that it is absent shows that the bucket is there and readable.
const CHECK_NAME: &str = "check";

pub struct Link {
    pub backend: Box<dyn Backend>,
    /// The URL, without secrets.
    pub name: String,
    pub counters: Counters,
    pub requests: Counter,
    outage: Mutex<Option<Outage>>,
}

struct Outage {
    why: String,
    pause: Duration,
    checked_at: Instant,
}

impl Link {
    pub fn new(backend: Box<dyn Backend>, name: String) -> Self {
        let (counters, requests, outage) = Default::default();
        Self { backend, name, counters, requests, outage }
    }

    /// Why the remote is being passed over, if it is.
    pub fn problem(&self) -> Option<String> {
        self.outage.lock().as_ref().map(|outage| outage.why.clone())
    }

    pub fn is_up(&self) -> bool {
        self.outage.lock().is_none()
    }

    pub fn error(&self, action: &'static str, fault: Fault) -> Error {
        Error::io(action, self.name.as_ref())(std::io::Error::other(fault.into_cause()))
    }

    fn note<T>(&self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        if let Err(Fault::Failed(why)) = &outcome {
            let mut outage = self.outage.lock();
            if outage.is_none() {
                self.counters.failed(&self.error("use", Fault::Failed(why.clone())));
            }
            let pause =
                outage.as_ref().map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
            *outage = Some(Outage { why: why.clone(), pause, checked_at: Instant::now() });
        }
        outcome
    }

    /// Reads from `offset`, and returns how much there was, and the object's size.
    pub fn read(&self, name: &str, offset: u64, into: &mut [u8]) -> Result<(usize, u64), Fault> {
        match self.problem() {
            Some(why) => Err(Fault::Failed(why)),
            None => self.note(self.try_read(name, offset, into)),
        }
    }

    fn try_read(&self, name: &str, offset: u64, into: &mut [u8]) -> Result<(usize, u64), Fault> {
        let (mut filled, mut outcome) = (0, Err(Fault::Absent));
        for patience in PATIENCES {
            self.requests.add(1);
            outcome = self.backend.read(name, offset, into, &mut filled, patience);
            if !matches!(outcome, Err(Fault::Failed(_))) || filled == into.len() {
                break;
            }
        }
        outcome.map(|size| (filled, size))
    }

    /// The start of a small object, if it is there.
    pub fn read_small(&self, name: &str, most_bytes: usize) -> Result<Option<Vec<u8>>, Fault> {
        let mut bytes = vec![0; most_bytes];
        match self.read(name, 0, &mut bytes) {
            Err(Fault::Absent) => Ok(None),
            read => read.map(|(filled, _)| Some(bytes[..filled].to_vec())),
        }
    }

    pub fn write(&self, name: &str, parts: &[Bytes], replace: bool) -> Result<(), Fault> {
        self.requests.add(1);
        self.backend.write(name, parts, replace)
    }

    /// Writes an object that readers can do without. Some keys may create objects, but replace none.
    pub fn write_hint(&self, name: &str, content: Vec<u8>) -> Result<(), Fault> {
        match self.write(name, &[content.into()], true) {
            Err(Fault::Denied(_) | Fault::Exists) => Ok(()),
            written => written,
        }
    }

    /// Asks the remote whether it works, now.
    pub fn check(&self) -> Result<(), Fault> {
        let outcome = match self.try_read(CHECK_NAME, 0, &mut [0]) {
            Ok(_) | Err(Fault::Absent) => Ok(()),
            Err(Fault::Denied(why)) => Err(Fault::Failed(why)),
            Err(fault) => Err(fault),
        };
        if outcome.is_ok() && self.outage.lock().take().is_some() {
            tracing::info!("{} works again", self.name);
        }
        self.note(outcome)
    }

    /// Checks a remote that is down, if the pause since the last check is over.
    pub fn recover(&self) {
        let is_due = |outage: &Outage| outage.checked_at.elapsed() >= outage.pause;
        if self.outage.lock().as_ref().is_some_and(is_due) {
            let _ = self.check();
        }
    }
}
