//! vLLM's flags and its `--config` file, read as vLLM reads them.

use std::ffi::OsString;
use std::ops::Range;

use anyhow::{Context, anyhow};
use serde_json::{Map, Value};

/// Flags of vLLM's that are also the start of another.
const WHOLE_NAMES: [&str; 2] = ["model", "grpc"];

/// They may hold keys, so they are never printed.
#[derive(Clone)]
pub struct Arguments {
    /// The command line after `vllm serve`.
    pub words: Vec<OsString>,
    /// The text of the `--config` file.
    pub config: String,
    /// That file's settings as flags. The command line overrides them.
    file_words: Vec<OsString>,
}

/// The name of `--name`, `--name=value` or `--name.field`.
pub fn flag_name(argument: &OsString) -> Option<String> {
    let flag = argument.to_string_lossy();
    Some(flag.strip_prefix("--")?.split(['=', '.']).next()?.replace('_', "-"))
}

/// vLLM takes any unambiguous start of a flag.
fn names(argument: &OsString, wanted: &str) -> bool {
    let shortens = |name: &str| name.len() >= 3 && !WHOLE_NAMES.contains(&name);
    flag_name(argument)
        .is_some_and(|name| name == wanted || (shortens(&name) && wanted.starts_with(&name)))
}

/// Where the last use of a flag lies, with at most `most` values.
fn find(words: &[OsString], wanted: &str, most: usize) -> Option<Range<usize>> {
    let at = words.iter().rposition(|word| names(word, wanted))?;
    let most = if words[at].to_string_lossy().contains('=') { 0 } else { most };
    let is_value = |word: &&OsString| {
        let word = word.to_string_lossy();
        !word.starts_with('-') || word.parse::<f64>().is_ok()
    };
    Some(at..at + 1 + words[at + 1..].iter().take(most).take_while(is_value).count())
}

fn values(words: &[OsString], wanted: &str, most: usize) -> Option<Vec<String>> {
    let mut found = words[find(words, wanted, most)?].iter().map(|word| word.to_string_lossy());
    let inline = found.next()?.split_once('=').map(|(_, value)| value.to_owned());
    let is_something = |value: &String| !value.is_empty() && value != "None";
    Some(inline.into_iter().chain(found.map(String::from)).filter(is_something).collect())
}

fn as_flags(name: &str, value: &Value) -> Vec<String> {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => "None".into(),
        other => other.to_string(),
    };
    match value {
        Value::Bool(false) => vec![format!("--no-{name}")],
        Value::Bool(true) => vec![format!("--{name}")],
        Value::Array(items) if items.is_empty() => Vec::new(),
        Value::Array(items) => {
            [format!("--{name}")].into_iter().chain(items.iter().map(text)).collect()
        }
        other => vec![format!("--{name}={}", text(other))],
    }
}

impl Arguments {
    pub fn read(words: Vec<OsString>) -> anyhow::Result<Self> {
        let mut arguments = Self { words, config: String::new(), file_words: Vec::new() };
        let Some(path) = arguments.value("config") else { return Ok(arguments) };
        arguments.config =
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let text = arguments.config.trim_start_matches('\u{feff}');
        // The parser's own message may quote a key.
        let settings: Option<Map<_, _>> = serde_yaml_ng::from_str(text).map_err(|error| {
            let line = error.location().map_or(1, |place| place.line());
            anyhow!("{path} is not a YAML mapping of vLLM's options: see line {line}")
        })?;
        let flags = settings.iter().flatten().flat_map(|(name, value)| as_flags(name, value));
        arguments.file_words = flags.map(OsString::from).collect();
        Ok(arguments)
    }

    /// The model's name or path, as it was given.
    pub fn model(&self) -> Option<String> {
        let first = self.words.first().map(|word| word.to_string_lossy().into_owned());
        first.filter(|word| !word.starts_with('-')).or_else(|| self.value("model"))
    }

    /// Whether the user has set vLLM's option `wanted`.
    pub fn sets(&self, wanted: &str) -> bool {
        self.file_words.iter().chain(&self.words).any(|word| names(word, wanted))
    }

    /// Whether `--wanted` is given, and no `--no-wanted` after it.
    pub fn is_on(&self, wanted: &str) -> bool {
        let off = format!("no-{wanted}");
        let mut words = self.file_words.iter().chain(&self.words).rev();
        words.find(|it| names(it, wanted) || names(it, &off)).is_some_and(|it| names(it, wanted))
    }

    pub fn value(&self, wanted: &str) -> Option<String> {
        values(&self.words, wanted, 1).or_else(|| values(&self.file_words, wanted, 1))?.pop()
    }

    /// The values of an option that takes several.
    pub fn list(&self, wanted: &str) -> Option<Vec<String>> {
        [&self.words, &self.file_words].iter().find_map(|it| values(it, wanted, usize::MAX))
    }

    /// Whether any value contains `text`.
    pub fn mentions(&self, text: &str) -> bool {
        self.file_words.iter().chain(&self.words).any(|it| it.to_string_lossy().contains(text))
    }

    /// Gives an option of one value another, whatever the user set.
    pub fn replace(&mut self, name: &str, value: impl Into<OsString>) {
        while let Some(range) = find(&self.words, name, 1) {
            self.words.drain(range);
        }
        self.words.extend([format!("--{name}").into(), value.into()]);
    }

    /// All settings, the file's too, but for the options in `omitted`.
    pub fn without(&self, omitted: &[&str]) -> Vec<OsString> {
        let parts = [self.file_words.clone(), self.words.clone()].map(|mut words| {
            while let Some(range) = omitted.iter().find_map(|it| find(&words, it, usize::MAX)) {
                words.drain(range);
            }
            words
        });
        parts.concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str, config: &str) -> anyhow::Result<Arguments> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, config)?;
        let words = line.split(' ').map(OsString::from);
        Arguments::read(words.chain(["--config".into(), file.path().into()]).collect())
    }

    #[test]
    fn the_last_flag_wins_over_earlier_ones_and_the_file() {
        let config = "\u{feff}port: 1\r\nhost: '::'\r\napi_key: [a, 12]\r\nuds: null\r\n";
        let given = read("m --port 2 --por=3 --root_path /a=b -tp 2", config).unwrap();
        let found = ["port", "host", "root-path", "uds"].map(|name| given.value(name));
        assert_eq!(found, [Some("3".into()), Some("::".into()), Some("/a=b".into()), None]);
        assert_eq!(given.list("api-key").unwrap(), ["a", "12"]);
        assert_eq!(
            read("m --api-key x y= -tp 2", config).unwrap().list("api-key").unwrap(),
            ["x", "y="]
        );
    }

    #[test]
    fn switches_can_be_turned_off_again() {
        let is_on = |line, config| read(line, config).unwrap().is_on("enable-ssl-refresh");
        assert!(is_on("m", "enable-ssl-refresh: true") && is_on("m --enable_ssl_refresh", ""));
        assert!(!is_on("m --no-enable-ssl-refresh", "enable-ssl-refresh: true"));
        assert!(!is_on("m", "enable-ssl-refresh: false"));
    }

    #[test]
    fn a_bad_file_is_named_and_not_quoted() {
        for config in ["secret", "api-key: secret\n  port: [1"] {
            let error = format!("{:#}", read("m", config).err().unwrap());
            assert!(error.contains("line") && !error.contains("secret"), "{error}");
        }
    }
}
