//! Turns settings into a running engine.

pub mod steps;

use std::sync::Arc;
use std::time::Duration;

use self::steps::Opener;
use super::engine::descriptions::Descriptions;
use super::engine::gpus::Gpus;
use super::engine::outbox::Outbox;
use super::engine::remote::RemoteAccess;
use super::engine::workers::Workers;
use super::engine::write_budget::WriteBudget;
use super::engine::{Engine, open_patience};
use crate::io::{Deadlines, Os, Staging, System, Threads};
use crate::tier::disk::Drive;
use crate::tier::remote::Remote;
use crate::{Error, Result, Settings};

/// What a store runs on. Tests replace parts of it.
#[derive(Clone)]
pub struct Environment {
    /// Files, the clock and randomness.
    pub system: Arc<dyn System>,
    /// How long a get may make no progress before its remaining keys miss.
    pub read_patience: Duration,
    /// How long a put, a flush or an open may make no progress before it fails. An open gets at
    /// least ten seconds.
    pub write_patience: Duration,
}

impl Default for Environment {
    fn default() -> Self {
        let Deadlines { usual: read_patience, durable: write_patience } = Deadlines::default();
        Self { system: Arc::new(Os), read_patience, write_patience }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To put and get: the store is made if missing, and brought within this opener's budgets.
    Use,
    /// To look and tidy: nothing is made, and nothing is evicted unasked.
    Inspect,
}

pub fn engine(
    settings: &Settings,
    environment: Environment,
    purpose: Purpose,
    threads: &Threads,
) -> Result<Engine> {
    let Environment { system, read_patience, write_patience } = environment;
    let opener = Opener {
        system: system.clone(),
        purpose,
        patience: open_patience(write_patience),
        passed_over: Default::default(),
    };
    let directories = match opener.directories(&settings.dirs) {
        // A job that tends the remote has no store of its own.
        Err(Error::Io { cause, .. })
            if purpose == Purpose::Inspect
                && settings.remote.is_some()
                && cause.kind() == std::io::ErrorKind::NotFound =>
        {
            Vec::new()
        }
        found => found?,
    };
    let home = directories.first().map_or(&*settings.dirs[0], |first| first.path()).to_owned();
    let staging = Staging::over(system.buffers().map_err(Error::io("map buffers for", &home))?);
    if purpose == Purpose::Use {
        opener.check_dram(settings.dram)?;
    }
    // An inspection must see what a tier holds, even one that this opener would turn off.
    let disk = settings.disk.filter(|&bytes| bytes > 0 || purpose == Purpose::Use);
    let share = disk.map(|bytes| bytes / settings.dirs.len() as u64);
    let drive = |volume| {
        Drive::start(volume, &staging, threads).map_err(Error::io("start threads for", &home))
    };
    let drives = if share == Some(0) || directories.is_empty() {
        vec![]
    } else {
        opener.volumes(&directories, share)?.into_iter().map(drive).collect::<Result<_>>()?
    };
    // After the drives, whose evictions may make room for the pool's file.
    let dram = directories.first().map(|first| opener.dram(settings, first));
    let dram = dram.transpose()?.flatten();
    let workers =
        |role| Workers::start(role, threads).map_err(Error::io("start threads for", &home));
    let remote = |url| {
        let remote = Remote::new(url, settings.max_age, &*system)?;
        // A remote that does not work is logged now, and passed over until it does.
        let _ = (purpose == Purpose::Use).then(|| remote.link.check());
        RemoteAccess::start(remote, threads).map_err(Error::io("start threads for", &home))
    };
    let hbm_bytes = settings.hbm.filter(|&bytes| bytes > 0 && purpose == Purpose::Use);
    Ok(Engine {
        gpus: Gpus::new(hbm_bytes, staging.clone(), dram.clone(), system.clone(), threads.clone())?,
        remote: settings.remote.as_deref().map(remote).transpose()?,
        outbox: Outbox::new(staging.span().bytes / 2),
        descriptions: Descriptions::new(directories.clone()),
        loaders: workers("load")?,
        savers: workers("save")?,
        max_age: settings.max_age,
        write_budget: WriteBudget::new(
            settings.daily_writes,
            directories.iter().filter_map(|directory| opener.room(directory)),
        ),
        passed_over: opener.passed_over.take(),
        ageless: Default::default(),
        tick: Default::default(),
        history: Default::default(),
        closing: Default::default(),
        misses: Default::default(),
        stalls: Default::default(),
        drives,
        dram,
        directories,
        home,
        staging,
        system,
        read_patience,
        write_patience,
    })
}
