//! Makes one kernel of neighbouring groups of elementwise work that are equally long.
//!
//! The gradients of `a * b` are such groups. Together they load what they share only once, and what one of them computes
//! for the other stays in registers.

use super::uses::{Path, Use};
use super::{Fuser, FusionGroup, MAX_COST, MAX_NODES};
use crate::graph::Op;
use crate::program::{Core, Value};
use rustc_hash::FxHashSet;

impl Fuser<'_> {
    /// Whether `later` can do the work of `earlier`, which runs just before it.
    pub(super) fn can_join_maps(&self, earlier: &FusionGroup, later: &FusionGroup) -> bool {
        let (program, caps, len) = (&*self.program, &self.target.caps, later.group.len);
        let outputs = || earlier.group.outputs.iter().chain(&later.group.outputs);
        let arrays = FxHashSet::from_iter(earlier.reads.union(&later.reads).chain(outputs()));
        let is_shared = |array: &Value| earlier.reads.contains(array) || earlier.group.outputs.contains(array);
        // Large arrays gain only by sharing their loads, and would otherwise be kept for longer.
        let gains = len < self.target.profile.map_many_elements
            || earlier.reads == later.reads
            || later.reads.iter().any(|array| is_shared(array) && program.ty(*array).len >= len);
        let can_wait = |&output: &Value| {
            let is_in_step = |used: &Use| used.path == Path::Same && !program.nodes[output].op.is_free();
            self.needed_at[output].is_none_or(|needed| needed > later.position)
                && self.uses[output].iter().all(|used| used.position > later.position || is_in_step(used))
        };
        matches!((&earlier.group.core, &later.group.core), (Core::Map, Core::Map))
            && self.target.fuse
            && gains
            && earlier.group.len == len
            && earlier.group.outputs.iter().all(can_wait)
            && outputs().all(|&output| !matches!(program.nodes[output].op, Op::Update(_)))
            && arrays.iter().all(|&&array| program.ty(program.base(array)).bytes() <= caps.max_binding_bytes)
            // One is for the status buffer.
            && arrays.len() < caps.max_bindings
            && earlier.cost + later.cost <= MAX_COST
            && earlier.nodes + later.nodes <= MAX_NODES
    }

    /// Has `later` do the work of `earlier`. A result that only those two use is no longer stored.
    pub(super) fn join_maps(&mut self, earlier: FusionGroup, later: &mut FusionGroup) {
        later.numbers.extend(earlier.numbers);
        for output in earlier.group.outputs {
            let is_inside = |used: &Use| used.group.is_some_and(|group| later.numbers.contains(&group));
            later.reads.remove(&output);
            if self.needed_at[output].is_none() && self.uses[output].iter().all(is_inside) {
                self.program.stored[output] = false;
            } else {
                later.group.outputs.push(output);
            }
        }
        later.reads.extend(earlier.reads);
        later.cost += earlier.cost;
        later.nodes += earlier.nodes;
    }
}
