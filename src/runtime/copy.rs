//! Copies of whole arrays. On NVIDIA's GPUs, a kernel does a large one several times faster than a copy command.

use super::Lease;
use super::pipelines::{Pipeline, compile};
use super::stream::{Bound, Stream};
use crate::Result;
use crate::plan::{Checks, Dispatch, Kernel};
use std::sync::Arc;

/// A smaller copy is not worth compiling a kernel for.
const LEAST_KERNEL_BYTES: u64 = 1 << 20;
/// What one workgroup of `shaders/copy.wgsl` takes, and one dispatch at most.
const WORKGROUP_BYTES: u64 = 1 << 14;
const DISPATCH_BYTES: u64 = 1 << 28;

impl Stream {
    /// The kernel for a copy of so many `bytes`, if it should have one.
    pub fn prepare_copy(&mut self, bytes: u64) -> Result<Option<Arc<Pipeline>>> {
        let is_large = bytes >= LEAST_KERNEL_BYTES;
        if is_large && self.copy_kernel.is_none() {
            let (source, writes) = (include_str!("../../shaders/copy.wgsl").to_owned(), vec![false, true]);
            let kernel = Kernel { source, writes, param_bytes: 0, uniform: false, checks: Checks::Usual };
            self.copy_kernel = Some(compile(&self.gpu, &kernel)?);
        }
        Ok(self.copy_kernel.clone().filter(|_| is_large))
    }

    /// Copies the first `bytes` of one array's buffers to another's.
    pub fn copy_array(&mut self, from: &Lease, to: &Lease, bytes: u64) -> Result<()> {
        let kernel = self.prepare_copy(bytes)?;
        for (to, range) in to.covering(bytes) {
            let (from, bytes) = (from.locate(range.start).0, range.end - range.start);
            match &kernel {
                Some(kernel) => self.copy_by_kernel(kernel, [from, to], bytes.next_multiple_of(16))?,
                None => self.copy((&from.buffer, 0), (&to.buffer, 0), bytes.next_multiple_of(4)),
            }
        }
        Ok(())
    }

    fn copy_by_kernel(&mut self, pipeline: &Pipeline, both: [&Lease; 2], all_bytes: u64) -> Result<()> {
        let most = self.gpu.max_binding_bytes.min(DISPATCH_BYTES);
        (0..all_bytes).step_by(most as usize).try_for_each(|offset| {
            let bytes = most.min(all_bytes - offset);
            let buffers = both.map(|lease| Bound { buffer: &lease.buffer, id: lease.id(), offset, bytes });
            let workgroups = [bytes.div_ceil(WORKGROUP_BYTES) as u32, 1, 1];
            let dispatch =
                Dispatch { kernel: 0, label: "copy".into(), bindings: vec![], params: vec![], workgroups, work: bytes };
            self.dispatch(&dispatch, pipeline, &buffers, &[], false)
        })
    }
}
