//! The report as one HTML page, with no script and nothing to fetch.

use std::fmt::Display;

use quick_xml::escape::escape;

use super::words::{Table, grouped};
use super::{Report, Wake};
use crate::input::Seconds;
use crate::plan::simulation::{Costs, Strategy, cheapest};

const DAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];
/// A line chart's plot, within its picture of 960 by 200.
const LEFT: f64 = 70.0;
const WIDTH: f64 = 880.0;
const BOTTOM: f64 = 175.0;
const HEIGHT: f64 = 160.0;

/// Markup. Text gets into it only through `text` and `attribute`, which escape it.
struct Element {
    name: &'static str,
    attributes: String,
    content: String,
}

fn tag(name: &'static str) -> Element {
    Element { name, attributes: String::new(), content: String::new() }
}

impl Element {
    fn attribute(mut self, name: &'static str, value: impl Display) -> Self {
        self.attributes += &format!(r#" {name}="{}""#, escape(value.to_string()));
        self
    }

    /// Gives it those of `classes` that apply.
    fn classes(self, classes: &[(&str, bool)]) -> Self {
        let names: Vec<_> = classes.iter().filter(|it| it.1).map(|it| it.0).collect();
        if names.is_empty() { self } else { self.attribute("class", names.join(" ")) }
    }

    fn class(self, name: &str) -> Self {
        self.attribute("class", name)
    }

    fn colour(self, place: usize) -> Self {
        self.class(&format!("c{place}"))
    }

    fn text(mut self, text: impl Display) -> Self {
        self.content += &escape(text.to_string());
        self
    }

    fn with(mut self, children: impl IntoIterator<Item = Self>) -> Self {
        for Self { name, attributes, content } in children {
            self.content += &format!("<{name}{attributes}>{content}</{name}>");
        }
        self
    }
}

struct Bar {
    name: String,
    parts: Vec<f64>,
    label: String,
    best: bool,
    fails: bool,
}

fn legend<'a>(names: impl Iterator<Item = &'a str>) -> Element {
    let entry = |(place, name)| tag("span").with([tag("i").colour(place)]).text(name);
    tag("div").class("legend").with(names.enumerate().map(entry))
}

fn bars(names: &[&str], bars: Vec<Bar>, show: impl Fn(f64) -> String) -> [Element; 2] {
    let most = bars.iter().map(|bar| bar.parts.iter().sum()).fold(f64::MIN_POSITIVE, f64::max);
    let part = |(place, &part): (usize, &f64)| {
        let part_of_bar = tag("i").colour(place);
        (part_of_bar.attribute("style", format!("width:{:.2}%", part / most * 100.0)))
            .attribute("title", format!("{}: {}", names[place], show(part)))
    };
    let row = |bar: &Bar| {
        let parts = bar.parts.iter().enumerate().map(part);
        let label = [("number", true), ("best", bar.best), ("fails", bar.fails)];
        [
            tag("span").classes(&[("best", bar.best)]).text(&bar.name),
            tag("div").classes(&[("bar", true), ("faded", bar.fails)]).with(parts),
            tag("span").classes(&label).text(&bar.label),
        ]
    };
    [legend(names.iter().copied()), tag("div").class("bars").with(bars.iter().flat_map(row))]
}

/// One week of hourly `series`, whose first hour is `first_hour` hours after a Monday's start.
fn week(title: &str, series: &[(String, &[f64])], first_hour: usize) -> [Element; 2] {
    let most = series.iter().flat_map(|(_, values)| *values).copied().fold(1.0, f64::max) - 1e-6;
    let magnitude = 10f64.powf((most / 4.0).log10().floor().max(0.0));
    let steps = [1.0, 2.0, 5.0].map(|step| step * magnitude);
    let step = steps.into_iter().find(|step| step * 4.0 >= most).unwrap_or(10.0 * magnitude);
    let ticks = (most / step).ceil();
    let x = |hour: usize| (LEFT + hour as f64 / 168.0 * WIDTH).round();
    let y = |value: f64| (BOTTOM - value / (step * ticks) * HEIGHT).round();
    let rule =
        |[x1, y1, x2, y2]: [f64; 4]| tag("path").attribute("d", format!("M{x1},{y1} L{x2},{y2}"));
    let label = |x: f64, y: f64, anchor: &str| {
        tag("text").attribute("x", x).attribute("y", y).attribute("text-anchor", anchor)
    };
    let levels = (0..=ticks as usize).map(|tick| tick as f64 * step).flat_map(|value| {
        let number = label(LEFT - 8.0, y(value) + 4.0, "end").text(grouped(value));
        [rule([LEFT, y(value), LEFT + WIDTH, y(value)]), number]
    });
    let days = (0..168).filter_map(|hour| match (first_hour + hour) % 24 {
        0 => Some(rule([x(hour), BOTTOM - HEIGHT, x(hour), BOTTOM])),
        12 => Some(label(x(hour), 194.0, "middle").text(DAYS[(first_hour + hour) / 24 % 7])),
        _ => None,
    });
    let lines = series.iter().enumerate().map(|(place, (_, values))| {
        let level = |(hour, &value)| format!("{},{y} {},{y} ", x(hour), x(hour + 1), y = y(value));
        let points: String = values.iter().enumerate().map(level).collect();
        tag("polyline").colour(place).attribute("points", points)
    });
    let chart = tag("svg").attribute("viewBox", "0 0 960 200").attribute("role", "img");
    let chart = chart.attribute("aria-label", title).with(levels).with(days).with(lines);
    [legend(series.iter().map(|(name, _)| &**name)), tag("div").class("scroll").with([chart])]
}

/// The columns that are `numbers` stand to the right, and the row that is named `best` stands out.
fn table<const N: usize>(table: Table<N>, numbers: &[usize], best: Option<&String>) -> Element {
    let cell = |name, column: usize, text: &str| {
        let classes = [("number", numbers.contains(&column)), ("fails", text == "FAILS")];
        tag(name).classes(&classes).text(text)
    };
    let heading = tag("tr").with(table.0.iter().enumerate().map(|(at, it)| cell("th", at, it)));
    let rows = table.1.iter().map(|row| {
        let cells = row.iter().enumerate().map(|(column, text)| cell("td", column, text));
        tag("tr").classes(&[("best", best == row.first())]).with(cells)
    });
    tag("div").class("scroll").with([tag("table").with([heading]).with(rows)])
}

fn busiest_week(report: &Report) -> impl Iterator<Item = Element> + use<> {
    let requests: Vec<_> = report.hourly.iter().map(|hour| hour.requests).collect();
    let peak = (0..requests.len()).max_by_key(|&hour| requests[hour] as u64).unwrap_or(0);
    let hours = peak / 168 * 168..(peak / 168 + 1) * 168;
    let best = |rewarm| {
        let all = || report.strategies.iter().filter(move |it| it.rewarm == rewarm);
        let strategy = cheapest(all()).or(all().next())?;
        Some((format!("Replicas: {}", strategy.name), &strategy.hourly_replicas[hours.clone()]))
    };
    let replicas: Vec<_> = [false, true].into_iter().filter_map(best).collect();
    let requests = [("Requests an hour".into(), &requests[hours.clone()])];
    let first_hour = (report.start_seconds / 3600.0).round() as usize;
    let above = week("Requests in each hour", &requests, first_hour);
    above.into_iter().chain(week("Replicas in each hour", &replicas, first_hour))
}

pub fn render(report: &Report) -> String {
    let best = report.recommendation.as_ref();
    let cost = |it: &Strategy| Bar {
        name: it.name.clone(),
        parts: it.costs.parts().into(),
        label: [if it.meets_sla { "" } else { "fails · " }, &report.money(it.cost_per_year)]
            .concat(),
        best: best == Some(&it.name),
        fails: !it.meets_sla,
    };
    let time = |seconds| Seconds(seconds).to_string();
    let wake = |it: &Wake| Bar {
        name: it.name().into(),
        parts: it.phases().into(),
        label: time(it.seconds),
        best: false,
        fails: false,
    };
    let heading = |text: &str| tag("h2").text(text);
    let (costs, money) = (report.strategies.iter().map(cost).collect(), |it| report.money(it));
    let sweep = [
        heading("The cheapest that holds, with less traffic"),
        table(report.swept(), &[0, 1, 3, 5], None),
    ];
    let body = tag("body")
        .with([tag("h1").text(&report.title), tag("p").text(report.promise())])
        .with([tag("p").class("verdict").text(report.verdict())])
        .with(report.notes.iter().map(|note| tag("p").text(note)))
        .with([heading("Cost a year")])
        .with(bars(&Costs::NAMES, costs, money))
        .with([heading("Whether the SLA holds"), table(report.service(), &[1, 2, 3, 4], best)])
        .with([heading("The busiest week")])
        .with(busiest_week(report))
        .with([heading("From zero replicas to a first token")])
        .with(bars(&Wake::PHASES, report.wakes.iter().map(wake).collect(), time))
        .with(sweep.into_iter().filter(|_| !report.sweep.is_empty()))
        .with([heading(&format!("Costs in five parts ({})", report.currency))])
        .with(
            [report.yearly(), report.per_million()].map(|it| table(it, &[1, 2, 3, 4, 5, 6], best)),
        )
        .with([heading("Inputs"), table(report.sources(), &[], None)]);
    let style = Element { content: include_str!("page.css").into(), ..tag("style") };
    let start = r#"<!DOCTYPE html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">"#;
    start.to_owned() + &tag("html").with([tag("title").text(&report.title), style, body]).content
}
