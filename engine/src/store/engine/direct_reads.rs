//! Which drives each GPU can read without the host, as probes have shown.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::workers::Workers;
use crate::device::Gpu;
use crate::io::Threads;
use crate::sync::Mutex;
use crate::tier::disk::Volume;

/// Whether a probe has passed. Empty while it runs.
type Verdict = Arc<OnceLock<bool>>;

/// Which drives each GPU reads directly, and the threads that do it.
pub struct DirectReads {
    threads: Threads,
    /// By GPU and drive.
    verdicts: Mutex<BTreeMap<(u32, usize), Verdict>>,
    /// The reads block, so a hung drive must not take the threads that serve the other tiers.
    readers: OnceLock<Option<Workers>>,
}

impl DirectReads {
    pub fn new(threads: Threads) -> Self {
        Self { threads, verdicts: Mutex::default(), readers: OnceLock::new() }
    }

    /// The threads for direct reads, if the probe has passed. The first call starts the probe.
    pub fn readers(&self, gpu: &Arc<Gpu>, drive: usize, volume: &Volume) -> Option<&Workers> {
        let probe = || {
            let (verdict, gpu) = (Arc::new(OnceLock::new()), gpu.clone());
            let (answer, dir) = (verdict.clone(), volume.directory().path().to_owned());
            let _ =
                self.threads.spawn("probe", move || _ = answer.set(gpu.direct_reads(&dir).in_use));
            verdict
        };
        let mut verdicts = self.verdicts.lock();
        let passed =
            verdicts.entry((gpu.ordinal(), drive)).or_insert_with(probe).get() == Some(&true);
        passed
            .then(|| self.readers.get_or_init(|| Workers::start("direct", &self.threads).ok()))?
            .as_ref()
    }
}
