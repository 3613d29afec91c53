//! Loops that only carry a state.

use super::repeat::{Repeat, check_carry};
use super::tree::{flatten, unflatten};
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
    let repeat = Repeat::new(&device, inits);
    let i = repeat.step.astype(DType::I32) + range.start;
    let (next, next_structure) = flatten(body(i, unflatten(&structure, repeat.carries.clone())));
    check_carry("fori_loop", (&repeat.carries, &structure), (&next, &next_structure));
    unflatten(&structure, repeat.finish(Trips::Counted { steps: range.len(), reverse: false }, next, Vec::new()).0)
}

/// Runs `body` for as long as `condition`, one bool, is true.
///
/// ```text
/// carry = init
/// while condition(carry):
///     carry = body(carry)
/// return carry
/// ```
///
/// The condition is read back at every step, which costs about 0.1 ms and makes even an asynchronous evaluation wait.
/// Where steps are short, run several for each test with a [`fori_loop`] in the body.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let power = lazuli::while_loop(gpu.scalar(1), |x| x.less(1000), |x| x * 2);
/// assert_eq!(power.item::<i32>()?, 1024);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn while_loop<C: Tree>(init: C, condition: impl Fn(&C) -> Array, body: impl FnOnce(C) -> C) -> C {
    let first = one_bool(condition(&init));
    let (inits, structure) = flatten(init);
    let repeat = Repeat::new(&first.device().clone(), [vec![first], inits].concat());
    let next = body(unflatten(&structure, repeat.carries[1..].to_vec()));
    let again = one_bool(condition(&next));
    let (next, next_structure) = flatten(next);
    check_carry("while_loop", (&repeat.carries[1..], &structure), (&next, &next_structure));
    let (lasts, _) = repeat.finish(Trips::While, [vec![again], next].concat(), Vec::new());
    unflatten(&structure, lasts.into_iter().skip(1))
}

#[track_caller]
fn one_bool(condition: Array) -> Array {
    assert!(
        condition.dtype() == DType::Bool && condition.size() == 1,
        "while_loop: the condition is {condition:?}, not one bool"
    );
    condition.reshape([])
}
