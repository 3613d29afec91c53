//! Lets products of the same few vectors, such as the queries, keys and values of attention, share a dispatch.

use super::fuse::Open;
use crate::graph::{Op, Product};
use crate::kernels::{Job, Program, Value, vecmat};
use crate::plan::Caps;
use rustc_hash::{FxHashMap, FxHashSet};

/// More would make a shader that is slow to compile, for little gain.
const MAX_PRODUCTS: usize = 4;

/// The product that `job` is built around, and its vectors, if it can share a dispatch.
fn product(program: &Program, job: &Job) -> Option<(Product, Value)> {
    let node = &program.nodes[job.anchors().next()?];
    match node.op {
        Op::Matvec(product) if product.routing.is_none() => Some((product, node.inputs[0])),
        Op::Vecmat(product) if vecmat::can_share(job, product) => Some((product, node.inputs[0])),
        _ => None,
    }
}

/// Moves each product down to the next one of the same vectors, if nothing needs its results in between.
///
/// `jobs` are last first, and `first_use` says where each value is first needed.
pub fn merge_products(program: &Program, caps: &Caps, jobs: Vec<Open>, first_use: &[Value]) -> Vec<Open> {
    let (mut merged, mut hosts): (Vec<Open>, FxHashMap<_, usize>) = Default::default();
    for open in jobs {
        let key = product(program, &open.job).map(|(Product { m, masked, turned, .. }, vectors)| {
            (turned, vectors, m, masked, program.regions[open.position])
        });
        if let Some(host) = key.and_then(|key| hosts.get(&key)).map(|&host| &mut merged[host]) {
            let outputs: usize = host.job.with_companions().chain([&open.job]).map(|job| job.outputs.len()).sum();
            // Each format reads the vectors at a width of its own, and there may be a status buffer and a scratch one.
            let scratch = usize::from(key.is_some_and(|(turned, ..)| turned));
            let widths: FxHashSet<_> = host
                .job
                .with_companions()
                .chain([&open.job])
                .map(|job| product(program, job).map(|it| it.0.format))
                .collect();
            let bindings = host.reads.union(&open.reads).count() + outputs + widths.len() + scratch;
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
