//! Activations, and the smaller functions of NumPy that are made of other operations.

use super::*;
use lazuli::{Indexing, meshgrid};
use std::f64::consts::{PI, SQRT_2};

/// A method of one array from -4 to 4, its other arguments, and its definition.
macro_rules! each {
    ($name:ident($($argument:expr),*), |$x:ident| $want:expr) => {
        row(
            stringify!($name),
            FLOATS,
            |d| vec![between(d.matrix(), -4.0, 4.0)],
            |x| x[0].$name($($argument),*),
            |x, at| {
                let $x = x[0].at(at);
                f64::from($want)
            },
        )
    };
}

fn elu(x: f64, alpha: f64) -> f64 {
    if x > 0.0 { x } else { alpha * x.exp_m1() }
}

#[rustfmt::skip]
pub fn activations() -> Vec<Row> {
    vec![
        each!(gelu(), |x| x * libm::erfc(-x / SQRT_2) / 2.0),
        each!(gelu_tanh(), |x| x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())),
        each!(leaky_relu(0.125), |x| x.max(0.125 * x)),
        each!(elu(1.0), |x| elu(x, 1.0)),
        each!(selu(), |x| 1.050_700_987 * elu(x, 1.673_263_242)),
        each!(mish(), |x| x * x.exp().ln_1p().tanh()),
        each!(relu6(), |x| x.clamp(0.0, 6.0)),
        each!(hard_sigmoid(), |x| (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        each!(hard_swish(), |x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        each!(softsign(), |x| x / (1.0 + x.abs())),
        row("glu", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n / 2 * 2])] }, |x| x[0].glu(1),
            |x, at| x[0].at(at) / (1.0 + (-x[0].at(&[at[0], at[1] + x[0].dim(1) / 2])).exp())),
    ]
}

fn pair(draw: &mut Draw) -> Vec<Input> {
    vec![signed(draw.matrix()); 2]
}

fn positive(draw: &mut Draw) -> Vec<Input> {
    vec![between(draw.matrix(), 0.1, 100.0)]
}

#[rustfmt::skip]
pub fn floats() -> Vec<Row> {
    vec![
        each!(isinf(), |x| x.is_infinite()).without_gradient(),
        each!(signbit(), |x| x.is_sign_negative()).without_gradient(),
        each!(trunc(), |x| x.trunc()).without_gradient(),
        each!(nan_to_num(0.0), |x| x),
        row("log2", FLOATS, positive, |x| x[0].log2(), |x, at| x[0].at(at).log2()),
        row("log10", FLOATS, positive, |x| x[0].log10(), |x, at| x[0].at(at).log10()),
        row("hypot", FLOATS, pair, |x| x[0].hypot(&x[1]), |x, at| x[0].at(at).hypot(x[1].at(at))),
        row("copysign", FLOATS, pair, |x| x[0].copysign(&x[1]), |x, at| x[0].at(at).copysign(x[1].at(at))).without_gradient(),
        row("isclose", FLOATS, pair, |x| x[0].isclose(&x[1], 0.0, 0.5), |x, at| ((x[0].at(at) - x[1].at(at)).abs() <= 0.5).into()).without_gradient(),
        row("allclose", FLOATS, pair, |x| x[0].allclose(&x[1], 0.0, 2.0), |_, _| 1.0).without_gradient(),
    ]
}

fn two_vectors(draw: &mut Draw) -> Vec<Input> {
    draw.matrix().map(|len| signed([len])).to_vec()
}

#[rustfmt::skip]
pub fn patterns() -> Vec<Row> {
    vec![
        row("tril", FLOATS, matrix, |x| x[0].tril(0), |x, at| if at[1] <= at[0] { x[0].at(at) } else { 0.0 }),
        row("triu", FLOATS, matrix, |x| x[0].triu(1), |x, at| if at[1] > at[0] { x[0].at(at) } else { 0.0 }),
        row("diag", &[F32], |d| vec![signed([d.len().isqrt()])], |x| x[0].diag(0), |x, at| if at[0] == at[1] { x[0].flat(at[0]) } else { 0.0 }),
        row("tile", FLOATS, matrix, |x| x[0].tile([1, 2]), |x, at| x[0].at(&[at[0], at[1] % x[0].dim(1)])),
        row("meshgrid", &[F32], two_vectors, |x| meshgrid(x, Indexing::Ij).into_iter().reduce(|a, b| a + b).unwrap(),
            |x, at| x[0].flat(at[0]) + x[1].flat(at[1])),
        row("one_hot", &[F32], |d| vec![of([d.len() / 100], Values::Below(100))], |x| x[0].one_hot(100, F32),
            |x, at| (x[0].flat(at[0]) == at[1] as f64).into()).without_gradient(),
        row("diff", FLOATS, matrix, |x| x[0].diff(1, 1), |x, at| x[0].at(&[at[0], at[1] + 1]) - x[0].at(at)),
        row("outer", FLOATS, two_vectors, |x| x[0].outer(&x[1]), |x, at| x[0].flat(at[0]) * x[1].flat(at[1])),
        row("kron", &[F32], |d| vec![signed(d.matrix()), signed([2, 2])], |x| x[0].kron(&x[1]),
            |x, at| x[0].at(&[at[0] / 2, at[1] / 2]) * x[1].at(&[at[0] % 2, at[1] % 2])),
    ]
}

/// The line through `values`, which are 1/16 apart from 0 on.
fn interpolated(x: f64, values: &Host) -> f64 {
    let (knot, fraction) = ((16.0 * x) as usize, (16.0 * x).fract());
    values.flat(knot) * (1.0 - fraction) + values.flat(knot + 1) * fraction
}

#[rustfmt::skip]
pub fn searches() -> Vec<Row> {
    vec![
        row("nonzero", &[Bool], |d| vec![of([d.len()], Values::Mask)], |x| x[0].nonzero(x[0].size() / 16).remove(0),
            |x, at| (0..x[0].dim(0)).filter(|&i| x[0].flat(i) != 0.0).nth(at[0]).map_or(-1.0, |i| i as f64)),
        row("unique", &[I32], |d| vec![of([d.len()], Values::Below(32))], |x| x[0].unique(32).counts,
            |x, at| x[0].all().into_iter().filter(|&value| value == at[0] as f64).count() as f64),
        row("isin", &[I32], |d| vec![of([d.len()], Values::Below(1000)), of([500], Values::Below(1000))], |x| x[0].isin(&x[1]),
            |x, at| x[1].all().contains(&x[0].at(at)).into()),
        row("interp", &[F32], |d| vec![between([d.len()], 0.0, 8.0), signed([130])],
            |x| x[0].interp(&(x[0].device().arange(130) / 16.0), &x[1]), |x, at| interpolated(x[0].at(at), &x[1])),
    ]
}
