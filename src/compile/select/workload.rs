//! What fusion has put in a group of elementwise work or of reductions, as far as that decides its schedule.

use crate::graph::{Layout, Op};
use crate::plan::Caps;
use crate::program::{Group, Program};
use rustc_hash::FxHashSet;

pub struct Workload<'a> {
    /// Roughly the instructions for one element, apart from finding and loading its inputs.
    pub cost: u64,
    /// How many arrays it loads that are as long as its work.
    pub long_inputs: usize,
    /// The bytes of the narrowest element among those and its results, and at most 4.
    narrowest: usize,
    /// The views that are as long as its work.
    pub views: Vec<&'a Layout>,
    /// Whether it binds an array that takes several bindings.
    pub needs_windows: bool,
    /// Whether it writes into an array in place.
    pub updates: bool,
}

impl<'a> Workload<'a> {
    /// That of a `group` which works on `len` elements.
    pub fn of(program: &'a Program, caps: &Caps, group: &Group, len: usize) -> Self {
        let results = Vec::from_iter(group.results());
        let updates = results.iter().any(|&result| matches!(program.nodes[result].op, Op::Update(_)));
        let mut found =
            Self { cost: 0, long_inputs: 0, narrowest: 4, views: Vec::new(), needs_windows: false, updates };
        // Each value comes with whether it is computed for every element, and not only for a total. Those are taken first.
        let mut pending = Vec::from_iter(results.iter().map(|&result| (result, program.ty(result).len >= len)));
        pending.extend(group.stages().iter().map(|&stage| (stage, true)));
        pending.sort_by_key(|&(_, is_per_element)| is_per_element);
        let mut seen = FxHashSet::default();
        while let Some((value, is_per_element)) = pending.pop() {
            let node = &program.nodes[value];
            if !seen.insert(value) {
                continue;
            }
            if program.stored[value] {
                let is_long = node.ty.len >= len;
                found.needs_windows |= node.ty.bytes() > caps.max_binding_bytes;
                found.narrowest = found.narrowest.min(if is_long { node.ty.dtype.size() } else { 4 });
                if !results.contains(&value) {
                    found.long_inputs += usize::from(is_long);
                    continue;
                }
            }
            match &node.op {
                Op::View(layout) => found.views.extend((node.ty.len == len).then_some(layout)),
                op => found.cost += op.pointwise_cost().filter(|_| is_per_element).unwrap_or(0) as u64,
            }
            pending.extend(node.inputs.iter().map(|&input| (input, is_per_element)));
        }
        found
    }

    /// The consecutive elements that a thread should take, so that it loads and stores up to 16 bytes at once.
    pub fn width(&self) -> usize {
        if self.narrowest < 4 { 8 } else { 4 }
    }
}
