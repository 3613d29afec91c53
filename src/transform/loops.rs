//! Loops that only carry a state.

use super::carry::check_carry;
use super::masked::Mask;
use super::tree::{flatten, unflatten};
use crate::array::Spec;
use crate::array::repeat::{Repeat, repeat_masked};
use crate::array::trace::{Traced, Tracer};
use crate::graph::Trips;
use crate::{Array, DType, Tree};
use std::ops::Range;

/// Runs `body` for each `i` in `range`, which it gets as an i32 array with no axes.
///
/// ```text
/// carry = init
/// for i in range:
///     carry = body(i, carry)
/// return carry
/// ```
///
/// It is a [`scan`](crate::scan) without outputs, and inside one it can be part of the same kernel.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let factorial = lazuli::fori_loop(1..6, gpu.scalar(1), |i, product| product * i);
/// assert_eq!(factorial.item::<i32>()?, 120);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn fori_loop<C: Tree>(range: Range<i32>, init: C, body: impl FnOnce(Array, C) -> C) -> C {
    let (inits, structure) = flatten(init);
    let Some(device) = inits.first().map(|array| array.device().clone()) else { return unflatten(&structure, []) };
    let repeat = Repeat::new(&device, Trips::Counted { steps: range.len(), reverse: false }, inits);
    let i = repeat.step.astype(DType::I32) + range.start;
    let (next, next_structure) = flatten(body(i, unflatten(&structure, repeat.carries.clone())));
    check_carry("fori_loop", (&repeat.carries, &structure), (&next, &next_structure));
    unflatten(&structure, repeat.finish(next, Vec::new()).0)
}

/// Runs `body` for as long as `condition` is true.
///
/// ```text
/// carry = init
/// while condition(carry):
///     carry = body(carry)
/// return carry
/// ```
///
/// The condition is tested on the GPU. Under [`vmap`](crate::vmap) each lane has its own, and stops by itself. The host
/// asks now and then whether the loop has ended, so even an asynchronous evaluation waits for it. It has no gradient,
/// but [`bounded_while_loop`] has.
///
/// In code that is batched by hand, the condition may have a bool for each row, if every array of the carry starts with
/// its axes. The loop then goes on while any is true, and a row whose own is false keeps its carry. The body may still
/// run on such a row, so its indices must stay in range and its inner loops must end. Under `vmap` they need not.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let powers = lazuli::while_loop(gpu.array(&[1, 3], [2]), |x| x.less(1000), |x| x * 2);
/// assert_eq!(powers.to_vec::<i32>()?, [1024, 1536]);
/// let power = lazuli::while_loop(gpu.scalar(1), |x| x.less(1000), |x| x * 2);
/// assert_eq!(power.item::<i32>()?, 1024);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn while_loop<C: Tree>(init: C, condition: impl Fn(&C) -> Array, body: impl FnOnce(C) -> C) -> C {
    repeat_while(None, init, condition, body)
}

/// A [`while_loop`] that also ends after `most_steps`, and so has a gradient.
///
/// The gradient stores the carry `most_steps` times, however early the loop ends.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let doubled = |x| lazuli::bounded_while_loop(20, x, |x: &lazuli::Array| x.less(10), |x| x * 2);
/// assert_eq!(lazuli::grad(gpu.scalar(3.0f32), doubled).item::<f32>()?, 4.0);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn bounded_while_loop<C: Tree>(
    most_steps: usize,
    init: C,
    condition: impl Fn(&C) -> Array,
    body: impl FnOnce(C) -> C,
) -> C {
    repeat_while(Some(most_steps), init, condition, body)
}

#[track_caller]
fn repeat_while<C: Tree>(
    most: Option<usize>,
    init: C,
    condition: impl Fn(&C) -> Array,
    body: impl FnOnce(C) -> C,
) -> C {
    let first = condition(&init);
    let (inits, structure) = flatten(init);
    let has_rows = !inits.is_empty() && inits.iter().all(|init| init.shape().starts_with(first.shape()));
    assert!(
        first.dtype() == DType::Bool && (first.size() == 1 || has_rows),
        "while_loop: the condition is {first:?}, not one bool or one for each row of the carry"
    );
    let mut tracer = Tracer::new(first.device());
    // Work that does not depend on the carry must be masked too. What is harmless then leaves the loop again.
    tracer.may_not_run = true;
    let next = body(unflatten(&structure, tracer.params(inits.iter().map(Spec::of))));
    let again = condition(&next);
    assert!(Spec::of(&again) == Spec::of(&first), "while_loop: the condition changed from {first:?} to {again:?}");
    let (next, next_structure) = flatten(next);
    check_carry("while_loop", (&inits, &structure), (&next, &next_structure));
    let step: Traced = tracer.finish(&[vec![again], next].concat());
    let lasts = repeat_masked(most, first, inits, |is_active, _, carries| {
        let is_active = if is_active.size() == 1 { is_active.shaped(&[]) } else { is_active.any(..) };
        let mut next = Mask { is_active, checks_data: true }.call(&step, carries);
        (next.remove(0), next)
    });
    unflatten(&structure, lasts)
}
