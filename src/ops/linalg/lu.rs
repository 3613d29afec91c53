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
/// The last bits of a magnitude, which have room for the position of its row in a group.
const POSITION_BITS: u32 = 0xff;
/// The panels whose results are written together.
const PANELS_PER_WRITE: usize = 4;

impl Array {
    /// The factorization `(order, lower, upper)` of each matrix of `[..., n, n]`, with row pivoting.
    ///
    /// `order` is i32 `[..., n]`, and row `i` of `lower @ upper` is row `order[i]` of the matrix. `lower` has ones on
    /// its diagonal. Up to 128 rows, each pivot is the largest in its column, as in LAPACK, but only the first 16 bits
    /// are compared. Above that, it is the largest among the winners of groups of rows, so elements of `lower` can
    /// somewhat exceed 1.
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

/// The position of the largest of the `candidates` whose `numbers` are not [`USED`]. It takes one reduction, since each
/// position takes the place of its magnitude's last bits. So of two that agree in their first 16 bits, the earlier
/// wins.
fn pivot_position(candidates: &Array, numbers: &Array) -> Array {
    const SIGN_BIT: u32 = 1 << 31;
    let positions = candidates.device().iota(candidates.dim(1)).expand_dims(1);
    let keys = (candidates.bitcast(DType::U32) | fixed(SIGN_BIT | POSITION_BITS)) - &positions;
    let keys = numbers.equal(fixed(USED)).select(fixed(POSITION_BITS), keys);
    !keys.max(KeepDims(1)) & fixed(POSITION_BITS)
}

/// Gaussian elimination with partial pivoting, among those `rows` whose `numbers` are not [`USED`].
///
/// This is Crout's order: a step makes one column of `L` and one row of `U`, each by a product with the finished ones,
/// and writes nothing else. The column takes the place of the one that it was made from.
fn eliminate(rows: Array, numbers: Array) -> Pivots {
    let (batch, width, (row, column)) = (rows.dim(0), rows.dim(2), row_and_column(&rows));
    let inits = [rows.t(), rows.device().zeros([batch, width, width], DType::F32), numbers];
    let ([_, factors, _], [numbers]) = scan_steps(width, false, inits, |step, [columns, factors, numbers]| {
        let (is_done, is_now, here) = (column.less(step), column.equal(step), step.shaped(&[1, 1, 1]));
        // This column, less each finished column times that one's element of `U`.
        let weights = is_done.select(-factors.take_trusted(step, 2), is_now.astype(DType::F32));
        let candidates = weights.expand_dims(1).matmul(&columns).t();
        let best = pivot_position(&candidates, &numbers);
        let [number, pivot] = [&numbers, &candidates].map(|all| all.take_along_trusted(&best, 1));

        // The pivot's row has its multipliers, and then elements that no step has touched.
        let own = columns.take_along_trusted(&best, 2).t();
        let reduced = &own - is_done.select(&own, fixed(0)).matmul(&factors);
        let pivot_row = is_done.select(own, is_now.select(&pivot, reduced));
        let columns = columns.put_trusted(&here, &(candidates / nonzero(&pivot)).t(), 1);
        let numbers = row.equal(best).select(fixed(USED), numbers);
        ([columns, factors.put_trusted(&here, &pivot_row, 1), numbers], [number.squeeze(1)])
    });
    Pivots { numbers: numbers.swap_axes(0, 1), factors }
}

/// The pivots of a `panel`, among the rows whose `numbers` are not [`USED`].
fn tournament(panel: &Array, numbers: &Array) -> Pivots {
    let (batch, size, width) = (panel.dim(0), panel.dim(1), panel.dim(2));
    let mut candidates = numbers.clone();
    loop {
        let groups = candidates.dim(1).div_ceil(GROUP);
        let group = candidates.dim(1).div_ceil(groups).next_multiple_of(PANEL);
        let [numbers, factors] = in_one_kernel(panel.device(), || {
            let padded = candidates.pad(1, 0, groups * group - candidates.dim(1), fixed(USED));
            let rows = panel.take_along_trusted(&padded.minimum(fixed(size - 1)), 1);
            let winners =
                eliminate(rows.shaped(&[batch * groups, group, width]), padded.shaped(&[batch * groups, group, 1]));
            [winners.numbers, winners.factors]
        });
        if groups == 1 {
            return Pivots { numbers, factors };
        }
        candidates = numbers.shaped(&[batch, groups * width, 1]);
    }
}

/// The multipliers of each row of `panel`, given the packed `factors` of its pivots.
fn multipliers_of(panel: &Array, factors: &Array) -> Array {
    let [multipliers] = in_one_kernel(panel.device(), || {
        let (row, column) = row_and_column(factors);
        [substitute(&row.equal(column).select(nonzero(factors), factors), Triangular::LOWER, panel.clone())]
    });
    multipliers
}

/// The `pieces` of the panels, joined along `axis` into an array of `shape`. What they do not reach is unspecified.
fn joined(pieces: &[Array], axis: usize, shape: &[usize]) -> Array {
    let (mut whole, mut start) = (uninitialized(&pieces[0], shape), 0);
    for few in pieces.chunks(PANELS_PER_WRITE).map(|few| concatenate(few, axis as isize)) {
        write(&mut whole, axis, start, &few);
        start += few.shape()[axis];
    }
    whole
}

fn by_panels(matrices: &Array, numbers: Array) -> [Array; 2] {
    let (size, mut rest, mut numbers) = (matrices.dim(1), matrices.clone(), copied(&numbers));
    // The multipliers stay in the rows that they were computed for. What is in a used row of them or of `rest` has no
    // meaning, and is never read. The pivot rows are in their final order, from their panel's first column on.
    let (mut multipliers, mut pivot_rows, mut order) = (Vec::new(), Vec::new(), Vec::new());
    for start in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - start);
        // Every copy has the same layout, so the panels share their shaders.
        let (panel, right) = (copied(&rest.slice(2, ..width)), rest.slice(2, width..));
        let Pivots { numbers: chosen, mut factors } = tournament(&panel, &numbers);
        if start + width < size {
            let (lower, beside) = (multipliers_of(&panel, &factors), right.take_along_trusted(&chosen, 1));
            let upper = substitute(&factors.t(), Triangular::UNIT_LOWER, beside.t()).t();
            rest = right - lower.matmul(&upper);
            multipliers.push(lower);
            numbers = numbers.put_trusted(&chosen, &chosen.device().full(chosen.shape(), fixed(USED), DType::U32), 1);
            factors = concatenate(&[factors, upper], 2);
        }
        pivot_rows.push(factors.pad(2, start, 0, fixed(0)));
        order.push(chosen);
    }
    let (order, (row, column)) = (joined(&order, 1, numbers.shape()), row_and_column(matrices));
    let lower = joined(&multipliers, 2, matrices.shape()).take_along_trusted(&order, 1);
    let is_left_of_panel = column.less(&row - &row % fixed(PANEL));
    [is_left_of_panel.select(lower, joined(&pivot_rows, 1, matrices.shape())), order.t()]
}
