//! A directory whose calls, and those of its files, have deadlines.
//!
//! Each call is an [`Errand`], so this suits small files. While one is late, the others fail at once.

use std::io::{Error, ErrorKind, Result, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Abilities, Access, Directory, Errand, File, Owners, Room, Status};
use crate::sync::Mutex;

/// How long a call may take.
#[derive(Clone, Copy)]
pub struct Deadlines {
    pub usual: Duration,
    /// For one that makes something durable, which a busy disk is slow at.
    pub durable: Duration,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self { usual: Duration::from_secs(10), durable: Duration::from_secs(60) }
    }
}

struct Watch {
    deadlines: Deadlines,
    /// Whether a server, and not the kernel, answers for locks.
    is_served: bool,
    /// Lives until the last call that was given up has ended.
    late: Mutex<Weak<()>>,
}

struct Patient<T: ?Sized> {
    inner: Arc<T>,
    watch: Arc<Watch>,
    /// Dropped after `inner`.
    _closer: Option<Closer>,
}

/// The last hold on a file. Closing one can wait for a server too.
struct Closer(Option<Arc<dyn File>>, Arc<Watch>);

impl Drop for Closer {
    fn drop(&mut self) {
        let (file, watch) = (self.0.take(), &self.1);
        let closing = Errand::start(move || drop(file));
        if !watch.is_hung() {
            let _ = closing.wait(watch.deadlines.usual);
        }
    }
}

impl Watch {
    fn is_hung(&self) -> bool {
        self.late.lock().strong_count() > 0
    }
}

/// Gives every call to `directory` a deadline.
pub fn patient(directory: Arc<dyn Directory>, deadlines: Deadlines) -> Arc<dyn Directory> {
    let watch =
        Watch { deadlines, is_served: directory.abilities().network, late: Mutex::default() };
    Arc::new(Patient { inner: directory, watch: watch.into(), _closer: None })
}

impl<T: ?Sized + Send + Sync + 'static> Patient<T> {
    fn within<R: Send + 'static>(
        &self,
        patience: Duration,
        call: impl FnOnce(&T) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        if self.watch.is_hung() {
            return Err(Error::new(ErrorKind::TimedOut, "the disk is hung or overloaded"));
        }
        let (inner, running) = (self.inner.clone(), Arc::new(()));
        let late = Arc::downgrade(&running);
        let errand = Errand::start(move || (call(&inner), drop((inner, running))).0);
        errand.wait(patience).inspect_err(|_| *self.watch.late.lock() = late)?
    }

    fn ask<R: Send + 'static>(
        &self,
        call: impl FnOnce(&T) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        self.within(self.watch.deadlines.usual, call)
    }

    fn persist(&self, call: impl FnOnce(&T) -> Result<()> + Send + 'static) -> Result<()> {
        self.within(self.watch.deadlines.durable, call)
    }

    fn lock(&self, call: impl FnOnce(&T) -> Result<bool> + Send + 'static) -> Result<bool> {
        if self.watch.is_served { self.ask(call) } else { call(&self.inner) }
    }
}

impl Directory for Patient<dyn Directory> {
    fn path(&self) -> &Path {
        self.inner.path()
    }

    fn owners(&self) -> Owners {
        self.inner.owners()
    }

    fn abilities(&self) -> Abilities {
        self.inner.abilities()
    }

    fn room(&self) -> Result<Room> {
        self.ask(|it| it.room())
    }

    fn list(&self) -> Result<Vec<String>> {
        self.ask(|it| it.list())
    }

    fn open(&self, name: &str, access: Access) -> Result<Arc<dyn File>> {
        let name = name.to_owned();
        let inner = self.ask(move |it| it.open(&name, access))?;
        let _closer = Some(Closer(Some(inner.clone()), self.watch.clone()));
        Ok(Arc::new(Patient { inner, watch: self.watch.clone(), _closer }))
    }

    fn read(&self, name: &str, limit_bytes: u64) -> Result<Vec<u8>> {
        let name = name.to_owned();
        self.ask(move |it| it.read(&name, limit_bytes))
    }

    fn publish(
        &self,
        name: &str,
        fill: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let (name, mut content) = (name.to_owned(), Vec::new());
        fill(&mut content)?;
        self.persist(move |it| it.publish(&name, &mut |out| out.write_all(&content)))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.ask(move |it| it.remove(&name))
    }

    fn remove_drafts(&self) -> Result<()> {
        self.ask(|it| it.remove_drafts())
    }

    fn sync(&self) -> Result<()> {
        self.persist(|it| it.sync())
    }
}

impl File for Patient<dyn File> {
    fn status(&self) -> Result<Status> {
        self.ask(|it| it.status())
    }

    fn read_at(&self, into: &mut [u8], offset: u64) -> Result<usize> {
        match self.inner.read_cached_at(into, offset) {
            Ok(bytes) if bytes == into.len() => return Ok(bytes),
            _ => {}
        }
        let mut own = vec![0; into.len()];
        let (bytes, own) = self.ask(move |it| Ok((it.read_at(&mut own, offset)?, own)))?;
        into[..bytes].copy_from_slice(&own[..bytes]);
        Ok(bytes)
    }

    fn write_at(&self, from: &[u8], offset: u64) -> Result<usize> {
        let from = from.to_vec();
        self.ask(move |it| it.write_at(&from, offset))
    }

    fn append(&self, bytes: &[u8]) -> Result<()> {
        let bytes = bytes.to_vec();
        self.ask(move |it| it.append(&bytes))
    }

    fn resize(&self, bytes: u64) -> Result<()> {
        self.ask(move |it| it.resize(bytes))
    }

    fn punch(&self, range: Range<u64>) -> Result<()> {
        self.ask(move |it| it.punch(range))
    }

    fn sync(&self) -> Result<()> {
        self.persist(|it| it.sync())
    }

    fn try_lock(&self) -> Result<bool> {
        self.lock(|it| it.try_lock())
    }

    fn try_lock_shared(&self) -> Result<bool> {
        self.lock(|it| it.try_lock_shared())
    }

    fn try_lock_byte(&self, offset: u64) -> Result<bool> {
        self.lock(move |it| it.try_lock_byte(offset))
    }

    fn is_locked_from(&self, offset: u64) -> Result<bool> {
        self.lock(move |it| it.is_locked_from(offset))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
