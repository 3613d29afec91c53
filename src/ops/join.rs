//! Joining arrays.

use super::operand::common_dtype;
use crate::graph::Op;
use crate::{Array, Operand};
use std::borrow::Borrow;

/// A fused concatenation reads all of its pieces for each element, so longer lists are written a few at a time.
const FUSED_PIECES: usize = 4;

/// Joins arrays along an axis that they have. Their other sizes must be equal.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let joined = lazuli::concatenate(&[gpu.arange(2), gpu.arange(3)], 0);
/// assert_eq!(joined.to_vec::<i32>()?, [0, 1, 0, 1, 2]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn concatenate(arrays: &[impl Borrow<Array>], axis: isize) -> Array {
    let arrays: Vec<&Array> = arrays.iter().map(Borrow::borrow).collect();
    let Some(&first) = arrays.first() else { panic!("concatenate: there are no arrays") };
    let (number, device) = (first.axis("concatenate", axis), first.device());
    let dtype = common_dtype("concatenate", &arrays.iter().map(|&array| array.into()).collect::<Vec<_>>());
    let mut pieces = Vec::new();
    for array in arrays {
        let fits = array.ndim() == first.ndim() && array.shape_with(number, &[]) == first.shape_with(number, &[]);
        assert!(fits, "concatenate: {first:?} and {array:?} differ outside axis {axis}");
        pieces.extend((array.shape()[number] > 0).then_some(array.astype(dtype)));
    }
    let shape = first.shape_with(number, &[pieces.iter().map(|piece| piece.shape()[number]).sum()]);
    match pieces.len() {
        1 => pieces.remove(0),
        0..=FUSED_PIECES => {
            let widths = pieces.iter().map(|piece| piece.shape()[number..].iter().product()).collect();
            device.node(Op::Concat(widths), &pieces.iter().collect::<Vec<_>>(), dtype, &shape)
        }
        // Short lists stay elementwise, so that a small state vector can be put together inside a loop kernel.
        count if count <= FUSED_PIECES * FUSED_PIECES && shape[number] <= 32 => {
            concatenate(&pieces.chunks(FUSED_PIECES).map(|few| concatenate(few, axis)).collect::<Vec<_>>(), axis)
        }
        _ => {
            let (mut joined, mut start) = (device.node(Op::Empty, &[], dtype, &shape), 0);
            for few in pieces.chunks(FUSED_PIECES).map(|few| concatenate(few, axis)) {
                joined.update(axis, start, &few);
                start += few.shape()[number];
            }
            joined
        }
    }
}

/// Joins arrays of one shape along a new axis.
#[track_caller]
pub fn stack(arrays: &[impl Borrow<Array>], axis: isize) -> Array {
    let mut expanded = Vec::new();
    for array in arrays {
        let (first, array) = (arrays[0].borrow(), array.borrow());
        assert!(array.shape() == first.shape(), "stack: {first:?} and {array:?} differ in shape");
        expanded.push(array.expand_dims(axis));
    }
    concatenate(&expanded, axis)
}

impl Array {
    /// Moves each element `shift` places along `axis`. Those that pass one end come back in at the other.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(5).roll(2, 0).to_vec::<i32>()?, [3, 4, 0, 1, 2]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn roll(&self, shift: isize, axis: isize) -> Array {
        let len = self.shape()[self.axis("roll", axis)];
        let cut = len - shift.checked_rem_euclid(len as isize).unwrap_or(0) as usize;
        concatenate(&[self.slice(axis, cut..), self.slice(axis, ..cut)], axis)
    }

    /// Adds `before` and `after` copies of `value` at the ends of `axis`.
    #[track_caller]
    pub fn pad(&self, axis: isize, before: usize, after: usize, value: impl Into<Operand>) -> Array {
        let (number, value) = (self.axis("pad", axis), value.into().resolve("pad", self.device(), self.dtype()));
        let (before, after) = (
            value.broadcast_to(self.shape_with(number, &[before])),
            value.broadcast_to(self.shape_with(number, &[after])),
        );
        concatenate(&[&before, self, &after], axis)
    }
}
