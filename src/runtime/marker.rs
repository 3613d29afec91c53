//! Finds out that work was killed, on a back end that does not say so.
//!
//! Metal gives each pass, and each run of copies between passes, a command buffer of its own. It completes one that was
//! killed like any other. So each pass ends by adding 1 to a counter, and each read brings that counter back with its
//! bytes. A copy cannot add, so each run of copies ends by moving the counter to a second buffer and clearing the
//! first. If that does not happen, the count starts again from 0.

use super::Gpu;
use super::pipelines::{Pipeline, compile};
use super::stream::Stream;
use crate::Result;
use crate::plan::{Checks, Kernel};
use std::sync::Arc;
use wgpu::BufferUsages;

pub const MARKER_BYTES: u64 = 4;

pub struct Marker {
    /// The first has the counter.
    places: [(wgpu::Buffer, wgpu::BindGroup); 2],
    pipeline: Arc<Pipeline>,
    passes: u32,
}

impl Marker {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let source = include_str!("../../shaders/marker.wgsl").to_owned();
        let kernel = Kernel { source, writes: vec![true], param_bytes: 0, uniform: false, checks: Checks::Usual };
        let pipeline = compile(gpu, &kernel)?;
        let place = || -> Result<_> {
            let buffer =
                gpu.create_buffer(16, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
            let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries };
            let group = gpu.watched(|| gpu.device.create_bind_group(&descriptor));
            Ok((buffer, group))
        };
        Ok(Self { places: [place()?, place()?], pipeline, passes: 0 })
    }

    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.places[0].0
    }

    /// Whether the counter is still 0, so that losing it would not show.
    pub fn is_zero(&self) -> bool {
        self.passes == 0
    }

    pub fn end_pass(&mut self, pass: &mut wgpu::ComputePass, is_killed: bool) {
        pass.set_pipeline(&self.pipeline.pipeline);
        pass.set_bind_group(0, &self.places[0].1, &[]);
        pass.dispatch_workgroups(u32::from(!is_killed), 1, 1);
        self.passes = self.passes.wrapping_add(1);
    }

    /// Records the move of the counter. [`Marker::note_move`] must follow, unless the `encoder` is never submitted.
    pub fn record_move(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(self.buffer(), 0, &self.places[1].0, 0, MARKER_BYTES);
        encoder.clear_buffer(self.buffer(), 0, Some(MARKER_BYTES));
    }

    pub fn note_move(&mut self) {
        self.places.swap(0, 1);
    }
}

impl Stream {
    /// Makes sure that the counter, if there is one, is not 0.
    pub fn start_marker(&mut self) {
        if self.marker.as_ref().is_some_and(Marker::is_zero) {
            self.pass(None);
            self.end_pass();
        }
    }

    /// Records the copy of a read, and then one of the counter, if there is one, to just after those bytes. Says what
    /// the counter should be.
    pub fn copy_with_marker(&mut self, from: (&wgpu::Buffer, u64), to: &wgpu::Buffer, bytes: u64) -> Option<u32> {
        // Each read counts a pass, so what an earlier one left in the staging buffer cannot pass for its own.
        if self.marker.is_some() {
            self.pass(None);
        }
        self.copy(from, (to, 0), bytes);
        let (counter, passes) = self.marker.as_ref().map(|marker| (marker.buffer().clone(), marker.passes))?;
        self.copy((&counter, 0), (to, bytes), MARKER_BYTES);
        Some(passes)
    }
}

/// Fails the device unless the counter at the start of `bytes` is `expected`.
pub fn check_passes(gpu: &Gpu, bytes: &[u8], expected: u32) -> Result<()> {
    if bytes.starts_with(&expected.to_le_bytes()) {
        return Ok(());
    }
    Err(gpu.fail("some of its work did not finish, as when the system's watchdog stops it"))
}
