//! Reads a trace in Mooncake's format: one JSON object a line, one line a request.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

/// Room for the ids of ten million tokens in blocks of 16.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// One request. Its blocks are numbered from 0, in the order in which the trace first names them.
pub struct Request {
    pub arrival_ms: Option<f64>,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub blocks: Vec<u32>,
}

/// Requests in their order of arrival.
pub struct Trace {
    pub requests: Vec<Request>,
    pub distinct_blocks: usize,
}

#[derive(Deserialize)]
struct Line {
    timestamp: Option<f64>,
    // Data frames write a column that has a gap as floats.
    input_length: Option<f64>,
    output_length: Option<f64>,
    hash_ids: Vec<serde_json::Value>,
}

impl Trace {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let file = std::fs::File::open(path).map_err(anyhow::Error::from);
        file.and_then(Self::parse).with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: impl Read) -> anyhow::Result<Self> {
        let mut text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes));
        let (mut requests, mut numbers, mut line) = (Vec::new(), HashMap::new(), String::new());
        for number in 1.. {
            line.clear();
            let read = (&mut text).take(MAX_LINE_BYTES).read_line(&mut line);
            match read.with_context(|| format!("line {number} is not text"))? as u64 {
                0 => break,
                MAX_LINE_BYTES => bail!("line {number} is over 16 MiB: give one request a line"),
                _ if line.trim().is_empty() => {}
                _ => requests.push(request(line.trim(), &mut numbers).with_context(|| {
                    format!("line {number} is not a request like {{\"hash_ids\": [0, 1, 2]}}")
                })?),
            }
        }
        ensure!(!numbers.is_empty(), "it names no block");
        // Logs are often written as requests end, or joined from several replicas.
        if requests.iter().all(|request| request.arrival_ms.is_some()) {
            requests
                .sort_by(|a, b| a.arrival_ms.partial_cmp(&b.arrival_ms).expect("JSON has no NaN"));
        }
        Ok(Self { requests, distinct_blocks: numbers.len() })
    }

    /// From the first request to the last, if they have times.
    pub fn seconds(&self) -> Option<f64> {
        let (first, last) = (self.requests.first()?.arrival_ms?, self.requests.last()?.arrival_ms?);
        Some((last - first) / 1000.0).filter(|&seconds| seconds > 0.0)
    }
}

/// A block is its id after the blocks before it, as a KV block is: an id may stand for its own
/// tokens alone.
fn request(
    line: &str,
    numbers: &mut HashMap<(Option<u32>, serde_json::Value), u32>,
) -> anyhow::Result<Request> {
    let line: Line = serde_json::from_str(line).map_err(|error| {
        let place = format!(" at line 1 column {}", error.column());
        anyhow::anyhow!("{}", error.to_string().trim_end_matches(&place))
    })?;
    let mut blocks = Vec::with_capacity(line.hash_ids.len());
    for id in line.hash_ids {
        ensure!(id.is_i64() || id.is_u64() || id.is_string(), "{id} is not a 64-bit or text id");
        let next = u32::try_from(numbers.len()).context("there are over four billion blocks")?;
        blocks.push(*numbers.entry((blocks.last().copied(), id)).or_insert(next));
    }
    let count = |length: f64| {
        ensure!(length >= 0.0 && length.fract() == 0.0, "{length} is not a count of tokens");
        Ok(length as u64)
    };
    let input_tokens = line.input_length.map(count).transpose()?;
    let output_tokens = line.output_length.map(count).transpose()?;
    Ok(Request { arrival_ms: line.timestamp, input_tokens, output_tokens, blocks })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chains(bytes: &[u8]) -> Vec<Vec<u32>> {
        Trace::parse(bytes).unwrap().requests.into_iter().map(|request| request.blocks).collect()
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        let clean = "{\"timestamp\": 5, \"input_length\": 9.0, \"hash_ids\": [7, 8]}\n\
                     {\"timestamp\": 0.5, \"hash_ids\": [7, \"x\", 8], \"user\": null}";
        let windows = format!("\u{feff}{}\r\n\r\n", clean.replace('\n', " \r\n\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [clean.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(chains(bytes), [vec![0, 2, 3], vec![0, 1]]);
        }
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (line, cause) in [
            ("{\"timestamp\": 1}", "missing field `hash_ids`"),
            ("{\"hash_ids\": [1.5]}", "1.5 is not"),
            ("{\"hash_ids\": [1], \"input_length\": -1}", "-1 is not a count"),
            ("{\"hash_ids\": [1", "EOF"),
        ] {
            let text = format!("{{\"hash_ids\": [1]}}\n{line}");
            let error = format!("{:#}", Trace::parse(text.as_bytes()).err().unwrap());
            assert!(error.starts_with("line 2 ") && error.contains(cause), "{error}");
            assert!(!error.contains("line 1"), "{error}");
        }
    }
}
