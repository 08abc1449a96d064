//! Ends all the processes that descend from this one, wherever they have moved.
//!
//! An orphan becomes our child, and only children are signalled. Nobody else can reap a child, so
//! its id cannot have passed to a stranger.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

const POLL: Duration = Duration::from_millis(10);
/// Python's resource tracker deletes the others' shared memory once they are gone, so it goes last.
const TRACKER_PATIENCE: Duration = Duration::from_millis(500);
/// A killed process lasts until the kernel and the GPU's driver have taken its memory back.
const KILL_PATIENCE: Duration = Duration::from_secs(60);

pub struct Family {
    /// Children of the program that became this one, such as a shell's background jobs.
    inherited: Vec<Pid>,
    zombies: Vec<Pid>,
}

/// Has the kernel send `SIGTERM` to the command when the thread that starts it ends.
pub fn tie_to_this_thread(command: &mut Command) {
    let parent = process::getpid();
    let tie = move || {
        process::set_parent_process_death_signal(Some(Signal::TERM))?;
        if process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(rustix::io::Errno::SRCH.into())
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}

/// Our children, each with whether it has ended.
fn children() -> Vec<(Pid, bool)> {
    let own_id = std::process::id().to_string();
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = std::fs::read(entry.path().join("stat")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let mut fields = status.rsplit_once(')')?.1.split_whitespace();
        let has_ended = fields.next()? == "Z";
        (fields.next()? == own_id).then_some((pid, has_ended))
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}

fn reap(pid: Pid) -> bool {
    !matches!(process::waitpid(Some(pid), WaitOptions::NOHANG), Ok(None))
}

fn is_tracker(pid: Pid) -> bool {
    std::fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_nonzero()))
        .is_ok_and(|line| line.contains("multiprocessing.resource_tracker"))
}

impl Family {
    /// Call it before starting the first member.
    pub fn new() -> std::io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let inherited = children().into_iter().map(|(pid, _)| pid).collect();
        Ok(Self { inherited, zombies: Vec::new() })
    }

    /// Reaps the children that had already ended at the last call, and so are nobody's concern.
    pub fn reap_orphans(&mut self) {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let any = matches!(process::waitid(WaitId::All, peek), Ok(Some(_)));
        let ended = any.then(children).into_iter().flatten().filter(|child| child.1);
        let remains = |pid: &Pid| !(self.zombies.contains(pid) && reap(*pid));
        self.zombies = ended.map(|(pid, _)| pid).filter(remains).collect();
    }

    /// Asks every member to end, and kills those that are left at `deadline`.
    pub fn end(&self, deadline: Instant) {
        let (mut asked, give_up_at) = (Vec::new(), deadline.max(Instant::now()) + KILL_PATIENCE);
        let mut others_seen_at = Instant::now();
        loop {
            let mut members: Vec<_> = children().into_iter().map(|(pid, _)| pid).collect();
            members.retain(|pid| !self.inherited.contains(pid));
            // One that is reaped below may have left children that the list missed.
            if members.is_empty() {
                return;
            }
            if Instant::now() > give_up_at {
                return tracing::warn!("the kernel has not ended the killed processes {members:?}");
            }
            for pid in members.into_iter().filter(|&pid| !reap(pid)) {
                if is_tracker(pid) {
                    if others_seen_at.elapsed() > TRACKER_PATIENCE {
                        let _ = process::kill_process(pid, Signal::KILL);
                    }
                    continue;
                }
                others_seen_at = Instant::now();
                if others_seen_at >= deadline {
                    let _ = process::kill_process(pid, Signal::KILL);
                } else if !asked.contains(&pid) {
                    asked.push(pid);
                    let _ = process::kill_process(pid, Signal::TERM);
                }
            }
            std::thread::sleep(POLL);
        }
    }
}
