//! Valkey and Redis. An object is one string: the time of its writing, then its bytes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use redis::{Client, Connection, RedisError, RedisResult};
use url::Url;

use super::{Backend, Fault, Object, step_end};
use crate::io::{Os, System};
use crate::{Error, Result};

const STAMP_BYTES: u64 = 8;
const LONG_PATIENCE: Duration = Duration::from_secs(10);

pub struct Valkey {
    client: Client,
    idle: Mutex<Vec<Connection>>,
    root: String,
    max_age: Option<Duration>,
    arrived_bytes: AtomicU64,
}

impl Valkey {
    pub fn new(url: &Url, root: &str, max_age: Option<Duration>) -> Result<Self> {
        super::choose_cryptography();
        let invalid = |_| {
            Error::Invalid(
                "remote: write it as redis://[user:password@]host[:port][/number]".into(),
            )
        };
        let client = Client::open(url.as_str()).map_err(invalid)?;
        let (idle, arrived_bytes) = Default::default();
        Ok(Self { client, idle, root: format!("{root}/"), max_age, arrived_bytes })
    }

    fn key(&self, name: &str) -> String {
        self.root.clone() + name
    }

    /// Runs commands on a connection of their own, so that a small one never waits behind a pack.
    fn with<T>(
        &self,
        patience: Duration,
        work: impl FnOnce(&mut Connection) -> RedisResult<T>,
    ) -> Result<T, Fault> {
        let attempt = || {
            let idle = self.idle.lock().pop();
            let mut connection =
                idle.map_or_else(|| self.client.get_connection_with_timeout(patience), Ok)?;
            connection.set_read_timeout(Some(patience))?;
            connection.set_write_timeout(Some(patience))?;
            let value = work(&mut connection)?;
            self.idle.lock().push(connection);
            Ok(value)
        };
        attempt().map_err(|why| {
            // After a restart of the server, the other connections are dead too.
            self.idle.lock().clear();
            fault(&why)
        })
    }
}

fn fault(error: &RedisError) -> Fault {
    match error.code() {
        Some("NOPERM" | "READONLY") => Fault::Denied("this user or server may not write".into()),
        Some("OOM") => Fault::Failed("the server is full: set maxmemory-policy allkeys-lru".into()),
        Some("MOVED" | "ASK") => {
            Fault::Failed("cluster mode is not supported: use one server".into())
        }
        _ if matches!(error.code(), Some("NOAUTH" | "WRONGPASS"))
            || error.kind() == redis::ErrorKind::AuthenticationFailed =>
        {
            Fault::Failed("the password is missing or wrong".into())
        }
        None if error.is_io_error() => {
            Fault::Failed(format!("the endpoint does not answer: {error}"))
        }
        _ => Fault::Failed(error.to_string()),
    }
}

impl Backend for Valkey {
    fn read(
        &self,
        name: &str,
        offset: u64,
        into: &mut [u8],
        filled: &mut usize,
        patience: Duration,
    ) -> Result<u64, Fault> {
        let (key, start) = (self.key(name), STAMP_BYTES + offset);
        loop {
            let end = step_end(*filled, into.len());
            let mut commands = redis::pipe();
            commands.cmd("STRLEN").arg(&key);
            commands
                .cmd("GETRANGE")
                .arg(&key)
                .arg(start + *filled as u64)
                .arg(start + end as u64 - 1);
            let (size, bytes): (u64, Vec<u8>) =
                self.with(patience, |connection| commands.query(connection))?;
            let count = bytes.len().min(end - *filled);
            into[*filled..*filled + count].copy_from_slice(&bytes[..count]);
            *filled += count;
            self.arrived_bytes.fetch_add(count as u64, Ordering::Relaxed);
            if size == 0 {
                return Err(Fault::Absent);
            }
            if *filled < end || end == into.len() {
                return Ok(size.saturating_sub(STAMP_BYTES));
            }
        }
    }

    fn arrived_bytes(&self) -> u64 {
        self.arrived_bytes.load(Ordering::Relaxed)
    }

    fn write(&self, name: &str, parts: &[Bytes], replace: bool) -> Result<(), Fault> {
        let stamp = Os.now_ms().to_le_bytes();
        let value = [&stamp[..]]
            .into_iter()
            .chain(parts.iter().map(|part| &part[..]))
            .collect::<Vec<_>>()
            .concat();
        let mut set = redis::cmd("SET");
        set.arg(self.key(name)).arg(value).arg((!replace).then_some("NX"));
        set.arg(self.max_age.map(|age| ("PX", age.as_millis() as u64)));
        let written: Option<()> = self.with(LONG_PATIENCE, |connection| set.query(connection))?;
        written.ok_or(Fault::Exists)
    }

    fn delete(&self, names: &[String]) -> Result<(), Fault> {
        names.chunks(1000).try_for_each(|names| {
            let keys: Vec<_> = names.iter().map(|name| self.key(name)).collect();
            self.with(LONG_PATIENCE, |connection| redis::cmd("UNLINK").arg(keys).exec(connection))
        })
    }

    fn list(&self, folder: &str, visit: &mut dyn FnMut(Object)) -> Result<(), Fault> {
        let (pattern, mut cursor) = (self.key(folder) + "*", 0u64);
        // A scan may repeat keys.
        let mut seen = std::collections::HashSet::new();
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(1000);
            let (next, mut keys): (u64, Vec<String>) =
                self.with(LONG_PATIENCE, |connection| scan.query(connection))?;
            keys.retain(|key| seen.insert(key.clone()));
            let mut facts = redis::pipe();
            keys.iter().for_each(|key| {
                _ = facts
                    .cmd("STRLEN")
                    .arg(key)
                    .cmd("GETRANGE")
                    .arg(key)
                    .arg(0)
                    .arg(STAMP_BYTES - 1)
            });
            let ask = |connection: &mut Connection| {
                if keys.is_empty() { Ok(vec![]) } else { facts.query(connection) }
            };
            let facts: Vec<(u64, Vec<u8>)> = self.with(LONG_PATIENCE, ask)?;
            for (key, (size, stamp)) in keys.iter().zip(facts).filter(|(_, (size, _))| *size > 0) {
                let modified_ms = stamp.try_into().map_or(0, u64::from_le_bytes);
                visit(Object {
                    name: key[self.root.len()..].into(),
                    bytes: size.saturating_sub(STAMP_BYTES),
                    modified_ms,
                });
            }
            cursor = next;
            if cursor == 0 {
                return Ok(());
            }
        }
    }
}
