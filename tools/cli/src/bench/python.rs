//! The sides that run in Python, in one interpreter that takes a line of JSON a turn.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::data::Data;
use super::{Job, Samples, native};

#[derive(Default)]
pub struct Python {
    process: Option<RefCell<(Child, BufReader<ChildStdout>)>>,
    commands: Vec<String>,
}

impl Python {
    /// Offers nothing on a machine without Python.
    pub fn start(data: &Data) -> Self {
        let mut command = Command::new("python3");
        command.args(["-P", "-c", include_str!("sides.py"), &data.bytes.len().to_string()]);
        command.envs([("VLLM_NO_USAGE_STATS", "1"), ("VLLM_LOGGING_LEVEL", "ERROR")]);
        let Ok(mut child) = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() else {
            return Self::default();
        };
        let replies = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut python = Self { process: Some(RefCell::new((child, replies))), commands: vec![] };
        python.commands = python.ask(&data.bytes).unwrap_or_default();
        python
    }

    fn ask<T: DeserializeOwned>(&self, request: &[u8]) -> anyhow::Result<T> {
        let (child, replies) = &mut *self.process.as_ref().context("no Python")?.borrow_mut();
        child.stdin.as_mut().expect("it is piped").write_all(request)?;
        let reply = replies.lines().next().context("Python has exited")??;
        Ok(serde_json::from_str(&reply)?)
    }

    pub fn offers(&self, command: &str) -> bool {
        self.commands.iter().any(|offered| offered == command)
    }

    pub fn run(&self, command: &str, job: &Job<'_>) -> Samples {
        let request = json!({
            "command": command,
            "dirs": serde_json::to_value(job.dirs)?,
            "block_bytes": job.block_bytes,
            "budget_bytes": native::budget_bytes(job),
            "dtype": job.data.dtype.to_string(),
        });
        self.ask(format!("{request}\n").as_bytes())
    }
}

impl Drop for Python {
    /// Waiting closes its input, which ends it.
    fn drop(&mut self) {
        self.process.take().map(|process| process.into_inner().0.wait());
    }
}
