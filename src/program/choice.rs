//! How a node is computed, and what fusion may assume of that.

use super::{FftPass, run_chunks, run_values, staged_pitch};
use crate::graph::{Grouping, Matmul, Rows};
use crate::plan::TileShape;
use smallvec::SmallVec;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    pub algorithm: Algorithm,
    pub contract: Contract,
}

/// A kernel, with what is settled of its shape before fusion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Combines each run into one element.
    Reduce(Runs),
    /// `x, factors?, totals?, ends?`: running totals, or `only_last` of each run by itself. If a row has several runs,
    /// they go on from its `ends`, which are the running totals of those `totals`. A run is shared by the threads of a
    /// workgroup if it is contiguous, and otherwise has one thread. A thread loads so many `items` at a time. Runs are
    /// numbered in the order in which they are computed, so the first run of a reversed row is at its end.
    Prefix {
        runs: Runs,
        items: usize,
        only_last: bool,
    },
    /// `starts, ends, terms, blocks...`: for each of these rows, the sums of the terms from each start to its end. The
    /// first blocks are the sums of each [`Runs::BLOCK`] terms, and further ones those of as many blocks before.
    RangeSums(Rows),
    /// `places, integers?`: for each run of the places, how often each occurs or the sum of its integers, as
    /// `[runs, places]`.
    Histogram(HistogramShape),
    /// Gives a pair of u32 for each key, the key and its position in the row, with each run of pairs in order. Or it
    /// gives `only_positions`.
    SortRuns {
        runs: Runs,
        by_ranks: bool,
        only_positions: bool,
    },
    /// Merges each two neighbouring runs of such pairs.
    MergeRuns {
        runs: Runs,
        only_positions: bool,
    },
    /// A few contiguous vectors times the rows of contiguous weights. If it is staged, it may multiply in `integers`.
    Matvec {
        integers: bool,
    },
    /// A few half vectors times narrow codes, in integers, giving partial sums of `[parts, m, n]`.
    FewMatvec(FewVectors),
    /// A small batch of vectors times quantized weights, giving partial sums of `[parts, m, n]`.
    Stationary(Stationary),
    /// Eight vectors at a time times their expert's narrow codes, in integers. The last input is the grouping's table.
    BatchMatvec(Grouping),
    /// A few vectors times transposed weights, giving partial sums of `[parts, m, n]`.
    Vecmat {
        parts: usize,
    },
    /// The tiled product, giving partial sums of `[parts, batch, m, n]`. With a grouping, the last input is its table.
    Gemm(Tile, Option<Grouping>),
    /// With several splits, each gives its sums, its largest score and its total weight.
    Attention(AttentionShape),
    /// Makes one result of those splits.
    MergeAttention {
        splits: usize,
    },
    Quantize,
    Fft(FftPass),
}

/// All that fusion knows of a choice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Contract {
    /// How it reads each input.
    pub reads: SmallVec<[Read; 6]>,
    /// The buffers that it binds for itself, beyond inputs and outputs.
    pub extra_bindings: usize,
    /// The most workgroup memory that it takes, whatever is fused with it.
    pub workgroup_bytes: usize,
    pub before: Before,
    pub beside: Beside,
    pub after: After,
    /// The work after it may also read each result's [partner](super::Partners), if that is at most so far away.
    pub most_partner_gap: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Read {
    /// From a buffer, or through views of one.
    Memory,
    /// At the positions that the kernel is working on, once each. Elementwise work and reductions can be fused in.
    InStep,
    /// Each element this many times, in an order of its own. Elementwise work can be fused in.
    Elements { times: usize },
}

/// What the same dispatch may do first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Before {
    #[default]
    Nothing,
    /// The sums and the elementwise work that make its first input, which is one vector of `len`.
    Norm { len: usize },
    /// The same for each head of attention's queries, and for a new key that is written into each head of its keys.
    HeadNorms,
}

/// What the same dispatch may do with the same first input.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Beside {
    /// The same threads may compute one more equal node that differs only in these inputs, so the results can meet.
    pub pair: Option<Range<usize>>,
    /// Other workgroups may compute nodes that have the same key here, whatever their size.
    pub siblings: Option<[usize; 3]>,
}

/// What the same dispatch may do with the results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum After {
    /// They are stored as they are.
    Nothing,
    /// Elementwise work on each.
    #[default]
    Elementwise,
    /// Further reductions of the same runs, and elementwise work on the totals or on the runs' elements.
    Runs(Runs),
}

/// Rows, each cut into runs of at most `run`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Runs {
    pub rows: Rows,
    pub run: usize,
}

impl Runs {
    /// The longest run that a workgroup sorts. Its pairs fill the least workgroup memory that an adapter may have.
    pub const SORT_TILE: usize = 2048;
    /// The terms of a range that are summed beforehand, so that no thread has many to add.
    pub const BLOCK: usize = 32;
    /// Threads in a workgroup that makes running totals.
    pub const PREFIX_THREADS: usize = 256;

    pub fn whole(rows: Rows) -> Self {
        Self { rows, run: rows.len }
    }

    /// Contiguous rows, cut into runs that are a power of two, and at most `longest`.
    pub fn tiled(outer: usize, len: usize, longest: usize) -> Self {
        Self { rows: Rows::new(outer, len, 1), run: len.next_power_of_two().min(longest) }
    }

    pub fn per_row(self) -> usize {
        self.rows.len.div_ceil(self.run)
    }

    /// Whether each run is a whole row of consecutive elements.
    pub fn are_whole_rows(self) -> bool {
        self.rows.inner == 1 && self.per_row() == 1
    }

    /// How many runs there are in all: they are numbered as `[outer, per_row, inner]`.
    pub fn count(self) -> usize {
        self.rows.outer * self.per_row() * self.rows.inner
    }
}

/// The shape of `shaders/matvec_few.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FewVectors {
    /// The threads of a subgroup, and those of a workgroup.
    pub lanes: usize,
    pub threads: usize,
    /// A workgroup takes one of the `parts` of the terms, and one of the `bands` of so many `vectors`.
    pub parts: usize,
    pub bands: usize,
    pub vectors: usize,
}

impl FewVectors {
    pub fn subgroups(self) -> usize {
        self.threads / self.lanes
    }

    /// The [runs](run_values) of a row that are in one part, and their chunks.
    pub fn part_runs(self, Matmul { k, format, .. }: Matmul) -> usize {
        (k / run_values(format)).div_ceil(self.parts)
    }

    pub fn part_chunks(self, matmul: Matmul) -> usize {
        self.part_runs(matmul) * run_chunks(matmul.format)
    }

    /// The 16-byte words that a workgroup's vectors take as integers.
    pub fn staged_words(self, matmul: Matmul) -> usize {
        staged_pitch(self.vectors * self.part_runs(matmul)) * run_values(matmul.format) / 8
    }

    /// Each chunk also has a unit and a sum.
    pub fn workgroup_bytes(self, matmul: Matmul) -> usize {
        16 * self.staged_words(matmul) + 8 * self.vectors * self.part_chunks(matmul) + 64
    }

    /// The most loop iterations for one row of one matrix, which it takes if every vector has outliers.
    pub fn line_iterations(self, matmul: Matmul) -> usize {
        (1 + 4 * self.vectors) * (self.part_chunks(matmul).div_ceil(self.lanes) + 1)
    }
}

/// The shape of `shaders/gemm_stationary.wgsl`, which keeps its vectors in registers while rows of weights stream past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stationary {
    /// The side of the matrix units' fragments.
    pub fragment: usize,
    /// The threads of a subgroup, and those of a workgroup, which cover one of the `parts` of the terms.
    pub lanes: usize,
    pub threads: usize,
    pub parts: usize,
}

impl Stationary {
    /// The terms of a unit, and the units of a subgroup's slab. Longer slabs would take too many registers.
    pub const UNIT: usize = 32;
    pub const SLAB_UNITS: usize = 8;
}

/// A workgroup takes one run of the values, and counts those that go to one slab of the places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HistogramShape {
    pub runs: Runs,
    pub places: usize,
    pub slab: usize,
    /// The counters of one place. Neighbouring threads use different ones, so that they seldom wait for each other.
    pub copies: usize,
    pub threads: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub shape: TileShape,
    /// The side of the matrix units' fragments, if they are used.
    pub fragment: Option<usize>,
    /// The steps whose operands are loaded at once.
    pub steps_ahead: usize,
    /// The parts that the sums are cut into.
    pub parts: usize,
    /// The subgroups whose fragments go through the epilogue at once.
    pub finishers: usize,
}

impl Tile {
    /// The steps of each part of sums of `k` terms.
    pub fn part_steps(self, k: usize) -> usize {
        k.div_ceil(self.shape.depth * self.parts).next_multiple_of(self.steps_ahead)
    }

    /// The bands of `rows` rows in each matrix of a result. A routed row that is not grouped has a band to itself.
    pub fn bands(matmul: Matmul, rows: usize, grouping: Option<Grouping>) -> usize {
        grouping.map_or(if matmul.routing.is_some() { matmul.m } else { matmul.m.div_ceil(rows) }, Grouping::tiles)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    pub method: AttentionMethod,
    /// The rows of the result that a workgroup makes, and its columns of them.
    pub rows: usize,
    pub width: usize,
    /// The parts that the sums are cut into.
    pub splits: usize,
    /// The steps whose keys are loaded at once, if it works in [subgroups](AttentionMethod::Subgroups).
    pub steps_ahead: usize,
    /// The most loop iterations in one thread.
    pub iterations: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionMethod {
    /// Many queries, in tiles that a square of threads shares.
    Tiled { side: usize },
    /// Many queries, in tiles on matrix units.
    Fragments(FragmentTile),
    /// A few queries, where the threads that share a key exchange within subgroups of `lanes`.
    Subgroups { lanes: usize, threads: usize, threads_per_key: usize },
    /// A few queries, on any adapter.
    Portable { threads_per_key: usize },
}

/// The shape of `shaders/attention_fragments.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FragmentTile {
    pub fragment: usize,
    pub lanes: usize,
    pub subgroups: usize,
    /// The rows of one subgroup.
    pub own: usize,
    /// The other rows that are staged at once.
    pub step: usize,
    /// The features that are staged of the keys or queries, and of the values or cotangents.
    pub features: [usize; 2],
}

impl FragmentTile {
    /// The quads of workgroup memory that each of those two operands takes.
    pub fn staged_quads(self) -> [usize; 2] {
        self.features.map(|features| self.step * (features / 4 + 2))
    }
}
