//! From a snapshot of the graph to a plan. Everything here is a pure function of the snapshot and the target.
//!
//! | Stage | Does |
//! |---|---|
//! | [`inline`] | Flattens calls into one program, drops what nothing needs, merges equal nodes, and simplifies |
//! | [`place`] | Decides whether each loop is one kernel or is replayed |
//! | [`select`] | Chooses an algorithm for each operation that needs a kernel of its own |
//! | [`checks`] | Finds the outputs that depend on each check of an index |
//! | [`fuse`] | Decides which values get a buffer, and which kernel computes the rest |
//! | [`bundle`] | Puts small kernels that do not need each other into one dispatch |
//! | [`emit`] | Generates each kernel, cuts it to the adapter's limits, and orders the steps |
//! | [`release`] | Returns each buffer after its last use |

mod builder;
mod bundle;
mod checks;
mod emit;
mod fuse;
mod inline;
mod packing;
mod place;
mod release;
mod select;
#[cfg(test)]
mod tests;

use crate::Result;
use crate::graph::Function;
use crate::plan::{Plan, Target};
use crate::program::{Program, Role};

/// Kernels count elements in u32, with room to round up to a workgroup.
const MAX_ELEMENTS: usize = 1 << 31;

/// Plans `function`, whose parameters arrive as `roles` says.
pub fn plan(function: &Function, roles: &[Role], target: &Target) -> Result<Plan> {
    let mut program = selected(function, roles, target)?;
    let check_dependents = checks::number_checks(&mut program, target.caps.guarded).into();
    let mut regions = fuse::fuse(&mut program, target);
    for items in regions.values_mut().filter(|_| target.fuse) {
        *items = bundle::bundle(&program, target, std::mem::take(items));
    }
    let plan = Plan { check_dependents, ..emit::emit(&program, &regions, target)? };
    assert_eq!(plan.check(), Ok(()), "the compiler made an unbalanced plan:\n{plan}");
    Ok(plan)
}

/// The stages before fusion.
fn selected(function: &Function, roles: &[Role], target: &Target) -> Result<Program> {
    let program = place::place_loops(inline::inline(function, roles)?, target);
    Ok(select::select(program, target))
}
