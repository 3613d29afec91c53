//! Lets products of the same few vectors, such as the queries, keys and values of attention, share a dispatch.

use super::FusionGroup;
use crate::plan::Target;
use crate::program::{Program, Value};
use rustc_hash::FxHashMap;

/// More would make a shader that is slow to compile, for little gain.
const MAX_SEGMENTS: usize = 4;

/// Moves each group down to the next one that its contract lets it sit beside, if nothing needs its results in between.
///
/// `groups` are last first, and `first_use` says where each value is first needed.
pub fn merge(program: &Program, target: &Target, groups: Vec<FusionGroup>, first_use: &[Value]) -> Vec<FusionGroup> {
    let (mut merged, mut hosts): (Vec<FusionGroup>, FxHashMap<_, usize>) = Default::default();
    for guest in groups {
        let anchor = guest.group.anchors().next().map(|anchor| &program.nodes[anchor]);
        let contract = anchor.and_then(|node| Some(&node.choice.as_ref()?.contract));
        let key = anchor
            .zip(contract)
            .and_then(|(node, contract)| Some((contract.beside.siblings?, node.inputs[0], node.region)));
        if let Some(host) = key.and_then(|key| hosts.get(&key)).map(|&host| &mut merged[host]) {
            let outputs: usize =
                host.group.with_siblings().chain([&guest.group]).map(|group| group.outputs.len()).sum();
            // One more, in case there is a status buffer.
            let own = contract.map_or(0, |contract| contract.extra_bindings) + 1;
            let bindings = host.reads.union(&guest.reads).count() + outputs + own;
            let can_wait = guest.group.outputs.iter().all(|&output| first_use[output] > host.position);
            if can_wait && bindings <= target.caps.max_bindings && host.group.siblings.len() + 1 < MAX_SEGMENTS {
                host.reads.extend(guest.reads);
                host.group.siblings.push(guest.group);
                continue;
            }
        }
        hosts.extend(key.map(|key| (key, merged.len())));
        merged.push(guest);
    }
    merged
}
