//! The LU factorization with row pivoting.
//!
//! No row moves until the end: a row that has been a pivot is only marked as used. A large matrix is taken a panel of
//! columns at a time. A panel is too tall for one workgroup, so its pivots are chosen by a tournament, as in
//! communication-avoiding LU: each group of rows picks its own by partial pivoting, and the winners form new groups.

use super::blocks::{copied, row_and_column, triangle, uninitialized, write};
use super::loops::{in_one_kernel, scan_steps};
use super::triangular::substitute;
use super::{WHOLE_SIZE, factorize};
use crate::graph::{LinearAlgebra, Triangular};
use crate::ops::operand::fixed;
use crate::{Array, DType, KeepDims, concatenate};

/// The columns of a panel, and the rows of a group in its tournament.
const PANEL: usize = 16;
const GROUP: usize = 128;
/// In the place of a row's number, this says that the row cannot be a pivot.
const USED: u32 = u32::MAX;

impl Array {
    /// The factorization `(order, lower, upper)` of each matrix of `[..., n, n]`, with row pivoting.
    ///
    /// `order` is i32 `[..., n]`, and row `i` of `lower @ upper` is row `order[i]` of the matrix. `lower` has ones on
    /// its diagonal. Up to 128 rows, each pivot is the largest in its column, as in LAPACK. Above that, it is the
    /// largest among the winners of groups of rows, so elements of `lower` can somewhat exceed 1.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let a = gpu.array(&[1.0f32, 3.0, 2.0, 4.0], [2, 2]);
    /// let (order, lower, upper) = a.lu();
    /// assert_eq!(lower.matmul(upper).to_vec::<f32>()?, a.take(&order, 0).to_vec::<f32>()?);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn lu(&self) -> (Array, Array, Array) {
        let (size, dtype) = (self.square_size("lu"), self.dtype().floating());
        let [packed, order] = factorize(LinearAlgebra::Lu { size }, self);
        let lower = triangle(&packed, Triangular::UNIT_LOWER) + self.device().eye(size, DType::F32);
        let upper = triangle(&packed, Triangular::UPPER);
        (order.squeeze(-2).astype(DType::I32), lower.astype(dtype), upper.astype(dtype))
    }
}

/// The definition of [`LinearAlgebra::Lu`].
pub(super) fn factor(matrices: &Array) -> [Array; 2] {
    let (batch, size) = (matrices.dim(0), matrices.dim(1));
    let numbers = matrices.device().iota(size).expand_dims(1).broadcast_to([batch, size, 1]);
    if size > WHOLE_SIZE {
        return by_panels(matrices, numbers);
    }
    in_one_kernel(matrices.device(), || {
        let pivots = eliminate(matrices.clone(), numbers);
        [pivots.factors, pivots.numbers.t()]
    })
}

/// The pivot rows of some columns, in the order in which they were chosen.
struct Pivots {
    /// The number of each row, as `[batch, columns, 1]`.
    numbers: Array,
    /// The packed `L` and `U` of those rows, as `[batch, columns, columns]`.
    factors: Array,
}

/// A divisor for the column under a pivot. If the pivot is zero, so is the column, and it stays so.
fn nonzero(pivots: &Array) -> Array {
    pivots.equal(fixed(0)).select(fixed(1), pivots)
}

/// Gaussian elimination with partial pivoting, among those `rows` whose `numbers` are not [`USED`].
fn eliminate(rows: Array, numbers: Array) -> Pivots {
    let (row, column) = row_and_column(&rows);
    let (_, [numbers, factors]) = scan_steps(rows.dim(2), false, [rows, numbers], |step, [rows, numbers]| {
        let candidates = rows.take_trusted(step, 2).expand_dims(2);
        let magnitudes = numbers.equal(fixed(USED)).select(fixed(-1), candidates.abs());
        let best = magnitudes.argmax(KeepDims(1)).astype(DType::U32);
        let [number, pivot_row] = [&numbers, &rows].map(|all| all.take_along_trusted(&best, 1));
        let multipliers = candidates / nonzero(&pivot_row.take_trusted(step, 2).expand_dims(2));
        let finished = column.equal(step).select(&multipliers, &rows);
        let rows = column.greater(step).select(&rows - multipliers * &pivot_row, finished);
        ([rows, row.equal(best).select(fixed(USED), numbers)], [number.squeeze(1), pivot_row.squeeze(1)])
    });
    Pivots { numbers: numbers.swap_axes(0, 1), factors: factors.swap_axes(0, 1) }
}

/// The pivots of a `panel`, among the rows whose `numbers` are not [`USED`].
fn tournament(panel: &Array, numbers: &Array) -> Pivots {
    let (batch, size, width) = (panel.dim(0), panel.dim(1), panel.dim(2));
    let (group, mut candidates) = (size.next_multiple_of(PANEL).min(GROUP), numbers.clone());
    loop {
        let groups = candidates.dim(1).div_ceil(group);
        let padded = candidates.pad(1, 0, groups * group - candidates.dim(1), fixed(USED));
        let rows = panel.take_along_trusted(&padded.equal(fixed(USED)).select(fixed(0), &padded), 1);
        let winners =
            eliminate(rows.shaped(&[batch * groups, group, width]), padded.shaped(&[batch * groups, group, 1]));
        if groups == 1 {
            return winners;
        }
        candidates = winners.numbers.shaped(&[batch, groups * width, 1]);
    }
}

fn by_panels(matrices: &Array, mut numbers: Array) -> [Array; 2] {
    let size = matrices.dim(1);
    // The multipliers stay in the rows that they were computed for. What is in a used row of them or of `rest` has no
    // meaning, and is never read. The pivot rows are written in their final order, from their panel's first column on.
    let [mut multipliers, mut pivot_rows] = [(); 2].map(|()| uninitialized(matrices, matrices.shape()));
    let (mut rest, mut order) = (matrices.clone(), uninitialized(&numbers, numbers.shape()));
    for start in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - start);
        let (panel, right) = (rest.slice(2, ..width), rest.slice(2, width..));
        let Pivots { numbers: chosen, mut factors } = tournament(&panel, &numbers);
        if start + width < size {
            let (row, column) = row_and_column(&factors);
            let divisors = row.equal(column).select(nonzero(&factors), &factors);
            let lower = substitute(&divisors, Triangular::LOWER, panel);
            let beside = right.take_along_trusted(&chosen, 1);
            let upper = substitute(&copied(&factors.t()), Triangular::UNIT_LOWER, beside.t()).t();
            rest = right - lower.matmul(&upper);
            write(&mut multipliers, 2, start, &lower);
            numbers = numbers.put_trusted(&chosen, &chosen.device().full(chosen.shape(), fixed(USED), DType::U32), 1);
            factors = concatenate(&[factors, upper], 2);
        }
        write(&mut pivot_rows, 1, start, &factors.pad(2, start, 0, fixed(0)));
        write(&mut order, 1, start, &chosen);
    }
    let (row, column) = row_and_column(matrices);
    let is_left_of_panel = column.less(&row - &row % fixed(PANEL));
    [is_left_of_panel.select(multipliers.take_along_trusted(&order, 1), pivot_rows), order.t()]
}
