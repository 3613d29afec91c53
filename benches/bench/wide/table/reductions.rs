//! Operations on whole rows: reductions, norms, sorting and running sums.

use super::*;
use lazuli::nn::loss;
use lazuli::{Rope, Side};

/// Positive, and so small that an f16 holds the sum of all.
fn terms(draw: &mut Draw) -> Vec<Input> {
    vec![between(draw.matrix(), 0.0, 1.0 / 512.0)]
}

/// A matrix, and two vectors as long as its rows.
fn with_gain_and_bias(draw: &mut Draw) -> Vec<Input> {
    let [m, n] = draw.matrix();
    vec![signed([m, n]), between([n], 0.5, 1.5), signed([n])]
}

fn mean(values: &[f64]) -> f64 {
    sum(values.iter().copied()) / values.len() as f64
}

fn variance(values: &[f64]) -> f64 {
    mean(&Vec::from_iter(values.iter().map(|x| x * x))) - mean(values).powi(2)
}

/// The positions of `values` from the least up, with equal ones in their order.
fn order(values: Vec<f64>) -> Vec<usize> {
    let mut positions = Vec::from_iter(0..values.len());
    positions.sort_by(|&a, &b| values[a].partial_cmp(&values[b]).unwrap());
    positions
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_unstable_by(f64::total_cmp);
    values
}

/// The quantile `q` of a row of `x`.
fn quantile(x: &Host, row: usize, q: f64) -> f64 {
    let (order, position) = (order(x.unnudged().row(&[row])), q * (x.dim(1) - 1) as f64);
    let [low, high] = [position.floor(), position.ceil()].map(|rank| x.at(&[row, order[rank as usize]]));
    low + (high - low) * position.fract()
}

fn negated(values: Vec<f64>) -> Vec<f64> {
    values.into_iter().map(|x| -x).collect()
}

#[rustfmt::skip]
pub fn totals() -> Vec<Row> {
    vec![
        row("sum of rows", FLOATS, terms, |x| x[0].sum(1), |x, at| sum(x[0].row(at))),
        row("sum of columns", FLOATS, terms, |x| x[0].sum(0), |x, at| sum(x[0].column(at[0]))),
        row("sum of all", FLOATS, terms, |x| x[0].sum(..), |x, _| sum(x[0].all())),
        row("sum of integers", &[I32, U32, U8, Bool], counts, |x| x[0].sum(1), |x, at| sum(x[0].row(at))),
        row("sum of short rows", FLOATS, |d| { let n = d.among(2..16); vec![between([d.len() / n, n], 0.0, 1.0)] },
            |x| x[0].sum(1), |x, at| sum(x[0].row(at))),
        row("sum of a sum", &[F32], terms, |x| x[0].square().sum(1).sqrt().sum(0),
            |x, _| sum((0..x[0].dim(0)).map(|i| dot(x[0].row(&[i]), x[0].row(&[i])).sqrt()))).without_gradient(),
        row("mean", FLOATS, terms, |x| x[0].mean(0), |x, at| mean(&x[0].column(at[0]))),
        row("var", FLOATS, matrix, |x| x[0].var(1, 0), |x, at| variance(&x[0].row(at))),
        row("std", FLOATS, matrix, |x| x[0].std(1, 0), |x, at| {
            let (row, len) = (x[0].row(at), x[0].dim(1) as f64);
            (dot(row.clone(), row.clone()) / len - (sum(row) / len).powi(2)).sqrt()
        }),
        row("prod", &[F32], |d| { let n = d.among(4..64); vec![between([d.len() / n, n], 0.5, 1.5)] },
            |x| x[0].prod(1), |x, at| x[0].row(at).iter().product()),
        row("max", NUMBERS, counts, |x| x[0].max(1), |x, at| x[0].row(at).into_iter().fold(f64::MIN, f64::max)),
        row("min", FLOATS, matrix, |x| x[0].min(0), |x, at| x[0].column(at[0]).into_iter().fold(f64::MAX, f64::min)),
        row("logsumexp", FLOATS, matrix, |x| x[0].logsumexp(1), |x, at| log_sum_exp(&x[0].row(at))),
        row("argmax", FLOATS, matrix, |x| x[0].argmax(1), |x, at| order(negated(x[0].row(at)))[0] as f64).without_gradient(),
        row("argmin", &[F32], matrix, |x| x[0].argmin(0), |x, at| order(x[0].column(at[0]))[0] as f64).without_gradient(),
        row("any", &[Bool], |d| vec![of(d.matrix(), Values::Mask)], |x| x[0].any(1), |x, at| sum(x[0].row(at)).min(1.0)),
        row("all", &[Bool], |d| vec![of(d.matrix(), Values::Mask)], |x| x[0].all(0), |x, at| x[0].column(at[0]).iter().product()),
    ]
}

#[rustfmt::skip]
pub fn norms() -> Vec<Row> {
    vec![
        row("softmax", FLOATS, matrix, |x| x[0].softmax(1), |x, at| (x[0].at(at) - log_sum_exp(&x[0].row(&at[..1]))).exp()),
        row("softmax of columns", &[F32], matrix, |x| x[0].softmax(0), |x, at| (x[0].at(at) - log_sum_exp(&x[0].column(at[1]))).exp()),
        row("log_softmax", FLOATS, matrix, |x| x[0].log_softmax(1), |x, at| x[0].at(at) - log_sum_exp(&x[0].row(&at[..1]))),
        row("cross_entropy", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), of([m], Values::Below(n))] },
            |x| loss::cross_entropy(&x[0], &x[1]), |x, at| log_sum_exp(&x[0].row(at)) - x[0].at(&[at[0], x[1].at(at) as usize])),
        row("rms_norm", FLOATS, |d| with_gain_and_bias(d)[..2].to_vec(), |x| x[0].rms_norm(Some(&x[1]), 1e-5), |x, at| {
            let row = x[0].row(&at[..1]);
            x[0].at(at) / (variance(&row) + mean(&row).powi(2) + 1e-5).sqrt() * x[1].flat(at[1])
        }),
        row("layer_norm", FLOATS, with_gain_and_bias, |x| x[0].layer_norm(Some(&x[1]), Some(&x[2]), 1e-5), |x, at| {
            let row = x[0].row(&at[..1]);
            (x[0].at(at) - mean(&row)) / (variance(&row) + 1e-5).sqrt() * x[1].flat(at[1]) + x[2].flat(at[1])
        }),
        row("rope", FLOATS, |d| vec![signed([d.size(1..4, 100..400), d.size(8..64, 200..400), 32 * d.among(1..5)])],
            |x| x[0].rope(&Rope::new(x[0].device(), x[0].dim(2), 10_000.0, 1.0), 0), |x, at| {
                let (half, feature) = (x[0].dim(2) / 2, |d| x[0].at(&[at[0], at[1], d]));
                let (sin, cos) = (at[1] as f64 * 10_000f64.powf(-((at[2] % half) as f64) / half as f64)).sin_cos();
                feature(at[2]) * cos + sin * if at[2] < half { -feature(at[2] + half) } else { feature(at[2] - half) }
            }),
    ]
}

#[rustfmt::skip]
pub fn orders() -> Vec<Row> {
    vec![
        row("cumsum", FLOATS, terms, |x| x[0].cumsum(1), |x, at| sum((0..=at[1]).map(|j| x[0].at(&[at[0], j])))),
        row("cumsum of columns", &[F32, I32], counts, |x| x[0].cumsum(0), |x, at| sum((0..=at[0]).map(|i| x[0].at(&[i, at[1]])))),
        row("cummax", &[F32, I32], matrix, |x| x[0].cummax(1), |x, at| (0..=at[1]).map(|j| x[0].at(&[at[0], j])).fold(f64::MIN, f64::max)),
        row("cummin", &[F32], matrix, |x| x[0].cummin(0), |x, at| (0..=at[0]).map(|i| x[0].at(&[i, at[1]])).fold(f64::MAX, f64::min)),
        row("cumprod", &[F32], terms, |x| (&x[0] / 64 + 1).cumprod(0), |x, at| (0..=at[0]).map(|i| x[0].at(&[i, at[1]]) / 64.0 + 1.0).product()),
        row("logcumsumexp", &[F32], matrix, |x| x[0].logcumsumexp(1), |x, at| sum((0..=at[1]).map(|j| x[0].at(&[at[0], j]).exp())).ln()),
        row("cumsum of all", &[F32], terms, |x| x[0].flatten().cumsum(0), |x, at| sum((0..=at[0]).map(|i| x[0].flat(i)))),
        row("sort", NUMBERS, counts, |x| x[0].sort(1), |x, at| x[0].at(&[at[0], order(x[0].unnudged().row(&at[..1]))[at[1]]])),
        row("sort of all", &[F32], |d| vec![signed([d.len() / 4])], |x| x[0].sort(0), |x, at| sorted(x[0].all())[at[0]]).without_gradient(),
        row("argsort", FLOATS, matrix, |x| x[0].argsort(1), |x, at| order(x[0].row(&at[..1]))[at[1]] as f64).without_gradient(),
        row("top_k", FLOATS, matrix, |x| x[0].top_k(40.min(x[0].dim(1) / 4), 1).0, |x, at| x[0].at(&[at[0], order(negated(x[0].unnudged().row(&at[..1])))[at[1]]])),
        row("quantile", FLOATS, matrix, |x| x[0].quantile(0.9, 1), |x, at| quantile(&x[0], at[0], 0.9)),
        row("median", &[F32], matrix, |x| x[0].median(1), |x, at| quantile(&x[0], at[0], 0.5)),
        row("searchsorted", &[F32], |d| { let n = d.len(); vec![between([n / 2], 0.0, 1024.0), of([n / 16], Values::Mask)] },
            |x| (x[0].device().arange(x[1].size()).astype(F32) / 64).searchsorted(&x[0], Side::Left),
            |x, at| (x[0].at(at) * 64.0).ceil().min(x[1].dim(0) as f64)).without_gradient(),
    ]
}
