//! The singular value decomposition.

use super::blocks::power_of_two_near;
use super::jacobi::{Goal, Rotated, rotate_until, scale_of};
use super::{factorize, qr};
use crate::graph::LinearAlgebra;
use crate::ops::operand::fixed;
use crate::{Array, KeepDims};

impl Array {
    /// The reduced decomposition `(u, s, vt)` of each matrix of `[..., m, n]`, which is `u @ diag(s) @ vt`.
    ///
    /// With `k` the smaller of `m` and `n`, `u` is `[..., m, k]`, `vt` is `[..., k, n]`, and `s` is `[..., k]` in
    /// descending order. The sign of each pair of vectors is arbitrary. A matrix that is not finite gives NaN. Only the
    /// vectors of distinct singular values that are not zero have a gradient.
    ///
    /// It uses Jacobi's method, which suits batches and a `k` of up to some hundreds. The vectors are not computed if
    /// you drop them.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let a = gpu.array(&[0.0f32, 2.0, 0.0, 3.0, 0.0, 0.0], [2, 3]);
    /// let (u, s, vt) = a.svd();
    /// assert_eq!(s.round().to_vec::<f32>()?, [3.0, 2.0]);
    /// assert!(((u * s).matmul(vt) - a).norm(..).item::<f32>()? < 1e-5);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "svdvals")]
    #[track_caller]
    pub fn svd(&self) -> (Array, Array, Array) {
        let ([rows, columns], dtype) = (self.matrix_shape("svd"), self.dtype().floating());
        if rows < columns {
            let (v, values, ut) = self.t().svd();
            return (ut.t(), values, v.t());
        }
        let [u, values, v] = factorize(LinearAlgebra::Svd { rows, columns }, self).map(|result| result.astype(dtype));
        (u, values.squeeze(-2), v.t())
    }
}

/// The definition of [`LinearAlgebra::Svd`].
pub(super) fn factor(matrices: &Array) -> [Array; 3] {
    let scale = scale_of(matrices);
    // R is square, and its rows are nearer to orthogonal than the matrix's columns, which saves sweeps.
    let [q, r] = qr::factor(&(matrices / &scale));
    let Rotated { matrices: rows, rotations, converged } = rotate_until(Goal::OrthogonalRows, r);
    let row_scales = power_of_two_near(&rows.abs().max(KeepDims(2)));
    let lengths = (&rows / &row_scales).square().sum(KeepDims(2)).sqrt() * row_scales;
    let order = (-&lengths).sort_key().order(1);
    let [rows, rotations, lengths] = [rows, rotations, lengths].map(|x| x.take_along_trusted(&order, 1));

    // Dividing the rows by their lengths would leave no vector for a singular value of zero.
    let [v, signed_lengths] = qr::factor(&rows.t());
    let v = signed_lengths.diagonal(0, 1, 2).expand_dims(1).less(fixed(0)).select(-&v, &v);
    let is_valid = converged & scale.isfinite();
    [q.matmul(rotations.t()), lengths.t() * scale, v].map(|result| is_valid.select(result, fixed(f32::NAN)))
}
