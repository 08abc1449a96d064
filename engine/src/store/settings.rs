//! The settings of a store, each under one name in every interface.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Error, Result};

/// Anything less is surely a number without its unit.
pub(super) const LEAST_BUDGET_BYTES: u64 = 16 << 10;

/// How to open a store. What is left unset comes from `REWARM_*` variables, then from defaults.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// The store's directories, one a drive. Default: `rewarm` in the user's cache directory.
    pub dirs: Vec<PathBuf>,
    /// The budget of each GPU in bytes. Default: off.
    pub hbm: Option<u64>,
    /// The budget of host memory in bytes. Default: an eighth of what the process may use.
    pub dram: Option<u64>,
    /// The budget of all directories together in bytes. Default: what leaves 20% of each disk free.
    pub disk: Option<u64>,
    /// The URL of the remote tier. It may hold a password, so settings are never printed.
    pub remote: Option<String>,
    /// Blocks older than this are erased. Default: never.
    pub max_age: Option<Duration>,
    /// The most KV blocks to write to the drives in a day. Default: no limit.
    pub daily_writes: Option<DailyWrites>,
}

/// A daily budget of writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DailyWrites {
    /// For all drives together.
    Bytes(u64),
    /// Thousandths of the size of their file systems: 1,000 is one drive write per day.
    DriveThousandths(u64),
}

impl std::str::FromStr for DailyWrites {
    type Err = Error;

    /// Reads a size or a number of drive writes, as data sheets give it: `2TB`, `0.3 DWPD`.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_lowercase();
        let parsed = match lower.strip_suffix("dwpd") {
            Some(count) => (count.trim().parse::<f64>().ok())
                .filter(|count| (0.0..1e6).contains(count))
                .map(|count| Self::DriveThousandths((count * 1000.0).ceil() as u64)),
            None => parse_size(lower.trim_end_matches("/day")).ok().map(Self::Bytes),
        };
        match parsed {
            Some(Self::Bytes(..LEAST_BUDGET_BYTES)) | None => Err(Error::Invalid(format!(
                "{text:?} is not a day's writes: write it like 2TB, or 0.3dwpd for drive writes"
            ))),
            Some(writes) => Ok(writes),
        }
    }
}

impl Settings {
    /// The name of every setting.
    pub const NAMES: [&str; 7] =
        ["dir", "hbm", "dram", "disk", "remote", "max_age", "daily_writes"];

    /// Sets `name` from text as people type it. Each `dir` adds a directory.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let named = |error: Error| Error::Invalid(format!("{name}: {error}"));
        match name {
            "dir" => self.dirs.push(text.into()),
            "hbm" => self.hbm = Some(parse_size(text).map_err(named)?),
            "dram" => self.dram = Some(parse_size(text).map_err(named)?),
            "disk" => self.disk = Some(parse_size(text).map_err(named)?),
            "remote" => self.remote = Some(text.trim().to_owned()),
            "max_age" => self.max_age = Some(parse_duration(text).map_err(named)?),
            "daily_writes" => self.daily_writes = Some(text.parse().map_err(named)?),
            _ => {
                let names = Self::NAMES.join(", ");
                return Err(Error::Invalid(format!("unknown setting {name:?}: use {names}")));
            }
        }
        Ok(())
    }

    /// The environment variable of the setting `name`.
    pub fn variable(name: &str) -> String {
        format!("REWARM_{}", name.to_uppercase())
    }

    /// Fills what is unset from the environment, names the default directory, and checks it all.
    pub fn resolve(&self) -> Result<Self> {
        self.resolve_from(|name| std::env::var_os(name).filter(|value| !value.is_empty()))
    }

    fn resolve_from(&self, environment: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut resolved = self.clone();
        let given = [
            !self.dirs.is_empty(),
            self.hbm.is_some(),
            self.dram.is_some(),
            self.disk.is_some(),
            self.remote.is_some(),
            self.max_age.is_some(),
            self.daily_writes.is_some(),
        ];
        for (name, _) in Self::NAMES.into_iter().zip(given).filter(|(_, given)| !given) {
            let variable = Self::variable(name);
            match environment(&variable) {
                Some(value) if name == "dir" => {
                    let dirs = std::env::split_paths(&value);
                    resolved.dirs.extend(dirs.filter(|dir| !dir.as_os_str().is_empty()));
                }
                Some(value) => resolved
                    .set(name, &value.to_string_lossy())
                    .map_err(|error| Error::Invalid(format!("{error} (from {variable})")))?,
                None => {}
            }
        }
        if resolved.dirs.is_empty() {
            let cache = environment("XDG_CACHE_HOME").map(PathBuf::from);
            let cache = cache.filter(|cache| cache.is_absolute()).unwrap_or("~/.cache".into());
            resolved.dirs.push(default_dir(&expand_home(cache)?, crate::io::is_on_a_network));
        }
        resolved.dirs = resolved.dirs.into_iter().map(expand_home).collect::<Result<_>>()?;
        resolved.check().map(|()| resolved)
    }

    fn check(&self) -> Result<()> {
        let invalid = |message: String| Err(Error::Invalid(message));
        for (name, budget) in [("hbm", self.hbm), ("dram", self.dram), ("disk", self.disk)] {
            if let Some(bytes @ 1..LEAST_BUDGET_BYTES) = budget {
                return invalid(format!(
                    "{name}: {bytes} bytes can hold nothing: give a unit, as in \"{bytes}GiB\", \
                     or 0 to turn the tier off"
                ));
            }
        }
        if self.dirs.iter().any(|dir| dir.as_os_str().is_empty()) {
            return invalid("dir: the path is empty".into());
        }
        if self.dirs.iter().any(|dir| dir.to_string_lossy().contains("://")) {
            return invalid("dir: give a local directory, not a URL".into());
        }
        if self.dirs.iter().any(|dir| dir.to_string_lossy().contains(":/") && !dir.exists()) {
            return invalid("dir: for several drives, give a list or repeat --dir".into());
        }
        if self.max_age.is_some_and(|age| age.as_millis() == 0) {
            return invalid("max_age: 0 would erase every block at once: leave it unset".into());
        }
        self.remote.as_deref().map(crate::io::backend::parse).transpose()?;
        if (self.hbm.unwrap_or(0), self.dram, self.disk) == (0, Some(0), Some(0)) {
            return invalid("every tier is off: give dram or disk a budget".into());
        }
        Ok(())
    }
}

/// A store belongs to one host, so in a home that hosts share each has its own.
fn default_dir(cache: &Path, is_shared: impl Fn(&Path) -> bool) -> PathBuf {
    let usual = cache.join("rewarm");
    if !usual.ancestors().find(|path| path.exists()).is_some_and(is_shared) {
        return usual;
    }
    let host = rustix::system::uname().nodename().to_string_lossy().replace('/', "-");
    let own = cache.join(format!("rewarm-{host}"));
    tracing::warn!("the store is in {}, on a network: set dir to a local drive", own.display());
    own
}

/// A path in a JSON config or a Python string has had no shell to expand its `~`.
pub(crate) fn expand_home(path: PathBuf) -> Result<PathBuf> {
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path) };
    let homeless =
        || Error::Invalid("this user has no home directory: name a path without ~".into());
    Ok(std::env::home_dir().ok_or_else(homeless)?.join(rest))
}

/// Reads a size: `4096`, `4GiB`, `4Gi`, `1.5 gb`. `G` and `GB` are powers of ten.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    size.filter(|&bytes| bytes < 1 << 62).ok_or_else(|| {
        Error::Invalid(format!("{text:?} is not a size: write it like 4GiB, 500 MB or 1.5Ti"))
    })
}

/// Reads a time: `90` seconds, `15m`, `1h 30min`, `7d`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    duration.ok_or_else(|| {
        Error::Invalid(format!("{text:?} is not a time: write it like 90s, 15m, 12h or 7d"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4GiB", "4Gi", "4 gib", " 4.0 GiB\n", "4096Mi", "4294967296", "4294967296 B"] {
            assert_eq!(parse_size(text).ok(), Some(4 << 30), "{text:?}");
        }
        for text in ["4 gb", "4G", "4000MB", "0.004 TB"] {
            assert_eq!(parse_size(text).ok(), Some(4_000_000_000), "{text:?}");
        }
        for text in ["", "GiB", "-1", "-1GiB", "1,5GiB", "4 gigs", "50%", "nan", "99999999999PiB"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("not a size"), "{text:?}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["5400", "5400.0", "90m", "1h 30min", "1.5h", "90 minutes"] {
            assert_eq!(parse_duration(text).ok(), Some(Duration::from_secs(5400)), "{text:?}");
        }
        for text in ["", "-5", "soon", "inf"] {
            assert!(parse_duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn daily_writes_are_a_size_or_drive_writes() {
        for text in ["2TB", "2 tb/day", "2000G"] {
            assert_eq!(text.parse().ok(), Some(DailyWrites::Bytes(2_000_000_000_000)), "{text:?}");
        }
        assert_eq!(" 0.3 DWPD".parse().ok(), Some(DailyWrites::DriveThousandths(300)));
        for text in ["", "3", "0.3", "dwpd", "-1dwpd", "0,3 dwpd", "nan dwpd"] {
            assert!(text.parse::<DailyWrites>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn the_environment_fills_only_what_is_unset() {
        let environment = |name: &str| match name {
            "REWARM_DIR" => Some("/a:/b:".into()),
            "REWARM_DRAM" => Some("1GiB".into()),
            "REWARM_DISK" => Some("plenty".into()),
            _ => None,
        };
        let given = Settings { disk: Some(0), ..Settings::default() };
        let resolved = given.resolve_from(environment).unwrap();
        assert_eq!(resolved.dirs, ["/a", "/b"].map(PathBuf::from));
        assert_eq!((resolved.dram, resolved.disk), (Some(1 << 30), Some(0)));
        let error = Settings::default().resolve_from(environment).err().unwrap().to_string();
        assert!(error.contains("plenty") && error.contains("REWARM_DISK"), "{error}");
    }

    #[test]
    fn directories_are_joined_only_in_the_variable() {
        let joined = Settings { dirs: vec!["/nvme0/a:/nvme1/a".into()], ..Settings::default() };
        assert!(joined.resolve_from(|_| None).err().unwrap().to_string().contains("repeat --dir"));
    }

    #[test]
    fn each_host_has_its_own_default_directory_in_a_shared_home() {
        let cache = Path::new("/nowhere/.cache");
        assert_eq!(default_dir(cache, |_| false), cache.join("rewarm"));
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let shared = default_dir(cache, |existing| existing == Path::new("/"));
        assert_eq!(shared, cache.join(format!("rewarm-{}", host.trim())));
    }
}
