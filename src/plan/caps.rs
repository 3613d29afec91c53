//! What the compiler may assume of an adapter.

use super::{Class, Tuning, TuningProfile};
use crate::graph::DType;
use std::ops::RangeInclusive;

/// An adapter's limits and features.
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
    /// Whether shaders can convert to f16, and that rounds and overflows as IEEE 754 does.
    pub rounds_halves: bool,
    /// Whether shaders can store a u16.
    pub int16: bool,
    /// Whether work that the system killed is reported as done, as on Metal.
    pub fails_silently: bool,
    /// Whether the host can write into the buffers that kernels read, at no cost to those.
    pub unified_memory: bool,
    /// Whether it runs on the CPU.
    pub is_software: bool,
    /// Whether kernels check each access to a buffer, and buffers start full of NaN.
    pub guarded: bool,
    /// Whether its features are being checked, and so may not be what they claim.
    pub is_on_trial: bool,
    /// Instructions in one dispatch and in one submission: a fraction of a second, well inside the watchdogs of Windows
    /// and macOS.
    pub max_work: u64,
    pub class: Class,
}

impl Caps {
    /// No adapter asks for more.
    pub const WINDOW_ALIGNMENT: u64 = 256;

    /// The most threads in a workgroup that uses subgroups. In one of 1,024 threads that was short of registers,
    /// NVIDIA's driver 580 gave wrong sums and no error. Up to this size, a thread has all the registers it can use.
    /// The tiled product and the matvecs that stage their vectors need few enough to have twice as many threads.
    pub const MAX_SUBGROUP_THREADS: usize = 256;

    /// The size of a scratch buffer.
    pub const SCRATCH_BYTES: usize = 1 << 18;

    /// The bytes in each buffer of an array of `bytes`, but the last. If there are several, each is whole bindings.
    pub fn buffer_bytes(&self, bytes: u64) -> u64 {
        let whole_bindings = self.max_buffer_bytes / self.max_binding_bytes * self.max_binding_bytes;
        if bytes <= self.max_buffer_bytes { self.max_buffer_bytes } else { whole_bindings }
    }

    /// Whether a kernel cannot have this many storage bindings.
    pub fn is_short_of(&self, bindings: usize) -> bool {
        bindings > self.max_bindings + usize::from(self.guarded)
    }

    /// Whether a subnormal f16 keeps its value when it is widened. WGSL does not promise it, but Metal does, and the
    /// GPUs that have matrix units for f16 elsewhere have all of IEEE's format.
    pub fn keeps_subnormal_halves(&self) -> bool {
        self.matrix_side.is_some()
    }

    /// Whether the tiled product of operands of this dtype runs on matrix units.
    pub fn has_units_for(&self, dtype: DType) -> bool {
        self.matrix_side.is_some() && dtype != DType::F32
    }

    /// The size of every subgroup, if it is always the same.
    pub fn subgroup_size(&self) -> Option<usize> {
        self.subgroups.as_ref().filter(|sizes| sizes.start() == sizes.end()).map(|sizes| *sizes.start())
    }

    /// How many neighbouring threads are sure to share a subgroup, for the kernels that use `shaders/lanes.wgsl`.
    /// Where the size varies, it is at most 32, so that a ballot fits in a word.
    pub fn lanes(&self) -> Option<usize> {
        let least = self.subgroups.as_ref().filter(|sizes| *sizes.start() >= 8).map(|sizes| 32.min(*sizes.start()));
        self.subgroup_size().or(least)
    }

    /// The threads in a workgroup that wants this many `clusters` of [`Caps::lanes`]. They fill whole subgroups.
    pub fn threads_in_clusters(&self, clusters: usize) -> Option<usize> {
        let largest = *self.subgroups.as_ref()?.end();
        Some((clusters * self.lanes()?).max(largest).min(Self::MAX_SUBGROUP_THREADS))
    }

    /// The same limits, for kernels that use no feature that WebGPU lacks.
    pub fn portable(&self) -> Self {
        Self { subgroups: None, matrix_side: None, byte_dots: false, rounds_halves: false, ..self.clone() }
    }
}

/// What a plan is made for.
#[derive(Clone, Debug)]
pub struct Target {
    pub caps: Caps,
    pub profile: TuningProfile,
    /// The user's own choices, which come before the profile's.
    pub overrides: Tuning,
    /// Whether operations may share a kernel.
    pub fuse: bool,
}

impl Target {
    /// An adapter with the built-in tuning.
    pub fn new(caps: Caps) -> Self {
        Self { profile: TuningProfile::built_in(caps.class), caps, overrides: Tuning::default(), fuse: true }
    }
}
