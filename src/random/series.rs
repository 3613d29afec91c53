//! What is left of a function without the first terms of its series. Subtracting those would cancel near 0.

use crate::Array;
use crate::ops::operand::fixed;

/// `log(1 + x) - x`. Near 0 it is the series of `2 atanh(s)`, with `s = x / (2 + x)`.
pub(super) fn log1p_remainder(x: &Array) -> Array {
    let s = x / (x + fixed(2));
    let tail = s.square().polynomial(&[3.0, 5.0, 7.0, 9.0, 11.0, 13.0].map(|odd| 2.0 / odd));
    x.abs().less(fixed(0.4)).select((s.square() * tail - x) * s, x.log1p() - x)
}

/// `exp(x) - 1 - x`.
pub(super) fn expm1_remainder(x: &Array) -> Array {
    let tail = x.polynomial(&[2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40_320.0].map(f64::recip));
    x.abs().less(fixed(0.5)).select(x.square() * tail, x.expm1() - x)
}
