//! Makes the offsets of slices inputs of a plan, so that slicing somewhere else does not need another plan.

use super::{Layout, Node, Op, Shift};
use rustc_hash::FxHashMap;

/// Products load this many bytes at a time from operands that start at a multiple of it.
const ALIGNMENT: usize = 16;

/// Gives each view of a part of a value a [`Shift`] in the place of its offset, and returns the shifts' inputs. They
/// are numbered from `first_input`.
///
/// Nothing changes if some value has more than `max_bytes`: a kernel binds only the part of it that it knows it needs.
pub fn detach_offsets(nodes: &mut [Node], first_input: usize, max_bytes: u64) -> Vec<u32> {
    let is_partial = |layout: &Layout, len: usize| layout.reach().0 + layout.reach().1 + 1 < len;
    let is_slice =
        |node: &Node| matches!(&node.op, Op::View(layout) if is_partial(layout, nodes[node.inputs[0]].ty.len));
    if !nodes.iter().any(is_slice) || nodes.iter().any(|node| node.ty.bytes() > max_bytes) {
        return Vec::new();
    }
    merge_views(nodes);
    // What a product reads directly gets another plan if it is aligned than if not, since that is much faster.
    let mut loads_wide = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        let passes_on = loads_wide[index] && matches!(node.op, Op::View(_) | Op::Stop);
        if passes_on || node.op.has_parts() || matches!(node.op, Op::Matmul(_) | Op::Attention(_)) {
            node.inputs.iter().for_each(|&input| loads_wide[input] = true);
        }
    }
    // Equal slices share an input, so that the compiler still sees that they are equal.
    let (mut inputs, mut known) = (Vec::new(), FxHashMap::default());
    for (index, loads_wide) in loads_wide.into_iter().enumerate() {
        let (before, [Node { op: Op::View(layout), inputs: viewed, ty }, ..]) = nodes.split_at_mut(index) else {
            continue;
        };
        let (len, (below, above)) = (before[viewed[0]].ty.len, layout.reach());
        if is_partial(layout, len) {
            let (start, wide) = (layout.offset - below, ALIGNMENT / ty.dtype.size());
            let step = if loads_wide && start.is_multiple_of(wide) { wide } else { 1 };
            let input = *known.entry((viewed[0], layout.clone(), step)).or_insert_with(|| {
                inputs.push((start / step) as u32);
                first_input + inputs.len() - 1
            });
            let count = (len - (below + above + 1)) / step + 1;
            layout.offset = below;
            layout.shift = Some(Shift { input: input as u32, step: step as u32, count: count as u32 });
        }
    }
    inputs
}

/// Makes each view of a view one view where it can. That cannot be done once the outer one has a shift.
fn merge_views(nodes: &mut [Node]) {
    for index in 0..nodes.len() {
        if let (before, [Node { op: Op::View(layout), inputs, .. }, ..]) = nodes.split_at_mut(index)
            && let Node { op: Op::View(inner), inputs: base, .. } = &before[inputs[0]]
            && let Some(both) = layout.through(inner).or_else(|| layout.collapsed().through(inner))
        {
            (*layout, inputs[0]) = (both, base[0]);
        }
    }
}
