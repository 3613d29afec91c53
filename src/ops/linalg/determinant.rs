//! Determinants and traces.

use super::blocks::row_and_column;
use super::factorize;
use crate::Array;
use crate::graph::LinearAlgebra;
use crate::ops::operand::fixed;

impl Array {
    /// The sign of the determinant of each matrix of `[..., n, n]`, and the logarithm of its magnitude. Both are
    /// `[...]`. A singular matrix gives 0 and −∞.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (sign, logarithm) = gpu.array(&[0.0f32, 2.0, 3.0, 0.0], [2, 2]).slogdet();
    /// assert_eq!((sign.item::<f32>()?, logarithm.exp().round().item::<f32>()?), (-1.0, 6.0));
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn slogdet(&self) -> (Array, Array) {
        let (pivots, dtype) = (SignedPivots::of("slogdet", self), self.dtype().floating());
        (pivots.sign().astype(dtype), pivots.log_magnitude().astype(dtype))
    }

    /// The determinant of each matrix of `[..., n, n]`, as `[...]`.
    ///
    /// That of a large matrix is often beyond the range of f32, where [`slogdet`](Array::slogdet) is not.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.array(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]).det().round().item::<f32>()?, -2.0);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn det(&self) -> Array {
        let pivots = SignedPivots::of("det", self);
        let (sign, values) = (pivots.sign(), &pivots.values);
        let (by_logarithms, product) = (&sign * pivots.log_magnitude().exp(), &pivots.parity * values.prod(-1));
        // The product is the more accurate, but only if no part of it can leave the range of normal numbers.
        let stays_in_range = values.abs().log().abs().sum(-1).less(fixed(-f32::MIN_POSITIVE.ln()));
        // This zero depends on the pivots, so that a singular matrix has a gradient that is not finite, instead of 0.
        let zero = values.equal(fixed(0)).select(values, fixed(1)).prod(-1);
        let determinant = sign.equal(fixed(0)).select(zero, stays_in_range.select(product, by_logarithms));
        determinant.astype(self.dtype().floating())
    }

    /// The sum of the diagonal of each matrix of `[..., m, n]`, as `[...]`, in the dtypes of [`sum`](Array::sum).
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(8).reshape([2, 2, 2]).trace().to_vec::<i32>()?, [3, 11]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn trace(&self) -> Array {
        self.matrix_shape("trace");
        self.diagonal(0, -2, -1).sum(-1)
    }
}

/// The factors of a determinant.
struct SignedPivots {
    /// The diagonal of `U`.
    values: Array,
    /// The sign of the row order, 1 or -1.
    parity: Array,
}

impl SignedPivots {
    #[track_caller]
    fn of(operation: &str, matrices: &Array) -> Self {
        let [packed, order] = factorize(LinearAlgebra::Lu { size: matrices.square_size(operation) }, matrices);
        let (row, column) = row_and_column(&packed);
        let inversions = (row.less(column) & order.t().greater(&order)).sum([-2, -1]);
        let parity = (inversions & fixed(1)).equal(fixed(0)).select(fixed(1.0), fixed(-1.0));
        Self { values: packed.diagonal(0, -2, -1), parity }
    }

    fn sign(&self) -> Array {
        &self.parity * self.values.sign().prod(-1)
    }

    fn log_magnitude(&self) -> Array {
        self.values.abs().log().sum(-1)
    }
}
