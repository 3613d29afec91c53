//! The derivative of each elementwise primitive.

use super::tape::{Entry, Pass};
use crate::graph::Prim;
use crate::ops::elementwise::unless_zero;
use crate::ops::operand::fixed;
use crate::{Array, DType};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI};

/// The standard normal density at 0.
const NORMAL_PEAK: f64 = 0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;

impl Pass<'_> {
    pub(super) fn elementwise(&mut self, prim: Prim, entry: &Entry, g: &Array) {
        let operands = Vec::from_iter(entry.inputs.iter().map(|&input| wide(self.tape.value(input))));
        let (varying, g) = match (prim, &entry.inputs[..]) {
            // The second operand is only a condition.
            (Prim::ZeroWhereZero, [first, _]) => (std::slice::from_ref(first), g),
            // The two terms of a square are equal.
            (Prim::Multiply, [first, second]) if first == second => (std::slice::from_ref(first), &(g + g)),
            (_, all) => (all, g),
        };
        for (number, &input) in varying.iter().enumerate() {
            self.add(input, || times_slope(prim, number, &operands, &wide(&entry.value), g));
        }
    }
}

/// `g` times the slope of the result `y` along operand `number`. It serves for cotangents and tangents alike.
pub(super) fn times_slope(prim: Prim, number: usize, operands: &[Array], y: &Array, g: &Array) -> Array {
    let term = cotangent(prim, number, operands, y, g);
    let has_slope = !(prim.only_selects() && prim != Prim::Abs || matches!(prim, Prim::Add | Prim::Subtract));
    if has_slope { unless_zero(&term, g) } else { term }
}

/// `x` in f32, if it is a float.
pub(super) fn wide(x: &Array) -> Array {
    if x.dtype().is_float() { x.astype(DType::F32) } else { x.clone() }
}

/// The cotangent of operand `number`, given that of the result `y`.
fn cotangent(prim: Prim, number: usize, operands: &[Array], y: &Array, g: &Array) -> Array {
    let (a, b) = (&operands[0], &operands[operands.len().min(2) - 1]);
    let (own, other) = if number == 0 { (a, b) } else { (b, a) };
    let first_if =
        |condition: Array| if number == 0 { condition.select(g, fixed(0)) } else { condition.select(fixed(0), g) };
    match (prim, number) {
        (Prim::Negative, _) | (Prim::Subtract, 1) => -g,
        (Prim::Add | Prim::Subtract, _) | (Prim::Remainder, 0) => g.clone(),
        (Prim::Abs, _) => g * a.sign(),
        (Prim::Sqrt, _) => g * fixed(0.5) * a.rsqrt(),
        (Prim::Rsqrt, _) => g * fixed(-0.5) * y * y.square(),
        (Prim::Exp, _) => g * y,
        (Prim::Expm1, _) => g * a.exp(),
        (Prim::Log, _) => g / a,
        (Prim::Log1p, _) => g / (a + fixed(1)),
        (Prim::Sin, _) => g * a.cos(),
        (Prim::Cos, _) => -(g * a.sin()),
        (Prim::Asin, _) => g * one_minus_square(a).rsqrt(),
        (Prim::Acos, _) => -(g * one_minus_square(a).rsqrt()),
        (Prim::Atan, _) => g / (a.square() + fixed(1)),
        (Prim::Atan2, 0) => g * over_squared_norm(b, a),
        (Prim::Atan2, _) => -(g * over_squared_norm(a, b)),
        (Prim::Sinh, _) => g * a.cosh(),
        (Prim::Cosh, _) => g * a.sinh(),
        // The square of a large number would overflow, and adding 1 to it changes nothing.
        (Prim::Asinh, _) => g / a.abs().less(fixed(1e9)).select((a.square() + fixed(1)).sqrt(), a.abs()),
        (Prim::Acosh, _) => g * (a - fixed(1)).rsqrt() * (a + fixed(1)).rsqrt(),
        (Prim::Atanh, _) => g / one_minus_square(a),
        (Prim::Tanh, _) => g * (y + fixed(1)) * -(y - fixed(1)),
        (Prim::Sigmoid, _) => g * y * -(y - fixed(1)),
        (Prim::Erf, _) => g * fixed(FRAC_2_SQRT_PI) * (-a.square()).exp(),
        (Prim::Erfinv, _) => g * fixed(1.0 / FRAC_2_SQRT_PI) * y.square().exp(),
        (Prim::Erfc, _) => g * fixed(-FRAC_2_SQRT_PI) * (-a.square()).exp(),
        (Prim::Erfcx, _) => g * erfcx_slope(a, y),
        (Prim::Ndtr, _) => g * normal_density(a),
        (Prim::LogNdtr, _) => g * log_ndtr_slope(a),
        // A narrow `y` has too few bits for the density in a tail.
        (Prim::Ndtri, _) => g / normal_density(&a.ndtri()),
        (Prim::Lgamma, _) => g * a.digamma(),
        (Prim::Digamma, _) => g * trigamma(a),
        (Prim::Multiply, _) => g * other,
        (Prim::Divide, 0) => g / b,
        (Prim::Divide, _) => -(g / b * y),
        (Prim::Remainder, _) => -(g * a.floor_divide(b)),
        // 0 to the power 0 is constant, and 0 to any positive power is, as that power varies.
        (Prim::Power, 0) => g * b * a.pow((a.equal(fixed(0)) & b.equal(fixed(0))).select(fixed(1), b - fixed(1))),
        (Prim::Power, _) => g * y * a.equal(fixed(0)).select(fixed(1), a).log(),
        // A tie goes to the second, so `relu` has the slope 0 at 0.
        (Prim::Maximum, _) => first_if(a.greater(b) | a.isnan()),
        (Prim::Minimum, _) => first_if(a.less(b) | a.isnan()),
        (Prim::LogAddExp, _) => g * log_odds(own, other).sigmoid(),
        (Prim::Select, _) => first_if(operands[2].clone()),
        // Where the first operand is a number, it is already 0 wherever the second is, and its slope is the true one.
        (Prim::ZeroWhereZero, _) => (b.equal(fixed(0)) & a.isnan()).select(fixed(0), g),
        _ => unreachable!("{prim:?} gives no active floats"),
    }
}

/// `own - other` for the logarithms of two terms of a sum. Equal infinities have equal shares of it.
pub(super) fn log_odds(own: &Array, other: &Array) -> Array {
    (own.equal(other) & !own.isfinite()).select(fixed(0), own - other)
}

/// `1 - x²`, accurate near -1 and 1.
fn one_minus_square(x: &Array) -> Array {
    (-x + fixed(1)) * (x + fixed(1))
}

/// `x / (x² + other²)`, scaled so that the squares stay in range. It is 0 if either is infinite.
fn over_squared_norm(x: &Array, other: &Array) -> Array {
    let scale = x.abs().maximum(other.abs()).stop_gradient();
    let (x, other) = (x / &scale, other / &scale);
    scale.equal(fixed(f32::INFINITY)).select(fixed(0), &x / (x.square() + other.square()) / scale)
}

fn normal_density(x: &Array) -> Array {
    (x.square() * fixed(-0.5)).exp() * fixed(NORMAL_PEAK)
}

/// The derivative of `erfcx`, whose value is `y`. Its two terms cancel for large `x`, where a series takes over.
fn erfcx_slope(x: &Array, y: &Array) -> Array {
    let r = fixed(0.5) / x.square();
    let series = &r * r.polynomial(&[-1.0, 3.0, -15.0, 105.0, -945.0, 10_395.0, -135_135.0]) * fixed(FRAC_2_SQRT_PI);
    x.less(fixed(5)).select(x * y * fixed(2) - fixed(FRAC_2_SQRT_PI), series)
}

/// The normal density over its distribution function. Below 0 both vanish, so their common factor is left out.
fn log_ndtr_slope(x: &Array) -> Array {
    let lower = fixed(2.0 * NORMAL_PEAK) / (x * fixed(-FRAC_1_SQRT_2)).erfcx();
    // Far out the slope is `-x`, and `erfcx` would become subnormal.
    let lower = x.less(fixed(-1e18)).select(-x, lower);
    x.less(fixed(0)).select(lower, normal_density(x) / x.ndtr())
}

/// The derivative of `digamma`: its asymptotic series, reached by the recurrence, and by reflection below 0.
fn trigamma(x: &Array) -> Array {
    const SHIFT: i32 = 5;
    let is_reflected = x.less(fixed(0));
    let z = is_reflected.select(-(x - fixed(1)), x);
    let inverse = |shift: i32| fixed(1) / (&z + fixed(shift));
    let r = inverse(SHIFT);
    let series = &r * r.polynomial(&[1.0, 0.5, 1.0 / 6.0, 0.0, -1.0 / 30.0, 0.0, 1.0 / 42.0, 0.0, -1.0 / 30.0]);
    let positive = (0..SHIFT).fold(series, |sum, shift| sum + inverse(shift).square());
    let poles = (fixed(PI) / ((x - x.round()) * fixed(PI)).sin()).square();
    is_reflected.select(poles - &positive, positive)
}
