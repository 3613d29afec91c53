//! A few half vectors times narrow codes, in integers. The vectors wait in workgroup memory.

use super::matmul::reads;
use super::matvec::{bound_rows, most_vectors, partner_gap, passes_that_fill, takes_integers, threads_and_lanes};
use crate::graph::{DType, Matmul};
use crate::plan::Target;
use crate::program::{Algorithm, Beside, Choice, Contract, FewShape, FewVectors, Matrices, Read, Schedule, run_values};

/// The most vectors of a workgroup. A thread has registers for the sums of no more.
const MAX_VECTORS: usize = 4;
/// The runs of weights that a thread has in flight. With the most vectors, that makes so long a main loop that the
/// kernels of a model's layer do not fit the GPU's cache of code. It then pays only if a subgroup has many lines.
const IN_FLIGHT: usize = 4;
const MANY_LINES: usize = 32;

/// The kernel, if it is the best for `matmul`.
pub fn choice(target: &Target, matmul: Matmul, vectors: DType) -> Option<Choice> {
    let (caps, Matmul { m, n, k, format, .. }) = (&target.caps, matmul);
    let is_few = (2..=most_vectors(target, matmul, vectors)).contains(&m);
    if !is_few || !matmul.is_plain() || !takes_integers(caps, matmul, vectors) {
        return None;
    }
    // The vectors take most of a core's workgroup memory. Each has a subgroup that tests it for outliers.
    let (threads, lanes) = threads_and_lanes(target, true).filter(|(threads, lanes)| threads / lanes >= MAX_VECTORS)?;
    let bands = m.div_ceil(MAX_VECTORS);
    let in_parts = |parts: usize| FewVectors { lanes, threads, parts, bands, vectors: m.div_ceil(bands) };
    let mut kernels = (1..=k / run_values(format)).map(in_parts);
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
    let at_once = (profile.cores / (bands * parts)).max(1);
    // A line is one row of one matrix. The more a subgroup takes at a time, the less often it reads the vectors.
    let all_lines: usize = all.iter().map(Matrices::columns).sum();
    let own_lines = all_lines.div_ceil(kernel.subgroups() * at_once);
    let is_kept_short = kernel.vectors == MAX_VECTORS && own_lines <= MANY_LINES;
    let in_flight = if is_kept_short { IN_FLIGHT / 2 } else { IN_FLIGHT };
    let lines = own_lines.next_power_of_two().clamp(2, in_flight);
    let iterations = all.iter().map(|it| lines * kernel.line_iterations(it.matmul)).fold(1, usize::max);
    let most_passes = ((caps.max_iterations as usize / 2 / iterations).max(1) * kernel.subgroups())
        .min(bound_rows(caps, all[0].matmul.k) / lines)
        .min(all_lines.div_ceil(lines));
    let passes = passes_that_fill(all, lines, most_passes, at_once);
    let segment = |matrices: &Matrices| {
        let (rows, steps) = (lines / matrices.weights.len(), kernel.part_runs(matrices.matmul).div_ceil(lanes));
        let unroll = steps.div_ceil(steps.div_ceil(in_flight / lines));
        FewShape { share: passes * rows, rows, unroll, partner_gap: partner_gap(matrices, all) }
    };
    Schedule::FewMatvec(all.iter().map(segment).collect())
}
