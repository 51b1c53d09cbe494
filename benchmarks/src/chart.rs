//! The ratios as bars on a logarithmic scale, one group for each store and peer.

use std::path::Path;

use benchmarks::Result;
use clap::ValueEnum;
use plotters::prelude::*;

use crate::{compare::Row, measure::Workload};

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(86, 180, 233), RGBColor(230, 159, 0), RGBColor(213, 94, 0)];

pub fn draw(path: &Path, rows: &[Row]) -> Result {
    let mut labels: Vec<&str> = Vec::new();
    for row in rows.iter().filter(|row| row.workload == rows[0].workload) {
        labels.insert(0, &row.label);
    }
    let area = SVGBackend::new(path, (860, 120 + 48 * labels.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "fairlock's cycles a second over each peer's, releasing by drop",
            ("sans-serif", 20),
        )
        .margin(16)
        .x_label_area_size(30)
        .y_label_area_size(220)
        .build_cartesian_2d((0.05..3000.0).log_scale(), -0.5..labels.len() as f64 - 0.5)?;
    let label_at = |y: &f64| {
        labels
            .get(*y as usize)
            .filter(|_| y.fract() == 0.0)
            .map_or(String::new(), |l| l.to_string())
    };
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .y_labels(labels.len())
        .y_label_formatter(&label_at)
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .draw()?;
    for (n, (workload, colour)) in Workload::value_variants().iter().zip(COLOURS).enumerate() {
        let bars = rows.iter().filter(|row| row.workload == *workload).filter_map(|row| {
            let top =
                labels.iter().position(|&label| label == row.label)? as f64 + 0.4 - 0.2 * n as f64;
            Some(Rectangle::new(
                [(1.0, top), (row.ratio.clamp(0.05, 3000.0), top - 0.18)],
                colour.filled(),
            ))
        });
        let swatch = move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled());
        chart.draw_series(bars)?.label(workload.name()).legend(swatch);
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
