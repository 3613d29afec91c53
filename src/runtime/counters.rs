//! What a device holds, and what it has done.

use std::ops::Sub;

/// What a device holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// Bytes in the buffers of arrays and of running work. Sizes are rounded up, by at most a sixteenth.
    pub live_bytes: u64,
    /// The buffers that hold `live_bytes`.
    pub live_buffers: usize,
    /// The most that `live_bytes` has been since [`Device::reset_peak`](crate::Device::reset_peak).
    pub peak_bytes: u64,
    /// Bytes in idle buffers, kept for reuse.
    pub pooled_bytes: u64,
    /// The buffers that hold `pooled_bytes`.
    pub pooled_buffers: usize,
    /// Nodes in the graph, evaluated or not.
    pub nodes: usize,
    /// Plans in the cache.
    pub plans: usize,
    /// Compiled shaders in the cache.
    pub pipelines: usize,
    /// All buffers by wgpu's own count, including those for transfers.
    pub wgpu_buffers: usize,
    /// Their bytes by wgpu's own count. It counts none on Metal.
    pub wgpu_bytes: u64,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a device has done since it was opened. Subtract an earlier reading to measure some work.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters { $($(#[$doc])* pub $name: u64,)* }

        impl Sub for Counters {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($name: self.$name - earlier.$name,)* }
            }
        }
    };
}

counters! {
    /// Kernels run.
    dispatches,
    /// Batches of work handed to the GPU.
    submissions,
    /// Bytes copied because an array was updated while its old value was still needed.
    copied_bytes,
    /// Bytes moved from the host to the GPU.
    uploaded_bytes,
    /// GPU buffers allocated.
    buffers_created,
    /// Sets of buffers bound for the first time.
    bind_groups_created,
    /// Shaders compiled.
    pipelines_created,
    /// Graphs planned.
    plans_created,
}

impl Counters {
    /// Buffers, bind groups, pipelines and plans together. Repeating work after warm-up adds none.
    pub fn created(&self) -> u64 {
        self.buffers_created + self.bind_groups_created + self.pipelines_created + self.plans_created
    }
}
