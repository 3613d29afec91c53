//! The QR factorization by Householder reflections, and least squares. Inside, each column of a matrix is a row.

use super::blocks::{copied, power_of_two_near, row_and_column, uninitialized, write};
use super::factorize;
use super::loops::scan_steps;
use super::solve::with_right_side;
use super::triangular::substitute;
use crate::graph::{LinearAlgebra, Triangular};
use crate::ops::operand::fixed;
use crate::{Array, DType, KeepDims, Triangle, concatenate};

/// The most columns whose reflections are found by one loop, and applied together.
const PANEL: usize = 32;
/// Columns are scaled to about 1. A sum of squares below this is not worth a reflection, and may have underflowed.
const NEGLIGIBLE_SQUARES: f32 = 1e-30;

impl Array {
    /// The reduced factorization `(q, r)` of each matrix of `[..., m, n]`.
    ///
    /// With `k` the smaller of `m` and `n`, `q` is `[..., m, k]` with orthonormal columns, and `r` is upper triangular
    /// `[..., k, n]`. The signs are those that NumPy gives. The gradient needs the first `k` columns to be independent.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (q, r) = gpu.array(&[3.0f32, 4.0], [2, 1]).qr();
    /// assert_eq!((q * 5).round().to_vec::<f32>()?, [-3.0, -4.0]);
    /// assert_eq!(r.round().to_vec::<f32>()?, [-5.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn qr(&self) -> (Array, Array) {
        let ([rows, columns], dtype) = (self.matrix_shape("qr"), self.dtype().floating());
        let [q, mut r] =
            factorize(LinearAlgebra::Qr { rows, columns: columns.min(rows) }, &self.slice(-1, ..columns.min(rows)));
        if columns > rows {
            r = concatenate(&[r, q.t().matmul(self.slice(-1, rows..).astype(DType::F32))], -1);
        }
        (q.astype(dtype), r.astype(dtype))
    }

    /// The `x` that brings `self @ x` nearest to `b`. If there are fewer rows than columns, it is the shortest
    /// solution.
    ///
    /// This array is `[..., m, n]`, `b` is `[..., m, k]` or one vector `[m]`, and `x` is `[..., n, k]` or `[..., n]`.
    /// Leading axes broadcast. It uses [`qr`](Array::qr), so the matrix must have full rank. If a column depends on
    /// those before it to within rounding, or a row in a wide matrix, the result is NaN.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// // The line through (0, 1), (1, 3) and (2, 5).
    /// let a = gpu.array(&[1.0f32, 0.0, 1.0, 1.0, 1.0, 2.0], [3, 2]);
    /// assert_eq!(a.lstsq(&gpu.array(&[1.0f32, 3.0, 5.0], [3])).round().to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn lstsq(&self, b: &Array) -> Array {
        let [rows, columns] = self.matrix_shape("lstsq");
        with_right_side("lstsq", self, b, |a, b| {
            if rows >= columns {
                let (q, r) = qr_of_full_rank(&a);
                return r.solve_triangular(&q.t().matmul(b), Triangle::Upper);
            }
            let (q, r) = qr_of_full_rank(&a.t());
            q.matmul(r.t().solve_triangular(&b, Triangle::Lower))
        })
    }
}

/// The factors of tall matrices, with an `r` of NaN for each whose columns are not independent.
fn qr_of_full_rank(matrices: &Array) -> (Array, Array) {
    let (q, r) = matrices.qr();
    if r.size() == 0 {
        return (q, r);
    }
    // With columns of unit length, the inverse of R has about the size of the condition number. The diagonal alone
    // would miss a column that is the small difference of large ones.
    let scaled = r.stop_gradient();
    let scaled = &scaled / scaled.abs().max(KeepDims(-2));
    let inverse = scaled.solve_triangular(&r.device().eye(r.dim(-1), DType::F32), Triangle::Upper);
    let has_full_rank = inverse.abs().max(KeepDims([-2, -1])).less(fixed(0.0625 / f32::EPSILON));
    (q, r * has_full_rank.select(fixed(1.0), fixed(f32::NAN)))
}

/// The definition of [`LinearAlgebra::Qr`].
pub(super) fn factor(matrices: &Array) -> [Array; 2] {
    let (batch, rows, columns) = (matrices.dim(0), matrices.dim(1), matrices.dim(2));
    let scales = power_of_two_near(&matrices.abs().max(KeepDims(1)));
    let mut rest = (matrices / &scales).t();
    let (mut r, mut panels) = (uninitialized(matrices, &[batch, columns, columns]), Vec::new());
    for start in (0..columns).step_by(PANEL) {
        let width = PANEL.min(columns - start);
        let (reflections, corner) = Reflections::of(rest.slice(1, ..width));
        let right = reflections.apply_inverse(&rest.slice(1, width..));
        write(&mut r, 1, start, &concatenate(&[corner, right.slice(2, ..width).t()], 2).pad(2, start, 0, fixed(0)));
        // Zeros take the place of the finished rows, so that all panels have one shape and share their shaders.
        rest = right.slice(2, width..).pad(2, 0, width, fixed(0));
        panels.push(reflections);
    }
    // Going backwards, each panel adds its columns of the identity, and reflects them and all later ones.
    let mut q = matrices.device().zeros([batch, 0, rows], DType::F32);
    for reflections in panels.iter().rev() {
        let (width, (row, column)) = (reflections.vectors.dim(1), row_and_column(&reflections.vectors));
        let identity = row.equal(column).astype(DType::F32).broadcast_to([batch, width, rows]);
        q = reflections.apply(&concatenate(&[identity, q.slice(2, ..rows - width).pad(2, width, 0, fixed(0))], 1));
    }
    [q.t(), r * scales]
}

/// A product of reflections in the compact WY form, `I - vectors.t() @ weighted`. Both are `[batch, count, len]`.
struct Reflections {
    vectors: Array,
    weighted: Array,
}

impl Reflections {
    /// The reflections that make a `panel` triangular, and that triangle.
    fn of(panel: Array) -> (Self, Array) {
        let (count, positions) = (panel.dim(1), panel.device().iota(panel.dim(2)));
        let (_, [vectors, triangle]) = scan_steps(count, false, [panel], |step, [panel]| {
            let column = panel.take_trusted(step, 1);
            let head = column.take_trusted(step, 1).expand_dims(1);
            let tail = positions.greater(step).select(&column, fixed(0));
            let squares = tail.square().sum(KeepDims(1));
            let (is_done, length) = (squares.less(fixed(NEGLIGIBLE_SQUARES)), (head.square() + squares).sqrt());
            // The sign opposite to the head's avoids cancellation.
            let diagonal = is_done.select(&head, head.less(fixed(0)).select(&length, -&length));
            let vector = is_done.select(fixed(0), positions.equal(step).select(fixed(1), tail / (&head - &diagonal)));
            let weight = is_done.select(fixed(0), (&diagonal - &head) / &diagonal);
            let amounts = (&panel * vector.expand_dims(1)).sum(KeepDims(2)) * weight.expand_dims(1);
            let finished = positions.less(step).select(column, positions.equal(step).select(diagonal, fixed(0)));
            ([panel - amounts * vector.expand_dims(1)], [vector, finished.slice(1, ..count)])
        });
        // `weighted` is `T @ vectors`, where the inverse of T is the upper triangle of the vectors' Gram matrix with
        // its diagonal halved. A vector of zeros reflects nothing, and any diagonal will do for it.
        let vectors = copied(&vectors.swap_axes(0, 1));
        let gram = vectors.matmul(vectors.t());
        let (row, column) = row_and_column(&gram);
        let inverse = row.equal(column).select(gram.maximum(fixed(1)) * fixed(0.5), gram);
        let weighted = substitute(&inverse, Triangular::UPPER, vectors.t()).t();
        (Self { vectors, weighted }, triangle.transpose([1, 2, 0]))
    }

    /// The product times each row of `rows`.
    fn apply(&self, rows: &Array) -> Array {
        rows - rows.matmul(self.weighted.t()).matmul(&self.vectors)
    }

    /// Its transpose times each row of `rows`.
    fn apply_inverse(&self, rows: &Array) -> Array {
        rows - rows.matmul(self.vectors.t()).matmul(&self.weighted)
    }
}
