//! Copies between the pool and an application's buffers, so that neither ever holds one of the other's.

use super::gpu::LOST;
use super::marker::Marker;
use super::pool::Usage;
use super::stream::Stream;
use super::{Fault, Lease, Runner};
use crate::{Error, Result};
use wgpu::{Buffer, BufferUsages};

pub fn check_fits(bytes: u64, buffer: &Buffer, offset: u64) -> Result<()> {
    if offset.saturating_add(bytes) <= buffer.size() {
        return Ok(());
    }
    Err(Error::Invalid(format!("{bytes} bytes from {offset} on pass the end of a buffer of {}", buffer.size())))
}

impl Runner {
    /// Submits a copy by itself, so that a buffer which is mapped, destroyed or another device's spoils nothing else.
    fn copy(&mut self, from: (&Buffer, u64), to: (&Buffer, u64), bytes: u64) -> Result<()> {
        self.stream.start_marker();
        self.stream.submit()?;
        let Stream { gpu, marker, .. } = &mut self.stream;
        gpu.outbox.send_all();
        let submit = || {
            let mut encoder = gpu.create_encoder();
            if !gpu.injected.strikes(Fault::KilledCopy) {
                encoder.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, bytes);
                marker.iter().for_each(|marker| marker.record_move(&mut encoder));
            }
            gpu.queue.submit([encoder.finish()])
        };
        let submitted = gpu.watched(|| gpu.scoped(wgpu::ErrorFilter::Validation, submit));
        let submission = submitted.map_err(|error| Error::Invalid(format!("cannot copy that buffer: {error}")))?;
        marker.iter_mut().for_each(Marker::note_move);
        submission.ok_or_else(|| gpu.fail(LOST)).and_then(|_| gpu.healthy())
    }

    pub fn import(&mut self, buffer: &Buffer, offset: u64, bytes: u64) -> Result<Lease> {
        let lease = self.stream.gpu.acquire(Usage::Storage, bytes)?;
        lease.start_using();
        self.copy((buffer, offset), (&lease.buffer, 0), bytes.next_multiple_of(4)).map(|()| lease)
    }

    pub fn export(&mut self, lease: &Lease, bytes: u64, buffer: &Buffer, offset: u64) -> Result<()> {
        self.copy((&lease.buffer, 0), (buffer, offset), bytes)
    }

    /// A buffer that the pool does not know.
    pub fn create_buffer(&self, bytes: u64, usage: BufferUsages) -> Result<Buffer> {
        let gpu = &self.stream.gpu;
        let descriptor = wgpu::BufferDescriptor { label: None, size: bytes, usage, mapped_at_creation: false };
        let create = || gpu.scoped(wgpu::ErrorFilter::Validation, || gpu.device.create_buffer(&descriptor));
        gpu.scoped(wgpu::ErrorFilter::OutOfMemory, create)
            .map_err(|_| Error::OutOfMemory { bytes, live: gpu.memory().live_bytes })?
            .map_err(|error| Error::Invalid(format!("cannot make that buffer: {error}")))
    }
}
