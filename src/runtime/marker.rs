//! Finds out that work was killed, on a back end that does not say so.
//!
//! Metal gives each pass a command buffer of its own, and completes one that its watchdog killed like any other. So
//! each pass ends by adding 1 to a counter, and each read brings that counter back with its bytes.

use super::Gpu;
use super::pipelines::{Pipeline, compile};
use super::stream::Stream;
use crate::Result;
use crate::plan::{Checks, Kernel};
use std::sync::Arc;

pub const MARKER_BYTES: u64 = 4;

pub struct Marker {
    pub buffer: wgpu::Buffer,
    pipeline: Arc<Pipeline>,
    group: wgpu::BindGroup,
    passes: u32,
}

impl Marker {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let source = include_str!("../../shaders/marker.wgsl").to_owned();
        let kernel =
            Kernel { source, library: "", writes: vec![true], param_bytes: 0, uniform: false, checks: Checks::Usual };
        let pipeline = compile(gpu, &kernel)?;
        let buffer = gpu.create_buffer(16, wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC)?;
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries };
        Ok(Self { group: gpu.watched(|| gpu.device.create_bind_group(&descriptor)), buffer, pipeline, passes: 0 })
    }

    pub fn end(&mut self, pass: &mut wgpu::ComputePass, is_killed: bool) {
        pass.set_pipeline(&self.pipeline.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(u32::from(!is_killed), 1, 1);
        self.passes = self.passes.wrapping_add(1);
    }
}

impl Stream {
    /// Copies the counter, if there is one, and says what it should be.
    pub fn copy_marker(&mut self, to: &wgpu::Buffer, offset: u64) -> Option<u32> {
        let counter = self.marker.as_ref()?.buffer.clone();
        // Each read counts a pass, so what an earlier one left in the staging buffer cannot pass for its own.
        self.pass(None);
        self.encoder().copy_buffer_to_buffer(&counter, 0, to, offset, MARKER_BYTES);
        self.marker.as_ref().map(|marker| marker.passes)
    }
}

/// Fails the device unless the counter at the start of `bytes` is `expected`.
pub fn check_passes(gpu: &Gpu, bytes: &[u8], expected: u32) -> Result<()> {
    if bytes.starts_with(&expected.to_le_bytes()) {
        return Ok(());
    }
    Err(gpu.fail("some of its work did not finish, as when the system's watchdog stops it"))
}
