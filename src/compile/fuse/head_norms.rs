//! Lets the attention of one token work out the norms of its queries and of its new keys, which saves a dispatch.

use super::prologue::{is_near_enough, is_norm};
use super::{Fuser, FusionGroup};
use crate::graph::{Attention, Layout, Op, Rows};
use crate::program::{Before, Value};
use rustc_hash::FxHashSet;

/// A thread does the work of only one feature, but the whole kernel waits for it.
const MAX_COST: usize = 256;

impl Fuser<'_> {
    /// Which of the groups `before` the group `attend`, nearest first, it can do itself: the one that makes its
    /// queries, and perhaps then one that writes a new key for each head.
    pub(super) fn head_norms(&self, before: &[&FusionGroup], attend: &FusionGroup) -> Option<Vec<usize>> {
        let program = &*self.program;
        let anchor = attend.group.anchors().next()?;
        let (&Op::Attention(attention), Before::HeadNorms) =
            (&program.nodes[anchor].op, program.contract(anchor)?.before)
        else {
            return None;
        };
        let inputs = attention.inputs(&program.nodes[anchor].inputs);
        let norm_that_makes = |value: Value, heads: usize| {
            let place = before.iter().position(|norm| norm.group.results().eq([value]))?;
            let norm = before[place];
            let fits = is_norm(program, self.target, norm, Rows::new(heads, attention.dim, 1))
                && norm.group.stages().len() == 1
                && norm.cost <= MAX_COST;
            (fits && is_near_enough(program, before, place)).then_some(place)
        };
        let is_plain =
            !matches!(program.nodes[*inputs.queries].op, Op::Update(_)) && program.uses[*inputs.queries] == 1;
        let of_queries = norm_that_makes(*inputs.queries, attention.heads).filter(|_| is_plain)?;
        // The new keys are not in memory until the dispatch has ended, so it may read them only as keys.
        let reads = self.uses[*inputs.keys].iter().filter(|used| used.position == attend.position).count();
        let are_only_keys = reads == 1 && program.base(*inputs.values) != *inputs.keys;
        let of_keys = norm_that_makes(*inputs.keys, attention.kv_heads)
            .filter(|_| are_only_keys && writes_one_key(&program.nodes[*inputs.keys].op, attention));

        let places = Vec::from_iter([of_queries].into_iter().chain(of_keys));
        let all = || places.iter().map(|&place| before[place]).chain([attend]);
        let arrays = FxHashSet::from_iter(all().flat_map(|it| it.reads.iter().copied().chain(it.outputs())));
        // An array that one dispatch both updates and reads would have to be copied first.
        let mut targets = all().flat_map(|it| it.targets(program));
        let would_copy = targets.any(|target| arrays.iter().any(|&array| program.base(array) == target));
        // There may be a status buffer, and an array that is read at two widths.
        (!would_copy && arrays.len() + 2 <= self.target.caps.max_bindings).then_some(places)
    }
}

/// Whether `op` overwrites the same one of the stored keys of each head of `attention`.
fn writes_one_key(op: &Op, attention @ Attention { kv_heads, dim, .. }: Attention) -> bool {
    let first_keys = Layout::strided(&[(kv_heads, attention.stored_keys() * dim), (dim, 1)]);
    matches!(op, Op::Update(place) if place.base.collapsed() == first_keys.collapsed()
        && place.stride == dim
        && place.limit <= attention.stored_keys()
        && !place.varies.contains(&true))
}
