//! Lets neighbouring groups of elementwise work share a dispatch, if they are equally long and neither needs the other.

use super::{FusionGroup, MAX_COST, MAX_NODES};
use crate::graph::Op;
use crate::plan::Target;
use crate::program::{Core, Program, Value};

/// Whether `later` can do the work of `earlier` too. `first_use` says where each value is first needed.
pub fn fit(
    program: &Program,
    target: &Target,
    earlier: &FusionGroup,
    later: &FusionGroup,
    first_use: &[Value],
) -> bool {
    let outputs = || earlier.group.outputs.iter().chain(&later.group.outputs);
    let arrays = || earlier.reads.union(&later.reads).chain(outputs());
    // Large arrays gain only by sharing their loads, and would otherwise be kept for longer.
    let gains = later.group.len < target.profile.map_many_elements || earlier.reads == later.reads;
    matches!((&earlier.group.core, &later.group.core), (Core::Map, Core::Map))
        && target.fuse
        && gains
        && earlier.group.len == later.group.len
        && earlier.group.outputs.iter().all(|&output| first_use[output] > later.position)
        && outputs().all(|&output| !matches!(program.nodes[output].op, Op::Update(_)))
        && arrays().all(|&array| program.ty(program.base(array)).bytes() <= target.caps.max_binding_bytes)
        // One is for the status buffer.
        && arrays().count() < target.caps.max_bindings
        && earlier.cost + later.cost <= MAX_COST
        && earlier.nodes + later.nodes <= MAX_NODES
}

pub fn join(earlier: FusionGroup, later: &mut FusionGroup) {
    later.group.outputs.extend(earlier.group.outputs);
    later.reads.extend(earlier.reads);
    later.cost += earlier.cost;
    later.nodes += earlier.nodes;
}
