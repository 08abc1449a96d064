//! A column of times, as spreadsheets, Grafana and Prometheus write them.

use std::str::FromStr;

use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use serde::Deserialize;

use super::numbers::DecimalMark;

/// `%B` also reads short names. Each is tried with a two-digit year too.
const DATES: [&str; 11] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d. %B %Y",
    "%d-%B-%Y",
    "%d/%B/%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%Y%m%d",
];
const TIMES: [&str; 5] = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", "%H%M%S"];
/// Where a time with no date falls.
const A_MONDAY: NaiveDate = NaiveDate::from_ymd_opt(2024, 1, 1).unwrap();
const SPREADSHEET_EPOCH: NaiveDate = NaiveDate::from_ymd_opt(1899, 12, 30).unwrap();

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Copy)]
pub struct Offset(FixedOffset);

impl FromStr for Offset {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let help = |_| format!(r#"{text:?} is not an offset: write it like "+01:00" or "-08:00""#);
        text.parse().map(Self).map_err(help)
    }
}

/// A clock's reading, and that clock's seconds ahead of UTC if they are known.
type Reading = (NaiveDateTime, Option<i32>);

fn date(text: &str, order: DateOrder) -> Option<(NaiveDate, &str)> {
    let ordered = match order {
        DateOrder::DayFirst => ["%d/%m/%Y", "%d-%m-%Y"],
        DateOrder::MonthFirst => ["%m/%d/%Y", "%m-%d-%Y"],
    };
    let by = |format: &str| {
        let (date, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
        let is_whole = !rest.starts_with(char::is_numeric);
        (is_whole && (1990..2200).contains(&date.year())).then_some((date, rest))
    };
    let formats = || DATES.into_iter().chain(ordered);
    let short = formats().filter(|it| it.ends_with("%Y")).map(|it| it.replace("%Y", "%y"));
    formats().find_map(by).or_else(|| short.into_iter().find_map(|format| by(&format)))
}

fn time(text: &str) -> Option<(NaiveTime, Option<i32>)> {
    if let Ok(hour) = text.parse() {
        return Some((NaiveTime::from_hms_opt(hour, 0, 0)?, None));
    }
    TIMES.iter().find_map(|format| {
        let (time, zone) = NaiveTime::parse_and_remainder(text, format).ok()?;
        let ahead = match zone.trim().trim_start_matches("UTC").trim_start_matches("GMT") {
            _ if zone.is_empty() => None,
            "" | "Z" => Some(0),
            offset if offset.len() == 3 => Some(offset.parse::<i32>().ok()? * 3600),
            offset => Some(offset.parse::<FixedOffset>().ok()?.local_minus_utc()),
        };
        Some((time, ahead))
    })
}

/// A spreadsheet's days, or Unix seconds or milliseconds.
fn counted(text: &str) -> Option<Reading> {
    let unix =
        |seconds: f64| Some((DateTime::from_timestamp(seconds as i64, 0)?.naive_utc(), Some(0)));
    let count = DecimalMark::Point.read(text).or(DecimalMark::Comma.read(text))?;
    match count {
        3e4..1e5 => {
            let since = TimeDelta::minutes((count * 1440.0).round() as i64);
            Some((SPREADSHEET_EPOCH.and_time(NaiveTime::MIN) + since, None))
        }
        1e9..2e9 => unix(count),
        1e12..2e12 => unix(count / 1e3),
        _ => None,
    }
}

fn reading(text: &str, order: DateOrder) -> Option<Reading> {
    let text = match text.split_once([',', ' ']) {
        Some((first, rest)) if first.parse::<chrono::Weekday>().is_ok() => rest.trim_start(),
        _ => text,
    };
    let (day, rest) = date(text, order).unwrap_or((A_MONDAY, text));
    let rest = rest.trim_start_matches(['T', ',', ' ']).trim_start_matches("at ");
    if rest.is_empty() {
        return (!text.is_empty()).then(|| (day.and_time(NaiveTime::MIN), None));
    }
    counted(text).or_else(|| time(rest).map(|(time, ahead)| (day.and_time(time), ahead)))
}

pub fn is_time(text: &str) -> bool {
    reading(text, DateOrder::DayFirst).or_else(|| reading(text, DateOrder::MonthFirst)).is_some()
}

/// Whether `text` is a date with no time of day.
pub fn is_date(text: &str) -> bool {
    let by = |order| date(text, order).is_some_and(|(_, rest)| rest.is_empty());
    by(DateOrder::DayFirst) || by(DateOrder::MonthFirst)
}

/// Whether no four weeks pass between one reading and the next. Read in the wrong order,
/// neighbouring days lie a month apart.
fn is_unbroken(readings: &[Reading]) -> bool {
    let mut days: Vec<_> = readings.iter().map(|(clock, _)| clock.date()).collect();
    days.sort_unstable();
    days.windows(2).all(|pair| (pair[1] - pair[0]).num_days() < 28)
}

/// Reads all `cells` as local times, in the one order that suits them all. An error has its cell's
/// place.
pub fn read(
    cells: &[&str],
    order: Option<DateOrder>,
    offset: Option<Offset>,
    notes: &mut Vec<String>,
) -> Result<Vec<NaiveDateTime>, (usize, String)> {
    let by = |order| -> Result<Vec<Reading>, usize> {
        cells.iter().enumerate().map(|(place, cell)| reading(cell, order).ok_or(place)).collect()
    };
    let fail = |place: usize| match cells[place] {
        cell if is_time(cell) => {
            (place, format!("{cell:?} has its day and month in the other order"))
        }
        cell => (place, format!("{cell:?} is not a time: write it like 2026-03-02 08:00")),
    };
    let readings =
        match order.map(by).ok_or_else(|| (by(DateOrder::DayFirst), by(DateOrder::MonthFirst))) {
            Ok(readings) => readings.map_err(fail)?,
            Err((Ok(days), Ok(months))) => match days.iter().zip(&months).position(|(a, b)| a != b)
            {
                None => days,
                Some(at) if is_unbroken(&days) == is_unbroken(&months) => {
                    let (cell, one, other) = (cells[at], days[at].0.date(), months[at].0.date());
                    let fix = r#"set `dates` under [traffic] to "day-first" or "month-first""#;
                    return Err((at, format!("{cell:?} may be {one} or {other}: {fix}")));
                }
                Some(_) => {
                    let (readings, first) =
                        if is_unbroken(&days) { (days, "day") } else { (months, "month") };
                    notes.push(format!(
                        "Dates are read {first} first: only so do the days follow one another."
                    ));
                    readings
                }
            },
            Err((Ok(readings), Err(_)) | (Err(_), Ok(readings))) => readings,
            Err((Err(one), Err(other))) => return Err(fail(one.max(other))),
        };
    if offset.is_none() && readings.iter().all(|(_, ahead)| *ahead == Some(0)) {
        notes.push(
            "The traffic's times are UTC, and so are business hours unless you set `utc_offset`."
                .into(),
        );
    }
    let local = |(clock, ahead): Reading| match ahead.zip(offset) {
        Some((ahead, local)) => {
            clock + TimeDelta::seconds((local.0.local_minus_utc() - ahead).into())
        }
        None => clock,
    };
    Ok(readings.into_iter().map(local).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(cells: &[&str], offset: Option<&str>) -> Result<String, (usize, String)> {
        let offset = offset.map(|text| text.parse().unwrap());
        read(cells, None, offset, &mut Vec::new()).map(|times| times[0].to_string())
    }

    #[test]
    fn times_are_read_as_people_save_them() {
        for text in [
            "2026-03-23 14:00",
            "2026-03-23T14:00:00.000Z",
            "2026-03-23 14:00:00+01",
            "2026/3/23 14:00:00 UTC",
            "23.03.26 14:00",
            "23/03/2026 14",
            "3/23/26 2:00 PM",
            "23-Mar-2026 14:00",
            "Mon, 23 Mar 2026 14:00:00 +0100",
            "Monday, March 23, 2026 at 2:00\u{202f}PM",
            "20260323T140000Z",
            "1774274400",
            "1774274400000",
            "46104,583333",
        ] {
            assert_eq!(first(&[text], None).as_deref(), Ok("2026-03-23 14:00:00"), "{text}");
        }
        assert_eq!(first(&["1774274400"], Some("-08:00")).unwrap(), "2026-03-23 06:00:00");
    }

    #[test]
    fn the_order_of_day_and_month_needs_evidence() {
        assert_eq!(first(&["02/03/2026", "03/03/2026"], None).unwrap(), "2026-03-02 00:00:00");
        assert_eq!(first(&["02/03/2026", "02/04/2026"], None).unwrap(), "2026-02-03 00:00:00");
        assert!(
            first(&["02/03/2026 8:00", "02/03/2026 9:00"], None).unwrap_err().1.contains("may be")
        );
        assert_eq!(first(&["13/03/2026", "03/13/2026"], None).unwrap_err().0, 1);
        assert_eq!(first(&["2026-02-28", "2026-02-30"], None).unwrap_err().0, 1);
    }
}
