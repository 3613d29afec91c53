//! Random draws, and loops.

use super::*;
use lazuli::random::Key;
use lazuli::{Array, fori_loop, scan, scan_n, while_loop};

/// A key, from the last input. It is an array like any other, so `compile` does not fix it.
fn key(x: &[Array]) -> Key {
    Key::from_data(&x[x.len() - 1])
}

/// A matrix that gives a draw its shape or its weights, and the bits of a key.
fn keyed(draw: &mut Draw) -> Vec<Input> {
    vec![signed(draw.matrix()), of([2], Values::Bits)]
}

fn keyed_vector(draw: &mut Draw) -> Vec<Input> {
    vec![signed([draw.len() / 4]), of([2], Values::Bits)]
}

/// The mean position in the rows of `logits`, under their softmax.
fn mean_position(logits: &[f64]) -> f64 {
    let total = log_sum_exp(logits);
    sum(logits.iter().enumerate().map(|(position, logit)| position as f64 * (logit - total).exp()))
}

#[rustfmt::skip]
pub fn draws() -> Vec<Row> {
    let rows = [
        row("bits", &[F32], keyed, |x| key(x).bits(x[0].shape()), |_, _| 2f64.powi(31)),
        row("uniform", FLOATS, keyed, |x| key(x).uniform_as(x[0].shape(), x[0].dtype()), |_, _| 0.5),
        row("normal", &[F32], keyed, |x| key(x).normal(x[0].shape()), |_, _| 0.0),
        row("exponential", &[F32], keyed, |x| key(x).exponential(x[0].shape()), |_, _| 1.0),
        row("gumbel", &[F32], keyed, |x| key(x).gumbel(x[0].shape()), |_, _| 0.577_216),
        row("randint", &[F32], keyed, |x| key(x).randint(x[0].shape(), 0..1000), |_, _| 499.5),
        row("bernoulli", &[F32], keyed, |x| key(x).bernoulli(x[0].shape(), 0.3), |_, _| 0.3),
        row("gamma", &[F32], keyed, |x| key(x).gamma(x[0].shape(), 2.5), |_, _| 2.5),
        row("log_gamma", &[F32], keyed, |x| key(x).log_gamma(x[0].shape(), 0.5), |_, _| -1.963_510),
        row("beta", &[F32], keyed, |x| key(x).beta(x[0].shape(), 2.0, 6.0), |_, _| 0.25),
        row("dirichlet", &[F32], keyed, |x| key(x).dirichlet([x[0].dim(0)], &(&x[0] + 2)), |x, _| 1.0 / x[0].dim(1) as f64),
        row("student_t", &[F32], keyed, |x| key(x).student_t(x[0].shape(), 5.0), |_, _| 0.0),
        row("poisson", &[F32], keyed, |x| key(x).poisson(x[0].shape(), 30.0), |_, _| 30.0),
        row("binomial", &[F32], keyed, |x| key(x).binomial(x[0].shape(), 100, 0.3), |_, _| 30.0),
        row("truncated_normal", &[F32], keyed, |x| key(x).truncated_normal(x[0].shape(), -1.0, 2.0), |_, _| 0.229_637),
        row("multivariate_normal", &[F32], keyed_vector,
            |x| key(x).multivariate_normal(x[0].shape(), 1.0, &(x[0].device().eye(4, F32) + 0.5)), |_, _| 1.0),
        row("split_n", &[F32], keyed_vector, |x| key(x).fold_in(1).split_n(x[0].size()).data(), |_, _| 2f64.powi(31)),
        row("permutation", &[F32], keyed_vector, |x| key(x).permutation(x[0].size()), |x, _| (x[0].dim(0) - 1) as f64 / 2.0),
        row("categorical", &[F32], |d| vec![signed([d.size(100..400, 1000..4000), d.size(8..50, 1000..4000)]), of([2], Values::Bits)],
            |x| key(x).categorical(&x[0]), |x, _| sum((0..x[0].dim(0)).map(|i| mean_position(&x[0].row(&[i])))) / x[0].dim(0) as f64),
        row("categorical_n", &[F32], keyed_vector, |x| key(x).categorical_n(&x[0], x[0].size()), |x, _| mean_position(&x[0].all())),
        row("resample", &[F32], keyed_vector, |x| key(x).resample(&x[0]), |x, _| mean_position(&x[0].all())),
    ];
    rows.map(Row::random).into()
}

/// The inputs of a recurrent layer at each step, and its weights.
fn recurrence(draw: &mut Draw) -> Vec<Input> {
    let [steps, batch, width] = [draw.size(4..12, 50..200), draw.size(1..4, 8..64), draw.size(4..24, 32..160)];
    vec![signed([steps, batch, width]), between([width, width], -0.125, 0.125)]
}

fn state_at(x: &[Host], at: &[usize]) -> f64 {
    let columns = Vec::from_iter((0..x[1].dim(1)).map(|j| x[1].column(j)));
    let step = |state: Vec<f64>, t| {
        columns
            .iter()
            .zip(x[0].row(&[t, at[1]]))
            .map(|(column, input)| (dot(state.clone(), column.clone()) + input).tanh())
            .collect()
    };
    (0..=at[0]).fold(vec![0.0; columns.len()], step)[at[2]]
}

fn twice(x: Array) -> (Array, Array) {
    (x.clone(), x)
}

#[rustfmt::skip]
pub fn loops() -> Vec<Row> {
    let states: fn(&mut Draw) -> Vec<Input> = |d| vec![signed([d.len() / 32])];
    vec![
        row("scan", &[F32], |d| vec![signed([d.size(10..50, 100..1000), d.size(10..300, 4000..16_000)])],
            |x| scan(x[0].at(0, 0).zeros_like(), x[0].clone(), |c, x| twice(0.9 * c + x)).1,
            |x, at| (0..=at[0]).fold(0.0, |c, t| 0.9 * c + x[0].at(&[t, at[1]]))),
        row("scan_n", &[F32], states, |x| scan_n(x[0].clone(), 32, |c| twice(c.sin())).1, |x, at| (0..=at[0]).fold(x[0].flat(at[1]), |c, _| c.sin())),
        row("fori_loop", &[F32], states, |x| fori_loop(0..100, x[0].clone(), |_, c| c.sin()), |x, at| (0..100).fold(x[0].at(at), |c, _| c.sin())),
        row("while_loop", &[F32], states,
            |x| while_loop((x[0].device().scalar(0), x[0].clone()), |(i, _)| i.less(20), |(i, c)| (i + 1, c.sin())).1,
            |x, at| (0..20).fold(x[0].at(at), |c, _| c.sin())).without_gradient(),
        row("recurrent layer", &[F32], recurrence, |x| scan(x[0].at(0, 0).zeros_like(), x[0].clone(), |h, input| twice((h.matmul(&x[1]) + input).tanh())).1, state_at),
    ]
}
