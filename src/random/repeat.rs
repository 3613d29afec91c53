//! Repetition whose length depends on the draws.

use crate::{Array, Tree, fori_loop};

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
/// whatever goes in.
pub(super) fn repeat_while<C: Tree>(
    most: usize,
    init: C,
    condition: impl Fn(&C) -> Array,
    body: impl FnOnce(Array, C) -> C,
) -> C {
    fori_loop(0..most as i32, init, |step, carry| {
        let goes_on = condition(&carry);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        let structure = carry.into_leaves(&mut old);
        body(step, C::from_leaves(&structure, &mut old.iter().cloned())).into_leaves(&mut new);
        C::from_leaves(&structure, &mut new.iter().zip(&old).map(|(new, old)| goes_on.select(new, old)))
    })
}
