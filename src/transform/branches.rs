//! Choosing on the GPU which work to do.

use super::masked::Mask;
use super::tree::{flatten, unflatten};
use crate::array::repeat::repeat_masked;
use crate::array::trace::{Traced, Tracer};
use crate::ops::operand::fixed;
use crate::{Array, DType, Device, Structure, Tree};

/// `if_true()` if `condition`, one bool, is true, and `if_false()` otherwise.
///
/// Both are traced, and must give the same shapes and dtypes. Unlike with [`select`](Array::select), the branch that is
/// not taken cannot fail on an index or loop for ever, and its work is skipped unless that would cost more than doing
/// it. Under [`vmap`](crate::vmap), each lane takes its own.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (table, index) = (gpu.arange(3), gpu.scalar(7));
/// let found = lazuli::cond(&index.less(3), || table.take(&index, 0), || gpu.scalar(-1));
/// assert_eq!(found.item::<i32>()?, -1);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn cond<Y: Tree>(condition: &Array, if_true: impl FnOnce() -> Y, if_false: impl FnOnce() -> Y) -> Y {
    let is_one_bool = condition.dtype() == DType::Bool && condition.size() == 1;
    assert!(is_one_bool, "cond: the condition is {condition:?}, not one bool");
    let (condition, device) = (condition.shaped(&[]), condition.device());
    let branches = vec![Branch::new(device, if_true), Branch::new(device, if_false)];
    choose("cond", branches, &[condition.clone(), !condition])
}

/// The one of `branches` that `index`, one integer, names. They are like those of [`cond`].
///
/// An index that names none makes the result an [`Error::Index`](crate::Error::Index).
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let x = gpu.scalar(5);
/// let moved = lazuli::switch(&gpu.scalar(2), &[&|| &x - 1, &|| x.clone(), &|| &x + 1]);
/// assert_eq!(moved.item::<i32>()?, 6);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn switch<Y: Tree>(index: &Array, branches: &[&dyn Fn() -> Y]) -> Y {
    assert!(index.size() == 1, "switch: the index is {index:?}, not one integer");
    assert!(!branches.is_empty(), "switch: there are no branches");
    let index = index.shaped(&[]).checked(
        branches.len(),
        false,
        "switch: the index is {index}, and there are {limit} branches",
    );
    let conditions = Vec::from_iter((0..branches.len()).map(|number| index.equal(fixed(number))));
    let mut traced = Vec::new();
    for branch in branches {
        traced.push(Branch::new(index.device(), branch));
    }
    choose("switch", traced, &conditions)
}

struct Branch {
    traced: Traced,
    structure: Structure,
}

impl Branch {
    #[track_caller]
    fn new<Y: Tree>(device: &Device, function: impl FnOnce() -> Y) -> Self {
        let mut tracer = Tracer::new(device);
        tracer.may_not_run = true;
        let (results, structure) = flatten(function());
        Self { traced: tracer.finish(&results), structure }
    }

    /// Whether it only names arrays that exist anyway.
    fn is_free(&self) -> bool {
        self.traced.function.nodes[self.traced.function.params..].iter().all(|node| node.op.is_free())
    }
}

/// The results of the branch whose condition is true. Each branch in turn replaces them if it is that one.
#[track_caller]
fn choose<Y: Tree>(operation: &str, branches: Vec<Branch>, conditions: &[Array]) -> Y {
    let (device, Branch { traced: first, structure }) = (conditions[0].device(), &branches[0]);
    let paths = structure.paths("result");
    for other in &branches[1..] {
        let others = other.structure.paths("result");
        assert!(*structure == other.structure, "{operation}: one branch gives {paths:?}, and another {others:?}");
        for (path, (a, b)) in paths.iter().zip(first.outputs.iter().zip(&other.traced.outputs)) {
            assert!(a == b, "{operation}: `{path}` is {a:?} in one branch, and {b:?} in another");
        }
    }
    let default = branches.iter().position(Branch::is_free).filter(|_| branches.len() > 1);
    let mut results = match default {
        Some(number) => branches[number].traced.call(device, &[]),
        None => first.outputs.iter().map(|spec| device.zeros(&spec.shape, spec.dtype)).collect(),
    };
    for (_, (branch, condition)) in branches.iter().zip(conditions).enumerate().filter(|it| Some(it.0) != default) {
        results = repeat_masked(Some(1), condition.clone(), results, |is_taken, _, _| {
            (is_taken.clone(), Mask { is_active: is_taken.clone(), checks_data: false }.call(&branch.traced, &[]))
        });
    }
    unflatten(structure, results)
}
