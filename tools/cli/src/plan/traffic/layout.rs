//! Finds the table in a CSV file: its separator, its header, its rows and its two columns.

use std::collections::BTreeSet;

use csv_core::{ReadFieldResult, ReaderBuilder};

use super::numbers::is_number;
use super::times::{is_date, is_time};

/// How much of a row an error shows.
const QUOTED_CELLS: usize = 8;

pub struct Row {
    pub line: u64,
    cells: Vec<String>,
}

/// A line's number and a cause.
pub type Fault = (u64, String);

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    fn filled(&self) -> impl Iterator<Item = (usize, &str)> {
        self.cells.iter().map(String::as_str).enumerate().filter(|(_, cell)| !cell.is_empty())
    }

    fn is_blank(&self) -> bool {
        self.filled().next().is_none_or(|(_, first)| first.starts_with('#') && first.len() > 1)
    }

    fn is_data(&self) -> bool {
        let numbers: Vec<_> = self.filled().filter(|(_, it)| is_number(it)).take(2).collect();
        let has_number = |but| numbers.iter().any(|&(column, _)| column != but);
        self.filled().any(|(column, cell)| has_number(column) && is_time(cell))
    }

    fn is_labels(&self) -> bool {
        self.filled().count() > 1 && !self.filled().any(|(_, it)| is_number(it) || is_time(it))
    }

    fn is_total(&self) -> bool {
        let first = self.filled().next().map_or(String::new(), |(_, cell)| cell.to_lowercase());
        ["total", "grand total", "sum", "gesamt", "average"].iter().any(|it| first.starts_with(it))
    }
}

/// The rows that hold anything but a comment.
fn split(text: &str, separator: u8) -> Vec<Row> {
    let mut reader = ReaderBuilder::new().delimiter(separator).build();
    let (mut rest, mut rows) = (text.as_bytes(), Vec::new());
    let (mut row, mut cell, mut buffer) = (None, Vec::new(), [0; 256]);
    loop {
        // The reader passes over empty lines on its way to a row.
        let line = || reader.line() + rest.iter().take_while(|&&it| it == b'\n').count() as u64;
        let open = row.get_or_insert_with(|| Row { line: line(), cells: Vec::new() });
        let (outcome, read, written) = reader.read_field(rest, &mut buffer);
        rest = &rest[read..];
        cell.extend_from_slice(&buffer[..written]);
        match outcome {
            ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
            ReadFieldResult::End => return rows,
            ReadFieldResult::Field { record_end } => {
                open.cells.push(String::from_utf8_lossy(&cell).trim().trim_matches('"').into());
                cell.clear();
                rows.extend(row.take_if(|_| record_end).filter(|row| !row.is_blank()));
            }
        }
    }
}

/// The rows, split at the first separator that most of them have.
pub fn rows(text: &str) -> Vec<Row> {
    let split = |separator| split(text, separator);
    let suits =
        |rows: &Vec<Row>| rows.iter().filter(|it| it.cells.len() > 1).count() * 2 > rows.len();
    b"\t;|".iter().map(|&separator| split(separator)).find(suits).unwrap_or_else(|| split(b','))
}

/// The columns that make up a row's time, and the one of its requests.
pub fn columns(
    header: Option<&Row>,
    data: &[&Row],
    wanted: Option<&str>,
) -> Result<(Vec<usize>, usize), Fault> {
    let first = data.iter().find(|row| row.is_data()).unwrap_or(&data[0]);
    let name = |column| header.map_or(String::new(), |row| row.cell(column).to_lowercase());
    let all: BTreeSet<_> =
        header.unwrap_or(first).filled().chain(first.filled()).map(|it| it.0).collect();
    let all = || all.iter().copied();
    let is_named_time = |column| {
        let name = name(column);
        let words = ["time", "timestamp", "date", "datetime", "hour", "zeit", "uhrzeit", "stunde"];
        !name.contains("req")
            && name.split(|c: char| !c.is_alphabetic()).next().is_some_and(|it| words.contains(&it))
    };
    let times = || all().filter(|&column| is_time(first.cell(column)));
    let time = (times().find(|&it| is_date(first.cell(it))))
        .or(times().find(|&it| !is_number(first.cell(it))))
        .or(times().find(|&it| is_named_time(it)))
        .or(times().next());
    let time =
        time.ok_or((first.line, "no cell here is a time: write it like 2026-03-02 08:00".into()))?;
    let mut time = vec![time];
    if is_date(first.cell(time[0])) {
        let is_clock = |&it: &usize| first.cell(it).contains(':') || is_named_time(it);
        time.extend(times().filter(|&it| it != time[0]).find(is_clock));
    }

    let mut rest: Vec<_> = all().filter(|column| !time.contains(column)).collect();
    let names = rest.iter().map(|&it| format!("{:?}", header.map_or("", |row| row.cell(it))));
    let names = names.collect::<Vec<_>>().join(", ");
    match wanted {
        Some(wanted) => rest.retain(|&column| name(column) == wanted.trim().to_lowercase()),
        None => {
            rest.retain(|&column| data.iter().any(|row| is_number(row.cell(column))));
            if rest.iter().any(|&column| name(column).contains("request")) {
                rest.retain(|&column| name(column).contains("request"));
            }
        }
    }
    let cause = match (&rest[..], wanted, header) {
        (&[column], ..) => return Ok((time, column)),
        (_, _, None) => "with no header, a row is a time and one number".into(),
        (_, Some(wanted), _) => format!("no one column is named {wanted:?}: there are {names}"),
        _ => format!("set `column` under [traffic] to the one with the requests, of {names}"),
    };
    Err((header.unwrap_or(first).line, cause))
}

/// The header if there is one, and the rows of data: not titles, totals or footnotes.
pub fn table(rows: &[Row]) -> Result<(Option<&Row>, Vec<&Row>), Fault> {
    let Some(first) = rows.iter().position(Row::is_data) else {
        let Row { line, cells } = &rows[rows.len() / 2];
        let cells = &cells[..cells.len().min(QUOTED_CELLS)];
        let cause = format!("{cells:?} is not a time and a number, like 2026-03-02 08:00,1500");
        return Err((*line, cause));
    };
    let header = rows[..first].iter().rposition(Row::is_labels);
    let body = &rows[header.map_or(first, |place| place + 1)..];
    let header = header.map(|place| &rows[place]);
    let is_footnote =
        |row: &Row| row.filled().count() == 1 && !row.filled().any(|it| is_time(it.1));
    let body = &body[..body.len() - body.iter().rev().take_while(|row| is_footnote(row)).count()];
    let is_repeated = |row: &Row| header.is_some_and(|header| header.cells == row.cells);
    let data: Vec<_> = body.iter().filter(|row| !row.is_total() && !is_repeated(row)).collect();
    if data.len() < 2 {
        return Err((rows[first].line, "one row is too few: give a row for each hour".into()));
    }
    let width = header.unwrap_or(data[0]).cells.len();
    if let Some(row) = data.iter().find(|row| row.filled().any(|(column, _)| column >= width)) {
        let cause =
            format!("it has more than the table's {width} cells: a comma in a number needs quotes");
        return Err((row.line, cause));
    }
    Ok((header, data))
}
