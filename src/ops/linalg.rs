//! Linear algebra for batches of small matrices.
//!
//! Each is defined one column at a time in plain operations, so it can be part of a loop kernel. Elsewhere it takes a
//! few kernels for each column, which suits matrices of up to some tens of rows.

use super::composite::composite;
use super::operand::{common_dtype, common_shape, fixed};
use crate::graph::Composite;
use crate::{Array, DType, KeepDims, concatenate};

impl Array {
    #[track_caller]
    pub(crate) fn square_size(&self, operation: &str) -> usize {
        assert!(self.ndim() >= 2 && self.dim(-1) == self.dim(-2), "{operation}: {self:?} is not square");
        self.dim(-1)
    }

    /// The lower triangular `L` with `L @ L.t()` equal to each matrix of `[..., n, n]`.
    ///
    /// Only the lower triangle is used. A matrix that is not positive definite gives NaN.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let l = gpu.array(&[4.0f32, 2.0, 2.0, 10.0], [2, 2]).cholesky();
    /// assert_eq!(l.round().to_vec::<f32>()?, [2.0, 0.0, 1.0, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn cholesky(&self) -> Array {
        let size = self.square_size("cholesky");
        self.in_f32(|matrix| composite(Composite::Cholesky { size }, &[matrix], cholesky_by_columns))
    }

    /// The `x` with `self @ x` equal to `b`, by elimination with partial pivoting.
    ///
    /// This array is `[..., n, n]`, and `b` is `[..., n, m]` or one vector `[n]`. Leading axes broadcast. A singular
    /// matrix gives infinities or NaN.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let a = gpu.array(&[0.0f32, 2.0, 4.0, 0.0], [2, 2]);
    /// assert_eq!(a.solve(&gpu.array(&[6.0f32, 4.0], [2])).to_vec::<f32>()?, [1.0, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn solve(&self, b: &Array) -> Array {
        if b.ndim() == 1 {
            return self.solve(&b.expand_dims(1)).squeeze(-1);
        }
        let size = self.square_size("solve");
        assert!(b.ndim() >= 2 && b.dim(-2) == size, "solve: {b:?} does not have a row for each row of {self:?}");
        let batch = common_shape("solve", &[&self.shape()[..self.ndim() - 2], &b.shape()[..b.ndim() - 2]]);
        let spread = |x: &Array| x.astype(DType::F32).broadcast_to([&batch[..], &x.shape()[x.ndim() - 2..]].concat());

        let solved = composite(Composite::Solve { size, columns: b.dim(-1) }, &[&spread(self), &spread(b)], eliminate);
        solved.astype(common_dtype("solve", &[self.into(), b.into()]).floating())
    }
}

fn cholesky_by_columns(inputs: &[Array]) -> Array {
    let (matrix, size) = (&inputs[0], inputs[0].dim(-1));
    let (mut rest, mut columns) = (matrix.clone(), vec![matrix.slice(-1, ..0)]);
    for done in 0..size {
        let column = rest.slice(-1, ..1);
        let column = &column / column.slice(-2, ..1).sqrt();
        let below = column.slice(-2, 1..);
        rest = rest.slice(-1, 1..).slice(-2, 1..) - &below * below.t();
        columns.push(column.pad(-2, done, 0, fixed(0)));
    }
    concatenate(&columns, -1)
}

/// Gauss-Jordan elimination of matrices and their right-hand sides.
fn eliminate(inputs: &[Array]) -> Array {
    // Rows move from `open` to `solved` as they become pivots, and each column is dropped once it is eliminated.
    let mut open = concatenate(inputs, -1);
    let mut solved = open.slice(-2, ..0);
    for left in (1..=inputs[0].dim(-1)).rev() {
        let largest = open.slice(-1, ..1).abs().argmax(KeepDims(-2));
        let is_pivot = open.device().arange(left).expand_dims(1).equal(largest);
        let pivot = is_pivot.select(&open, fixed(0)).sum(KeepDims(-2));
        let pivot = pivot.slice(-1, 1..) / pivot.slice(-1, ..1);
        let eliminate = |rows: &Array| rows.slice(-1, 1..) - rows.slice(-1, ..1) * &pivot;
        open = eliminate(&is_pivot.slice(-2, 1..).select(open.slice(-2, ..1), open.slice(-2, 1..)));
        solved = concatenate(&[&eliminate(&solved), &pivot], -2);
    }
    solved
}
