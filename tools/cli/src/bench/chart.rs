//! The results as bars, each contest on its own scale.

use std::path::Path;

use plotters::prelude::*;

use super::results::Summary;

const WIDTH: i32 = 820;
const ROW: i32 = 20;
const BAR_LEFT: i32 = 170;
const BAR_WIDTH: f64 = 500.0;
const OURS: RGBColor = RGBColor(214, 96, 35);
const PEERS: RGBColor = RGBColor(150, 158, 168);

pub fn draw(summary: &Summary, path: &Path) -> anyhow::Result<()> {
    let rows = 2 + summary.contests.iter().map(|contest| contest.sides.len() + 2).sum::<usize>();
    let page = SVGBackend::new(path, (WIDTH as u32, rows as u32 * ROW as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let plain = TextStyle::from(("sans-serif", 15));
    let bold = TextStyle::from(("sans-serif", 16, FontStyle::Bold));
    page.draw_text(&summary.title(), &plain, (10, 10))?;
    let mut top = 2 * ROW;
    for contest in &summary.contests {
        page.draw_text(&contest.title(), &bold, (10, top))?;
        let most = contest.sides.iter().map(|side| side.rate.most).fold(0.0, f64::max);
        let x = |rate: f64| BAR_LEFT + (rate / most * BAR_WIDTH) as i32;
        for side in &contest.sides {
            top += ROW;
            let (rate, middle) = (side.rate, top + 6);
            let colour = if side.name.starts_with("rewarm") { OURS } else { PEERS };
            page.draw_text(&side.name, &plain, (20, top))?;
            page.draw(&Rectangle::new(
                [(BAR_LEFT, top - 1), (x(rate.median), top + 13)],
                colour.filled(),
            ))?;
            page.draw(&PathElement::new([(x(rate.least), middle), (x(rate.most), middle)], BLACK))?;
            let label = format!("{:.2} {}", rate.median, contest.unit);
            page.draw_text(&label, &plain, (x(rate.most) + 8, top))?;
        }
        top += 2 * ROW;
    }
    Ok(page.present()?)
}
