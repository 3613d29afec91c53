//! The little that the examples need of `plotters`.
#![allow(dead_code, reason = "each example uses a part")]

use plotters::prelude::*;
use std::ops::Range;

pub type Outcome = Result<(), Box<dyn std::error::Error>>;
pub type Points = Vec<(f32, f32)>;

/// One thing to draw, and its name in the legend. An empty name leaves it out of the legend.
pub enum Series {
    Line(&'static str, Points),
    Dots(&'static str, Points),
    /// The area between two lines.
    Band(&'static str, Points, Points),
}

impl Series {
    fn points(&self) -> impl Iterator<Item = &(f32, f32)> {
        match self {
            Self::Line(_, all) | Self::Dots(_, all) => all.iter().chain([].iter()),
            Self::Band(_, upper, lower) => upper.iter().chain(lower.iter()),
        }
    }
}

pub struct Panel {
    pub title: String,
    pub axes: [&'static str; 2],
    pub series: Vec<Series>,
}

/// `values` against 0, 1, 2, ...
pub fn over_time(values: impl IntoIterator<Item = f32>) -> Points {
    (0..).map(|t| t as f32).zip(values).collect()
}

/// The range of `values`, with a fraction of it to spare above.
fn extent(values: impl Iterator<Item = f32>, spare: f32) -> Range<f32> {
    let (low, high) = values.fold((f32::MAX, f32::MIN), |(low, high), x| (low.min(x), high.max(x)));
    low - 0.02 * (high - low)..high + spare * (high - low)
}

/// Draws `panels` side by side in the SVG file `path`.
pub fn draw(path: &str, panels: &[Panel]) -> Outcome {
    let colors = [RGBColor(31, 119, 180), RGBColor(214, 39, 40), RGBColor(44, 160, 44), RGBColor(148, 103, 189)];
    let root = SVGBackend::new(path, (1100, 480)).into_drawing_area();
    root.fill(&WHITE)?;
    for (area, panel) in root.split_evenly((1, panels.len())).iter().zip(panels) {
        let points = || panel.series.iter().flat_map(Series::points);
        let mut chart = ChartBuilder::on(area)
            .caption(&panel.title, ("sans-serif", 20))
            .margin(14)
            .x_label_area_size(42)
            .y_label_area_size(56)
            .build_cartesian_2d(
                extent(points().map(|point| point.0), 0.03),
                extent(points().map(|point| point.1), 0.22),
            )?;
        chart.configure_mesh().x_desc(panel.axes[0]).y_desc(panel.axes[1]).disable_mesh().draw()?;
        for (series, color) in panel.series.iter().zip(colors.into_iter().cycle()) {
            let (name, drawn) = match series {
                Series::Line(name, line) => {
                    (name, chart.draw_series(LineSeries::new(line.clone(), color.stroke_width(2)))?)
                }
                Series::Dots(name, dots) => {
                    (name, chart.draw_series(dots.iter().map(|&dot| Circle::new(dot, 2, color.filled())))?)
                }
                Series::Band(name, upper, lower) => {
                    let outline: Points = upper.iter().chain(lower.iter().rev()).copied().collect();
                    (name, chart.draw_series([Polygon::new(outline, color.mix(0.25))])?)
                }
            };
            if !name.is_empty() {
                drawn.label(*name).legend(move |(x, y)| Rectangle::new([(x, y - 3), (x + 16, y + 3)], color.filled()));
            }
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE.mix(0.9))
            .draw()?;
    }
    root.present()?;
    println!("drew {path}");
    Ok(())
}
