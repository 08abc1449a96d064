//! The remote tier as a store holds it: the tier, its threads, and what waits to be sent.

use std::sync::Arc;

use super::Engine;
use super::meter::Pace;
use super::upload_queue::Uploads;
use super::workers::Workers;
use crate::io::Threads;
use crate::tier::remote::Remote;

const LOOKUP_THREADS: usize = 16;
/// Each holds one piece, so this bounds the memory of downloads too.
const FETCH_THREADS: usize = 12;

pub struct RemoteAccess {
    pub tier: Arc<Remote>,
    pub uploads: Arc<Uploads>,
    pub seekers: Workers,
    pub fetchers: Workers,
    pub pace: Pace,
}

impl RemoteAccess {
    pub fn start(tier: Remote, threads: &Threads) -> std::io::Result<Self> {
        Ok(Self {
            tier: Arc::new(tier),
            uploads: Arc::default(),
            seekers: Workers::sized("seek", LOOKUP_THREADS, threads)?,
            fetchers: Workers::sized("fetch", FETCH_THREADS, threads)?,
            pace: Pace::default(),
        })
    }
}

impl Drop for RemoteAccess {
    fn drop(&mut self) {
        self.uploads.stop();
    }
}

impl Engine {
    pub fn remote_tier(&self) -> Option<&Remote> {
        self.remote.as_ref().map(|remote| &*remote.tier)
    }

    /// The remote tier, if there is one and it works.
    pub fn working_remote(&self) -> Option<&RemoteAccess> {
        self.remote.as_ref().filter(|remote| remote.tier.link.is_up())
    }
}
