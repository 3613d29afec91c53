//! Masks, blocks and scales of matrices.

use crate::graph::{Op, Triangular};
use crate::ops::operand::fixed;
use crate::{Array, DType};
use std::ops::RangeBounds;

/// The row and the column of each element of a matrix, as u32 arrays that broadcast to it.
pub(crate) fn row_and_column(matrices: &Array) -> (Array, Array) {
    let device = matrices.device();
    (device.iota(matrices.dim(-2)).expand_dims(1), device.iota(matrices.dim(-1)))
}

/// The elements that are read of a triangular matrix, and zeros elsewhere. A unit diagonal is not read.
pub(crate) fn triangle(matrices: &Array, part: Triangular) -> Array {
    let (row, column) = row_and_column(matrices);
    let (low, high) = if part.lower { (column, row) } else { (row, column) };
    if part.unit { low.less(high) } else { low.less_equal(high) }.select(matrices, fixed(0))
}

/// The symmetric matrices with these lower triangles.
pub(crate) fn mirror_lower(matrices: &Array) -> Array {
    let (row, column) = row_and_column(matrices);
    column.less_equal(row).select(matrices, matrices.t())
}

/// These `rows` and `columns` of each matrix.
pub(super) fn block(matrices: &Array, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Array {
    matrices.slice(-2, rows).slice(-1, columns)
}

/// Square `matrices`, continued as the identity up to the side `size`.
pub(super) fn pad_with_identity(matrices: &Array, size: usize) -> Array {
    let own = matrices.dim(-1);
    if own == size {
        return matrices.clone();
    }
    let below = matrices.device().eye(size, DType::F32).slice(0, own..);
    let below = below.broadcast_to([matrices.dim(0), size - own, size]);
    crate::concatenate(&[matrices.pad(-1, 0, size - own, fixed(0)), below], -2)
}

/// Where to cut `len` positions, which are whole blocks of `side`, into two halves of whole blocks.
pub(super) fn half_of_blocks(len: usize, side: usize) -> usize {
    (len / side).div_ceil(2) * side
}

/// An array to be filled with [`write`], whose elements are unspecified until then.
pub(super) fn uninitialized(beside: &Array, shape: &[usize]) -> Array {
    beside.device().node(Op::Empty, &[], beside.dtype(), shape)
}

/// Overwrites `axis` of `target` from `start` on, in place. Unlike [`Array::update`], it captures no number.
pub(super) fn write(target: &mut Array, axis: usize, start: usize, values: &Array) {
    let (len, mut shape) = (values.shape()[axis], [1; 3]);
    shape[axis] = len;
    let positions = target.device().iota(target.shape()[axis]).slice(0, start..start + len);
    *target = target.put_trusted(&positions.shaped(&shape), values, axis);
}

/// `array` in a buffer of its own. A loop that reads it has the same shader wherever the array was cut from.
pub(super) fn copied(array: &Array) -> Array {
    array.device().node(Op::Copy, &[array], array.dtype(), array.shape())
}

/// A power of two near each `magnitude`. Dividing by it is exact, and keeps squares from overflowing or vanishing.
pub(super) fn power_of_two_near(magnitude: &Array) -> Array {
    const EXPONENT_BITS: u32 = 0x7f80_0000;
    let clipped = magnitude.maximum(fixed(f32::MIN_POSITIVE)).minimum(fixed(f32::MIN_POSITIVE.recip()));
    (clipped.bitcast(DType::U32) & fixed(EXPONENT_BITS)).bitcast(DType::F32)
}
