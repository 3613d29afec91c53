//! A few vectors times matrices that are stored with one row for each term of the sum.

use super::matmul::reads;
use crate::graph::Matmul;
use crate::plan::{Caps, Target};
use crate::program::{Algorithm, Beside, Choice, Contract, Matrices, Read, Schedule, VecmatShape, chunk_values};

const THREADS: usize = VecmatShape::THREADS;
/// Keeps a thread within every adapter's cap on loops.
const MAX_SLICE_ROWS: usize = 1 << 15;
/// The fewest rows for a slice. With more slices than a quarter of that, rounding their length up could leave one
/// empty.
const LEAST_SLICE_ROWS: usize = 256;
/// The fewest columns for a workgroup. Narrower bands waste most of each memory access.
const LEAST_COLUMNS: usize = 64;

/// The workgroup memory for rounds in which each thread tests this many rows.
fn workgroup_bytes(tests: usize) -> usize {
    (8 * tests + 6) * THREADS
}

fn most_tests(caps: &Caps) -> usize {
    if workgroup_bytes(8) <= caps.workgroup_bytes { 8 } else { 4 }
}

/// The most workgroups that a product is sliced into. Each of their threads has one word of scratch.
fn most_workgroups(target: &Target) -> usize {
    (2 * target.profile.round_cores()).min(Caps::SCRATCH_BYTES / 4 / THREADS)
}

/// The columns that one workgroup takes: as many as still leave enough workgroups.
fn band_columns(target: &Target, Matmul { m, n, k, .. }: Matmul) -> usize {
    1 << (m * n * k.div_ceil(LEAST_SLICE_ROWS) / most_workgroups(target)).clamp(LEAST_COLUMNS, THREADS).ilog2()
}

/// Into how many slices `k` rows are cut, so that these `units` fill the GPU.
fn slices(target: &Target, k: usize, units: usize) -> usize {
    1 << (k / LEAST_SLICE_ROWS).min(most_workgroups(target) / units).clamp(1, LEAST_SLICE_ROWS / 4).ilog2()
}

/// Workgroups add up their slices themselves if one dispatch can have them all, and bind whatever they read: some array
/// of at most `largest_bytes`. Otherwise each slice is a part, and another dispatch adds those up.
pub fn choice(
    target @ Target { caps, .. }: &Target,
    matmul @ Matmul { m, n, k, masked, .. }: Matmul,
    largest_bytes: u64,
) -> Choice {
    let bands = n.div_ceil(band_columns(target, matmul));
    let (slices, least) = (slices(target, k, m * bands), k.div_ceil(MAX_SLICE_ROWS));
    let fits = largest_bytes <= caps.max_binding_bytes && slices as u64 <= caps.max_workgroups;
    let parts = if fits && least <= slices { 1 } else { slices.max(least) };
    // With siblings it may get other slices than it would alone.
    let siblings = (parts == 1 && k <= MAX_SLICE_ROWS).then_some([1, m, usize::from(masked)]);
    let contract = Contract {
        reads: reads(matmul, Read::Elements { times: bands }, Read::Elements { times: bands }),
        extra_bindings: 1,
        workgroup_bytes: workgroup_bytes(most_tests(caps)),
        beside: Beside { pair: None, siblings },
        ..Contract::default()
    };
    Choice { algorithm: Algorithm::Vecmat { parts }, contract }
}

pub fn schedule(target @ Target { caps, profile, .. }: &Target, all: &[Matrices], parts: usize) -> Schedule {
    let side_by_side @ Matmul { m, k, .. } = Matmul { n: all.iter().map(|it| it.matmul.n).sum(), ..all[0].matmul };
    let columns = band_columns(target, side_by_side);
    let units = all.iter().map(|matrices| m * matrices.matmul.n.div_ceil(columns)).sum();
    let slices = if parts == 1 { slices(target, k, units).min(1 << caps.max_workgroups.ilog2()) } else { 1 };
    let run = if k.is_multiple_of(4) { 4 } else { 1 };
    let slice_rows = k.div_ceil(parts * slices).next_multiple_of(run);
    let is_long = slice_rows > 4 * THREADS;
    // Longer chunks take fewer instructions, and longer to add up at the end.
    let chunk = |it: &Matrices| chunk_values(it.matmul.format, if it.bits <= 4 && is_long { 32 } else { 16 });
    let (tests, chunks) = (if is_long { most_tests(caps) } else { 4 }, all.iter().map(chunk).collect());
    Schedule::Vecmat(VecmatShape {
        columns,
        parts,
        slices,
        slice_rows,
        tests,
        run,
        unroll: profile.vecmat_unroll,
        chunks,
    })
}
