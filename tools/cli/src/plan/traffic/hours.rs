//! Times of the week, such as `Mon-Fri 08:00-20:00`.

use std::fmt::{self, Display};
use std::str::FromStr;

use chrono::{NaiveTime, Timelike, Weekday};

pub const DAY_MINUTES: usize = 24 * 60;
pub const WEEK_MINUTES: usize = 7 * DAY_MINUTES;

#[derive(Clone)]
pub struct Hours {
    text: String,
    /// For each minute from Monday's first, how many more pass before an open one.
    minutes_to_open: Vec<u16>,
}

fn days(text: &str) -> Option<Vec<usize>> {
    let day = |name: &str| Some(name.parse::<Weekday>().ok()?.num_days_from_monday() as usize);
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        Some((first..=first + (last + 7 - first) % 7).collect::<Vec<_>>())
    };
    match text {
        "" => Some((0..7).collect()),
        _ => Some(text.split(',').map(range).collect::<Option<Vec<_>>>()?.concat()),
    }
}

fn minute(text: &str) -> Option<usize> {
    let text = if text.contains(':') { text.into() } else { format!("{text}:00") };
    if text == "24:00" {
        return Some(DAY_MINUTES);
    }
    Some(NaiveTime::parse_from_str(&text, "%H:%M").ok()?.num_seconds_from_midnight() as usize / 60)
}

fn open_minutes(text: &str) -> Option<Vec<bool>> {
    let mut open = vec![false; WEEK_MINUTES];
    for part in text.replace('–', "-").replace(' ', "").split(';') {
        let (names, times) = part.split_at(part.find(char::is_numeric).unwrap_or(part.len()));
        let (from, to) = if times.is_empty() { ("0", "24") } else { times.split_once('-')? };
        let (start, end) = (minute(from)?, minute(to)?);
        // "9-5" is an office's day to its writer, and a night shift to a 24-hour clock.
        if part.is_empty() || (end <= start && start <= 12 * 60 && !to.starts_with('0')) {
            return None;
        }
        let end = if end <= start { end + DAY_MINUTES } else { end };
        for day in days(names)? {
            (start..end)
                .for_each(|minute| open[(day * DAY_MINUTES + minute) % WEEK_MINUTES] = true);
        }
    }
    Some(open)
}

impl FromStr for Hours {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let like = r#""Mon-Fri 08:00-20:00; Sat 10:00-14:00""#;
        let open = open_minutes(text)
            .ok_or_else(|| format!("{text:?} is not hours on a 24-hour clock, like {like}"))?;
        let (mut minutes_to_open, mut count) = (vec![0; WEEK_MINUTES], 0);
        for minute in (0..2 * WEEK_MINUTES).rev().map(|minute| minute % WEEK_MINUTES) {
            count = if open[minute] { 0 } else { count + 1 };
            minutes_to_open[minute] = count;
        }
        Ok(Self { text: text.into(), minutes_to_open })
    }
}

impl Display for Hours {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Hours {
    /// Whether they are open `seconds` after a Monday began, or will be within `lead_seconds`.
    pub fn open_within(&self, seconds: f64, lead_seconds: f64) -> bool {
        let minute = (seconds / 60.0) as usize;
        let opening = minute + usize::from(self.minutes_to_open[minute % WEEK_MINUTES]);
        opening as f64 * 60.0 <= seconds + lead_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_hours(text: &str) -> Vec<usize> {
        let hours: Hours = text.parse().unwrap();
        (0..168).filter(|&hour| hours.open_within(hour as f64 * 3600.0, 0.0)).collect()
    }

    #[test]
    fn hours_are_read_as_people_type_them() {
        assert_eq!(open_hours("Mon-Fri 08:00-20:00").len(), 60);
        assert_eq!(open_hours("monday – friday 8–20"), open_hours("Mon-Fri 08:00-20:00"));
        assert_eq!(open_hours("Sun 23:00-02:00; Tue, Wed 1-2"), [0, 1, 25, 49, 167]);
        assert_eq!(open_hours("Sat-Mon").len(), 72);
        for text in ["", "Mon-Fri 9-5", "Mon-Fri 9am-5pm", "Mo 8-20", "8", "25:00-26:00"] {
            assert!(text.parse::<Hours>().is_err(), "{text}");
        }
    }
}
