//! Zeroed buffers through which the workgroups of one dispatch hand each other values, and which they leave zeroed.
//!
//! wgpu puts a barrier between two dispatches of a pass that write one buffer. So each takes another, and a new pass
//! starts when all have been taken.

use super::Lease;
use super::pool::Usage;
use super::stream::Stream;
use crate::Result;
use crate::plan::Caps;
use std::sync::Arc;

const MAX_BUFFERS: usize = 32;

#[derive(Default)]
pub struct Scratch {
    buffers: Vec<Arc<Lease>>,
    /// How many the evaluation has taken. A dispatch thus gets the same one in each run, wherever its batches end.
    pub taken: usize,
}

impl Stream {
    /// Makes the buffers for a plan in which so many `dispatches` need one.
    pub fn prepare_scratch(&mut self, dispatches: usize) -> Result<()> {
        while self.scratch.buffers.len() < dispatches.min(MAX_BUFFERS) {
            self.scratch.buffers.push(Arc::new(self.gpu.acquire(Usage::Scratch, Caps::SCRATCH_BYTES as u64)?));
        }
        Ok(())
    }

    /// The buffer for the next dispatch.
    pub fn take_scratch(&mut self) -> Arc<Lease> {
        if self.scratch.taken > 0 && self.scratch.taken.is_multiple_of(MAX_BUFFERS) {
            self.end_pass();
        }
        let Scratch { buffers, taken } = &mut self.scratch;
        *taken += 1;
        buffers[(*taken - 1) % buffers.len()].clone()
    }
}
