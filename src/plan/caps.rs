//! What the compiler may assume of an adapter.

/// An adapter's limits and features, and the choices that a device was opened with.
#[derive(Clone, Debug)]
pub struct Caps {
    pub max_buffer_bytes: u64,
    /// A multiple of [`Caps::WINDOW_ALIGNMENT`].
    pub max_binding_bytes: u64,
    /// Storage bindings in one kernel.
    pub max_bindings: usize,
    pub max_workgroups: u64,
    /// Loop iterations in one thread of one dispatch, over all its loops.
    pub max_iterations: u64,
    /// 0 if the adapter has no immediates.
    pub immediate_bytes: u32,
    /// The smallest subgroup that the adapter may use, if it has subgroup operations.
    pub min_subgroup: Option<usize>,
    /// Whether shaders can store a u16.
    pub int16: bool,
    pub fuse: bool,
    pub matvec: Option<MatvecShape>,
}

impl Caps {
    /// No adapter asks for more.
    pub const WINDOW_ALIGNMENT: u64 = 256;

    /// Instructions in one dispatch and in one submission: a fraction of a second on an integrated GPU, well inside
    /// the watchdogs of Windows and macOS.
    pub const MAX_WORK: u64 = 1 << 35;
}

/// How a matrix-vector product is shared among threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatvecShape {
    /// Threads in a workgroup, all along one row: 32, 64, 128 or 256.
    pub threads: usize,
    /// Rows for each workgroup: 1 to 16.
    pub rows: usize,
    /// Words of weights in one load: 1, 2 or 4.
    pub words: usize,
    /// Loads of each row in flight at once: 1 to 8.
    pub unroll: usize,
}
