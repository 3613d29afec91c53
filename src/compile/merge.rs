//! Lets matvecs of the same vectors, such as the queries, keys and values of attention, share a dispatch.

use super::fuse::Open;
use crate::graph::{Op, Product};
use crate::kernels::{Job, Program, Value};
use crate::plan::Caps;
use rustc_hash::{FxHashMap, FxHashSet};

/// More would make a shader that is slow to compile, for little gain.
const MAX_PRODUCTS: usize = 4;

/// The matvec that `job` is built around, and its vectors.
fn product(program: &Program, job: &Job) -> Option<(Product, Value)> {
    let node = &program.nodes[job.anchors().next()?];
    if let Op::Matvec(product) = node.op { Some((product, node.inputs[0])) } else { None }
}

/// Moves each matvec down to the next one of the same vectors, if nothing needs its results in between.
///
/// `jobs` are last first, and `first_use` says where each value is first needed.
pub fn merge_matvecs(program: &Program, caps: &Caps, jobs: Vec<Open>, first_use: &[Value]) -> Vec<Open> {
    let (mut merged, mut hosts): (Vec<Open>, FxHashMap<_, usize>) = Default::default();
    for open in jobs {
        let plain = product(program, &open.job).filter(|(product, _)| product.routing.is_none());
        let key = plain.map(|(product, vectors)| (vectors, product.m, product.masked, program.regions[open.position]));
        if let Some(host) = key.and_then(|key| hosts.get(&key)).map(|&host| &mut merged[host]) {
            let outputs: usize = host.job.with_companions().chain([&open.job]).map(|job| job.outputs.len()).sum();
            // Each format reads the vectors at a width of its own, and there may be a status buffer.
            let widths: FxHashSet<_> = host
                .job
                .with_companions()
                .chain([&open.job])
                .map(|job| product(program, job).map(|it| it.0.format))
                .collect();
            let bindings = host.reads.union(&open.reads).count() + outputs + widths.len();
            let can_wait = open.job.outputs.iter().all(|&output| first_use[output] > host.position);
            if can_wait && bindings <= caps.max_bindings && host.job.companions.len() + 1 < MAX_PRODUCTS {
                host.reads.extend(open.reads);
                host.job.companions.push(open.job);
                continue;
            }
        }
        hosts.extend(key.map(|key| (key, merged.len())));
        merged.push(open);
    }
    merged
}
