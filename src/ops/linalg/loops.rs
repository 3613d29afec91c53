//! The loops that the definitions are written with.

use crate::array::repeat::Repeat;
use crate::graph::Trips;
use crate::{Array, Device};

/// Runs `body` on each u32 step below `steps`, in that order or in `reverse`. Gives the last carries, and the stack of
/// each further output.
#[track_caller]
pub(super) fn scan_steps<const CARRIES: usize, const OUTPUTS: usize>(
    steps: usize,
    reverse: bool,
    inits: [Array; CARRIES],
    body: impl FnOnce(&Array, [Array; CARRIES]) -> ([Array; CARRIES], [Array; OUTPUTS]),
) -> ([Array; CARRIES], [Array; OUTPUTS]) {
    let repeat = Repeat::new(&inits[0].device().clone(), Trips::Counted { steps, reverse }, inits.into());
    let (next, outputs) = body(&repeat.step, counted(repeat.carries.clone()));
    let (lasts, stacks) = repeat.finish(next.into(), outputs.into());
    (counted(lasts), counted(stacks))
}

/// The results of `work`, as a loop of one step. The compiler makes that one kernel, if one matrix of the batch fits in
/// a workgroup's memory. The kernel has the layout of the arrays that it reads compiled in.
#[track_caller]
pub(super) fn in_one_kernel<const N: usize>(device: &Device, work: impl FnOnce() -> [Array; N]) -> [Array; N] {
    let repeat = Repeat::new(device, Trips::ONCE, Vec::new()).without_hoisting();
    let results = work();
    counted(repeat.finish(Vec::new(), results.into()).1).map(|stack| stack.squeeze(0))
}

/// `arrays`, of which there are known to be `N`.
pub(super) fn counted<const N: usize>(arrays: Vec<Array>) -> [Array; N] {
    arrays.try_into().expect("a loop keeps the number of its arrays")
}
