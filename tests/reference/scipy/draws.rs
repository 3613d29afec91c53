//! Draws against SciPy's distribution functions, and their gradients against the derivatives of its quantiles.

use super::{TABLES, floats, numbers};
use crate::common::*;
use lazuli::random::Key;
use lazuli::{Array, DType, grad};
use serde_json::Value;

/// How many standard errors a statistic may be off.
const SIGMAS: f64 = 4.5;

fn key() -> Key {
    Key::new(gpu(), 3)
}

/// The parameters of all `tables`, each as `[tables, 1]`.
fn parameters(tables: &[Value]) -> Vec<Array> {
    let rows = Vec::from_iter(tables.iter().map(|table| numbers(&table["parameters"])));
    floats(&rows.concat()).reshape([rows.len(), rows[0].len()]).split(rows[0].len(), 1)
}

/// A row of draws for each table of `name` has that table's share at or below each edge, and between neighbouring ones.
fn check_distribution(name: &str, draw: impl Fn([usize; 2], &[Array]) -> Array) {
    const COUNT: usize = 1 << 15;
    let tables = TABLES["distributions"][name].as_array().unwrap();
    let draws = draw([tables.len(), COUNT], &parameters(tables));
    for (table, row) in tables.iter().zip(values(&draws).chunks(COUNT)) {
        let what = format!("{name}({})", table["parameters"]);
        assert!(!row.iter().any(|x| x.is_nan()), "{what} has NaN");
        let edges = numbers(&table["edges"]).into_iter().map(|edge| host::rounded(edge, draws.dtype()));
        let shares = Vec::from_iter(edges.map(|edge| row.iter().filter(|&&x| x <= edge).count() as f64 / COUNT as f64));
        let with_bins = |cdf: Vec<f64>| [cdf.windows(2).map(|pair| pair[1] - pair[0]).collect(), cdf].concat();
        let want = with_bins(numbers(&table["cdf"]));
        assert_within(&what, &with_bins(shares), &want, |i| SIGMAS * (want[i] * (1.0 - want[i]) / COUNT as f64).sqrt());
    }
}

#[test]
fn gamma_and_its_relatives_have_scipys_distributions() {
    check_distribution("gamma", |shape, p| key().gamma(shape, &p[0]));
    check_distribution("log_gamma", |shape, p| key().log_gamma(shape, &p[0]));
    check_distribution("beta", |shape, p| key().beta(shape, &p[0], &p[1]));
    check_distribution("student_t", |shape, p| key().student_t(shape, &p[0]));
    // One part of a Dirichlet vector is a beta value.
    check_distribution("beta", |shape, p| {
        key().dirichlet(shape, &lazuli::stack(&[&p[1] * 0.25, p[0].clone(), &p[1] * 0.75], -1)).at(-1, 1)
    });
}

#[test]
fn truncated_normal_has_scipys_distribution() {
    check_distribution("truncated_normal", |shape, p| key().truncated_normal(shape, &p[0], &p[1]));
}

#[test]
fn counts_have_scipys_distributions() {
    check_distribution("poisson", |shape, p| key().poisson(shape, &p[0]));
    // The cast takes 2³¹ back to `i32::MAX`.
    check_distribution("binomial", |shape, p| key().binomial(shape, p[0].astype(DType::I32), &p[1]));
}

/// The polynomial through the six points of a table that are around `x`, if it has that many.
fn interpolate(xs: &[f64], ys: &[f64], x: f64) -> Option<f64> {
    let above = xs.partition_point(|&point| point < x);
    let near = above.checked_sub(3)?..above + 3;
    let weight = |i: usize| near.clone().filter(|&j| j != i).map(|j| (x - xs[j]) / (xs[i] - xs[j])).product::<f64>();
    (near.end <= xs.len()).then(|| near.clone().map(|i| ys[i] * weight(i)).sum())
}

/// Each draw's gradient is within `relative` times its size plus `absolute`.
fn check_gradients(name: &str, relative: f64, absolute: f64, draw: impl Fn([usize; 2], &[Array]) -> Array) {
    const COUNT: usize = 1000;
    let tables = TABLES["gradients"][name].as_array().unwrap();
    let shape = [tables.len(), COUNT];
    let parameters = Vec::from_iter(parameters(tables).iter().map(|parameter| parameter.broadcast_to(shape)));
    let draws = values(&draw(shape, &parameters));
    for (number, slopes) in grad(parameters, |p| draw(shape, &p).sum(..)).iter().map(values).enumerate() {
        for (table, (draws, slopes)) in tables.iter().zip(draws.chunks(COUNT).zip(slopes.chunks(COUNT))) {
            let (xs, ys) = (numbers(&table["x"]), numbers(&table[format!("slope{number}")]));
            let known = draws.iter().zip(slopes).filter_map(|(&x, &slope)| Some((slope, interpolate(&xs, &ys, x)?)));
            let (got, want): (Vec<f64>, Vec<f64>) = known.unzip();
            let what = format!("slope {number} of {name}({})", table["parameters"]);
            assert!(got.len() > COUNT - 10, "{what}: the draws are outside the table");
            assert_within(&what, &got, &want, |i| relative * want[i].abs() + absolute);
        }
    }
}

#[test]
fn each_draw_has_the_gradient_of_its_quantile() {
    check_gradients("log_gamma", 3e-5, 0.0, |shape, p| key().log_gamma(shape, &p[0]));
    // The table is read at the rounded draw, which moves a slope near 10 by 5e-6.
    check_gradients("truncated_normal", 5e-5, 1e-5, |shape, p| key().truncated_normal(shape, &p[0], &p[1]));
}
