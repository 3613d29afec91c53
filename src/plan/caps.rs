//! What the compiler may assume of an adapter.

use std::ops::RangeInclusive;

/// An adapter's limits and features, and the choices that a device was opened with.
#[derive(Clone, Debug)]
pub struct Caps {
    pub max_buffer_bytes: u64,
    /// A multiple of [`Caps::WINDOW_ALIGNMENT`].
    pub max_binding_bytes: u64,
    /// Storage bindings in one kernel. A guarded one may have one more, for its reports.
    pub max_bindings: usize,
    pub max_workgroups: u64,
    /// Threads in a workgroup: at least 256.
    pub max_threads: usize,
    /// Loop iterations in one thread of one dispatch, over all its loops.
    pub max_iterations: u64,
    /// 0 if the adapter has no immediates.
    pub immediate_bytes: u32,
    pub workgroup_bytes: usize,
    /// The sizes that a subgroup may have, if the adapter has subgroup operations.
    pub subgroups: Option<RangeInclusive<usize>>,
    /// The side of the square f16 matrices that its matrix units multiply into f32.
    pub matrix_side: Option<usize>,
    /// Whether a dot product of four bytes is one instruction.
    pub byte_dots: bool,
    /// Whether shaders can store a u16.
    pub int16: bool,
    /// Whether work that the system killed is reported as done, as on Metal.
    pub fails_silently: bool,
    /// Whether kernels check each access to a buffer, and buffers start full of NaN.
    pub guarded: bool,
    pub fuse: bool,
    pub tuning: Tuning,
}

impl Caps {
    /// No adapter asks for more.
    pub const WINDOW_ALIGNMENT: u64 = 256;

    /// Instructions in one dispatch and in one submission: a fraction of a second on an integrated GPU, well inside
    /// the watchdogs of Windows and macOS.
    pub const MAX_WORK: u64 = 1 << 35;

    /// The most threads in a workgroup that uses subgroups. In one of 1,024 threads that was short of registers,
    /// NVIDIA's driver 580 gave wrong sums and no error. Up to this size, a thread has all the registers it can use.
    /// The tiled product has at most 8 subgroups instead, which comes to the same on NVIDIA.
    pub const MAX_SUBGROUP_THREADS: usize = 256;

    /// The size of a scratch buffer.
    pub const SCRATCH_BYTES: usize = 1 << 18;

    /// Whether a kernel cannot have this many storage bindings.
    pub fn is_short_of(&self, bindings: usize) -> bool {
        bindings > self.max_bindings + usize::from(self.guarded)
    }

    /// Whether a subnormal f16 keeps its value when it is widened. WGSL does not promise it, but Metal does, and the
    /// GPUs that have matrix units for f16 elsewhere have all of IEEE's format.
    pub fn keeps_subnormal_halves(&self) -> bool {
        self.matrix_side.is_some()
    }

    /// The size of every subgroup, if it is always the same.
    pub fn subgroup_size(&self) -> Option<usize> {
        self.subgroups.as_ref().filter(|sizes| sizes.start() == sizes.end()).map(|sizes| *sizes.start())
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
