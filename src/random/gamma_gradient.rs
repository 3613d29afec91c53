//! The implicit gradient of a gamma draw: how it moves with `alpha` if its quantile stays the same.
//!
//! With the distribution function `F` and the density `f`, that is `dx/dα = -(∂F/∂α) / f` (Figurnov, Mohamed and Mnih,
//! "Implicit reparameterization gradients", 2018). Both ways to compute it here take a fixed amount of work.

use super::series::expm1_remainder;
use crate::ops::operand::fixed;
use crate::{Array, DType};

/// Draws up to this take the series, which then needs this many terms.
const SERIES_LIMIT: f64 = 2.0;
const SERIES_TERMS: usize = 15;

/// The points of the trapezoidal rule: how many there are, the first, and the distance between them.
const POINTS: usize = 32;
const FIRST_POINT: f64 = -2.8;
const SPACING: f64 = 0.2;

/// `d log(x) / dα` for the draws `x`, whose logarithms are `log_x`. All three have one shape.
pub(super) fn log_slope(alpha: &Array, x: &Array, log_x: &Array) -> Array {
    x.less_equal(fixed(SERIES_LIMIT)).select(by_series(alpha, x, log_x), by_quadrature(alpha, x))
}

/// The power series of `F`, differentiated term by term: the sum over `n` of
/// `xⁿ (digamma(α + n + 1) - log(x)) / (α (α + 1) ... (α + n))`.
fn by_series(alpha: &Array, x: &Array, log_x: &Array) -> Array {
    let (mut weight, mut gap) = (fixed(1) / alpha, (alpha + fixed(1)).digamma() - log_x);
    let mut sum = &weight * &gap;
    for n in 1..SERIES_TERMS {
        let inverse = fixed(1) / (alpha + fixed(n));
        weight = weight * x * &inverse;
        gap += inverse;
        sum += &weight * &gap;
    }
    sum
}

/// `∂F/∂α` as an integral of `(log(t) - digamma(α)) f(t)` from `x` outward, to the side on which that keeps its sign.
///
/// The variable is `s = log(t / x)`. The substitution `|s| = width * exp(u - exp(-u))` makes the integrand vanish so
/// fast at both ends that the trapezoidal rule in `u` needs few points.
fn by_quadrature(alpha: &Array, x: &Array) -> Array {
    let u = x.device().arange(POINTS).astype(DType::F32) * fixed(SPACING) + fixed(FIRST_POINT);
    let points = (&u - (-&u).exp()).exp();
    let weights = &points * ((-u).exp() + fixed(1)) * fixed(SPACING);

    let (excess, gap) = (x - alpha, log_less_digamma(alpha, x));
    let width = fixed(1) / (excess.abs() + x.sqrt());
    let step = gap.less(fixed(0)).select(-&width, &width);
    let s = step.expand_dims(-1) * points;
    let log_density = -(excess.expand_dims(-1) * &s + x.expand_dims(-1) * expm1_remainder(&s));
    ((gap.expand_dims(-1) + s) * log_density.exp() * weights).sum(-1) * step
}

/// `log(x) - digamma(α)`. For a large `α` the two nearly cancel, so `log(α)` is taken out of both.
fn log_less_digamma(alpha: &Array, x: &Array) -> Array {
    let series = (fixed(1) / alpha).polynomial(&[0.0, 0.5, 1.0 / 12.0, 0.0, -1.0 / 120.0, 0.0, 1.0 / 252.0]);
    alpha.less(fixed(8)).select(x.log() - alpha.digamma(), ((x - alpha) / alpha).log1p() + series)
}
