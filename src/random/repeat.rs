//! Repetition whose length depends on the draws.

use crate::array::repeat::repeat_masked;
use crate::transform::{flatten, unflatten};
use crate::{Array, DType, Tree};

/// Runs `body` on each element for as long as its `condition` is true, but at most `most` times.
///
/// ```text
/// carry = init
/// for step in 0..most:
///     if condition(carry):
///         carry = body(step, carry)
/// return carry
/// ```
///
/// The condition and every array of the carry have the draw's shape, and the step is an i32 with no axes. Choose `most`
/// so that the chance of reaching it is below 10⁻¹⁸. It is not meant to be differentiated, so stop the gradient of
/// whatever goes in. `body` must check no index.
pub(super) fn repeat_while<C: Tree>(
    most: usize,
    init: C,
    condition: impl Fn(&C) -> Array,
    body: impl FnOnce(Array, C) -> C,
) -> C {
    let first = condition(&init);
    let (inits, structure) = flatten(init);
    let lasts = repeat_masked(Some(most), first, inits, |_, step, carries| {
        let next = body(step.astype(DType::I32), unflatten(&structure, carries.to_vec()));
        (condition(&next), flatten(next).0)
    });
    unflatten(&structure, lasts)
}
