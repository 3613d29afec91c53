//! General linear systems, and inverses.

use super::loops::in_one_kernel;
use super::triangular::{BLOCK, solve_rows};
use super::{UNROLLED_SIZE, apply, factorize};
use crate::graph::{LinearAlgebra, System, Triangular};
use crate::ops::operand::{common_dtype, common_shape, fixed};
use crate::{Array, DType, KeepDims, concatenate};

impl Array {
    /// The `x` with `self @ x` equal to `b`, by elimination with row pivoting.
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
        let size = self.square_size("solve");
        with_right_side("solve", self, b, |a, b| {
            if size <= UNROLLED_SIZE {
                return solve_system(System::Small, &[a, b]);
            }
            let [packed, order] = factorize(LinearAlgebra::Lu { size }, &a.stop_gradient());
            solve_system(System::Factored { transposed: false }, &[a, packed, order, b])
        })
    }

    /// The inverse of each matrix of `[..., n, n]`. A singular matrix gives infinities or NaN.
    ///
    /// To multiply by an inverse, [`solve`](Array::solve) is faster and more accurate.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.array(&[2.0f32, 1.0, 1.0, 1.0], [2, 2]).inv().to_vec::<f32>()?, [1.0, -1.0, -1.0, 2.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "inverse")]
    #[track_caller]
    pub fn inv(&self) -> Array {
        self.solve(&self.device().eye(self.square_size("inv"), self.dtype()))
    }
}

/// Checks that `b` is a right-hand side for the matrices `a`, and has `solve` work on both as f32 matrices.
#[track_caller]
pub(super) fn with_right_side(
    operation: &str,
    a: &Array,
    b: &Array,
    solve: impl FnOnce(Array, Array) -> Array,
) -> Array {
    if b.ndim() == 1 {
        return with_right_side(operation, a, &b.expand_dims(1), solve).squeeze(-1);
    }
    assert!(b.ndim() >= 2 && b.dim(-2) == a.dim(-2), "{operation}: {b:?} does not have a row for each row of {a:?}");
    common_shape(operation, &[a.batch_shape(), b.batch_shape()]);
    let dtype = common_dtype(operation, &[a.into(), b.into()]).floating();
    solve(a.astype(DType::F32), b.astype(DType::F32)).astype(dtype)
}

/// The result of [`LinearAlgebra::Solve`], whose last input is the right-hand side.
pub(crate) fn solve_system(system: System, inputs: &[Array]) -> Array {
    let [size, columns] = inputs[inputs.len() - 1].matrix_shape("solve");
    apply(LinearAlgebra::Solve { size, columns, system }, inputs).remove(0)
}

/// The solution for each row of `sides`, from the results of [`LinearAlgebra::Lu`].
pub(super) fn with_factors(packed: &Array, order: &Array, transposed: bool, sides: &Array) -> Array {
    let solve = || {
        if !transposed {
            let halfway = solve_rows(packed, Triangular::UNIT_LOWER, &sides.take_along_trusted(order, 2));
            return [solve_rows(packed, Triangular::UPPER, &halfway)];
        }
        let halfway = solve_rows(&packed.t(), Triangular::LOWER, sides);
        let permuted = solve_rows(&packed.t(), Triangular::UNIT_LOWER.transposed(), &halfway);
        [permuted.zeros_like().put_trusted(order, &permuted, 2)]
    };
    let [solutions] = if packed.dim(-1) <= BLOCK { in_one_kernel(packed.device(), solve) } else { solve() };
    solutions
}

/// The definition of a [`System::Small`]: Gaussian elimination with partial pivoting, and back substitution.
pub(super) fn eliminate(matrices: &Array, sides: &Array) -> Array {
    let [solutions] = in_one_kernel(matrices.device(), || {
        // Rows leave `open` as they become pivots, and each column is dropped once it is eliminated.
        let (mut open, mut pivots) = (concatenate(&[matrices, sides], -1), Vec::new());
        for left in (1..=matrices.dim(-1)).rev() {
            let largest = open.slice(-1, ..1).abs().argmax(KeepDims(-2));
            let is_pivot = open.device().arange(left).expand_dims(1).equal(largest);
            let pivot = is_pivot.select(&open, fixed(0)).sum(KeepDims(-2));
            let pivot = pivot.slice(-1, 1..) / pivot.slice(-1, ..1);
            let others = is_pivot.slice(-2, 1..).select(open.slice(-2, ..1), open.slice(-2, 1..));
            open = others.slice(-1, 1..) - others.slice(-1, ..1) * &pivot;
            pivots.push(pivot);
        }
        // A pivot row has a coefficient for each later unknown, and then its right-hand side.
        let mut unknowns = Vec::<Array>::new();
        for pivot in pivots.iter().rev() {
            let terms = unknowns.iter().enumerate().rev().map(|(at, unknown)| pivot.slice(-1, at..=at) * unknown);
            unknowns.insert(0, terms.fold(pivot.slice(-1, unknowns.len()..), |rest, term| rest - term));
        }
        [concatenate(&unknowns, -2)]
    });
    solutions
}
