//! A small batch of half vectors times quantized weights, on matrix units and with the vectors in registers.

use super::matmul::reads;
use super::matvec::{most_vectors, passes_that_fill, takes_integers};
use crate::graph::{DType, Matmul};
use crate::plan::{Caps, Target};
use crate::program::{Algorithm, Beside, Choice, Contract, Matrices, Read, Schedule, Stationary, StationaryShape};

/// The threads of a workgroup. Small ones are the easiest to fit into a core's registers.
const THREADS: usize = 128;
/// The most rows for one workgroup, which keeps it within every adapter's cap on loops.
const MAX_SHARE: usize = 512;
/// With fewer, matrix units save less than their slower start and the loss of siblings cost.
const MANY_WEIGHTS: usize = 1 << 25;

fn kernel(caps: &Caps, k: usize) -> Option<Stationary> {
    // A lane has a bit of a word in each ballot, and looks after one vector's scaling.
    let (fragment, lanes) =
        caps.matrix_side.zip(caps.subgroup_size()).filter(|&(side, lanes)| side <= lanes && lanes <= 32)?;
    let slabs = k.div_ceil(Stationary::SLAB_UNITS * Stationary::UNIT);
    let parts = slabs.div_ceil(THREADS / lanes);
    Some(Stationary { fragment, lanes, threads: slabs.div_ceil(parts) * lanes, parts })
}

fn workgroup_bytes(Stationary { fragment, lanes, threads, .. }: Stationary) -> usize {
    threads / lanes * fragment * (16 * Stationary::SLAB_UNITS + 20 + 4 * fragment) + 64
}

/// The kernel, if it is the best for `matmul`.
pub fn choice(target: &Target, matmul: Matmul, vectors: DType) -> Option<Choice> {
    let (Target { caps, profile, overrides, .. }, Matmul { m, n, k, .. }) = (target, matmul);
    let has_units = m <= profile.stationary_max_vectors && caps.has_units_for(vectors) && overrides.tile.is_none();
    // Without integers, the plain kernel would decode many codes to f32 for each two vectors.
    let is_slow_otherwise = m > 2 && n * k >= MANY_WEIGHTS && !takes_integers(caps, matmul, vectors);
    let is_best = m > most_vectors(target, matmul, vectors) || is_slow_otherwise;
    let kernel = kernel(caps, k).filter(|_| matmul.is_plain() && matmul.format.is_some() && has_units && is_best)?;
    let contract = Contract {
        reads: reads(matmul, Read::Memory, Read::Memory),
        workgroup_bytes: workgroup_bytes(kernel),
        beside: Beside { pair: (kernel.parts == 1).then(|| matmul.weights()), siblings: Some([3, m, k]) },
        ..Contract::default()
    };
    // A workgroup binds the vectors, all the results and at least 16 rows of weights.
    let is_bound = (4 * (kernel.parts * m * n).max(m.max(16) * k)) as u64 <= caps.max_binding_bytes;
    (is_bound && contract.workgroup_bytes <= caps.workgroup_bytes)
        .then_some(Choice { algorithm: Algorithm::Stationary(kernel), contract })
}

pub fn schedule(Target { caps, profile, .. }: &Target, all: &[Matrices], kernel: Stationary) -> Schedule {
    let Matmul { m, k, .. } = all[0].matmul;
    let vectors = m.div_ceil(m.div_ceil(kernel.fragment)).next_multiple_of(kernel.lanes / Stationary::SLAB_UNITS);
    // The rows of one pass, of both matrices of a pair, and the threads that a core has registers for.
    let lines = kernel.fragment * all.iter().map(|it| it.weights.len()).fold(1, usize::max);
    let is_light = |it: &Matrices| it.bits <= 4 && it.matmul.format.is_some_and(|it| it.spec().block() < 256);
    let core_threads = THREADS * if all.iter().all(is_light) { 3 } else { 2 };
    let (bands, most_lines) = (m.div_ceil(vectors), MAX_SHARE.min(caps.max_binding_bytes as usize / (2 * k)));
    let most_passes = (most_lines / lines).max(1);

    let at_once = (profile.cores * (core_threads / kernel.threads) / (bands * kernel.parts)).max(1);
    let passes = passes_that_fill(all, lines, most_passes, at_once);
    Schedule::Stationary(StationaryShape { kernel, bands, vectors, share: passes * lines })
}
