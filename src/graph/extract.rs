//! Copies part of the arena out as a function: for an evaluation, or at the end of a trace.

use super::arena::Entry;
use super::offsets::detach_offsets;
use super::{Arena, Escaped, Function, Id, Node, Op, Trace};
use rustc_hash::FxHashSet;

/// All the unevaluated work behind some nodes.
pub struct Snapshot<P> {
    pub function: Function,
    /// The node behind each of the function's nodes.
    pub ids: Vec<Id>,
    /// For each parameter, its value and whether anything will need it after this work.
    pub inputs: Vec<(P, bool)>,
    /// The further inputs that the shifts of its views name.
    pub offsets: Vec<u32>,
}

/// Nodes in the order in which they were made, after the outside nodes that they use. Each entry knows its `place`.
struct Cut {
    ids: Vec<Id>,
    params: usize,
    nodes: Vec<Node>,
}

impl<P> Arena<P> {
    /// Adds `id` to `ids` unless it is there, and says whether it did. This is faster than a hash set.
    fn list(&mut self, ids: &mut Vec<Id>, id: Id) -> bool {
        let place = &mut self.entries[id].place;
        let is_new = ids.get(*place) != Some(&id);
        if is_new {
            *place = ids.len();
            ids.push(id);
        }
        is_new
    }

    fn cut(&mut self, params: &[Id], roots: &[Id], inside: impl Fn(&Entry<P>) -> bool) -> Cut {
        let (mut ids, mut pending) = (Vec::new(), roots.to_vec());
        params.iter().for_each(|&id| _ = self.list(&mut ids, id));
        while let Some(id) = pending.pop() {
            if self.entries.get(id).is_some_and(&inside) && self.list(&mut ids, id) {
                // An operation runs once, so it makes all of its outputs that are still alive.
                let entry = &self.entries[id];
                pending.extend(entry.node.inputs.iter().chain(&entry.parts));
            }
        }
        let mut inner = ids.split_off(params.len());
        inner.sort_by_cached_key(|&id| self.entries[id].order);

        let used = inner.iter().flat_map(|&id| &self.entries[id].node.inputs).chain(roots);
        pending.extend(used.filter(|&&id| !inside(&self.entries[id])));
        ids.reserve(pending.len() + inner.len());
        pending.into_iter().for_each(|id| _ = self.list(&mut ids, id));
        let params = ids.len();
        inner.into_iter().for_each(|id| _ = self.list(&mut ids, id));

        let nodes = ids.iter().enumerate().map(|(index, &id)| {
            let Node { op, inputs, ty } = &self.entries[id].node;
            if index < params {
                return Node::input(*ty);
            }
            Node { op: op.clone(), inputs: inputs.iter().map(|&input| self.entries[input].place).collect(), ty: *ty }
        });
        Cut { nodes: nodes.collect(), ids, params }
    }

    /// The function from a trace's `params` to `results`, and its further parameters: the nodes that it captures,
    /// each with a new handle. Other work that does not depend on `params` is a capture, so loops compute it once.
    /// But a function that `may_not_run` keeps all the work that it has added.
    pub fn function(
        &mut self,
        trace: Trace,
        params: &[Id],
        results: &[Id],
        may_not_run: bool,
    ) -> Result<(Function, Vec<Id>), Escaped> {
        // Constants that the function made itself stay inside it, where equal ones are merged and need no buffer.
        // So do its broadcasts of numbers: each call handles every capture, and only the numbers can be merged.
        let is_broadcast = |op: &Op| matches!(op, Op::View(layout) if layout.axes.iter().all(|axis| axis.1 == 0));
        let kept = if may_not_run { self.work_since(trace, results) } else { FxHashSet::default() };
        let is_own = |entry: &Entry<P>| {
            let is_trivial = entry.is_constant || entry.trace.is_none() && is_broadcast(&entry.node.op);
            is_trivial && entry.order > trace.0 && entry.data.is_none() || kept.contains(&entry.order)
        };
        let cut = self.cut(params, results, |entry| entry.trace == Some(trace) || is_own(entry));
        let captures = cut.ids[params.len()..cut.params].to_vec();
        if captures.iter().any(|&id| self.entries[id].trace > Some(trace)) {
            return Err(Escaped);
        }
        for &id in &captures {
            self.entries[id].handles += 1;
        }
        let results = results.iter().map(|&result| self.entries[result].place).collect();
        Ok((Function::new(cut.params, cut.nodes, results), captures))
    }

    /// The order of each node behind `roots` that was added since `trace` began, but for views of earlier ones.
    fn work_since(&mut self, trace: Trace, roots: &[Id]) -> FxHashSet<u64> {
        let cut = self.cut(&[], roots, |entry| entry.order > trace.0 && entry.node.op != Op::Input);
        let mut is_work = vec![false; cut.params];
        for node in &cut.nodes[cut.params..] {
            is_work.push(!matches!(node.op, Op::View(_)) || is_work[node.inputs[0]]);
        }
        cut.ids.iter().zip(is_work).filter(|node| node.1).map(|(&id, _)| self.entries[id].order).collect()
    }

    /// The work behind `roots`, which must not be traced.
    ///
    /// Its results are the roots and every other node on the way that outlives it, so that nothing is computed
    /// twice. `worth_keeping` says the same of parameters, such as data that has yet to be uploaded.
    ///
    /// The offsets of slices are not part of the function, unless a value has more than `max_binding_bytes`.
    pub fn snapshot(&mut self, roots: &[Id], worth_keeping: impl Fn(&P) -> bool, max_binding_bytes: u64) -> Snapshot<P>
    where
        P: Clone,
    {
        let Cut { ids, params, mut nodes } = self.cut(&[], roots, |entry| entry.data.is_none());
        let mut outside: Vec<u32> = ids.iter().map(|&id| self.entries[id].handles + self.entries[id].uses).collect();
        let mut is_result = vec![false; nodes.len()];
        for &root in roots {
            is_result[self.entries[root].place] = true;
        }
        for (index, node) in nodes.iter().enumerate().rev() {
            if outside[index] > 0 && !node.op.is_free() && !node.op.has_parts() {
                is_result[index] |= self.data(ids[index]).is_none_or(&worth_keeping);
            }
            // A view that stays lazy goes on using its input.
            if outside[index] == 0 || is_result[index] {
                node.inputs.iter().for_each(|&input| outside[input] -= 1);
            }
        }
        let results = (0..nodes.len()).filter(|&index| is_result[index]).collect();
        debug_assert!(nodes[params..].iter().all(|node| node.op != Op::Input), "tracers have no value");
        let data = ids[..params].iter().map(|&id| self.data(id).cloned().expect("the cut ends at values"));
        let inputs = data.zip(outside).map(|(data, outside)| (data, outside > 0)).collect();
        let offsets = detach_offsets(&mut nodes, params, max_binding_bytes);
        Snapshot { function: Function::new(params, nodes, results), ids, inputs, offsets }
    }
}
