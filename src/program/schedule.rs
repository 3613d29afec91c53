//! How a group's work is shared among threads. That often depends on what was fused, so it is chosen last.

use super::Stationary;
use crate::graph::Matmul;
use crate::plan::{Caps, MatvecShape};
use crate::quant::Format;

/// A product and its siblings are the segments of one dispatch, and each segment has workgroups of its own.
pub enum Schedule {
    /// The algorithm says it all.
    AsChosen,
    /// Elementwise work, in workgroups of so many threads.
    Map {
        threads: usize,
    },
    /// Elementwise work in which each thread takes this many consecutive elements, and loads and stores them at once.
    WideMap(usize),
    /// Elementwise work on `[outer, rows, middle, columns]`, where an input is contiguous along the rows.
    TiledMap([usize; 4]),
    StencilMap(StencilShape),
    Reduce(ReduceShape),
    /// A workgroup's `threads` all lie along the rows, and it takes that many `vectors` at a time.
    Matvec {
        threads: usize,
        vectors: usize,
        segments: Vec<MatvecShape>,
    },
    /// One vector, staged in workgroup memory. Each subgroup of `lanes` takes whole rows.
    StagedMatvec {
        threads: usize,
        lanes: usize,
        segments: Vec<StagedShape>,
    },
    FewMatvec(Vec<FewShape>),
    Stationary(StationaryShape),
    BatchMatvec(BatchShape),
    Vecmat(VecmatShape),
}

/// Elementwise work on `[outer, rows, columns]` that reads overlapping windows. A thread takes a block of `height` rows
/// and `width` columns, and loads only once what their windows share.
#[derive(Clone, Copy)]
pub struct StencilShape {
    pub rows: usize,
    pub columns: usize,
    /// At most `rows`.
    pub height: usize,
    /// It divides `columns`.
    pub width: usize,
}

/// How the threads that share a run take its elements.
#[derive(Clone, Copy)]
pub struct ReduceShape {
    /// Those of a workgroup, which takes as many runs as it has threads for.
    pub threads: usize,
    pub threads_per_run: usize,
    /// The elements of a chunk. They are consecutive, and every run is whole chunks.
    pub width: usize,
    /// The chunks that a thread has in flight at once.
    pub chunks: usize,
    /// If those are all of its share, so that it keeps them in registers: how many are sure to be inside the run.
    pub resident: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct StagedShape {
    /// The values of a row that a lane takes at a time, which are a run of chunks, and how many such runs a row has.
    pub run_values: usize,
    pub runs: usize,
    pub integers: bool,
    /// The rows of a subgroup, how many it takes at a time, and the runs of each in flight.
    pub share: usize,
    pub rows: usize,
    pub unroll: usize,
    /// If neighbouring lanes have rows that are [partners](super::Partners), how far apart those are. A share is then
    /// even.
    pub partner_gap: Option<usize>,
}

impl StagedShape {
    /// The 16-byte words that the vector takes.
    pub fn staged_words(self) -> usize {
        staged_pitch(self.runs) * self.run_values / if self.integers { 8 } else { 4 }
    }
}

/// How one segment of a product of [a few vectors](super::FewVectors) is shared among threads.
#[derive(Clone, Copy, PartialEq)]
pub struct FewShape {
    /// The rows of a workgroup, how many a subgroup takes at a time, and the runs of each in flight.
    pub share: usize,
    pub rows: usize,
    pub unroll: usize,
    /// As in a [`StagedShape`].
    pub partner_gap: Option<usize>,
}

/// How the work of a kernel with [`Stationary`] vectors is shared among workgroups.
#[derive(Clone, Copy)]
pub struct StationaryShape {
    pub kernel: Stationary,
    /// The vectors are cut into `bands` of so many `vectors`, and a workgroup takes one band.
    pub bands: usize,
    pub vectors: usize,
    /// The rows that a workgroup takes in all. Those of both matrices of a pair count.
    pub share: usize,
}

#[derive(Clone, Copy)]
pub struct BatchShape {
    pub threads_per_column: usize,
    /// The chunks of a column that one thread takes in all, and between two barriers.
    pub steps: usize,
    pub slab: usize,
}

impl BatchShape {
    pub const THREADS: usize = Caps::MAX_SUBGROUP_THREADS;
    /// The rows of a workgroup, and the most threads that share a column.
    pub const ROWS: usize = 8;
    /// The columns that a thread has at a time, of one matrix or of a pair. A third would take too many registers.
    pub const COLUMNS: usize = 2;

    /// The most loop iterations in one thread, which it takes if every row has outliers: a column has at least 4
    /// threads, and each of them loops over the pieces of its chunks.
    pub fn iterations(terms: usize) -> u64 {
        ((Self::ROWS * Self::COLUMNS + 1) * (terms / 16 + 8)) as u64
    }
}

pub struct VecmatShape {
    /// The columns of a workgroup.
    pub columns: usize,
    /// The partial sums that another dispatch adds up, and the workgroups that add up each one among themselves.
    pub parts: usize,
    pub slices: usize,
    pub slice_rows: usize,
    /// The rows that a thread tests in a round, and how many of those it loads together.
    pub tests: usize,
    pub run: usize,
    /// The rows that it has in flight at once.
    pub unroll: usize,
    /// For each segment, the values that it takes of each row.
    pub chunks: Vec<usize>,
}

impl VecmatShape {
    /// Each thread ends with the sum of one column, so a workgroup has at most this many.
    pub const THREADS: usize = 256;
}

/// The number of weights nearest to `wanted` that is whole words once it is loaded, and inside one group of `format`.
pub fn chunk_values(format: Option<Format>, wanted: usize) -> usize {
    let Some(spec) = format.map(Format::spec) else { return 8 };
    wanted.next_power_of_two().clamp(spec.aligned_values().clamp(8, spec.group_size), spec.group_size.min(32))
}

/// The values of the neighbouring chunks that a lane loads together, if it takes whole rows of weights.
pub fn run_values(format: Option<Format>) -> usize {
    if format.is_some() { 32 } else { 8 }
}

/// The chunks in such a run.
pub fn run_chunks(format: Option<Format>) -> usize {
    run_values(format) / chunk_values(format, 32)
}

/// From one word of a run to its next, if so many `runs` are staged. The padding puts them in different banks.
pub fn staged_pitch(runs: usize) -> usize {
    runs.next_multiple_of(8) + 2
}

/// Whether a kernel may take the biases of `matmul` out of its sums, as `shaders/staging.wgsl` describes. A shorter
/// vector has too few chunks for the test of outliers, which needs more than 8 to be large.
pub fn can_sum_apart(matmul: Matmul) -> bool {
    matmul.format.is_some() && matmul.k >= 512
}
