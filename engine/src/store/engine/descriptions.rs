//! The names of namespaces. An index holds only their tags.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::io::{Directory, Errand};
use crate::record::identity::{NamespaceId, Tag};
use crate::sync::Mutex;
use crate::tier::names::NAMESPACE;
use crate::{Error, Result};

pub const MAX_BYTES: u64 = 1 << 20;

/// What people are told of a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// Its identity: two namespaces share blocks exactly when their names are equal.
    pub name: String,
    /// Anything else worth showing. It has no bearing on identity.
    pub info: BTreeMap<String, String>,
}

pub struct Descriptions {
    directories: Vec<Arc<dyn Directory>>,
    /// Those of the namespaces that this process has opened.
    own: Mutex<BTreeMap<Tag, Vec<u8>>>,
}

fn read(directory: &dyn Directory, tag: Tag) -> Option<Description> {
    parse(&directory.read(&NAMESPACE.name(tag), MAX_BYTES).ok()?, tag)
}

/// Blocks work without their description, so a failure here is only logged.
fn write(directories: &[Arc<dyn Directory>], tag: Tag, text: &[u8]) {
    let name = NAMESPACE.name(tag);
    for directory in directories.iter().filter(|dir| read(&***dir, tag).is_none()) {
        let publish = |()| directory.publish_once(&name, &mut |out| out.write_all(text));
        if let Err(error) = directory.remove(&name).and_then(publish) {
            tracing::debug!(
                "cannot describe a namespace in {}: {error}",
                directory.path().display()
            );
        }
    }
}

pub fn parse(text: &[u8], tag: Tag) -> Option<Description> {
    let description: Description = serde_json::from_slice(text).ok()?;
    (NamespaceId::of(&description.name).tag() == tag).then_some(description)
}

impl Descriptions {
    pub fn new(directories: Vec<Arc<dyn Directory>>) -> Self {
        Self { directories, own: Mutex::default() }
    }

    pub fn add(&self, description: &Description, patience: Duration) -> Result<NamespaceId> {
        let text = serde_json::to_vec_pretty(description).expect("strings are valid JSON");
        if description.name.is_empty() || text.len() as u64 > MAX_BYTES {
            return Err(Error::Invalid(
                "a namespace needs a name, and at most 1 MiB of text".into(),
            ));
        }
        let id = NamespaceId::of(&description.name);
        self.own.lock().insert(id.tag(), text.clone());
        let directories = self.directories.clone();
        if let Err(error) =
            Errand::start(move || write(&directories, id.tag(), &text)).wait(patience)
        {
            tracing::debug!("cannot describe a namespace: {error}");
        }
        Ok(id)
    }

    /// Describes again our namespaces that were purged and have filled since.
    pub fn restore(&self, has_blocks: impl Fn(Tag) -> bool) {
        let own = self.own.lock().clone();
        let lost = own.iter().filter(|(tag, _)| self.get(**tag).is_none() && has_blocks(**tag));
        lost.for_each(|(&tag, text)| write(&self.directories, tag, text));
    }

    pub fn get(&self, tag: Tag) -> Option<Description> {
        self.directories.iter().find_map(|directory| read(&**directory, tag))
    }

    pub fn text(&self, tag: Tag) -> Option<Vec<u8>> {
        serde_json::to_vec_pretty(&self.get(tag)?).ok()
    }

    pub fn tags(&self) -> Vec<Tag> {
        let listed =
            self.directories.iter().filter_map(|directory| NAMESPACE.list(&**directory).ok());
        listed.flatten().map(|tag| tag as Tag).collect()
    }

    pub fn remove(&self, tag: Tag) -> Result<()> {
        self.directories.iter().try_for_each(|directory| {
            directory
                .remove(&NAMESPACE.name(tag))
                .map_err(Error::io("delete from", directory.path()))
        })
    }
}
