//! Lets a matvec of one vector work out the norm that makes that vector, which saves a dispatch.

use super::FusionGroup;
use crate::graph::{DType, Op, Reduction, Rows};
use crate::plan::Target;
use crate::program::{Before, Core, Program, Runs, Value};
use rustc_hash::FxHashSet;

/// Every workgroup repeats the work, so it has to be light.
const MAX_COST: usize = 64;
const MAX_READS: usize = 6;
/// A norm waits for its matvec past at most this many other groups, such as those that make the matvec's mask.
const REACH: usize = 4;

/// Which of the groups `before` the group `matvec`, nearest first, it can do itself.
pub fn find<'a>(
    program: &Program,
    target: &Target,
    before: impl Iterator<Item = &'a FusionGroup>,
    matvec: &FusionGroup,
) -> Option<usize> {
    let before = Vec::from_iter(before.take(1 + REACH));
    let place = before.iter().position(|norm| fits(program, target, norm, matvec))?;
    let norm = before[place];
    (!before[..place].iter().any(|between| between.must_follow(program, norm))).then_some(place)
}

/// Whether the group `matvec` can do the group `norm`.
fn fits(program: &Program, Target { caps, .. }: &Target, norm: &FusionGroup, matvec: &FusionGroup) -> bool {
    let (Core::Reductions { runs, stages }, Some(anchor)) = (&norm.group.core, matvec.group.anchors().next()) else {
        return false;
    };
    let before = |anchor: Value| program.contract(anchor).map(|contract| contract.before);
    let Some(Before::Norm { len }) = before(anchor) else { return false };
    let is_sum = |&stage: &Value| {
        matches!(program.nodes[stage].op, Op::Reduce(reduce) if reduce.kind == Reduction::Sum)
            && program.ty(stage).dtype == DType::F32
    };
    let is_norm = *runs == Runs::whole(Rows::new(1, len, 1))
        && norm.group.len == len
        && norm.group.outputs.contains(&program.nodes[anchor].inputs[0])
        && stages.iter().all(is_sum);

    // Weights, masks and choices of experts are read before the norm is known. What is updated in place must be in
    // memory already, and cannot be read as well.
    let groups = || matvec.group.with_siblings();
    let early = groups().flat_map(|group| group.anchors()).flat_map(|anchor| &program.nodes[anchor].inputs[1..]);
    let targets = || matvec.targets(program);

    // The norm's arrays are read at two widths, and there may be a status buffer.
    let bindings = 2 * norm.reads.len() + norm.group.outputs.len() + matvec.reads.len() + matvec.outputs().count() + 1;
    let is_bound_whole = |&value: &Value| program.ty(program.base(value)).bytes() <= caps.max_binding_bytes;
    is_norm
        && norm.targets(program).next().is_none()
        && !targets().any(|target| norm.reads.contains(&target))
        && !is_made_from(program, early.copied().chain(targets()).collect(), &norm.group.outputs)
        && norm.cost <= MAX_COST
        && norm.reads.len() <= MAX_READS
        && bindings <= caps.max_bindings
        && norm.reads.iter().chain(&norm.group.outputs).all(is_bound_whole)
        && groups().flat_map(|group| group.anchors()).all(|other| before(other) == before(anchor))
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

/// Makes `norm` part of `matvec`. The vector is then stored only if something else uses it.
pub fn join(program: &mut Program, mut norm: FusionGroup, matvec: &mut FusionGroup) {
    let anchors = Vec::from_iter(matvec.group.with_siblings().flat_map(|group| group.anchors()));
    let vector = program.nodes[anchors[0]].inputs[0];
    if program.uses[vector] == anchors.len() {
        norm.group.outputs.retain(|&output| output != vector);
        program.stored[vector] = false;
    }
    matvec.reads.extend(norm.reads);
    matvec.group.prologue = Some(Box::new(norm.group));
}
