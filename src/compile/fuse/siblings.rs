//! Lets products of the same few vectors, such as the queries, keys and values of attention, share a dispatch.

use super::FusionGroup;
use crate::plan::Target;
use crate::program::{Program, Value};
use rustc_hash::FxHashMap;

/// More would make a shader that is slow to compile, for little gain.
const MAX_SEGMENTS: usize = 4;

/// Joins each group to the next one that its contract lets it sit beside. They run where the later one was, if nothing
/// needs the earlier one's results in between, or else where the earlier one was, if the later one's inputs are ready.
///
/// `groups` are last first, and `first_use` says where each value is first needed.
pub fn merge(
    program: &Program,
    target: &Target,
    groups: Vec<FusionGroup>,
    first_use: &mut [Value],
) -> Vec<FusionGroup> {
    let made = groups.iter().flat_map(|it| it.group.results().map(|value| (value, it.position)));
    let mut made_at = FxHashMap::from_iter(made);
    let (mut merged, mut latest): (Vec<Option<FusionGroup>>, FxHashMap<_, usize>) = Default::default();
    for mut earlier in groups {
        let anchor = earlier.group.anchors().next().map(|anchor| &program.nodes[anchor]);
        let contract = anchor.and_then(|node| Some(&node.choice.as_ref()?.contract));
        let key = anchor
            .zip(contract)
            .and_then(|(node, contract)| Some((contract.beside.siblings?, node.inputs[0], node.region)));
        // One more, in case there is a status buffer.
        let own_bindings = contract.map_or(0, |contract| contract.extra_bindings) + 1;
        let fits = |later: &FusionGroup| {
            let bindings =
                later.reads.union(&earlier.reads).count() + later.outputs().count() + earlier.outputs().count();
            bindings + own_bindings <= target.caps.max_bindings && later.group.siblings.len() + 1 < MAX_SEGMENTS
        };
        let place = key.and_then(|key| latest.get(&key)).map(|&place| &mut merged[place]);
        if let Some(place) = place.filter(|place| place.as_ref().is_some_and(fits)) {
            let can_wait =
                |later: &&mut FusionGroup| earlier.outputs().all(|output| first_use[output] > later.position);
            if let Some(later) = place.as_mut().filter(can_wait) {
                made_at.extend(earlier.outputs().map(|output| (output, later.position)));
                join(later, earlier);
                continue;
            }
            if let Some(later) = place.take_if(|later| can_run_at(program, later, earlier.position, &made_at)) {
                for read in later.needs(program) {
                    first_use[read] = first_use[read].min(earlier.position);
                }
                join(&mut earlier, later);
            }
        }
        latest.extend(key.map(|key| (key, merged.len())));
        merged.push(Some(earlier));
    }
    merged.into_iter().flatten().collect()
}

/// Whether all that `later` needs is there before `position`, and nothing else needs what it overwrites.
fn can_run_at(program: &Program, later: &FusionGroup, position: Value, made_at: &FxHashMap<Value, Value>) -> bool {
    let is_ready = |value: Value| made_at.get(&value).copied().unwrap_or(value) < position || !program.stored[value];
    later.needs(program).all(is_ready) && later.targets(program).all(|target| program.uses[target] == 1)
}

fn join(host: &mut FusionGroup, mut guest: FusionGroup) {
    host.reads.extend(guest.reads);
    host.group.siblings.append(&mut guest.group.siblings);
    host.group.siblings.push(guest.group);
}
