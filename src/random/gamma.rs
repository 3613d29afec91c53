//! Gamma draws, and the distributions that are made of them.

use super::Key;
use super::gamma_gradient::log_slope;
use super::one_node::in_one_node;
use super::series::log1p_remainder;
use super::streams::Streams;
use crate::ops::elementwise::unless_zero;
use crate::ops::operand::fixed;
use crate::{Array, DType, KeepDims, Operand, custom_vjp};

/// A try fails less than 4.9% of the time.
const MOST_TRIES: usize = 14;

/// Gamma draws, in both forms. Large ones have more digits as values, and small ones exist only as logarithms.
struct Gamma {
    value: Array,
    log: Array,
}

crate::tree!(Gamma { value, log });

impl Gamma {
    #[track_caller]
    fn new(key: &Key, shape: &[usize], alpha: &Array) -> Self {
        let [value, log] = in_one_node("gamma", shape, (key.clone(), alpha.clone()), |(key, alpha)| {
            let Self { value, log } = Self::with_gradient(&key, shape, &alpha);
            [value, log]
        });
        Self { value, log }
    }

    /// Draws that have the implicit gradient with respect to `alpha`.
    fn with_gradient(key: &Key, shape: &[usize], alpha: &Array) -> Self {
        let streams = Streams::new(key, shape);
        // Each draw has its own cotangent, so the rule takes a parameter for each.
        custom_vjp(
            alpha.broadcast_to(streams.shape()),
            |_| Self::sample(&streams, &alpha.stop_gradient()),
            |alpha, draws, cotangent| {
                let of_log = times_cotangent(&draws.value, &cotangent.value) + cotangent.log;
                times_cotangent(&log_slope(&alpha, &draws.value, &draws.log), &of_log)
            },
        )
    }

    /// Marsaglia and Tsang, "A simple method for generating gamma variables" (2000). Below 1, it draws with
    /// `alpha + 1` and multiplies by a uniform value to the power `1 / alpha`.
    fn sample(streams: &Streams, alpha: &Array) -> Self {
        let (is_valid, is_small) = (alpha.greater(fixed(0)) & alpha.isfinite(), alpha.less(fixed(1)));
        let scale = alpha + is_small.select(fixed(2.0 / 3.0), fixed(-1.0 / 3.0));
        let spread = scale.rsqrt() * fixed(1.0 / 3.0);
        // A candidate `t` stands for the value `scale * (1 + t)³`.
        let t = streams.first_accepted(MOST_TRIES, &is_valid, DType::F32, |[first, second]| {
            let t = streams.normal(&first) * &spread;
            // The paper's bound, with the terms that cancel for a large `alpha` taken out.
            let excess = log1p_remainder(&t) * fixed(3) + t.square() * (fixed(1.5) - &t);
            let is_accepted = t.greater(fixed(-1)) & streams.exponential(&second).greater(-(excess * &scale));
            (t, is_accepted)
        });
        let root = &t + fixed(1);
        let near_scale = &scale + &t * t.polynomial(&[3.0, 3.0, 1.0]) * &scale;
        let value = t.greater(fixed(-0.125)).select(near_scale, root.square() * root * &scale);

        let unused_position = alpha.device().full([], fixed(2 * MOST_TRIES), DType::U32);
        let log_factor = is_small.select(-streams.exponential(&unused_position) / alpha, fixed(0));
        let log_factor = is_valid.select(log_factor, fixed(f32::NAN));
        Self { log: value.log() + &log_factor, value: value * log_factor.exp() }
    }

    /// The values, times a factor that keeps them in range beside others whose largest logarithm is `largest`.
    fn weight(&self, largest: &Array) -> Array {
        let largest = largest.stop_gradient();
        let is_moderate = largest.greater(fixed(0)) & largest.less(fixed(40));
        is_moderate.select(&self.value, (&self.log - largest).exp())
    }
}

/// A product in which a cotangent of zero contributes zero, even for an invalid draw.
fn times_cotangent(slope: &Array, cotangent: &Array) -> Array {
    unless_zero(&(slope * cotangent), cotangent)
}

impl Key {
    /// Gamma f32 values with the shape parameter `alpha` and the scale 1. Multiply them for another scale.
    ///
    /// `alpha` broadcasts to `shape`, and gives NaN unless it is positive and finite. Its gradient is the change in a
    /// draw that keeps the draw's quantile. Below about 0.1, some draws underflow to 0: see [`Key::log_gamma`].
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let key = lazuli::random::Key::new(&gpu, 0);
    /// // The mean is `alpha`, so its gradient is 1.
    /// let slope = lazuli::grad(gpu.scalar(2.5f32), |alpha| key.gamma([10_000], alpha).mean(..));
    /// assert!((slope.item::<f32>()? - 1.0).abs() < 0.02);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn gamma(&self, shape: impl AsRef<[usize]>, alpha: impl Into<Operand>) -> Array {
        Gamma::new(self, shape.as_ref(), &self.parameter("gamma", shape.as_ref(), alpha)).value
    }

    /// The logarithms of [`Key::gamma`]'s draws, which are right even where those underflow.
    #[doc(alias = "loggamma")]
    #[track_caller]
    pub fn log_gamma(&self, shape: impl AsRef<[usize]>, alpha: impl Into<Operand>) -> Array {
        Gamma::new(self, shape.as_ref(), &self.parameter("log_gamma", shape.as_ref(), alpha)).log
    }

    /// Beta f32 values from 0 to 1, with the mean `a / (a + b)`.
    ///
    /// Both parameters are like [`Key::gamma`]'s: they broadcast to `shape`, have gradients, and give NaN unless they
    /// are positive and finite.
    #[track_caller]
    pub fn beta(&self, shape: impl AsRef<[usize]>, a: impl Into<Operand>, b: impl Into<Operand>) -> Array {
        let (shape, [for_a, for_b]) = (shape.as_ref(), self.split());
        let first = Gamma::new(&for_a, shape, &self.parameter("beta", shape, a));
        let second = Gamma::new(&for_b, shape, &self.parameter("beta", shape, b));
        let largest = first.log.maximum(&second.log);
        let (first, second) = (first.weight(&largest), second.weight(&largest));
        // Only the smaller share has an accurate gradient.
        let is_low = first.less(&second);
        let smaller = is_low.select(&first, &second) / (first + second);
        is_low.select(&smaller, fixed(1) - &smaller)
    }

    /// Dirichlet f32 vectors, which add up to 1, as `[shape..., n]`.
    ///
    /// The concentrations `alpha` are `[..., n]`, and their leading axes broadcast to `shape`. They have gradients. A
    /// vector is NaN unless all of its concentrations are positive and finite.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let shares = lazuli::random::Key::new(&gpu, 0).dirichlet([5], &gpu.array(&[0.1f32, 1.0, 10.0], [3]));
    /// assert_eq!(shares.shape(), [5, 3]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn dirichlet(&self, shape: impl AsRef<[usize]>, alpha: &Array) -> Array {
        assert!(alpha.shape().last().is_some_and(|&parts| parts > 0), "dirichlet: {alpha:?} has no concentrations");
        let shape = [shape.as_ref(), &[alpha.dim(-1)]].concat();
        let draws = Gamma::new(self, &shape, &self.parameter("dirichlet", &shape, alpha));
        let weights = draws.weight(&draws.log.max(KeepDims(-1)));
        &weights / weights.sum(KeepDims(-1))
    }

    /// Student's t f32 values with `df` degrees of freedom.
    ///
    /// `df` broadcasts to `shape`, has a gradient, and gives NaN unless it is positive. Infinity gives normal values.
    #[doc(alias = "standard_t")]
    #[track_caller]
    pub fn student_t(&self, shape: impl AsRef<[usize]>, df: impl Into<Operand>) -> Array {
        let (shape, [for_normal, for_gamma]) = (shape.as_ref(), self.split());
        // From here on, the scale rounds to 1.
        let alpha = self.parameter("student_t", shape, df).minimum(fixed(1e18)) * fixed(0.5);
        let gamma = Gamma::new(&for_gamma, shape, &alpha);
        let from_log = ((alpha.log() - gamma.log) * fixed(0.5)).exp();
        for_normal.normal(shape) * alpha.less(fixed(1)).select(from_log, (gamma.value / &alpha).rsqrt())
    }
}
