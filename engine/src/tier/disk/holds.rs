//! The namespaces that a drive evicts last: those that a live process holds, and those pinned.

use std::io::Result;
use std::sync::Arc;
use std::time::Duration;

use crate::io::{Access, Directory, File};
use crate::record::identity::Tag;
use crate::sync::{self, Instant, Mutex};
use crate::tier::names::{HOLD, PIN};

const MAX_OWNER_BYTES: u64 = 16 << 10;
const ATTEMPTS: usize = 100;
const FRESH_FOR: Duration = Duration::from_millis(100);

/// The held and pinned tags of one directory, as last seen.
#[derive(Default)]
pub struct Holds(Mutex<(Option<Instant>, Vec<Tag>)>);

impl Holds {
    pub fn current(&self, directory: &dyn Directory) -> Vec<Tag> {
        let mut seen = self.0.lock();
        if seen.0.is_none_or(|at| at.elapsed() > FRESH_FOR)
            && let Ok(tags) = held(directory)
        {
            *seen = (Some(Instant::now()), tags);
        }
        seen.1.clone()
    }
}

/// Holds a namespace until the file is dropped, or the process dies.
pub fn hold(directory: &dyn Directory, tag: Tag) -> Result<Arc<dyn File>> {
    let name = HOLD.name(tag);
    let open = || directory.open(&name, Access::Append);
    let file =
        open().or_else(|_| directory.publish_once(&name, &mut |_| Ok(())).and_then(|()| open()))?;
    // `held` locks the file for a moment to learn that nobody else does.
    for _ in 0..ATTEMPTS {
        if file.try_lock_shared()? {
            break;
        }
        sync::sleep(Duration::from_millis(1));
    }
    Ok(file)
}

/// Makes `tag`, or nothing, the one namespace that `owner` has pinned. Says whether it had another.
pub fn pin(directory: &dyn Directory, owner: &str, tag: Option<Tag>) -> Result<bool> {
    if let Some(tag) = tag {
        directory.publish_once(&PIN.name(tag), &mut |out| out.write_all(owner.as_bytes()))?;
    }
    let others = PIN.list(directory)?.into_iter().filter(|&other| Some(other as Tag) != tag);
    let is_owned = |name: &String| {
        directory.read(name, MAX_OWNER_BYTES).is_ok_and(|found| found == owner.as_bytes())
    };
    let mut owned = others.map(|other| PIN.name(other)).filter(is_owned);
    owned.try_fold(false, |_, name| directory.remove(&name).map(|()| true))
}

/// The tags that are held or pinned now.
pub fn held(directory: &dyn Directory) -> Result<Vec<Tag>> {
    let is_locked = |tag: &u64| {
        let locked = directory.open(&HOLD.name(*tag), Access::Append).and_then(|it| it.try_lock());
        locked.is_ok_and(|granted| !granted)
    };
    let in_use = HOLD.list(directory)?.into_iter().filter(is_locked);
    Ok(in_use.chain(PIN.list(directory)?).map(|tag| tag as Tag).collect())
}
