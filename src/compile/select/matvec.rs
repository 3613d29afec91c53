//! A few vectors times the rows of matrices. There are three kernels, which differ in where the vectors wait:
//!
//! - The plain one keeps a chunk of each vector in registers. It works on any adapter.
//! - The staged one puts one whole vector in workgroup memory. It can make it first, and can turn it into integers.
//! - The batch one is for experts. It puts eight vectors there as integers, a slab at a time.

use super::matmul::reads;
use crate::graph::{DType, Grouping, Matmul};
use crate::plan::{Caps, MatvecShape, Target};
use crate::program::{
    Algorithm, BatchShape, Before, Beside, Choice, Contract, Matrices, Program, Read, Schedule, StagedShape,
    can_sum_apart, chunk_values, run_chunks, run_values,
};

/// The most that the plain kernel takes, for the partial sums of its threads or subgroups.
const PLAIN_BYTES: usize = 8 << 10;
/// The most rows for one subgroup of the staged kernel: each has a bit of a word.
const MAX_SHARE: usize = 32;
/// The workgroup memory that each chunk of a slab of the batch kernel takes, at most.
const SLAB_CHUNK_BYTES: usize = 640;

/// The most vectors for which these kernels beat the tiled product.
pub fn most_vectors(Target { caps, profile, .. }: &Target, matmul: Matmul, vectors: DType) -> usize {
    let has_units = caps.has_units_for(vectors) && !matmul.transposed;
    if has_units { profile.matvec_max_half_vectors } else { profile.matvec_max_vectors }
}

/// Whether the codes of `matmul` can meet its `vectors` in integers, as `shaders/staging.wgsl` describes.
pub fn takes_integers(caps: &Caps, matmul: Matmul, vectors: DType) -> bool {
    let is_narrow = matmul.format.is_some_and(|format| format.bits() < 8);
    caps.byte_dots && matches!(vectors, DType::F16 | DType::BF16) && can_sum_apart(matmul) && is_narrow
}

/// The workgroups of the staged kernel that a core has room for, if their vector takes so many bytes.
fn room(caps: &Caps, vector_bytes: usize) -> usize {
    (caps.workgroup_bytes * 5 / 6 / vector_bytes).max(1)
}

/// The rows of `k` weights that one binding holds in any format. A workgroup's rows cannot be split among dispatches.
pub fn bound_rows(caps: &Caps, k: usize) -> usize {
    caps.max_binding_bytes as usize / (4 * k)
}

/// The threads in a workgroup of the staged kernel for vectors of `k`, and those in a subgroup.
fn staged_threads(target: &Target, k: usize) -> Option<(usize, usize)> {
    threads_and_lanes(target, room(&target.caps, 2 * k) == 1)
}

/// The same for any workgroup that stages vectors, given whether it `is_alone` on its core.
pub fn threads_and_lanes(Target { caps, profile, overrides, .. }: &Target, is_alone: bool) -> Option<(usize, usize)> {
    let (threads, lanes) = caps.threads_in_clusters(profile.staged_subgroups).zip(caps.lanes())?;
    // One that has a core to itself needs more threads to hide the wait for its loads.
    let is_doubled = is_alone && 2 * threads <= caps.max_threads;
    overrides.matvec.is_none().then_some((threads << usize::from(is_doubled), lanes))
}

/// The workgroup memory of the staged kernel with any siblings of the same kind, if it can do `matmul`.
fn staged_bytes(target @ Target { caps, .. }: &Target, matmul: Matmul, integers: bool) -> Option<usize> {
    let Matmul { m, k, format, masked, routing, .. } = matmul;
    let (threads, lanes) = staged_threads(target, k).filter(|_| m == 1 || routing.is_some())?;
    let (subgroups, run_values) = (threads / lanes, run_values(format));
    let shape =
        StagedShape { run_values, runs: k / run_values, integers, share: 1, rows: 1, unroll: 1, partner_gap: None };
    // A sibling in integers may have twice as many chunks, though it takes less in all.
    let chunks = (shape.runs * run_chunks(format)).max(if integers { 0 } else { k / 16 });
    let words = 2 * chunks + 2 * subgroups + if masked { subgroups * (1 + MAX_SHARE) } else { 0 };
    let bytes = 16 * shape.staged_words() + 4 * words + 64;
    (bytes <= caps.workgroup_bytes && subgroups <= bound_rows(caps, k)).then_some(bytes)
}

/// The plain kernel or the staged one. Which it is depends on what is fused with it.
pub fn choice(target: &Target, matmul @ Matmul { m, k, masked, routing, .. }: Matmul, vectors: DType) -> Choice {
    let integers = takes_integers(&target.caps, matmul, vectors);
    let staged = staged_bytes(target, matmul, integers);
    // A workgroup binds whole runs of partners, and each of its subgroups needs two rows.
    let bound_pairs = bound_rows(&target.caps, k) / 2;
    let has_pairs = staged_threads(target, k).is_some_and(|(threads, lanes)| threads / lanes <= bound_pairs);
    let takes_partners = staged.is_some() && has_pairs && !masked && routing.is_none();
    let contract = Contract {
        reads: reads(matmul, Read::Memory, Read::Elements { times: 1 }),
        workgroup_bytes: staged.unwrap_or(0).max(PLAIN_BYTES),
        before: staged.map_or(Before::Nothing, |_| Before::Norm { len: k }),
        beside: Beside {
            pair: Some(matmul.weights()),
            siblings: routing.is_none().then_some([0, m, usize::from(masked) + 2 * usize::from(staged.is_some())]),
        },
        most_partner_gap: if takes_partners { bound_pairs } else { 0 },
        ..Contract::default()
    };
    Choice { algorithm: Algorithm::Matvec { integers }, contract }
}

pub fn schedule(program: &Program, target: &Target, all: &[Matrices]) -> Schedule {
    let choices = all.iter().flat_map(|it| it.group.anchors().next()).flat_map(|anchor| &program.nodes[anchor].choice);
    let can_stage = choices.clone().all(|choice| choice.contract.before != Before::Nothing);
    let integers = Vec::from_iter(choices.map(|choice| choice.algorithm == Algorithm::Matvec { integers: true }));
    // In floats and with nothing more to do, staging gains nothing.
    let does_more = !all[0].group.prologues.is_empty() || all.iter().any(|it| it.group.partners.is_some());
    match staged_threads(target, all[0].matmul.k).filter(|_| can_stage && (does_more || integers.contains(&true))) {
        Some((threads, lanes)) => staged(target, all, &integers, threads, lanes),
        None => plain(target, all),
    }
}

fn plain(Target { caps, profile, overrides, .. }: &Target, all: &[Matrices]) -> Schedule {
    let Matmul { m, k, masked, routing, .. } = all[0].matmul;
    let vectors = if routing.is_some() { 1 } else { m.div_ceil(m.div_ceil(4)) };
    let segment = |Matrices { matmul, weights, bits, .. }: &Matrices| {
        let wanted = overrides.matvec.unwrap_or(match bits {
            ..=8 if matmul.n * m * weights.len() * k < 8 << 20 => {
                MatvecShape { chunk: if k < 2048 { 8 } else { profile.matvec_small.chunk }, ..profile.matvec_small }
            }
            ..=8 => profile.matvec_quantized,
            _ if m == 1 && !masked && k >= 16 * profile.matvec_dense_wide.threads => profile.matvec_dense_wide,
            _ => profile.matvec_dense,
        });
        // Without subgroups, every thread's sums pass through workgroup memory.
        let (chunk, most_threads) =
            (chunk_values(matmul.format, wanted.chunk), if caps.subgroups.is_some() { 256 } else { 64 });
        MatvecShape {
            threads: wanted.threads.min((k / chunk).next_power_of_two()).clamp(32, most_threads),
            rows: wanted.rows.min(16 / vectors).div_ceil(weights.len()),
            unroll: (wanted.unroll * wanted.chunk).div_ceil(chunk * vectors),
            chunk,
        }
    };
    let segments = Vec::from_iter(all.iter().map(segment));
    Schedule::Matvec { threads: segments.iter().map(|shape| shape.threads).fold(32, usize::max), vectors, segments }
}

/// How far apart the rows of `matrices` are that neighbouring lanes take. A product without partners takes its rows in
/// the order of another among `all` if it can, so as to share the code.
pub fn partner_gap(matrices: &Matrices, all: &[Matrices]) -> Option<usize> {
    let mut gaps = [matrices].into_iter().chain(all).flat_map(|it| &it.group.partners).map(|it| it.gap);
    gaps.find(|gap| matrices.weights.len() == 1 && matrices.matmul.n.is_multiple_of(2 * gap))
}

/// The passes of `lines` rows that a workgroup makes, which are at most `most_passes`. Each has to convert its vectors,
/// so there are as few workgroups as fill the GPU a whole number of times, if it has room for so many `at_once`.
pub fn passes_that_fill(all: &[Matrices], lines: usize, most_passes: usize, at_once: usize) -> usize {
    let shares = |passes: usize| all.iter().map(|it| it.columns().div_ceil(passes * lines)).sum::<usize>();
    let most_shares = shares(most_passes).next_multiple_of(at_once);
    (1..most_passes).find(|&passes| shares(passes) <= most_shares).unwrap_or(most_passes)
}

/// About so many `rows` and `passes`, whose product is even and at most `most_share`.
fn with_even_share(rows: usize, passes: usize, most_share: usize) -> (usize, usize) {
    let even = |count: usize, most: usize| (count + 1).min(most) / 2 * 2;
    match passes {
        _ if rows.is_multiple_of(2) => (rows, passes),
        1 => (even(rows, most_share), 1),
        _ => (rows, even(passes, most_share / rows)),
    }
}

fn staged(
    Target { caps, profile, .. }: &Target,
    all: &[Matrices],
    integers: &[bool],
    threads: usize,
    lanes: usize,
) -> Schedule {
    let (Matmul { m, k, masked, .. }, subgroups) = (all[0].matmul, threads / lanes);
    let all_rows: usize = all.iter().map(|matrices| m * matrices.matmul.n).sum();
    let vector_bytes = k * if integers.contains(&false) { 4 } else { 2 };
    let room = room(caps, vector_bytes);
    // With few threads on a core, it takes more loads to hide the wait, and there are registers to spare.
    let has_few_threads = room * subgroups <= profile.staged_subgroups || all_rows <= subgroups * profile.cores;
    let in_flight = if has_few_threads { 8 } else { 4 };
    // The workgroups that a core has registers for. Scales with a scale of their own take more of them while in flight.
    let has_nested_scales = |it: &Matrices| it.matmul.format.is_some_and(|format| format.spec().has_nested_scales());
    let resident = if all.iter().any(has_nested_scales) { 2 } else { 3 };
    let most_share = lanes.min(MAX_SHARE).min(bound_rows(caps, k) / subgroups);
    let segment = |(matrices @ Matrices { matmul, weights, bits, .. }, &integers): (&Matrices, &bool)| {
        let partner_gap = partner_gap(matrices, all);
        // A run of wide codes and two scales takes as many registers as two others.
        let is_large = *bits > 4 && run_chunks(matmul.format) > 1;
        let (run_values, in_flight) = (run_values(matmul.format), in_flight >> usize::from(is_large));
        let steps = (k / run_values).div_ceil(lanes);
        // Codes of 2 bits take less time to read than the vector does, so two rows share that where there are too many
        // for the start to matter.
        let least = if *bits == 2 && all_rows >= 256 * profile.round_cores() { 2 } else { 1 };
        let rows = (in_flight / steps).max(least).div_ceil(weights.len()).min(all_rows / (16 * profile.round_cores()));
        let rows = if masked { 1 } else { rows.clamp(1, most_share) };
        // Each workgroup has to stage the vector, so there are no more than can run at once. Those that make one pass
        // load nothing ahead, which leaves registers for a fourth.
        let passes = match all_rows.div_ceil(subgroups * rows) {
            all if all <= profile.cores * room.min(4) => 1,
            all => all.div_ceil(profile.cores * room.min(resident)),
        };
        // If that is too many for one workgroup, they fill the GPU a whole number of times.
        let passes = passes.div_ceil(passes.div_ceil(most_share / rows));
        let (rows, passes) =
            if partner_gap.is_some() { with_even_share(rows, passes, most_share) } else { (rows, passes) };
        let unroll = steps.div_ceil(steps.div_ceil(in_flight.div_ceil(rows * weights.len())));
        StagedShape { run_values, runs: k / run_values, integers, share: rows * passes, rows, unroll, partner_gap }
    };
    Schedule::StagedMatvec { threads, lanes, segments: all.iter().zip(integers).map(segment).collect() }
}

/// The chunks of a row that it takes between two barriers. More would leave room for only one workgroup on a core.
fn slab_chunks(caps: &Caps) -> usize {
    32.min(caps.workgroup_bytes / SLAB_CHUNK_BYTES)
}

/// The batch kernel, if it is the best for `matmul`, whose rows have this `grouping`.
pub fn batch_choice(target: &Target, matmul: Matmul, vectors: DType, grouping: Grouping) -> Option<Choice> {
    let (Target { caps, profile, .. }, Matmul { m, n, k, .. }) = (target, matmul);
    // A code is under a byte. The product binds all its experts, which may take many windows.
    let fits_one_binding = (grouping.groups * n * k) as u64 <= caps.max_binding_bytes;
    let is_few = m <= profile.batch_rows_of_experts * grouping.groups;
    let can_run = caps.lanes().is_some_and(|lanes| lanes >= BatchShape::ROWS)
        && BatchShape::iterations(k) <= caps.max_iterations
        && takes_integers(caps, matmul, vectors);
    let contract = || Contract {
        reads: reads(matmul, Read::Memory, Read::Elements { times: 1 }),
        workgroup_bytes: slab_chunks(caps) * SLAB_CHUNK_BYTES,
        beside: Beside { pair: fits_one_binding.then(|| matmul.weights()), siblings: None },
        ..Contract::default()
    };
    (is_few && can_run).then(|| Choice { algorithm: Algorithm::BatchMatvec(grouping), contract: contract() })
}

pub fn schedule_batch(Target { caps, profile, .. }: &Target, matrices: &Matrices, grouping: Grouping) -> Schedule {
    let Matrices { matmul, weights, .. } = matrices;
    // With fewer threads for a column, a workgroup stages its rows for more columns.
    let columns = grouping.groups * matmul.n;
    let workgroups = columns / (BatchShape::THREADS / BatchShape::ROWS * BatchShape::COLUMNS);
    let threads_per_column = if weights.len() * workgroups > profile.cores { 4 } else { 8 };
    let steps = matmul.k.div_ceil(threads_per_column * chunk_values(matmul.format, 32));
    let slab = steps.div_ceil(steps.div_ceil(slab_chunks(caps) / threads_per_column));
    Schedule::BatchMatvec(BatchShape { threads_per_column, steps, slab })
}
