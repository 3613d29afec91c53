//! Norms of vectors.

use crate::ops::operand::fixed;
use crate::{Array, Axes};

impl Array {
    /// The square root of the sum of squares over `axes`: the length of vectors, or the Frobenius norm of matrices.
    ///
    /// The squares are summed in f32 without scaling, as in NumPy, so elements above 10¹⁹ give infinity, and those
    /// below 10⁻¹⁹ count as zero. A norm of zero has a gradient of zero.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[3.0f32, 4.0, 5.0, 12.0], [2, 2]);
    /// assert_eq!(x.norm(1).round().to_vec::<f32>()?, [5.0, 13.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn norm(&self, axes: impl Into<Axes>) -> Array {
        self.vector_norm(2.0, axes)
    }

    /// `sum(abs(x) ^ order) ^ (1 / order)` over `axes`, which count as one vector.
    ///
    /// An order of ∞ gives the largest magnitude, −∞ the smallest, and 0 the number of elements that are not zero.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[3.0f32, 0.0, -4.0], [3]);
    /// assert_eq!(x.vector_norm(1.0, ..).item::<f32>()?, 7.0);
    /// assert_eq!(x.vector_norm(f32::INFINITY, ..).item::<f32>()?, 4.0);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn vector_norm(&self, order: f32, axes: impl Into<Axes>) -> Array {
        let x = self.astype(crate::DType::F32);
        // A root has an infinite slope at zero, which the `select` hides from the gradient.
        let zero_or = |total: &Array, root: Array| total.equal(fixed(0)).select(fixed(0), root);
        let norm = match order {
            0.0 => x.not_equal(fixed(0)).sum(axes),
            1.0 => x.abs().sum(axes),
            2.0 => {
                let total = x.square().sum(axes);
                zero_or(&total, total.sqrt())
            }
            // The largest of no magnitudes is 0, as is their sum.
            f32::INFINITY if x.size() == 0 => x.sum(axes),
            f32::INFINITY => x.abs().max(axes),
            f32::NEG_INFINITY => x.abs().min(axes),
            _ => {
                let total = x.abs().pow(order).sum(axes);
                if order > 0.0 { zero_or(&total, total.pow(order.recip())) } else { total.pow(order.recip()) }
            }
        };
        norm.astype(self.dtype().floating())
    }
}
