//! Elementwise operations, and making arrays.

use super::*;
use std::f64::consts::{PI, SQRT_2};

/// A method of one array, the range of its input, and its definition.
macro_rules! unary {
    ($name:ident, $dtypes:expr, $low:expr, $high:expr, $want:expr) => {
        row(
            stringify!($name),
            $dtypes,
            |d| vec![between(d.matrix(), $low, $high)],
            |x| x[0].$name(),
            |x, at| $want(x[0].at(at)),
        )
    };
}

/// An operation on two arrays from 1 to `high`, and its definition.
macro_rules! binary {
    ($name:expr, $dtypes:expr, $high:expr, |$a:ident, $b:ident| $run:expr, $want:expr) => {
        row(
            $name,
            $dtypes,
            |d| vec![between(d.matrix(), 1.0, $high); 2],
            |x| {
                let ($a, $b) = (&x[0], &x[1]);
                $run
            },
            |x, at| {
                let ($a, $b) = (x[0].at(at), x[1].at(at));
                f64::from($want)
            },
        )
    };
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By Newton's method.
fn erfinv(y: f64) -> f64 {
    (0..20).fold(0.0, |x: f64, _| x - (libm::erf(x) - y) * PI.sqrt() / 2.0 * (x * x).exp())
}

fn ndtr(x: f64) -> f64 {
    libm::erfc(-x / SQRT_2) / 2.0
}

/// The asymptotic series, reached by the recurrence.
fn digamma(x: f64) -> f64 {
    let z = x + 20.0;
    z.ln() - 0.5 / z - z.powi(-2) / 12.0 + z.powi(-4) / 120.0 - sum((0..20).map(|k| 1.0 / (x + f64::from(k))))
}

#[rustfmt::skip]
pub fn unary() -> Vec<Row> {
    let steps = [
        unary!(sign, FLOATS, -4.0, 4.0, |x: f64| if x == 0.0 { 0.0 } else { x.signum() }),
        unary!(floor, FLOATS, -4.0, 4.0, f64::floor),
        unary!(ceil, FLOATS, -4.0, 4.0, f64::ceil),
        unary!(round, FLOATS, -4.0, 4.0, f64::round_ties_even),
        unary!(isnan, FLOATS, -4.0, 4.0, |x: f64| f64::from(x.is_nan())),
        unary!(isfinite, FLOATS, -4.0, 4.0, |x: f64| f64::from(x.is_finite())),
        row("not", &[Bool], |d| vec![of(d.matrix(), Values::Mask)], |x| !&x[0], |x, at| 1.0 - x[0].at(at)),
        row("astype", &[F16, BF16, I32, U32, U8, Bool], counts, |x| x[0].astype(F32), |x, at| x[0].at(at)),
        row("astype bf16", &[F32, I32], counts, |x| x[0].astype(BF16), |x, at| x[0].at(at)),
        row("bitcast", &[F32], matrix, |x| x[0].bitcast(I32), |x, at| ((x[0].at(at) as f32).to_bits() as i32).into()),
        row("full", ALL, counts, |x| x[0].device().full(x[0].shape(), true, x[0].dtype()), |_, _| 1.0),
        row("arange", &[I32], counts, |x| x[0].device().arange(x[0].size()), |_, at| at[0] as f64),
        row("linspace", &[F32], counts, |x| x[0].device().linspace(0.0, 1.0, x[0].size()),
            |x, at| at[0] as f64 / (x[0].dim(0) * x[0].dim(1) - 1) as f64),
        row("eye", &[F32], |d| vec![signed([d.size(30..150, 2000..4000)])], |x| x[0].device().eye(x[0].size(), F32),
            |_, at| f64::from(at[0] == at[1])),
    ];
    let smooth = [
        unary!(abs, &[F32, F16, BF16, I32], -4.0, 4.0, f64::abs),
        unary!(square, FLOATS, -4.0, 4.0, |x| x * x),
        unary!(sqrt, FLOATS, 0.25, 8.25, f64::sqrt),
        unary!(rsqrt, FLOATS, 0.25, 8.25, |x: f64| x.sqrt().recip()),
        unary!(exp, FLOATS, -4.0, 4.0, f64::exp),
        unary!(expm1, FLOATS, -4.0, 4.0, f64::exp_m1),
        unary!(log, FLOATS, 0.25, 8.25, f64::ln),
        unary!(log1p, FLOATS, 0.0, 8.0, f64::ln_1p),
        unary!(sin, FLOATS, -8.0, 8.0, f64::sin),
        unary!(cos, FLOATS, -8.0, 8.0, f64::cos),
        unary!(tanh, FLOATS, -1.0, 1.0, f64::tanh),
        unary!(sigmoid, FLOATS, -2.0, 2.0, sigmoid),
        unary!(erf, FLOATS, -1.0, 1.0, libm::erf),
        unary!(erfinv, FLOATS, -0.875, 0.875, erfinv),
        unary!(lgamma, FLOATS, 2.0, 18.0, libm::lgamma),
        unary!(tan, FLOATS, -1.0, 1.0, f64::tan),
        unary!(asin, FLOATS, -0.875, 0.875, f64::asin),
        unary!(acos, FLOATS, -0.875, 0.875, f64::acos),
        unary!(atan, FLOATS, -4.0, 4.0, f64::atan),
        unary!(sinh, FLOATS, -4.0, 4.0, f64::sinh),
        unary!(cosh, FLOATS, -4.0, 4.0, f64::cosh),
        unary!(asinh, FLOATS, -4.0, 4.0, f64::asinh),
        unary!(acosh, FLOATS, 1.25, 9.25, f64::acosh),
        unary!(atanh, FLOATS, -0.875, 0.875, f64::atanh),
        unary!(erfc, FLOATS, -2.0, 2.0, libm::erfc),
        unary!(ndtr, FLOATS, -2.0, 2.0, ndtr),
        unary!(log_ndtr, FLOATS, -6.0, 2.0, |x| ndtr(x).ln()),
        unary!(ndtri, FLOATS, 0.0625, 0.9375, |p| SQRT_2 * erfinv(2.0 * p - 1.0)),
        unary!(digamma, FLOATS, 2.0, 18.0, digamma),
        unary!(softplus, FLOATS, -4.0, 4.0, |x: f64| x.exp().ln_1p()),
        unary!(log_sigmoid, FLOATS, -4.0, 4.0, |x| sigmoid(x).ln()),
        unary!(relu, FLOATS, -4.0, 4.0, |x: f64| x.max(0.0)),
        unary!(silu, FLOATS, -1.0, 3.0, |x| x * sigmoid(x)),
        row("negative", FLOATS, matrix, |x| -&x[0], |x, at| -x[0].at(at)),
        row("clip", FLOATS, matrix, |x| x[0].clip(-0.5, 0.5), |x, at| x[0].at(at).clamp(-0.5, 0.5)),
    ];
    steps.map(Row::without_gradient).into_iter().chain(smooth).collect()
}

#[rustfmt::skip]
pub fn binary() -> Vec<Row> {
    let steps = [
        binary!("floor_divide", &[F32, I32], 65.0, |a, b| a.floor_divide(b), (a / b).floor()),
        binary!("remainder", &[F32, I32], 65.0, |a, b| a % b, a % b),
        binary!("equal", NUMBERS, 5.0, |a, b| a.equal(b), a == b),
        binary!("not_equal", &[F32, I32], 5.0, |a, b| a.not_equal(b), a != b),
        binary!("less", NUMBERS, 5.0, |a, b| a.less(b), a < b),
        binary!("less_equal", &[F32, I32], 5.0, |a, b| a.less_equal(b), a <= b),
        binary!("greater", &[F32, I32], 5.0, |a, b| a.greater(b), a > b),
        binary!("greater_equal", &[F32, I32], 5.0, |a, b| a.greater_equal(b), a >= b),
        binary!("and", INTEGERS, 129.0, |a, b| a & b, a as u32 & b as u32),
        binary!("or", INTEGERS, 129.0, |a, b| a | b, a as u32 | b as u32),
        binary!("xor", INTEGERS, 129.0, |a, b| a ^ b, a as u32 ^ b as u32),
        binary!("shift left", INTEGERS, 5.0, |a, b| a << b, (a as u32) << b as u32),
        binary!("shift right", INTEGERS, 9.0, |a, b| a >> b, a as u32 >> (b as u32).min(7)),
    ];
    let smooth = [
        binary!("add", NUMBERS, 65.0, |a, b| a + b, a + b),
        binary!("subtract", NUMBERS, 65.0, |a, b| a - b, a - b),
        binary!("multiply", NUMBERS, 9.0, |a, b| a * b, a * b),
        binary!("divide", FLOATS, 9.0, |a, b| a / b, a / b),
        binary!("pow", FLOATS, 3.0, |a, b| a.pow(b), a.powf(b)),
        binary!("maximum", NUMBERS, 65.0, |a, b| a.maximum(b), a.max(b)),
        binary!("minimum", FLOATS, 65.0, |a, b| a.minimum(b), a.min(b)),
        binary!("logaddexp", FLOATS, 3.0, |a, b| a.logaddexp(b), (a.exp() + b.exp()).ln()),
        binary!("atan2", FLOATS, 9.0, |a, b| a.atan2(b), a.atan2(b)),
        binary!("chain", FLOATS, 2.0, |a, b| (a * b * 0.25).tanh() * a + (b * 0.5).exp(), (a * b * 0.25).tanh() * a + (b * 0.5).exp()),
        row("add a row", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), signed([n])] },
            |x| &x[0] + &x[1], |x, at| x[0].at(at) + x[1].at(&at[1..])),
        row("multiply by a column", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), signed([m, 1])] },
            |x| &x[0] * &x[1], |x, at| x[0].at(at) * x[1].at(&[at[0], 0])),
        row("select", FLOATS, |d| { let shape = d.matrix(); vec![signed(shape), signed(shape), of(shape, Values::Mask)] },
            |x| x[2].select(&x[0], &x[1]), |x, at| x[usize::from(x[2].at(at) == 0.0)].at(at)),
    ];
    steps.map(Row::without_gradient).into_iter().chain(smooth).collect()
}
