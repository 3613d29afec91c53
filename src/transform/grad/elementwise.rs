//! The derivative of each elementwise primitive.

use super::tape::{Entry, Pass};
use crate::graph::Prim;
use crate::ops::elementwise::apply;
use crate::ops::operand::fixed;
use crate::{Array, DType};
use std::f64::consts::{FRAC_2_SQRT_PI, PI};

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
    // A zero contributes zero, even where the slope is infinite or NaN.
    if has_slope { apply("grad", Prim::ZeroWhereZero, g.device(), &[term.into(), g.into()]) } else { term }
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
        (Prim::Tanh, _) => g * (y + fixed(1)) * -(y - fixed(1)),
        (Prim::Sigmoid, _) => g * y * -(y - fixed(1)),
        (Prim::Erf, _) => g * fixed(FRAC_2_SQRT_PI) * (-a.square()).exp(),
        (Prim::Erfinv, _) => g * fixed(1.0 / FRAC_2_SQRT_PI) * y.square().exp(),
        (Prim::Lgamma, _) => g * digamma(a),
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
        (Prim::LogAddExp, _) => g * (a.equal(b) & !a.isfinite()).select(fixed(0), own - other).sigmoid(),
        (Prim::Select, _) => first_if(operands[2].clone()),
        // Where the first operand is a number, it is already 0 wherever the second is, and its slope is the true one.
        (Prim::ZeroWhereZero, _) => (b.equal(fixed(0)) & a.isnan()).select(fixed(0), g),
        _ => unreachable!("{prim:?} gives no active floats"),
    }
}

/// The derivative of `lgamma`: its asymptotic series, reached by the recurrence, and by reflection below 1/2.
fn digamma(x: &Array) -> Array {
    const SHIFT: i32 = 6;
    let is_reflected = x.less(fixed(0.5));
    let z = is_reflected.select(-(x - fixed(1)), x);
    let inverse = |shift: i32| z.device().ones([], DType::F32) / (&z + fixed(shift));
    let (r, square) = (inverse(SHIFT), inverse(SHIFT).square());
    let tail = ((&square * fixed(-1.0 / 252.0) + fixed(1.0 / 120.0)) * &square - fixed(1.0 / 12.0)) * &square;
    let series = (&z + fixed(SHIFT)).log() - r * fixed(0.5) + tail;
    let angle = (x - x.round()) * fixed(PI);
    let reflection = is_reflected.select(angle.cos() / angle.sin() * fixed(PI), fixed(0));
    (0..SHIFT).fold(series, |sum, shift| sum - inverse(shift)) - reflection
}
