//! Quantiles and medians.

use super::operand::{Kind, fixed};
use crate::{Array, Axes, DType, Operand};

/// A place between two neighbours of a sorted row.
struct Position {
    /// The u32 index of the lower neighbour.
    below: Array,
    /// How far it is toward the upper one, from 0 to 1. It is NaN for a quantile that does not exist.
    fraction: Array,
}

impl Position {
    /// Where the quantiles `q` lie in rows of `beside` whose last index is `last`.
    #[track_caller]
    fn of(q: &Operand, last: usize, beside: &Array) -> Self {
        let device = beside.device();
        match &q.0 {
            Kind::Array(q) => {
                let q = q.astype(DType::F32);
                let position = &q * last;
                let is_valid = q.greater_equal(fixed(0)) & q.less_equal(fixed(1));
                Self {
                    below: position.astype(DType::U32).minimum(last),
                    fraction: is_valid.select(&position - position.floor(), fixed(f32::NAN)),
                }
            }
            // A number is placed in f64, which stays exact in rows that are too long for f32.
            Kind::Number(q) | Kind::Fixed(q) => {
                let q = q.to_f64();
                assert!((0.0..=1.0).contains(&q), "quantile: {q} is not between 0 and 1");
                let position = q * last as f64;
                Self { below: device.scalar(position as u32), fraction: device.scalar(position.fract() as f32) }
            }
        }
    }
}

/// The point that is `fraction` of the way from `low` to `high`. It starts at the nearer end, so both ends are exact.
fn interpolate(low: &Array, high: &Array, fraction: &Array) -> Array {
    let (span, rest) = (high - low, -(fraction - fixed(1)));
    let between = fraction.less(fixed(0.5)).select(low + &span * fraction, high - &span * &rest);
    let unbounded = fraction.equal(fixed(0)).select(low, low * rest + high * fraction);
    span.isfinite().select(between, unbounded)
}

impl Array {
    /// The quantiles `q` over `axes`, interpolated linearly between the sorted elements, as by default in NumPy.
    ///
    /// `q` is a number from 0 to 1, or an array whose axes come first in the result. An element of it that is out of
    /// that range gives NaN, and so does a NaN among the values. Integers give f32. Beside an infinity, where NumPy
    /// may give NaN, the result is the limit of the interpolation. It costs as much as a sort.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[7, 1, 3, 5], [4]);
    /// assert_eq!(x.quantile(0.25, ..).item::<f32>()?, 2.5);
    /// assert_eq!(x.quantile(gpu.array(&[0.0f32, 1.0], [2]), 0).to_vec::<f32>()?, [1.0, 7.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "percentile")]
    #[track_caller]
    pub fn quantile(&self, q: impl Into<Operand>, axes: impl Into<Axes>) -> Array {
        self.interpolated_rank("quantile", &q.into(), axes.into())
    }

    /// The middle element over `axes`, or the mean of the middle two. It is the [`quantile`](Array::quantile) 0.5.
    #[track_caller]
    pub fn median(&self, axes: impl Into<Axes>) -> Array {
        self.interpolated_rank("median", &fixed(0.5), axes.into())
    }

    #[track_caller]
    fn interpolated_rank(&self, operation: &str, q: &Operand, axes: Axes) -> Array {
        let folded = self.fold_some(operation, axes);
        let (sorted, last) = (folded.x.sort(1).astype(DType::F32).move_axis(1, 0), folded.len() - 1);
        let Position { below, fraction } = Position::of(q, last, self);
        let above = (&below + fixed(1)).minimum(last);
        let (low, high) = (sorted.take_trusted(&below, 0), sorted.take_trusted(&above, 0));
        let quantiles = interpolate(&low, &high, &fraction.expand_dims(-1).expand_dims(-1));
        // NaN is sorted last.
        let quantiles = sorted.at(0, -1).isnan().select(fixed(f32::NAN), quantiles);
        quantiles.astype(self.dtype().floating()).shaped(&[below.shape(), &folded.shape].concat())
    }
}
