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
use crate::graph::{Function, Op};
use crate::plan::{Plan, Target};
use crate::program::{Placement, Program, Role};
use inline::{Inlined, Loops};
use std::sync::Arc;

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
    Ok(select::select(placed(function, roles, target)?, target))
}

/// Small factorizations are loops of a single step, which are flattened into a loop around them, to be part of its
/// kernel. If that loop turns out to be replayed, they are better off as kernels of their own, so this starts again.
fn placed(function: &Function, roles: &[Role], target: &Target) -> Result<Program> {
    let Inlined { program, with_single_steps } = inline::inline(function, roles, &Loops::default())?;
    let program = place::place_loops(program, target);
    let replayed = program.bodies.iter().filter_map(|(&node, body)| match (&program.nodes[node].op, &body.placement) {
        (Op::Loop(repeated), Placement::Replay { .. }) => Some(Arc::as_ptr(repeated)),
        _ => None,
    });
    let replayed = Loops::from_iter(replayed);
    if replayed.is_disjoint(&with_single_steps) {
        return Ok(program);
    }
    Ok(place::place_loops(inline::inline(function, roles, &replayed)?.program, target))
}
