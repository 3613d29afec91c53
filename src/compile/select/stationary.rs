//! A small batch of half vectors times quantized weights, with the vectors in registers.

use super::matmul::reads;
use super::matvec::{most_vectors, takes_integers};
use crate::graph::{DType, Matmul};
use crate::plan::{Caps, Target};
use crate::program::StationaryMethod::{Fragments, Integers};
use crate::program::{Algorithm, Beside, Choice, Contract, Matrices, Read, Schedule, Stationary, StationaryShape};
use crate::quant::Codes;

/// The threads of a workgroup, unless a few more can save cutting the terms into parts. Small workgroups are the
/// easiest to fit into a core's registers.
const THREADS: usize = 128;
/// The workgroup memory for partial sums that each thread of the integer kernel brings.
const THREAD_BYTES: usize = 64;
/// The most rows for one workgroup, which keeps it within every adapter's cap on loops.
const MAX_SHARE: usize = 512;
/// With fewer, matrix units save less than their slower start and the loss of siblings cost.
const MANY_WEIGHTS: usize = 1 << 25;

fn in_integers(caps: &Caps, k: usize) -> Option<Stationary> {
    let (largest_subgroup, units) = (*caps.subgroups.as_ref()?.end(), k.div_ceil(Stationary::UNIT));
    let parts = if units <= Caps::MAX_SUBGROUP_THREADS { 1 } else { units.div_ceil(THREADS) };
    let threads = units.div_ceil(parts).next_multiple_of(largest_subgroup);
    // Each sum of a pass ends in a lane of its own.
    let lanes = caps.lanes().filter(|&lanes| lanes >= Stationary::INTEGER_LINES * Stationary::INTEGER_VECTORS)?;
    Some(Stationary { method: Integers, lanes, threads, parts })
}

fn in_fragments(caps: &Caps, k: usize) -> Option<Stationary> {
    // A lane has a bit of a word in each ballot, and looks after one vector's scaling.
    let (side, lanes) =
        caps.matrix_side.zip(caps.subgroup_size()).filter(|&(side, lanes)| side <= lanes && lanes <= 32)?;
    let slabs = k.div_ceil(Stationary::SLAB_UNITS * Stationary::UNIT);
    let parts = slabs.div_ceil(THREADS / lanes);
    Some(Stationary { method: Fragments { side }, lanes, threads: slabs.div_ceil(parts) * lanes, parts })
}

fn workgroup_bytes(Stationary { method, lanes, threads, .. }: Stationary) -> usize {
    match method {
        Integers => threads * (THREAD_BYTES + 16 * Stationary::INTEGER_VECTORS) + 64,
        Fragments { side } => threads / lanes * side * (16 * Stationary::SLAB_UNITS + 20 + 4 * side) + 64,
    }
}

/// Whether the other kernels would unpack many wide or nonlinear codes more than once, which matrix units never do.
fn is_slow_to_unpack(Matmul { m, n, k, format, .. }: Matmul) -> bool {
    let is_costly = format.is_some_and(|format| format.bits() >= 6 || format.spec().codes != Codes::Whole);
    is_costly && m > Stationary::INTEGER_VECTORS && n * k >= MANY_WEIGHTS
}

/// One of the two kernels, if it is the best for `matmul`.
pub fn choice(target: &Target, matmul: Matmul, vectors: DType) -> Option<Choice> {
    let (Target { caps, profile, overrides, .. }, Matmul { m, n, k, .. }) = (target, matmul);
    let is_plain = !matmul.transposed && !matmul.masked && !matmul.skips_zeros && matmul.routing.is_none();
    if m == 1 || !is_plain || matmul.format.is_none() {
        return None;
    }
    let has_units = m <= profile.stationary_max_vectors && caps.has_units_for(vectors) && overrides.tile.is_none();
    let kernel = match in_fragments(caps, k).filter(|_| has_units) {
        Some(kernel) if is_slow_to_unpack(matmul) => Some(kernel),
        kernel if m > most_vectors(target, matmul, vectors) => kernel,
        _ => in_integers(caps, k).filter(|_| takes_integers(caps, matmul, vectors) && overrides.matvec.is_none()),
    }?;
    let key = [3 + usize::from(kernel.method == Integers), m, k];
    let contract = Contract {
        reads: reads(matmul, Read::Memory, Read::Memory),
        workgroup_bytes: workgroup_bytes(kernel),
        beside: Beside { pair: (kernel.parts == 1).then(|| matmul.weights()), siblings: Some(key) },
        ..Contract::default()
    };
    // A workgroup binds the vectors, all the results and at least 16 rows of weights.
    let is_bound = (4 * (kernel.parts * m * n).max(m.max(16) * k)) as u64 <= caps.max_binding_bytes;
    (is_bound && contract.workgroup_bytes <= caps.workgroup_bytes)
        .then_some(Choice { algorithm: Algorithm::Stationary(kernel), contract })
}

pub fn schedule(Target { caps, profile, .. }: &Target, all: &[Matrices], kernel: Stationary) -> Schedule {
    let Matmul { m, k, .. } = all[0].matmul;
    // The vectors of a band, the rows of one pass, the most rows in all, and the threads that a core has registers for.
    let (vectors, lines, most_lines, core_threads) = match kernel.method {
        Integers => {
            let vectors = Stationary::INTEGER_VECTORS;
            (vectors, Stationary::INTEGER_LINES, THREAD_BYTES * kernel.lanes / (4 * vectors), 4 * THREADS)
        }
        Fragments { side } => {
            let vectors = m.div_ceil(m.div_ceil(side)).next_multiple_of(kernel.lanes / Stationary::SLAB_UNITS);
            let matrices = all.iter().map(|it| it.weights.len()).fold(1, usize::max);
            let is_light = |it: &Matrices| it.bits <= 4 && it.matmul.format.is_some_and(|it| it.spec().block() < 256);
            (vectors, side * matrices, MAX_SHARE, THREADS * if all.iter().all(is_light) { 3 } else { 2 })
        }
    };
    let (bands, most_lines) = (m.div_ceil(vectors), most_lines.min(caps.max_binding_bytes as usize / (2 * k)));
    let most_passes = (most_lines / lines).max(1);

    // Each workgroup has to convert its vectors, so there are as few as fill the GPU a whole number of times.
    let at_once = (profile.cores * (core_threads / kernel.threads) / (bands * kernel.parts)).max(1);
    let shares = |passes: usize| all.iter().map(|it| it.columns().div_ceil(passes * lines)).sum::<usize>();
    let most_shares = shares(most_passes).next_multiple_of(at_once);
    let passes = (1..most_passes).find(|&passes| shares(passes) <= most_shares).unwrap_or(most_passes);
    Schedule::Stationary(StationaryShape { kernel, bands, vectors, share: passes * lines })
}
