//! The stacked recurrence `c = tanh(0.99 c + 0.01)`, whose time must be linear in its length.

use crate::harness::{Bench, Outcome, ensure, floats};
use lazuli::{Array, scan_n};
use plotters::prelude::*;
use rayon::prelude::*;

const CHART: &str = "target/scan.svg";

fn recurrence(x: &Array, steps: usize) -> (Array, Array) {
    scan_n(x.clone(), steps, |c| {
        let c = (0.99 * c + 0.01).tanh();
        (c.clone(), c)
    })
}

/// Checks that every row of the stack follows from the row before it.
fn check(x: &Array, steps: usize) -> Outcome {
    let (rows, first) = (floats(&recurrence(x, steps).1)?, floats(x)?);
    let before = first.par_iter().chain(&rows);
    let wrong = rows
        .par_iter()
        .zip(before)
        .position_first(|(&c, &before)| ((0.99 * before + 0.01).tanh() - c).abs() > 1e-6 || c.is_nan());
    ensure(wrong.is_none() && rows.len() == steps * first.len(), || format!("element {wrong:?} of the stack is wrong"))
}

pub fn run(bench: &Bench) -> Outcome {
    let (wide, long) = bench.sized((1_000_000, 10_000), (50_000, 1000));
    let mut points = Vec::new();
    for (lanes, steps) in [(wide, 25), (wide, 50), (wide, 100), (wide, 200), (1024, long), (1024, 10 * long)] {
        let x = bench.gpu.linspace(-1.0, 1.0, lanes);
        check(&x, steps)?;
        let carried = bench.time(|| vec![recurrence(&x, steps).0])?;
        let stacked = bench.time(|| vec![recurrence(&x, steps).1])?;
        let per_step = |micros: f64| format!("{:.3} µs a step", micros / steps as f64);
        bench.report(&format!("scan carry-only N={lanes} T={steps}"), carried, &per_step(carried));
        bench.report(&format!("scan stacked N={lanes} T={steps}"), stacked, &per_step(stacked));
        points.push((steps as f64, [stacked, carried]));
    }
    draw(wide, &points[..4])?;
    for (short, long) in [(points[0], points[3]), (points[4], points[5])] {
        let growth = (long.1[0] / long.0) / (short.1[0] / short.0);
        ensure(growth <= 1.3, || {
            format!("a step costs {growth:.2} times as much at T={} as at T={}", long.0, short.0)
        })?;
    }
    Ok(())
}

fn draw(lanes: usize, points: &[(f64, [f64; 2])]) -> Outcome {
    std::fs::create_dir_all("target")?;
    let area = SVGBackend::new(CHART, (640, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let slowest = points.iter().flat_map(|point| point.1).fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("c = tanh(0.99 c + 0.01), N = {lanes}"), ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..210.0, 0.0..slowest * 1.1e-3)?;
    chart.configure_mesh().x_desc("steps").y_desc("milliseconds").max_light_lines(0).draw()?;
    for (series, (name, color)) in [("stacked", BLUE), ("carry only", RED)].into_iter().enumerate() {
        let line =
            LineSeries::new(points.iter().map(|point| (point.0, point.1[series] * 1e-3)), color.filled()).point_size(3);
        chart.draw_series(line)?.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], color));
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).background_style(WHITE).draw()?;
    area.present()?;
    eprintln!("drew {CHART}");
    Ok(())
}
