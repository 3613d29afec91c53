//! Draws whose graphs would take longer to build than to run.

use crate::ops::composite::{Defined, call_definition};
use crate::transform::{flatten, unflatten};
use crate::{Array, Tree};

/// What `definition` draws from `inputs`, as one node of the graph. It may use nothing else but the `shape`.
///
/// Inside a traced function it is written out, so that a loop can do once what is the same at every step.
#[track_caller]
pub(super) fn in_one_node<I: Tree, const N: usize>(
    distribution: &'static str,
    shape: &[usize],
    inputs: I,
    definition: impl FnOnce(I) -> [Array; N],
) -> [Array; N] {
    let (arrays, structure) = flatten(inputs);
    let of_arrays = |arrays: &[Array]| definition(unflatten(&structure, arrays.to_vec()));
    if arrays.iter().any(Array::is_traced) {
        return of_arrays(&arrays);
    }
    let defined = Defined::Draws { distribution, shape: shape.to_vec() };
    call_definition(defined, &arrays, |arrays| of_arrays(arrays).into()).try_into().expect("it has that many results")
}
