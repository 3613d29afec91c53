//! The numbers that only change speed. Measured on an NVIDIA H200.

use crate::plan::{MatvecShape, TileShape};
use std::ops::RangeInclusive;

const CORES: usize = 132;

/// Threads that it takes to fill a large GPU.
pub const RESIDENT_THREADS: usize = 1 << 18;

pub const MAP_THREADS: usize = 256;
/// From here on a thread takes several elements, to keep more loads in flight.
pub const MAP_MANY_ELEMENTS: usize = 1 << 19;
/// Work that costs more for each element is limited by arithmetic, and unrolling it only slows compiling.
pub const UNROLL_MAX_COST: u64 = 160;

/// More vectors than this go to the tiled product.
pub const MATVEC_MAX_VECTORS: usize = 16;
/// Narrower dense rows leave most of a workgroup idle.
pub const MATVEC_MIN_WIDTH: usize = 128;

/// The matvec for `rows` rows of `width` weights of `bits` bits. `cargo xtask bench sweep` tries the alternatives.
///
/// A product `is_plain` if it has one vector and no mask.
pub fn matvec(bits: usize, rows: usize, width: usize, is_plain: bool) -> MatvecShape {
    let (threads, rows, chunk) = match bits {
        // A small product is over in a few microseconds, so it needs many threads with little to do.
        0..=8 if rows * width < 8 << 20 => (128, 2, if width < 2048 { 8 } else { 16 }),
        0..=8 => (128, 4, 16),
        // Short workgroups leave fewer cores idle at the end.
        _ if is_plain && width >= 4096 => (256, 1, 8),
        _ => (128, 4, 8),
    };
    MatvecShape { threads, rows, chunk, unroll: 2 }
}

/// Subgroups in a workgroup of a matvec of one vector.
pub const ONE_VECTOR_SUBGROUPS: usize = 8;

/// Up to this many experts, such a product is taken to be for one token, whose shapes are always the same.
pub const ONE_TOKEN_EXPERTS: usize = 8;

/// How many such workgroups a core has room for, if the vector takes these `bytes` of its 48 KiB.
fn one_vector_room(bytes: usize) -> usize {
    ((40 << 10) / bytes).max(1)
}

/// How many of `all` the passes over some rows a workgroup makes. Each workgroup has to make the vector ready, so there
/// are no more than can run at once. Those that make one pass load nothing ahead, which leaves registers for a fourth.
pub fn one_vector_passes(all: usize, bytes: usize) -> usize {
    let room = one_vector_room(bytes);
    if all <= CORES * room.min(4) { 1 } else { all.div_ceil(CORES * room.min(3)) }
}

/// The chunks of 32 weights, or of 8 dense ones, that each thread loads at a time. With one workgroup on a core, it takes
/// more to hide the wait, and there are registers to spare.
pub fn one_vector_chunks(bytes: usize) -> usize {
    if one_vector_room(bytes) == 1 { 8 } else { 4 }
}

/// The rows that a subgroup takes at a time, out of `all`, if it could have `whole` ones in flight. Codes of 2 `bits` take
/// less time to read than the vector does, so two rows share that where there are too many for the start to matter.
pub fn one_vector_rows(all: usize, whole: usize, twins: usize, bits: usize) -> usize {
    let least = if bits == 2 && all >= 1 << 15 { 2 } else { 1 };
    whole.max(least).div_ceil(twins).min(all / 2048).max(1)
}

/// Narrow codes are multiplied in integers by this many vectors, or by up to this many for each expert on average.
pub const FEW_VECTORS: RangeInclusive<usize> = 3..=MATVEC_MAX_VECTORS;
pub const FEW_ROWS_OF_EXPERTS: usize = 6;
/// The chunks of a row that it takes between two barriers. More would leave room for only one workgroup on a core.
pub const FEW_SLAB_CHUNKS: usize = 32;

/// The threads that share a column, if teams of 8 would take these `workgroups`. With fewer, a workgroup makes its rows
/// ready for more columns.
pub fn few_team(workgroups: usize) -> usize {
    if workgroups > CORES { 4 } else { 8 }
}

/// From this many queries, attention is done in tiles.
pub const ATTENTION_TILED_QUERIES: usize = 16;
/// Subgroups in a workgroup of attention by teams.
pub const ATTENTION_SUBGROUPS: usize = 8;

/// The most queries that share a workgroup. Sharing saves reading keys again, which costs little while they are few.
pub fn attention_rows(keys: usize) -> usize {
    (keys / 1024).clamp(1, 2)
}

/// How many parts to cut `keys` into, so that `tiles` groups of queries fill the GPU.
pub fn attention_splits(keys: usize, tiles: usize, by_teams: bool) -> usize {
    match by_teams {
        // Up to here, a second dispatch would take longer than it saves.
        true if keys <= 512 => 1,
        true => (256 / tiles).min(keys / 128),
        false => (512 / tiles).min(keys / 32),
    }
}

/// Whether `m` vectors by dense weights that have `k` rows of `n` are faster as a transposed product than as a reduction.
pub fn suits_vecmat(m: usize, n: usize, k: usize) -> bool {
    m <= THIN_PRODUCT && n.min(k) >= 256 && n * k >= 1 << 20
}

/// The quantized values that a thread of a transposed product takes of each row. Longer chunks take fewer instructions,
/// and longer to add up at the end.
pub fn vecmat_chunk(bits: usize, has_long_slices: bool) -> usize {
    if bits <= 4 && has_long_slices { 32 } else { 16 }
}

/// The rows that it has in flight at once.
pub const VECMAT_UNROLL: usize = 6;
/// The most workgroups that a transposed product is sliced into, and the fewest rows for a slice.
pub const VECMAT_WORKGROUPS: usize = 256;
pub const VECMAT_ROWS: usize = 256;
/// The fewest columns for one of its workgroups. Narrower bands waste most of each memory access.
pub const VECMAT_COLUMNS: usize = 64;

/// The steps of a tiled product whose operands are loaded at once. A tile with few rows does too little in one step to
/// hide a load, and workgroup memory leaves room for too few other tiles to hide it.
pub fn steps_ahead(rows: usize, is_quantized: bool) -> usize {
    match rows {
        ..=16 if is_quantized => 4,
        ..=32 => 2,
        _ => 1,
    }
}

/// Workgroups that keep a large GPU busy on a tiled product.
pub const BUSY_WORKGROUPS: usize = 120;

/// How many parts to cut the sums of a tiled product into, if its results alone are too few to fill the GPU.
pub fn product_parts(m: usize, n: usize, k: usize) -> usize {
    let parts = (2 * BUSY_WORKGROUPS / (m.div_ceil(64) * n.div_ceil(64))).min(k / 256);
    if parts >= 4 { 1 << parts.ilog2() } else { 1 }
}

/// The tiles for matrix units with fragments of `side`, or for none, best first. Those for 8 are not measured.
pub fn tiles(side: Option<usize>) -> &'static [TileShape] {
    const fn tile(rows: usize, columns: usize, depth: usize, down: usize, across: usize) -> TileShape {
        TileShape { rows, columns, depth, down, across }
    }
    const LARGE: &[TileShape] = &[
        tile(128, 128, 64, 2, 4),
        tile(64, 64, 128, 2, 4),
        tile(64, 64, 32, 2, 2),
        tile(32, 64, 128, 2, 4),
        tile(32, 64, 32, 2, 2),
        tile(16, 64, 64, 1, 4),
    ];
    const SMALL: &[TileShape] = &[tile(64, 64, 32, 2, 2), tile(32, 64, 32, 2, 2), tile(16, 64, 32, 1, 4)];
    const PLAIN: &[TileShape] = &[
        tile(128, 128, 32, 1, 1),
        tile(128, 128, 16, 1, 1),
        tile(64, 64, 16, 1, 1),
        tile(64, 32, 16, 1, 1),
        tile(32, 64, 32, 1, 1),
        tile(16, 64, 32, 1, 1),
    ];
    side.map_or(PLAIN, |side| if side == 16 { LARGE } else { SMALL })
}

/// Threads in a workgroup of a loop kernel. Few lanes go in small groups, to reach more of the GPU's cores.
pub fn lane_threads(lanes: usize) -> usize {
    if lanes >= RESIDENT_THREADS { 256 } else { 64 }
}

/// Steps of this `cost` in one trip of a loop kernel, to spread the cost of counting trips.
pub fn unrolled_steps(cost: u64) -> usize {
    if cost <= UNROLL_MAX_COST { 4 } else { 1 }
}

/// Terms of a long reduction that a thread of a loop kernel has in flight at once.
pub const FOLD_UNROLL: usize = 32;

/// The threads for each lane of a team, if a workgroup has room for `most`.
pub fn helpers(most: usize) -> usize {
    most.min(4)
}

/// Whether teams take less time for a step of this `cost` than a dispatch does. They use few cores, and repeat work.
pub fn suits_teams(lanes: usize, cost: u64) -> bool {
    cost <= 4096 && lanes as u64 * cost <= 1 << 26
}

/// Products with an operand this thin, or with this few multiplications, are done as reductions, not in tiles.
pub const THIN_PRODUCT: usize = 8;
pub const SMALL_PRODUCT: usize = 1 << 22;

/// Up to this many rows, a reduction gives each as many threads as it can use.
pub const FEW_ROWS: usize = 256;
/// Up to this many elements in all, a reduction across rows gives each a thread.
pub const FEW_ELEMENTS: usize = 1 << 16;
/// Reductions longer than this are done in runs of `REDUCE_RUN` first, unless there are rows enough to fill the GPU.
pub const REDUCE_ONE_STAGE: usize = 8192;
pub const REDUCE_RUN: usize = 4096;

/// Instructions that are cheaper to repeat than to save with another dispatch.
pub const FREE_WORK: u64 = 1 << 22;

/// Up to this many comparisons, runs are sorted by counting ranks, since the time of merging would be all barriers.
pub const RANKED_PAIRS: usize = 1 << 23;
