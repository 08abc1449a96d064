//! Request rates from a CSV file: a column of times, and one of requests.

use std::path::Path;
use std::str::FromStr;

use anyhow::{anyhow, bail, ensure};
use chrono::{Datelike, NaiveDateTime, Timelike, Weekday};

use super::hours::{DAY_MINUTES, WEEK_MINUTES};
use super::layout::{Fault, Row, columns, rows, table};
use super::{DateOrder, DecimalMark, Offset, Rates, numbers, times};
use crate::input;

/// What the user has said of a CSV file.
pub struct Sheet<'a> {
    pub unit: Option<Unit>,
    pub column: Option<&'a str>,
    pub dates: Option<DateOrder>,
    pub decimal: Option<DecimalMark>,
    pub utc_offset: Option<Offset>,
}

/// What a cell counts.
#[derive(Clone, Copy)]
pub enum Unit {
    /// Requests from its row's time to the next.
    Count,
    /// Requests in this many seconds.
    Per(f64),
}

impl FromStr for Unit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.to_lowercase().replace(" per ", "/").replace("requests", "req");
        match &*plain {
            "req" => Ok(Self::Count),
            "req/s" | "req/sec" | "req/second" | "rps" | "qps" => Ok(Self::Per(1.0)),
            "req/min" | "req/minute" | "rpm" => Ok(Self::Per(60.0)),
            "req/h" | "req/hr" | "req/hour" => Ok(Self::Per(3600.0)),
            _ => Err(format!("{text:?} is not a unit: {UNITS}")),
        }
    }
}

const UNITS: &str =
    r#"write "requests" for a count in each row, or "requests/s", "requests/min" or "requests/h""#;

/// Spreads rows over minutes. Each is a line, a time and a number.
fn spread(
    mut rows: Vec<(u64, NaiveDateTime, f64)>,
    step: i64,
    unit: Unit,
    mut notes: Vec<String>,
) -> Result<Rates, Fault> {
    rows.sort_by_key(|&(line, time, _)| (time, line));
    let origin = rows[0].1;
    let mut minutes: Vec<(f64, f64)> = Vec::new();
    for (place, &(line, time, number)) in rows.iter().enumerate() {
        let start = (time - origin).num_seconds();
        let gap = rows.get(place + 1).map_or(step, |next| (next.1 - time).num_seconds());
        // The night on which summer time ends has one hour twice.
        if gap == 0 && !(time.weekday() == Weekday::Sun && time.hour() < 4) {
            let cause = format!(
                "its time is also on line {line}: sum the series into one row for each time"
            );
            return Err((rows[place + 1].0, cause));
        }
        let seconds = if (1..step * 3 / 2).contains(&gap) { gap } else { step };
        let from = start as usize / 60;
        let to = ((start + seconds) as usize / 60).max(from + 1);
        if to > 53 * WEEK_MINUTES {
            return Err((
                line,
                format!("{time} is over a year after line {}'s {origin}", rows[0].0),
            ));
        }
        minutes.resize(minutes.len().max(to), (0.0, 0.0));
        let rate = number / if let Unit::Per(seconds) = unit { seconds } else { seconds as f64 };
        minutes[from..to]
            .iter_mut()
            .for_each(|(sum, count)| (*sum, *count) = (*sum + rate, *count + 1.0));
    }
    let missing = minutes.iter().filter(|(_, count)| *count == 0.0).count();
    let missing = missing + DAY_MINUTES.saturating_sub(minutes.len());
    if missing > 0 {
        let hours = input::Seconds(missing as f64 * 60.0);
        notes.push(format!("The traffic has no number for {hours}, which counts as no requests."));
    }
    let day = origin.weekday().num_days_from_monday() as usize;
    Ok(Rates {
        first_minute: day * DAY_MINUTES + origin.num_seconds_from_midnight() as usize / 60,
        per_second: minutes.iter().map(|(sum, count)| sum / count.max(1.0)).collect(),
        notes,
    })
}

fn rates(rows: &[Row], sheet: &Sheet<'_>, unit: Unit) -> Result<Rates, Fault> {
    let (header, data) = table(rows)?;
    let (time_columns, column) = columns(header, &data, sheet.column)?;

    let mut notes = Vec::new();
    let join =
        |row: &&Row| time_columns.iter().map(|&it| row.cell(it)).collect::<Vec<_>>().join(" ");
    let cells: Vec<_> = data.iter().map(join).collect();
    let cells: Vec<_> = cells.iter().map(String::as_str).collect();
    let times = times::read(&cells, sheet.dates, sheet.utc_offset, &mut notes)
        .map_err(|(place, cause)| (data[place].line, cause))?;
    let mut sorted = times.clone();
    sorted.sort_unstable();
    let gaps = sorted.windows(2).map(|pair| (pair[1] - pair[0]).num_seconds());
    let mut gaps: Vec<_> = gaps.filter(|&gap| gap > 0).collect();
    gaps.sort_unstable();
    let step = gaps.get(gaps.len() / 4).copied().filter(|&step| step <= 3660);
    let step = step.ok_or((
        data[1].line,
        "rows must be an hour apart or less, each with its time of day".into(),
    ))?;

    // Prometheus leaves a cell empty, or writes NaN, while nothing runs.
    let is_absent = |cell: &str| ["", "-", "nan", "null"].contains(&&*cell.to_lowercase());
    let cells: Vec<_> = data.iter().map(|row| row.cell(column)).collect();
    if let Some(place) = cells.iter().position(|cell| is_absent(cell)) {
        let (count, line) = (cells.iter().filter(|cell| is_absent(cell)).count(), data[place].line);
        notes.push(format!(
            "Rows with no number count as no requests: {count}, from line {line} on."
        ));
    }
    let cells: Vec<_> =
        cells.into_iter().map(|cell| if is_absent(cell) { "0" } else { cell }).collect();
    let numbers =
        numbers::read(&cells, sheet.decimal).map_err(|(place, cause)| (data[place].line, cause))?;
    let rows =
        data.iter().zip(times).zip(numbers).map(|((row, time), number)| (row.line, time, number));
    spread(rows.collect(), step, unit, notes)
}

impl Sheet<'_> {
    pub fn read(&self, path: &Path) -> anyhow::Result<Rates> {
        let Some(unit) = self.unit else {
            bail!("[traffic] needs the `unit` of its numbers: {UNITS}")
        };
        let (rows, name) = (rows(&input::text(path)?), input::name(path));
        ensure!(!rows.is_empty(), "{name} is empty");
        rates(&rows, self, unit).map_err(|(line, cause)| anyhow!("{name}, line {line}: {cause}"))
    }
}
