//! The numbers that only change speed. `tuning.json` has the built-in ones, and the others that `Device::tune` tries.

use super::Class;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

/// Values for some fields of a [`TuningProfile`], by name.
pub type Settings = Map<String, Value>;

#[derive(Deserialize)]
struct BuiltIn {
    defaults: Settings,
    /// What differs on Apple's GPUs.
    apple: Settings,
    candidates: BTreeMap<String, Vec<Value>>,
}

static BUILT_IN: LazyLock<BuiltIn> =
    LazyLock::new(|| serde_json::from_str(include_str!("tuning.json")).expect("the file has all its tables"));

/// The tuning of one adapter. A cost is roughly a number of instructions.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TuningProfile {
    /// The units that each run workgroups by themselves. No API tells this.
    pub cores: usize,
    /// The cost that is cheaper to repeat than to save with another dispatch.
    pub free_work: u64,
    /// Work that costs more for each element is limited by arithmetic, and unrolling it only slows compiling.
    pub unroll_max_cost: u64,

    pub map_threads: usize,
    /// From here on a thread takes several elements, to keep more loads in flight.
    pub map_many_elements: usize,

    /// Longer rows are reduced in runs of `reduce_run` first, unless there are rows enough to fill the GPU.
    pub reduce_one_stage: usize,
    pub reduce_run: usize,
    /// Up to this many elements in all, a reduction across rows gives each a thread.
    pub reduce_few_elements: usize,
    /// Up to this many comparisons, runs are sorted by counting ranks, since the time of merging would be all barriers.
    pub ranked_pairs: usize,

    /// Products with an operand this thin, or with this few multiplications, are done as reductions and not in tiles.
    pub thin_product: usize,
    pub small_product: usize,
    /// More vectors than this go to the tiled product.
    pub matvec_max_vectors: usize,
    /// The same, where the tiled product would use matrix units.
    pub matvec_max_half_vectors: usize,
    /// Narrower dense rows leave most of a workgroup idle.
    pub matvec_min_width: usize,
    /// For quantized weights that take only a few microseconds, and so need many threads with little to do.
    pub matvec_small: MatvecShape,
    pub matvec_quantized: MatvecShape,
    pub matvec_dense: MatvecShape,
    /// For one vector and long dense rows. Short workgroups leave fewer cores idle at the end.
    pub matvec_dense_wide: MatvecShape,
    /// Subgroups in a workgroup of the staged matvec.
    pub staged_subgroups: usize,
    /// Up to this many vectors stay in the registers of matrix units while quantized weights pass. More go in tiles.
    pub stationary_max_vectors: usize,
    /// Narrow codes are multiplied in integers by up to so many vectors for each expert on average.
    pub batch_rows_of_experts: usize,
    /// The rows that a thread of a transposed product has in flight at once.
    pub vecmat_unroll: usize,
    /// The tiles for matrix units with fragments of 16, of 8, and for none.
    pub tiles_16: Vec<TileShape>,
    pub tiles_8: Vec<TileShape>,
    pub tiles_plain: Vec<TileShape>,
    /// A tile to try before those, for results in a half type and in f32.
    pub first_half_tile: Option<TileShape>,
    pub first_f32_tile: Option<TileShape>,

    /// From this many queries, attention is done in tiles.
    pub attention_tiled_queries: usize,
    /// The tiles of attention on matrix units. The best come first.
    pub attention_tiles: Vec<AttentionTile>,
    /// Subgroups in a workgroup of attention for a few queries.
    pub attention_subgroups: usize,

    /// Terms of a long reduction that a thread of a loop kernel has in flight at once.
    pub loop_fold_unroll: usize,
    /// The most threads that share one item of a loop kernel.
    pub loop_max_threads: usize,
    /// The time of one small dispatch among many, in cycles of the GPU.
    pub dispatch_cycles: u64,
    /// A replayed step up to both of these is cheaper to run in vain than to skip, which means waiting for the GPU.
    pub masked_max_dispatches: u64,
    pub masked_max_work: u64,
}

impl TuningProfile {
    pub fn built_in(class: Class) -> Self {
        Self::with(class, &Settings::new()).expect("the built-in defaults are a whole profile")
    }

    /// The defaults of a `class` with some `changes`. There is none if a change is not among the candidates, which the
    /// tests cover.
    pub fn with(class: Class, changes: &Settings) -> Option<Self> {
        let mut settings = BUILT_IN.defaults.clone();
        settings.extend(class.cores().map(|cores| ("cores".into(), cores.into())));
        if matches!(class, Class::Apple { .. }) {
            settings.extend(BUILT_IN.apple.clone());
        }
        for (name, value) in changes {
            Self::candidates(name).contains(value).then(|| settings.insert(name.clone(), value.clone()))?;
        }
        serde_json::from_value(settings.into()).ok()
    }

    /// The values that the field `name` may have instead of its default.
    pub fn candidates(name: &str) -> &'static [Value] {
        BUILT_IN.candidates.get(name).map_or(&[], Vec::as_slice)
    }

    /// The cores, rounded down to a power of two.
    pub fn round_cores(&self) -> usize {
        1 << self.cores.ilog2()
    }

    /// The instructions that all the cores' threads get through in the time that it takes to start a dispatch.
    pub fn dispatch_work(&self) -> u64 {
        self.dispatch_cycles * 64 * self.cores as u64
    }

    /// Workgroups that keep nearly all the cores busy.
    pub fn busy_workgroups(&self) -> usize {
        self.cores - self.cores / 11
    }

    /// Threads that it takes to fill the GPU.
    pub fn resident_threads(&self) -> usize {
        2048 * self.round_cores()
    }

    /// The fewest threads that hide most of each other's waiting: eight subgroups on each core.
    pub fn busy_threads(&self) -> usize {
        self.resident_threads() / 8
    }
}

/// Replacements for the built-in tuning of products, to try on another GPU. They change speed and rounding.
///
/// The shapes describe today's kernels, and may change with any minor version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// For matrix-vector products, which then work in floats and leave a norm to a kernel of its own.
    pub matvec: Option<MatvecShape>,
    /// For the tiled products that are large enough for it, if it fits in workgroup memory.
    pub tile: Option<TileShape>,
}

impl Tuning {
    /// Whether every number is in its documented range.
    pub(crate) fn is_valid(&self) -> bool {
        let power = |number: usize, range: RangeInclusive<usize>| number.is_power_of_two() && range.contains(&number);
        let matvec = |MatvecShape { threads, rows, chunk, unroll }| {
            power(threads, 32..=256) && (1..=16).contains(&rows) && power(chunk, 8..=32) && (1..=8).contains(&unroll)
        };
        let tile = |TileShape { rows, columns, depth, down, across }| {
            let sides = power(rows, 16..=256) && power(columns, 16..=256) && power(depth, 16..=128);
            sides && power(down, 1..=rows / 16) && power(across, 1..=columns / 16) && down * across <= 8
        };
        self.matvec.is_none_or(matvec) && self.tile.is_none_or(tile)
    }
}

/// How a tiled product is shared among threads. Each number is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct TileShape {
    /// Rows of the output for each workgroup: 16 to 256.
    pub rows: usize,
    /// Columns of the output for each workgroup: 16 to 256.
    pub columns: usize,
    /// Terms of each sum in one step: 16 to 128.
    pub depth: usize,
    /// With matrix units, the subgroups that share the rows, at least 16 each.
    pub down: usize,
    /// The subgroups that share the columns, at least 16 each. There are at most 8 in all.
    pub across: usize,
}

/// How a matrix-vector product is shared among threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct MatvecShape {
    /// Threads in a workgroup, all along one row: 32, 64, 128 or 256.
    pub threads: usize,
    /// Rows for each workgroup: 1 to 16.
    pub rows: usize,
    /// Quantized weights that a thread takes at a time: 8, 16 or 32.
    pub chunk: usize,
    /// Chunks of each row in flight at once: 1 to 8.
    pub unroll: usize,
}

/// How attention on matrix units is shared among threads. Each number is a power of two.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct AttentionTile {
    pub subgroups: usize,
    /// The queries of a subgroup. They become at least half its lanes, and at most all.
    pub rows: usize,
    /// The keys of a step: at least 16.
    pub step: usize,
}
