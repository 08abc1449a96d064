//! Hit rates and writes, by capacity.

use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::{Outcome, Results};
use crate::output::size;

const OURS: RGBColor = RGBColor(214, 96, 35);
const LRU: RGBColor = RGBColor(70, 110, 170);
const OPTIMUM: RGBColor = RGBColor(150, 158, 168);

type Curve = (&'static str, RGBColor, fn(&Outcome) -> f64);

pub fn draw(results: &Results, path: &Path) -> anyhow::Result<()> {
    let has_times = results.seconds.is_some();
    let page = SVGBackend::new(path, (820, if has_times { 680 } else { 400 })).into_drawing_area();
    page.fill(&WHITE)?;
    let (upper, lower) = page.split_vertically(400);
    let rates: [Curve; 3] = [
        ("optimum", OPTIMUM, |outcome| 100.0 * outcome.optimal_hit_rate),
        ("LRU", LRU, |outcome| 100.0 * outcome.lru_hit_rate),
        ("rewarm", OURS, |outcome| 100.0 * outcome.hit_rate),
    ];
    panel(&upper, results, "Blocks served from the cache, %", &rates)?;
    if has_times {
        let tebibytes =
            |outcome: &Outcome| outcome.written_bytes_per_day.unwrap_or(0) as f64 / 2f64.powi(40);
        panel(&lower, results, "Written a day, TiB", &[("rewarm", OURS, tebibytes)])?;
    }
    Ok(page.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    results: &Results,
    title: &str,
    curves: &[Curve],
) -> anyhow::Result<()> {
    let outcomes = &results.capacities;
    let x = |outcome: &Outcome| outcome.bytes as f64;
    let ticks: Vec<_> = outcomes.iter().map(x).collect();
    let sizes = (ticks[0] / 1.3..ticks[ticks.len() - 1] * 1.3).log_scale().with_key_points(ticks);
    let most = curves.iter().flat_map(|curve| outcomes.iter().map(curve.2)).fold(1e-9, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(sizes, 0.0..1.1 * most)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_label_formatter(&|&bytes| size(bytes as u64))
        .x_desc("Capacity")
        .draw()?;
    for &(name, colour, y) in curves {
        let points: Vec<_> = outcomes.iter().map(|outcome| (x(outcome), y(outcome))).collect();
        let line = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.filled())))?;
        chart
            .draw_series([PathElement::new(points, colour.stroke_width(2))])?
            .label(name)
            .legend(line);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::LowerRight).label_font(("sans-serif", 15));
    Ok(legend.background_style(WHITE).draw()?)
}
