//! Eigenvalues and eigenvectors of symmetric matrices.

use super::blocks::mirror_lower;
use super::factorize;
use super::jacobi::{Goal, Rotated, rotate_until, scale_of};
use crate::Array;
use crate::graph::LinearAlgebra;
use crate::ops::operand::fixed;

impl Array {
    /// The `(values, vectors)` of each symmetric matrix of `[..., n, n]`.
    ///
    /// The eigenvalues are `[..., n]`, in ascending order. The orthonormal eigenvectors are the columns of
    /// `[..., n, n]`, and the sign of each is arbitrary. Only the lower triangle is used, and if that is not finite the
    /// results are NaN. Only the eigenvectors of distinct eigenvalues have a gradient.
    ///
    /// It uses Jacobi's method, which suits batches and sides of up to some hundreds. The vectors are not computed if
    /// you drop them.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (values, _) = gpu.array(&[2.0f32, 1.0, 1.0, 2.0], [2, 2]).eigh();
    /// assert_eq!(values.round().to_vec::<f32>()?, [1.0, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "eigvalsh")]
    #[track_caller]
    pub fn eigh(&self) -> (Array, Array) {
        let (size, dtype) = (self.square_size("eigh"), self.dtype().floating());
        let [values, vectors] = factorize(LinearAlgebra::Eigh { size }, &mirror_lower(self));
        (values.squeeze(-2).astype(dtype), vectors.astype(dtype))
    }
}

/// The definition of [`LinearAlgebra::Eigh`].
pub(super) fn factor(matrices: &Array) -> [Array; 2] {
    let scale = scale_of(matrices);
    let Rotated { matrices: diagonal, rotations, converged } = rotate_until(Goal::Diagonal, matrices / &scale);
    let values = diagonal.diagonal(0, 1, 2).expand_dims(1);
    let (order, is_valid) = (values.sort_key().order(2), converged & scale.isfinite());
    [values * scale, rotations.t()].map(|x| is_valid.select(x.take_along_trusted(&order, 2), fixed(f32::NAN)))
}
