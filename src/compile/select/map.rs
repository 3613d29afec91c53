//! How the elements of a large map are dealt to its threads, which depends on how it reads its inputs.

use crate::graph::{Layout, Op};
use crate::plan::Target;
use crate::program::{Group, Program, Schedule};
use rustc_hash::FxHashSet;

/// A shorter axis fills too little of a tile, and its elements are near each other anyway.
const MIN_TILED_AXIS: usize = 16;

pub fn schedule(program: &Program, Target { caps, profile, .. }: &Target, group: &Group) -> Schedule {
    if group.len < profile.map_many_elements
        || group.outputs.iter().any(|&output| matches!(program.nodes[output].op, Op::Update(_)))
    {
        return Schedule::AsChosen;
    }
    let (mut pending, mut seen) = (group.outputs.clone(), FxHashSet::default());
    let (mut cost, mut transposed, mut narrowest, mut needs_windows) = (0, None, 4, false);
    while let Some(value) = pending.pop() {
        let node = &program.nodes[value];
        if !seen.insert(value) {
            continue;
        }
        if program.stored[value] {
            needs_windows |= node.ty.bytes() > caps.max_binding_bytes;
            narrowest = narrowest.min(if node.ty.len >= group.len { node.ty.dtype.size() } else { 4 });
            if !group.outputs.contains(&value) {
                continue;
            }
        }
        if let (Op::View(layout), true) = (&node.op, node.ty.len == group.len) {
            transposed = transposed.or(transposed_shape(layout));
        }
        cost += node.op.pointwise_cost().unwrap_or(0) as u64;
        pending.extend(&node.inputs);
    }
    let has_own_words =
        group.outputs.iter().all(|&output| program.ty(output).dtype.size() >= if caps.int16 { 2 } else { 4 });
    match transposed {
        _ if needs_windows || cost > profile.unroll_max_cost => Schedule::AsChosen,
        Some(shape) if has_own_words => Schedule::TiledMap(shape),
        Some(_) => Schedule::AsChosen,
        None => Schedule::WideMap(if narrowest < 4 { 8 } else { 4 }),
    }
}

/// The shape of a view as `[outer, rows, middle, columns]`, if its rows are contiguous in memory and its columns not.
fn transposed_shape(layout: &Layout) -> Option<[usize; 4]> {
    let axes = layout.collapsed().axes;
    let (&(columns, stride), before) = axes.split_last()?;
    let rows = before.iter().position(|axis| axis.1.abs() == 1)?;
    let count = |axes: &[(usize, isize)]| axes.iter().map(|axis| axis.0).product();
    let is_worth_it = stride.unsigned_abs() >= MIN_TILED_AXIS && columns.min(before[rows].0) >= MIN_TILED_AXIS;
    is_worth_it.then(|| [count(&before[..rows]), before[rows].0, count(&before[rows + 1..]), columns])
}
