//! The parent of one run of vLLM: warms the store, starts vLLM, ends all of it, and flushes.

pub mod messages;
mod storage;

use std::fs::File;
use std::io::{BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Context;
use messages::{Order, Report};
use rewarm::Settings;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::arguments::Arguments;
use super::compiled::{self, Restored};
use super::family::{self, Family};
use super::{Options, launch, say};

/// After this, vLLM starts without its compile cache.
const RESTORE_PATIENCE: Duration = Duration::from_secs(60);
/// How long the processes that vLLM leaves behind may take to close their stores.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(5);
const HURRIED_FLUSH: Duration = Duration::from_secs(3);
const REAP_EVERY: Duration = Duration::from_secs(5);

enum Event {
    Signal,
    ChildChanged,
    Order(Order),
    Report(Report),
    /// vLLM may start.
    Prepared(Option<Restored>),
    Flushed(rewarm::Result<()>),
}

struct Keeper {
    events: Receiver<Event>,
    proxy: Option<File>,
    grace: Duration,
    /// When a stop began, and when it must be over.
    stop: Option<(Instant, Instant)>,
    is_hurried: bool,
    signals: u32,
}

/// Returns the exit status: vLLM's if it ended unasked, or 1 if the stop was cut short.
pub fn run(options: &Options, settings: Settings, arguments: Arguments) -> anyhow::Result<i32> {
    if options.keeper.is_some() {
        // The kernel has named it after `/proc/self/exe`.
        rustix::thread::set_name(c"rewarm-keeper")?;
    }
    let outcome = keep(options, settings, arguments);
    if let Some(folder) = &options.keeper {
        // A proxy that was killed cannot do this.
        for name in [messages::SOCKET, messages::CONFIG] {
            let _ = std::fs::remove_file(folder.join(name));
        }
        let _ = std::fs::remove_dir(folder);
    }
    outcome
}

fn keep(options: &Options, settings: Settings, arguments: Arguments) -> anyhow::Result<i32> {
    let (grace, wish) = (options.grace(&arguments), compiled::Wish::new(options, &arguments));
    let launch::Launch { mut command, weights, model } =
        launch::prepare(options, &settings, arguments)?;
    let (mut family, (sender, events)) = (Family::new()?, channel());
    watch_signals(sender.clone())?;
    let proxy = options.keeper.as_ref().map(|_| watch_proxy(sender.clone(), grace)).transpose()?;
    let mut keeper = Keeper { events, proxy, grace, stop: None, is_hurried: false, signals: 0 };
    let finish = storage::start(storage::Job { settings, weights, model, wish }, sender);

    let status = match keeper.launch(&mut command)? {
        Some(mut vllm) => keeper.attend(&mut vllm, &mut family)?,
        None => Some(0),
    };
    let has_exited_unasked = keeper.stop.is_none();
    keeper.stop_within(grace);
    family.end(keeper.kill_at().min(Instant::now() + ORPHAN_PATIENCE));
    let _ = finish.send(storage::Finish { was_orderly: status == Some(0) });
    let is_flushed = keeper.await_flush();
    Ok(match status {
        Some(status) if has_exited_unasked => status,
        _ => (status.is_none() || !is_flushed).into(),
    })
}

fn watch_signals(events: Sender<Event>) -> std::io::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGCHLD])?;
    let event = |signal| if signal == SIGCHLD { Event::ChildChanged } else { Event::Signal };
    std::thread::spawn(move || signals.forever().try_for_each(|it| events.send(event(it)).ok()));
    Ok(())
}

fn watch_proxy(events: Sender<Event>, grace: Duration) -> std::io::Result<File> {
    std::thread::spawn(move || {
        let lines = std::io::stdin().lock().lines().map_while(Result::ok);
        let orders = lines.filter_map(|line| serde_json::from_str(&line).ok());
        orders.chain([Order::Stop(grace)]).try_for_each(|it| events.send(Event::Order(it)).ok())
    });
    Ok(std::io::stdin().as_fd().try_clone_to_owned()?.into())
}

impl Keeper {
    /// Waits for one event, and returns it unless it is of a kind that is the same at any stage.
    fn next(&mut self, deadline: Instant) -> Option<Event> {
        let patience = deadline.saturating_duration_since(Instant::now());
        match self.events.recv_timeout(patience).ok()? {
            Event::Signal => {
                self.signals += 1;
                self.stop_within(if self.signals > 1 { Duration::ZERO } else { self.grace });
            }
            Event::Order(Order::Stop(time)) => self.stop_within(time),
            Event::Order(Order::Hurry) => self.is_hurried = true,
            Event::Report(report) => self.report(&report),
            other => return Some(other),
        }
        None
    }

    fn report(&mut self, report: &Report) {
        if let Some(proxy) = &mut self.proxy {
            let _ = proxy.write_all(&messages::line(report));
        }
    }

    fn stop_within(&mut self, time: Duration) {
        // The last tenth is for the exit itself.
        let (now, end) = (Instant::now(), Instant::now() + time.mul_f64(0.9));
        self.stop = Some(self.stop.map_or((now, end), |(start, other)| (start, end.min(other))));
    }

    /// vLLM has three quarters of a stop, and the flush has the rest.
    fn kill_at(&self) -> Instant {
        let (start, end) = self.stop.expect("a stop has begun");
        start + (end - start).mul_f64(0.75)
    }

    /// Starts vLLM once its compile cache is in place, unless a stop comes first.
    fn launch(&mut self, command: &mut Command) -> anyhow::Result<Option<Child>> {
        let deadline = Instant::now() + RESTORE_PATIENCE;
        let restored = loop {
            match self.next(deadline) {
                _ if self.stop.is_some() => return Ok(None),
                Some(Event::Prepared(restored)) => break restored,
                _ if Instant::now() >= deadline => {
                    tracing::warn!("the store is too slow: vLLM starts without its compile cache");
                    break None;
                }
                _ => {}
            }
        };
        command.envs(restored.iter().flat_map(|it| it.variables.clone()));
        if self.proxy.is_some() {
            command.stdin(Stdio::null());
        }
        family::tie_to_this_thread(command);
        let vllm = command.spawn().context("cannot run `vllm`")?;
        let has_compile_cache = restored.is_some_and(|it| it.was_found);
        self.report(&Report::Launched { has_compile_cache });
        Ok(Some(vllm))
    }

    /// Waits for vLLM's end, and brings that about at a stop. `None` if it has to be killed.
    fn attend(&mut self, vllm: &mut Child, family: &mut Family) -> std::io::Result<Option<i32>> {
        let (mut was_asked, mut reap_at) = (false, Instant::now() + REAP_EVERY);
        loop {
            if let Some(status) = vllm.try_wait()? {
                let status = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
                if self.stop.is_none() {
                    self.report(&Report::Exited(status));
                }
                return Ok(Some(status));
            }
            if self.stop.is_none() {
                if Instant::now() >= reap_at {
                    family.reap_orphans();
                    reap_at = Instant::now() + REAP_EVERY;
                }
                self.next(reap_at);
            } else if Instant::now() >= self.kill_at() {
                say("vLLM has not stopped in time, and is killed");
                return Ok(None);
            } else {
                if !std::mem::replace(&mut was_asked, true) {
                    kill_process(Pid::from_child(vllm), Signal::TERM)?;
                }
                self.next(self.kill_at());
            }
        }
    }

    /// Whether nothing went wrong. A flush that makes way for the next start is not a fault.
    fn await_flush(&mut self) -> bool {
        let hurried_end = Instant::now() + HURRIED_FLUSH;
        let why = loop {
            let (_, end) = self.stop.expect("a stop has begun");
            match self.next(if self.is_hurried { end.min(hurried_end) } else { end }) {
                Some(Event::Flushed(Ok(()))) => return true,
                Some(Event::Flushed(Err(error))) => break error.to_string(),
                _ if Instant::now() >= end => break "the grace period is over".into(),
                _ if self.is_hurried && Instant::now() >= hurried_end => return true,
                _ => {}
            }
        };
        say(format!("the flush is incomplete: {why}; the next start uploads what is on disk"));
        false
    }
}
