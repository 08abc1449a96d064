//! One run of vLLM, as the proxy sees it: a keeper process, and the line to it.

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use super::tls;
use crate::serve::arguments::Arguments;
use crate::serve::family::Family;
use crate::serve::keeper::messages::{self, Order, Report};

/// How long the processes of a keeper that was killed may take to end.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(5);
/// How long a keeper that has said its last, or was killed, may take to free its memory.
const EXIT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Run {
    /// Where vLLM listens. No other user can reach it, so none gets around the proxy.
    pub socket: Arc<Path>,
    keeper: Child,
    line: Lines<BufReader<UnixStream>>,
    family: Family,
    _folder: TempDir,
}

/// This very command with its own flags, whether it is a program or runs in Python.
fn own_command() -> anyhow::Result<Command> {
    let line = std::fs::read("/proc/self/cmdline").context("cannot read /proc/self/cmdline")?;
    let words = line.strip_suffix(&[0]).unwrap_or(&line).split(|&byte| byte == 0);
    let mut launcher: Vec<_> = words.map(|word| OsString::from_vec(word.into())).collect();
    let before = launcher.iter().skip(1).position(|word| word == "serve");
    let (ours, _) = crate::serve::split(
        launcher.split_off(before.context("`serve` is not on the command line")?),
    );
    launcher.extend(ours);
    let mut command = Command::new("/proc/self/exe");
    command.arg0(&launcher[0]).args(&launcher[1..]);
    Ok(command)
}

/// The user's flags, with vLLM listening in `folder` and without TLS.
fn for_vllm(mut arguments: Arguments, folder: &Path) -> anyhow::Result<Vec<OsString>> {
    if arguments.value("config").is_some() {
        // Later changes to the file would part vLLM's keys from the proxy's.
        std::fs::write(folder.join(messages::CONFIG), &arguments.config)?;
        arguments.replace("config", folder.join(messages::CONFIG));
    }
    for (flag, off) in tls::FLAGS {
        if arguments.sets(flag) {
            arguments.replace(flag, off);
        }
    }
    if arguments.is_on("enable-ssl-refresh") {
        arguments.words.push("--no-enable-ssl-refresh".into());
    }
    // As it stops, vLLM logs the command line of whoever listens on its port, keys and all.
    arguments.replace("port", "0");
    arguments.replace("uds", folder.join(messages::SOCKET));
    Ok(arguments.words)
}

/// Its exit status. Gives up on a keeper that a hung disk keeps from ending.
fn reap(keeper: &mut Child, patience: Duration) -> Option<i32> {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        if let Some(status) = keeper.try_wait().ok()? {
            return status.code();
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    None
}

impl Run {
    pub fn start(arguments: &Arguments, recompiles: bool) -> anyhow::Result<Self> {
        let mut folder = tempfile::Builder::new();
        let folder =
            folder.prefix("rewarm-").permissions(Permissions::from_mode(0o700)).tempdir()?;
        let socket = folder.path().join(messages::SOCKET);
        std::os::unix::net::SocketAddr::from_pathname(&socket).with_context(|| {
            format!("{} is too long for a socket: set TMPDIR", socket.display())
        })?;
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (line, family) = (BufReader::new(UnixStream::from_std(ours)?).lines(), Family::new()?);
        let keeper = own_command()?
            .arg("--keeper")
            .arg(folder.path())
            .args(recompiles.then_some("--recompile"))
            .arg("--")
            .args(for_vllm(arguments.clone(), folder.path())?)
            .stdin(OwnedFd::from(theirs))
            // A terminal's Ctrl-C must reach the proxy alone, which lets requests finish.
            .process_group(0)
            .spawn()
            .context("cannot start a process")?;
        Ok(Self { socket: socket.into(), keeper, line, family, _folder: folder })
    }

    /// `None` once the keeper is gone.
    pub async fn report(&mut self) -> Option<Report> {
        serde_json::from_str(&self.line.next_line().await.ok()??).ok()
    }

    pub async fn order(&mut self, order: Order) {
        let _ = self.line.get_mut().write_all(&messages::line(&order)).await;
    }

    /// Collects the keeper, or with `kills` kills it first, and ends whatever it has left.
    /// Returns its exit status, if it exited by itself.
    pub async fn end(mut self, kills: bool) -> Option<i32> {
        let end = move || {
            if kills {
                let _ = self.keeper.kill();
            }
            let status = reap(&mut self.keeper, EXIT_PATIENCE);
            if status.is_none_or(|status| status != 0) {
                let patience = if kills { Duration::ZERO } else { ORPHAN_PATIENCE };
                self.family.end(Instant::now() + patience);
            }
            drop(self);
            status
        };
        tokio::task::spawn_blocking(end).await.expect("it does not panic")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keeper_that_does_not_end_is_given_up() {
        let mut keeper = Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        assert_eq!(reap(&mut keeper, Duration::from_millis(20)), None);
        drop(keeper.stdin.take());
        assert_eq!(reap(&mut keeper, Duration::from_secs(600)), Some(0));
    }
}
