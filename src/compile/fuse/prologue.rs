//! Lets a matvec of one vector work out the norm that makes that vector, which saves a dispatch.

use super::FusionGroup;
use crate::graph::{DType, Op, Reduction, Rows};
use crate::plan::Target;
use crate::program::{Before, Core, Program, Runs, Value};
use rustc_hash::FxHashSet;

/// Every workgroup repeats the work, so it has to be light.
const MAX_COST: usize = 64;
const MAX_READS: usize = 6;
/// A norm waits for its user past at most this many other groups, such as those that make a matvec's mask.
pub const REACH: usize = 4;

/// Which of the groups `before` the group `matvec`, nearest first, it can do itself.
pub fn find(program: &Program, target: &Target, before: &[&FusionGroup], matvec: &FusionGroup) -> Option<usize> {
    let place = before.iter().position(|norm| fits(program, target, norm, matvec))?;
    is_near_enough(program, before, place).then_some(place)
}

/// Whether the group at this `place` among some that are `before` another, nearest first, can wait for that one.
pub fn is_near_enough(program: &Program, before: &[&FusionGroup], place: usize) -> bool {
    !before[..place].iter().any(|between| between.must_follow(program, before[place]))
}

/// Whether `norm` is sums of these `rows` and elementwise work on them, and reads few arrays.
pub fn is_norm(program: &Program, Target { caps, .. }: &Target, norm: &FusionGroup, rows: Rows) -> bool {
    let Core::Reductions { runs, stages } = &norm.group.core else { return false };
    let is_sum = |&stage: &Value| {
        matches!(program.nodes[stage].op, Op::Reduce(reduce) if reduce.kind == Reduction::Sum)
            && program.ty(stage).dtype == DType::F32
    };
    let is_bound_whole = |&value: &Value| program.ty(program.base(value)).bytes() <= caps.max_binding_bytes;
    *runs == Runs::whole(rows)
        && norm.group.len == rows.outer * rows.len
        && stages.iter().all(is_sum)
        && norm.reads.len() <= MAX_READS
        && norm.reads.iter().chain(&norm.group.outputs).all(is_bound_whole)
}

/// Whether only `anchors`, which are those of one dispatch, use their first input.
fn is_private(program: &Program, anchors: &[Value]) -> bool {
    program.uses[program.nodes[anchors[0]].inputs[0]] == anchors.len()
}

/// Whether the group `matvec` can do the group `norm`.
fn fits(program: &Program, target: &Target, norm: &FusionGroup, matvec: &FusionGroup) -> bool {
    let anchors = matvec.all_anchors();
    let before = |&anchor: &Value| program.contract(anchor).map(|contract| contract.before);
    let Some(Before::Norm { len }) = anchors.first().and_then(before) else { return false };

    // Weights, masks and choices of experts are read before the norm is known. What is updated in place must be in
    // memory already, and cannot be read as well.
    let early = anchors.iter().flat_map(|&anchor| &program.nodes[anchor].inputs[1..]);
    let targets = || matvec.targets(program);

    // The norm's arrays are read at two widths. The vector is no longer read, and a status buffer may take its place.
    let stored = norm.group.outputs.len().saturating_sub(is_private(program, &anchors).into());
    let bindings = 2 * norm.reads.len() + stored + matvec.reads.len() + matvec.outputs().count();
    is_norm(program, target, norm, Rows::new(1, len, 1))
        && norm.group.outputs.contains(&program.nodes[anchors[0]].inputs[0])
        && norm.cost <= MAX_COST
        && norm.targets(program).next().is_none()
        && !targets().any(|target| norm.reads.contains(&target))
        && !is_made_from(program, early.copied().chain(targets()).collect(), &norm.group.outputs)
        && bindings <= target.caps.max_bindings
        && anchors.iter().all(|other| before(other) == Some(Before::Norm { len }))
}

/// Whether a kernel that needs `values` would read any of `sources` for them.
fn is_made_from(program: &Program, mut values: Vec<Value>, sources: &[Value]) -> bool {
    let mut seen = FxHashSet::default();
    while let Some(value) = values.pop() {
        if seen.insert(value) && !program.stored[value] {
            values.extend(&program.nodes[value].inputs);
        }
    }
    sources.iter().any(|source| seen.contains(source))
}

/// Makes `norm` part of `user`, whose first input is then stored only if something else needs it.
pub fn join(program: &mut Program, mut norm: FusionGroup, user: &mut FusionGroup) {
    let anchors = user.all_anchors();
    let vector = program.nodes[anchors[0]].inputs[0];
    if is_private(program, &anchors) {
        norm.group.outputs.retain(|&output| output != vector);
        program.stored[vector] = false;
    }
    user.reads.extend(norm.reads);
    user.group.prologues.push(norm.group);
}
