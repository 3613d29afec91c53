//! The Cholesky factorization. The loops compute `U`, the transpose of `L`, so that each step writes a row.

use super::blocks::{block, half_of_blocks, pad_with_identity, triangle, uninitialized, write};
use super::loops::{in_one_kernel, scan_steps};
use super::{UNROLLED_SIZE, WHOLE_SIZE, factorize};
use crate::graph::{LinearAlgebra, Triangular};
use crate::ops::operand::fixed;
use crate::{Array, DType, concatenate};

/// The side of a block, and the columns beside it that one workgroup takes. Both fit in every adapter's workgroup
/// memory.
const BLOCK: usize = 48;
const PIECE: usize = 16;

impl Array {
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
        let [lower] = factorize(LinearAlgebra::Cholesky { size: self.square_size("cholesky") }, self);
        lower.astype(self.dtype().floating())
    }
}

/// The definition of [`LinearAlgebra::Cholesky`].
pub(super) fn factor(matrices: &Array) -> Array {
    let size = matrices.dim(-1);
    let transposed = || triangle(&matrices.t(), Triangular::UPPER);
    if size <= WHOLE_SIZE {
        let [lower] = in_one_kernel(matrices.device(), || match size {
            ..=UNROLLED_SIZE => [unrolled(matrices)],
            _ => [triangle(&factor_rows(transposed()).t(), Triangular::LOWER)],
        });
        return lower;
    }
    let padded = pad_with_identity(&transposed(), size.next_multiple_of(BLOCK));
    let mut upper = uninitialized(&padded, padded.shape());
    factor_strip(&mut upper, &padded);
    triangle(&block(&upper, ..size, ..size).t(), Triangular::LOWER)
}

fn unrolled(matrices: &Array) -> Array {
    let (mut rest, mut columns) = (matrices.clone(), Vec::new());
    for done in 0..matrices.dim(-1) {
        let column = rest.slice(-1, ..1);
        let column = &column / column.slice(-2, ..1).sqrt();
        let below = column.slice(-2, 1..);
        rest = block(&rest, 1.., 1..) - &below * below.t();
        columns.push(column.pad(-2, done, 0, fixed(0)));
    }
    concatenate(&columns, -1)
}

/// Writes the rows of `upper` that `strip` stands for. The strip goes from the diagonal to the last column, and the
/// terms of all earlier rows have been subtracted from it.
fn factor_strip(upper: &mut Array, strip: &Array) {
    let (height, start) = (strip.dim(-2), upper.dim(-1) - strip.dim(-1));
    if height == BLOCK {
        return write(upper, 1, start, &factor_block_row(strip).pad(-1, start, 0, fixed(0)));
    }
    let half = half_of_blocks(height, BLOCK);
    factor_strip(upper, &strip.slice(-2, ..half));
    let done = block(upper, start..start + half, start + half..);
    let rest = block(strip, half.., half..) - done.slice(-1, ..height - half).t().matmul(&done);
    factor_strip(upper, &rest);
}

/// Factors a strip that is one block high. Each piece of it goes with a copy of the diagonal block, so that its
/// workgroup needs no other's results.
fn factor_block_row(strip: &Array) -> Array {
    let (batch, count) = (strip.dim(0), strip.dim(2) / PIECE);
    if strip.dim(2) == BLOCK {
        return factor_rows(strip.clone());
    }
    let pieces = strip.shaped(&[batch, BLOCK, count, PIECE]).swap_axes(1, 2);
    let diagonal = strip.slice(2, ..BLOCK).expand_dims(1).broadcast_to([batch, count, BLOCK, BLOCK]);
    let pairs = concatenate(&[diagonal, pieces], -1).shaped(&[batch * count, BLOCK, BLOCK + PIECE]);
    factor_rows(pairs).slice(-1, BLOCK..).shaped(&[batch, count, BLOCK, PIECE]).swap_axes(1, 2).shaped(strip.shape())
}

/// The rows of `U` for `rows` that start with a diagonal block. What comes out below the diagonal has no meaning.
fn factor_rows(rows: Array) -> Array {
    let positions = rows.device().iota(rows.dim(1));
    let ([upper], []) = scan_steps(rows.dim(1), false, [rows], |step, [rows]| {
        // This row, less each finished row times that row's element in this column.
        let weights =
            positions.less(step).select(-rows.take_trusted(step, 2), positions.equal(step).astype(DType::F32));
        let row = weights.expand_dims(1).matmul(&rows);
        let row = &row * row.take_trusted(step, 2).expand_dims(2).rsqrt();
        ([rows.put_trusted(&step.shaped(&[1, 1, 1]), &row, 1)], [])
    });
    upper
}
