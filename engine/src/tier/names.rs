//! The names of a store's files. A file with any other name is never touched.

use std::io::Result;

use crate::io::Directory;

/// The version of the files that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// A kind of file, named by a number in fixed-width hexadecimal and a suffix.
#[derive(Clone, Copy)]
pub struct Kind {
    digits: usize,
    suffix: &'static str,
}

/// Empty. Its number is the format's version, which damage to contents therefore cannot change.
pub const FORMAT: Kind = Kind { digits: 4, suffix: ".rewarm-format" };
/// A generation of a drive's log.
pub const INDEX: Kind = Kind { digits: 16, suffix: ".rewarm-index" };
/// A segment of records.
pub const DATA: Kind = Kind { digits: 8, suffix: ".rewarm-data" };
/// The way to a DRAM pool.
pub const POOL: Kind = Kind { digits: 16, suffix: ".rewarm-pool" };
/// The chains that one process has yet to upload.
pub const UPLOADS: Kind = Kind { digits: 16, suffix: ".rewarm-uploads" };
/// The description of the namespace with this tag.
pub const NAMESPACE: Kind = Kind { digits: 8, suffix: ".rewarm-namespace" };
/// Empty. Those who use the model with this tag keep it locked.
pub const HOLD: Kind = Kind { digits: 8, suffix: ".rewarm-hold" };
/// Pins the model with this tag, and names its source.
pub const PIN: Kind = Kind { digits: 8, suffix: ".rewarm-pin" };
/// What the processes that load the model with this tag tell each other.
pub const NOTES: Kind = Kind { digits: 8, suffix: ".rewarm-notes" };

impl Kind {
    pub fn name(self, number: impl Into<u64>) -> String {
        format!("{:0digits$x}{}", number.into(), self.suffix, digits = self.digits)
    }

    /// The numbers of the files of this kind in `directory`, in order.
    pub fn list(self, directory: &dyn Directory) -> Result<Vec<u64>> {
        let number = |name: String| {
            let number = u64::from_str_radix(name.strip_suffix(self.suffix)?, 16).ok()?;
            (name.len() == self.digits + self.suffix.len() && self.name(number) == name)
                .then_some(number)
        };
        let mut numbers: Vec<_> = directory.list()?.into_iter().filter_map(number).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }
}

/// Makes a directory known as a store of this format.
pub fn mark_as_store(directory: &dyn Directory) -> Result<()> {
    let marker = FORMAT.name(FORMAT_VERSION);
    if directory.read(&marker, 0).is_ok() {
        return Ok(());
    }
    directory.publish_once(&marker, &mut |_| Ok(()))
}
