//! Reads the files that people write and save for `plan`, `place` and `replay`.

pub mod trace;
mod units;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use serde::de::DeserializeOwned;
pub use units::{Amount, Bytes, Rate, Seconds, Share, from_text};

use crate::output::inert;

const MAX_FILE_BYTES: u64 = 256 << 20;

/// A file's text: UTF-8, or UTF-16 behind a byte-order mark. Other bytes become U+FFFD.
pub fn text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", name(path)))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over 256 MiB", name(path));
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let is_text = !text.contains('\0');
    ensure!(is_text, "{} is not text: save it as UTF-8 (a workbook, as CSV)", name(path));
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A path as messages show it.
pub fn name(path: &Path) -> String {
    inert(&path.to_string_lossy())
}

/// A TOML file, which names its own lines in errors.
pub struct Document<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> Document<'a> {
    pub fn read(path: &'a Path) -> anyhow::Result<Self> {
        let document = Self { path, text: text(path)? };
        match document.text.find(char::REPLACEMENT_CHARACTER) {
            Some(offset) => Err(document.error(offset, "this is not UTF-8: save the file as that")),
            None => Ok(document),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        toml::from_str(&self.text)
            .map_err(|error| self.error(error.span().map_or(0, |span| span.start), error.message()))
    }

    /// An error about what stands at byte `offset`.
    pub fn error(&self, offset: usize, cause: &str) -> anyhow::Error {
        let before = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let line = self.text.lines().nth(before).unwrap_or_default().trim();
        anyhow!("{}, line {}: {}\n    {}", name(self.path), before + 1, inert(cause), inert(line))
    }

    /// The file that this one means by `path`.
    pub fn beside(&self, path: &Path) -> std::path::PathBuf {
        match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.path.with_file_name("").join(path),
        }
    }
}
