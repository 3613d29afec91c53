//! Lets a matvec of one vector work out the norm that makes that vector, which saves a dispatch.

use super::fuse::Open;
use crate::graph::{DType, Op, Reduction, Rows};
use crate::kernels::{self, Context, Core, Program, Value};
use crate::plan::Caps;
use rustc_hash::FxHashSet;

/// Every workgroup repeats the work, so it has to be light.
const MAX_COST: usize = 64;
const MAX_READS: usize = 6;

/// Whether the job `matvec` can do the job `norm`, which comes just before it.
pub fn fits(program: &Program, caps: &Caps, norm: &Open, matvec: &Open) -> bool {
    let (Core::Rows { rows, stages }, Some(anchor)) = (&norm.job.core, matvec.job.anchors().next()) else {
        return false;
    };
    let Op::Matvec(product) = program.nodes[anchor].op else { return false };
    let is_sum = |&stage: &Value| {
        matches!(program.nodes[stage].op, Op::Reduce(reduce) if reduce.kind == Reduction::Sum)
            && program.ty(stage).dtype == DType::F32
    };
    let is_norm = *rows == Rows::whole(1, product.k, 1)
        && norm.job.len == product.k
        && norm.job.outputs.contains(&program.nodes[anchor].inputs[0])
        && stages.iter().all(is_sum);

    // Weights, masks and choices of experts are read before the norm is known. What is updated in place must be in
    // memory already, and cannot be read as well.
    let jobs = || matvec.job.with_companions();
    let outputs = || jobs().flat_map(|job| &job.outputs).map(|&output| &program.nodes[output]);
    let early = jobs().flat_map(|job| job.anchors()).flat_map(|anchor| &program.nodes[anchor].inputs[1..]);
    let targets = || outputs().filter(|node| matches!(node.op, Op::Scatter(_))).map(|node| &node.inputs[0]);
    let updates = norm.job.outputs.iter().any(|&output| matches!(program.nodes[output].op, Op::Scatter(_)));

    // The norm's arrays are read at two widths, and there may be a status buffer.
    let bindings = 2 * norm.reads.len() + norm.job.outputs.len() + matvec.reads.len() + outputs().count() + 1;
    let is_bound_whole = |&value: &Value| program.ty(program.base(value)).bytes() <= caps.max_binding_bytes;
    is_norm
        && !updates
        && !targets().any(|target| norm.reads.contains(target))
        && !is_made_from(program, early.chain(targets()).copied().collect(), &norm.job.outputs)
        && norm.cost <= MAX_COST
        && norm.reads.len() <= MAX_READS
        && bindings <= caps.max_bindings
        && norm.reads.iter().chain(&norm.job.outputs).all(is_bound_whole)
        && kernels::takes_prologue(Context { program, caps, counters: &[] }, &matvec.job)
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
pub fn join(program: &mut Program, mut norm: Open, matvec: &mut Open) {
    let anchors = Vec::from_iter(matvec.job.with_companions().flat_map(|job| job.anchors()));
    let vector = program.nodes[anchors[0]].inputs[0];
    if program.uses[vector] == anchors.len() {
        norm.job.outputs.retain(|&output| output != vector);
        program.stored[vector] = false;
    }
    matvec.job.prologue = Some(Box::new(norm.job));
}
