//! A few half vectors times narrow codes, in integers. The vectors wait in workgroup memory.

use super::matmul::reads;
use super::matvec::{bound_rows, most_vectors, partner_gap, takes_integers};
use crate::graph::{DType, Matmul};
use crate::plan::Target;
use crate::program::{Algorithm, Beside, Choice, Contract, FewShape, FewVectors, Matrices, Read, Schedule};

/// The most vectors of a workgroup. A thread has registers for the sums of no more.
const MAX_VECTORS: usize = 4;
/// A subgroup that has more rows than this goes through its main loop so often that the length of that does not matter.
const MANY_LINES: usize = 32;

/// The kernel, if it is the best for `matmul`.
pub fn choice(target: &Target, matmul: Matmul, vectors: DType) -> Option<Choice> {
    let (Target { caps, profile, overrides, .. }, Matmul { m, n, k, .. }) = (target, matmul);
    let is_few = (2..=most_vectors(target, matmul, vectors)).contains(&m);
    if !is_few || !matmul.is_plain() || !takes_integers(caps, matmul, vectors) || overrides.matvec.is_some() {
        return None;
    }
    // The vectors take most of a core's workgroup memory, so one workgroup has to bring all its threads.
    let (threads, lanes) = caps.threads_in_clusters(profile.staged_subgroups).zip(caps.lanes())?;
    let threads = if 2 * threads <= caps.max_threads { 2 * threads } else { threads };
    let bands = m.div_ceil(MAX_VECTORS);
    let mut kernels = (1..=k / 32).map(|parts| FewVectors { lanes, threads, parts, bands, vectors: m.div_ceil(bands) });
    let kernel = kernels.find(|kernel| kernel.workgroup_bytes(matmul) <= caps.workgroup_bytes)?;
    let is_whole = kernel.parts == 1;
    let contract = Contract {
        reads: reads(matmul, Read::Memory, Read::Memory),
        workgroup_bytes: kernel.workgroup_bytes(matmul),
        beside: Beside { pair: is_whole.then(|| matmul.weights()), siblings: Some([3 + kernel.parts, m, k]) },
        // A workgroup binds whole runs of partners.
        most_partner_gap: if is_whole { bound_rows(caps, k) / 2 } else { 0 },
        ..Contract::default()
    };
    // It also binds the vectors and all the results.
    let is_bound = (4 * kernel.parts * m * n) as u64 <= caps.max_binding_bytes && m.max(16) <= bound_rows(caps, k);
    is_bound.then_some(Choice { algorithm: Algorithm::FewMatvec(kernel), contract })
}

pub fn schedule(Target { caps, profile, .. }: &Target, all: &[Matrices], kernel: FewVectors) -> Schedule {
    let FewVectors { lanes, parts, bands, .. } = kernel;
    // Each workgroup has to stage its vectors, so there are as few as fill the GPU a whole number of times.
    let at_once = (profile.cores / (bands * parts)).max(1);
    let all_lines: usize = all.iter().map(Matrices::columns).sum();
    // A line is one row of one matrix. The more a subgroup takes at a time, the less often it reads the vectors.
    // With all the vectors it takes fewer runs at a time, or the kernels of a layer would not fit the GPU's cache of code.
    let own_lines = all_lines.div_ceil(kernel.subgroups() * at_once);
    let in_flight = if kernel.vectors < MAX_VECTORS || own_lines > MANY_LINES { 4 } else { 2 };
    let lines = if own_lines > 2 { in_flight } else { 2 };
    let iterations = all.iter().map(|it| lines * kernel.line_iterations(it.matmul)).fold(1, usize::max);
    let most_passes = ((caps.max_iterations as usize / 2 / iterations).max(1) * kernel.subgroups())
        .min(bound_rows(caps, all[0].matmul.k) / lines)
        .min(all_lines.div_ceil(lines));
    let shares = |passes: usize| all.iter().map(|it| it.columns().div_ceil(passes * lines)).sum::<usize>();
    let most_shares = shares(most_passes).next_multiple_of(at_once);
    let passes = (1..most_passes).find(|&passes| shares(passes) <= most_shares).unwrap_or(most_passes);
    let segment = |matrices: &Matrices| {
        let (rows, steps) = (lines / matrices.weights.len(), kernel.part_runs(matrices.matmul).div_ceil(lanes));
        let unroll = steps.div_ceil(steps.div_ceil(in_flight / lines));
        FewShape { share: passes * rows, rows, unroll, partner_gap: partner_gap(matrices, all) }
    };
    Schedule::FewMatvec(all.iter().map(segment).collect())
}
