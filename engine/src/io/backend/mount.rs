//! A shared mount: an object store of files, with the permissions and the litter of a file system.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::local::LocalFileSystem;
use url::Url;

use super::objects::Objects;
use super::{Backend, Fault, Object, step_end};
use crate::io::is_a_groups;
use crate::{Error, Result};

pub struct Mount {
    objects: Objects,
    root: PathBuf,
    /// The folder above the URL's. Without it, the URL is mistyped or nothing is mounted there.
    above: PathBuf,
}

impl Mount {
    pub fn new(url: &Url, root: &str) -> Result<Self> {
        let mount = url.to_file_path().expect("the URL was checked");
        let path = object_store::path::Path::from_absolute_path(&mount);
        let path = path.map_err(|why| Error::Invalid(format!("remote: {why}")))?;
        let files = Arc::new(LocalFileSystem::new().with_fsync(true));
        Ok(Self {
            objects: Objects::new(url, (files, path), root)?,
            root: mount.join(root),
            above: mount.parent().unwrap_or(&mount).into(),
        })
    }

    fn check_found(&self) -> Result<(), Fault> {
        if !self.above.is_dir() {
            let above = self.above.display();
            return Err(Fault::Failed(format!("there is no folder {above}: is it mounted?")));
        }
        Ok(())
    }
}

/// Makes a folder that is the owner's alone, or its group's if the folder above it is. Says which.
fn make_folder(folder: &Path) -> std::io::Result<bool> {
    if !folder.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        if is_a_groups(folder.join("..").metadata()?.mode()) {
            // Refused only if another user has just made it, and will do the same.
            let _ = fs::set_permissions(folder, Permissions::from_mode(0o2770));
        }
    }
    Ok(is_a_groups(folder.metadata()?.mode()))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Backend for Mount {
    fn read(
        &self,
        name: &str,
        offset: u64,
        into: &mut [u8],
        filled: &mut usize,
        patience: Duration,
    ) -> Result<u64, Fault> {
        loop {
            let end = step_end(*filled, into.len());
            let size = match self.objects.read(name, offset, &mut into[..end], filled, patience) {
                Err(Fault::Absent) => self.check_found().and(Err(Fault::Absent)),
                read => read,
            }?;
            if *filled < end || end == into.len() {
                return Ok(size);
            }
        }
    }

    fn arrived_bytes(&self) -> u64 {
        self.objects.arrived_bytes()
    }

    fn write(&self, name: &str, parts: &[Bytes], replace: bool) -> Result<(), Fault> {
        let refused = |why: std::io::Error| {
            self.objects.fault(&object_store::Error::Generic { store: "mount", source: why.into() })
        };
        self.check_found()?;
        let file = self.root.join(name);
        let folder = file.parent().expect("it is below the root");
        let is_shared =
            make_folder(&self.root).and_then(|_| make_folder(folder)).map_err(refused)?;
        self.objects.write(name, parts, replace)?;
        // Until now its folder has kept strangers out.
        let _ = fs::set_permissions(
            file,
            Permissions::from_mode(if is_shared { 0o660 } else { 0o600 }),
        );
        Ok(())
    }

    fn delete(&self, names: &[String]) -> Result<(), Fault> {
        self.objects.delete(names)
    }

    /// A file is written as `NAME#1`, which listings leave out.
    fn remove_drafts(&self, folder: &str, age: Duration, is_ours: fn(&str) -> bool) {
        let is_draft = |path: &PathBuf| {
            let (name, number) = path.strip_prefix(&self.root).ok()?.to_str()?.rsplit_once('#')?;
            let is_old =
                path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default() >= age;
            Some(is_ours(name) && is_old && number.parse::<u32>().is_ok())
        };
        let folders =
            children(&self.root).filter(|path| folder.is_empty() || path.ends_with(folder));
        let drafts = folders
            .flat_map(|folder| children(&folder))
            .filter(|path| is_draft(path) == Some(true));
        drafts.for_each(|draft| _ = fs::remove_file(draft));
    }

    fn list(&self, folder: &str, visit: &mut dyn FnMut(Object)) -> Result<(), Fault> {
        self.objects.list(folder, visit)
    }
}
