//! Truncated and multivariate normal draws.

use super::Key;
use super::one_node::in_one_node;
use crate::ops::operand::fixed;
use crate::{Array, Operand};
use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

/// An interval that lies beyond this on either side has too little probability to work with in f32.
const FAR: f64 = 8.0;

/// Quantiles within an interval, as the shares of its probability on either side. Each is accurate where it is tiny.
struct Shares {
    below: Array,
    above: Array,
}

impl Shares {
    /// The values at these quantiles of a `function` that is linear in the probability.
    fn mix(&self, lower: &Array, upper: &Array, function: impl Fn(&Array) -> Array) -> Array {
        function(lower) * &self.above + function(upper) * &self.below
    }

    /// The draws from an interval that comes within [`FAR`] of 0. Each inverts the form of the distribution function
    /// that is small where it lands, and so has all its digits.
    fn invert_near(&self, lower: &Array, upper: &Array) -> Array {
        // No probability is left out there, and finite bounds have finite derivatives of every order.
        let [lower, upper] = [lower, upper].map(|bound| bound.clip(fixed(-2.0 * FAR), fixed(2.0 * FAR)));
        let centred = self.mix(&lower, &upper, |bound| (bound * fixed(FRAC_1_SQRT_2)).erf());
        let (left, right) = (self.mix(&lower, &upper, Array::ndtr), self.mix(&lower, &upper, |bound| (-bound).ndtr()));
        let is_left = centred.less(fixed(0));
        let in_tail = is_left.select(left, right).ndtri();
        centred.abs().less(fixed(0.5)).select(centred.erfinv() * fixed(SQRT_2), is_left.select(&in_tail, -&in_tail))
    }

    /// The draws from an interval that starts at [`FAR`] or above.
    ///
    /// The tail beyond `x` is proportional to `exp(-x² / 2) * erfcx(x / √2)`. The second factor varies so slowly that
    /// each round of solving for the first gains a factor of `x²` in accuracy.
    fn invert_far(&self, lower: &Array, upper: &Array) -> Array {
        const ROUNDS: usize = 3;
        let upper = upper.minimum(lower * fixed(2));
        let erfcx = |x: &Array| (x * fixed(FRAC_1_SQRT_2)).erfcx();
        let slow_factor = |x: &Array| erfcx(x) / erfcx(lower);
        // The `x` at which the first factor has fallen by `exp(-drop)`.
        let solve = |drop: &Array| {
            let doubled = drop * fixed(2);
            lower + &doubled / (lower + (lower.square() + &doubled).sqrt())
        };
        // Both tails are relative to the one beyond `lower`.
        let upper_tail = ((lower - &upper) * (lower + &upper) * fixed(0.5)).exp() * slow_factor(&upper);
        let drop = -(&self.above + &self.below * upper_tail).log();
        (0..ROUNDS).fold(solve(&drop), |x, _| solve(&(&drop + slow_factor(&x).log())))
    }
}

impl Key {
    /// Standard normal f32 values, given that they lie in `lower..=upper`.
    ///
    /// The bounds broadcast to `shape` and have gradients. They may be infinite, or far out in a tail. If `lower` is
    /// above `upper`, or either is NaN, the draw is NaN.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = lazuli::random::Key::new(&gpu, 0).truncated_normal([1000], 30.0, f32::INFINITY);
    /// assert!((x.mean(..).item::<f32>()? - 30.033).abs() < 0.005);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn truncated_normal(
        &self,
        shape: impl AsRef<[usize]>,
        lower: impl Into<Operand>,
        upper: impl Into<Operand>,
    ) -> Array {
        let shape = shape.as_ref();
        let lower = self.parameter("truncated_normal", shape, lower);
        let upper = self.parameter("truncated_normal", shape, upper);
        let [draws] = in_one_node("truncated_normal", shape, (self.clone(), lower, upper), |(key, lower, upper)| {
            [key.normal_within(shape, lower, upper)]
        });
        draws
    }

    fn normal_within(&self, shape: &[usize], lower: Array, upper: Array) -> Array {
        let bits = self.wide_bits(shape);
        let shares =
            Shares { below: bits.to_positive_fraction(), above: bits.map(|word| !word).to_positive_fraction() };

        // An interval far to the left is drawn as its mirror image.
        let is_left = upper.less_equal(fixed(-FAR));
        let mirrored = Shares {
            below: is_left.select(&shares.above, &shares.below),
            above: is_left.select(&shares.below, &shares.above),
        };
        let far = mirrored.invert_far(&is_left.select(-&upper, &lower), &is_left.select(-&lower, &upper));
        let near = shares.invert_near(&lower, &upper);
        let draws = is_left.select(-&far, lower.greater_equal(fixed(FAR)).select(&far, near));
        lower.less_equal(&upper).select(draws.clip(&lower, &upper), fixed(f32::NAN))
    }

    /// Normal f32 vectors with a `mean` and a `covariance`, as `[shape..., n]`.
    ///
    /// The mean is a number or `[..., n]`, and the covariance is `[..., n, n]`. Their leading axes broadcast to
    /// `shape`, and both have gradients. It multiplies [`Key::normal`] values by the [`cholesky`](Array::cholesky)
    /// factor, so it reads only the lower triangle, and a covariance that is not positive definite gives NaN.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let covariance = gpu.array(&[1.0f32, 0.8, 0.8, 1.0], [2, 2]);
    /// let x = lazuli::random::Key::new(&gpu, 0).multivariate_normal([10_000], 0.0, &covariance);
    /// assert!((x.prod(1).mean(..).item::<f32>()? - 0.8).abs() < 0.05);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn multivariate_normal(
        &self,
        shape: impl AsRef<[usize]>,
        mean: impl Into<Operand>,
        covariance: &Array,
    ) -> Array {
        let size = covariance.square_size("multivariate_normal");
        let shape = [shape.as_ref(), &[size]].concat();
        let mean = self.parameter("multivariate_normal", &shape, mean);
        let covariance = self.parameter("multivariate_normal", &[&shape[..], &[size]].concat(), covariance);
        let (normal, factor) = (self.normal(&shape), covariance.cholesky().t());
        match factor.ndim() {
            2 => normal.matmul(factor) + mean,
            _ => normal.expand_dims(-2).matmul(factor).squeeze(-2) + mean,
        }
    }
}
