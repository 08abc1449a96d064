//! The requests of a whole number of weeks.

mod hours;
mod layout;
mod numbers;
mod sheet;
mod times;

use std::ops::Range;

use anyhow::ensure;
use fastrand::Rng;
use hours::DAY_MINUTES;
pub use hours::{Hours, WEEK_MINUTES};
pub use numbers::DecimalMark;
pub use sheet::{Sheet, Unit};
pub use times::{DateOrder, Offset};

const MAX_REQUESTS: f64 = 200e6;

#[derive(Clone, Copy)]
pub struct Request {
    pub arrival_seconds: f64,
    pub prompt_tokens: f64,
    pub output_tokens: f64,
    /// From 0 to 1. A cache has the prompt if its hit rate is above this.
    pub novelty: f64,
}

/// What some requests add up to.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub requests: f64,
    pub prompt_tokens: f64,
    pub output_tokens: f64,
}

impl Demand {
    pub fn add(&mut self, request: &Request) {
        self.requests += 1.0;
        self.prompt_tokens += request.prompt_tokens;
        self.output_tokens += request.output_tokens;
    }

    pub fn plus(self, other: &Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
            output_tokens: self.output_tokens + other.output_tokens,
        }
    }
}

/// A rate for each minute, from a time of the week on.
pub struct Rates {
    pub first_minute: usize,
    pub per_second: Vec<f64>,
    /// What was filled in or inferred.
    pub notes: Vec<String>,
}

enum Pattern {
    /// Random arrivals, with prompts of one length and outputs of exponential lengths.
    Rates { per_second: Vec<f64>, prompt_tokens: f64, output_tokens: f64 },
    /// These requests, again and again.
    Trace { requests: Vec<Request>, period_seconds: f64 },
}

pub struct Traffic {
    pattern: Pattern,
    during: Option<Hours>,
    /// How long after a Monday's start the traffic starts.
    pub start_seconds: f64,
    pub hours: usize,
    /// The mean prompt.
    pub prompt_tokens: f64,
    pub notes: Vec<String>,
}

pub fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

fn check_count(requests: f64) -> anyhow::Result<()> {
    let millions = requests / 1e6;
    ensure!(
        requests <= MAX_REQUESTS,
        "the traffic makes {millions:.0} million requests, and a plan simulates at most 200 million: \
         check its unit, or plan for one week or one region"
    );
    Ok(())
}

impl Traffic {
    /// Fills `rates` up to whole weeks with its own earlier days.
    pub fn from_rates(
        rates: Rates,
        (prompt_tokens, output_tokens): (f64, f64),
        during: Option<Hours>,
    ) -> anyhow::Result<Self> {
        let Rates { first_minute, mut per_second, mut notes } = rates;
        let (given, wanted) = (per_second.len(), per_second.len().next_multiple_of(WEEK_MINUTES));
        let back = (given / DAY_MINUTES).clamp(1, 7) * DAY_MINUTES;
        for minute in given..wanted {
            per_second.push(minute.checked_sub(back).map_or(0.0, |earlier| per_second[earlier]));
        }
        if given < wanted {
            let (given, days) = (given.div_ceil(60), wanted / DAY_MINUTES);
            notes.push(format!(
                "The traffic's {given} hours are repeated, day by day, to fill {days} days."
            ));
        }
        check_count(per_second.iter().sum::<f64>() * 60.0)?;
        Ok(Self {
            pattern: Pattern::Rates { per_second, prompt_tokens, output_tokens },
            start_seconds: first_minute as f64 * 60.0,
            hours: wanted / 60,
            prompt_tokens,
            during,
            notes,
        })
    }

    /// Repeats `requests` for whole weeks, from a Monday's start.
    pub fn from_trace(mut requests: Vec<Request>, during: Option<Hours>) -> anyhow::Result<Self> {
        requests.sort_by(|one, other| one.arrival_seconds.total_cmp(&other.arrival_seconds));
        let first = requests.first().map_or(0.0, |request| request.arrival_seconds);
        requests.iter_mut().for_each(|request| request.arrival_seconds -= first);
        let span = requests.last().map_or(0.0, |request| request.arrival_seconds);
        let fits = (1.0..=53.0 * 7.0 * 86400.0).contains(&span);
        ensure!(fits, "a trace must span from a second to a year, with timestamps in milliseconds");
        let count = requests.len() as f64;
        // A trace of a day or more keeps its times of day.
        let period_seconds = match span / 86400.0 {
            days @ 0.9.. => (days.floor() + 1.0) * 86400.0,
            _ => span + span / (count - 1.0),
        };
        let weeks = (period_seconds / 60.0 / WEEK_MINUTES as f64).ceil();
        check_count(count / period_seconds * weeks * 60.0 * WEEK_MINUTES as f64)?;
        let note = format!(
            "The trace starts on a Monday at 00:00, and repeats every {}.",
            crate::input::Seconds(period_seconds)
        );
        Ok(Self {
            prompt_tokens: requests.iter().map(|it| it.prompt_tokens).sum::<f64>() / count,
            pattern: Pattern::Trace { requests, period_seconds },
            start_seconds: 0.0,
            hours: weeks as usize * 168,
            notes: vec![note],
            during,
        })
    }

    /// A `share` of the requests of `hours`, in order, and the same ones at every call.
    pub fn requests(&self, hours: Range<usize>, share: f64) -> impl Iterator<Item = Request> {
        let (start, end) = (hours.start as f64 * 3600.0, hours.end as f64 * 3600.0);
        let (mut rng, mut now) = (Rng::with_seed(hours.start as u64), start);
        let (mut round, mut place) = match &self.pattern {
            Pattern::Trace { period_seconds, .. } => ((start / period_seconds).floor(), 0),
            Pattern::Rates { .. } => (0.0, hours.start * 60),
        };
        let next = move || match &self.pattern {
            &Pattern::Rates { ref per_second, prompt_tokens, output_tokens } => loop {
                let arrival = now + exponential(&mut rng) / (per_second.get(place)? * share);
                if arrival < (place + 1) as f64 * 60.0 {
                    now = arrival;
                    let (output_tokens, novelty) =
                        (output_tokens * exponential(&mut rng), rng.f64());
                    break Some(Request {
                        arrival_seconds: now,
                        prompt_tokens,
                        output_tokens,
                        novelty,
                    });
                }
                place += 1;
                now = place as f64 * 60.0;
            },
            Pattern::Trace { requests, period_seconds } => loop {
                let request = requests[place];
                let arrival_seconds = round * period_seconds + request.arrival_seconds;
                place = (place + 1) % requests.len();
                round += f64::from(place == 0);
                if arrival_seconds >= end || (arrival_seconds >= start && rng.f64() < share) {
                    break Some(Request { arrival_seconds, novelty: rng.f64(), ..request });
                }
            },
        };
        let is_open = |request: &Request| {
            let seconds = self.start_seconds + request.arrival_seconds;
            self.during.as_ref().is_none_or(|hours| hours.open_within(seconds, 0.0))
        };
        std::iter::from_fn(next).take_while(move |it| it.arrival_seconds < end).filter(is_open)
    }

    /// The demand of each hour.
    pub fn hourly(&self, share: f64) -> Vec<Demand> {
        let mut hourly = vec![Demand::default(); self.hours];
        for request in self.requests(0..self.hours, share) {
            hourly[(request.arrival_seconds / 3600.0) as usize].add(&request);
        }
        hourly
    }
}
