//! Moving bytes to the GPU, through a ring of mapped buffers.
//!
//! An upload is a copy among the other commands. `Queue::write_buffer` would run before them, and so could overwrite
//! a recycled buffer that earlier work has yet to read.

use super::gpu::Mapped;
use super::stream::Stream;
use super::{Gpu, Lease};
use crate::{Error, Result};
use std::collections::VecDeque;

/// Supplies an array's bytes when they are first needed: row-major and little-endian.
///
/// It is called during an evaluation, so it must not evaluate arrays of the same device.
pub trait Source: Send + Sync {
    /// Fills `into` with the bytes from `offset` on.
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()>;
}

struct Staging {
    buffer: wgpu::Buffer,
    mapped: Mapped,
    submission: Option<wgpu::SubmissionIndex>,
}

/// Staging buffers that take turns. The first is being filled.
pub struct Ring {
    count: usize,
    bytes: u64,
    buffers: VecDeque<Staging>,
    used: u64,
    /// Mapped memory is write-only, and a source needs a slice.
    scratch: Vec<u8>,
}

impl Ring {
    /// A ring for small uploads, and one that only large uploads pay for.
    pub fn pair() -> [Self; 2] {
        [(8, 1 << 18), (3, 1 << 24)].map(|(count, bytes)| Self {
            count,
            bytes,
            buffers: VecDeque::new(),
            used: 0,
            scratch: Vec::new(),
        })
    }

    /// Puts `bytes` of `source` in the first buffer, which has room, and says where.
    fn stage(&mut self, gpu: &Gpu, source: &dyn Source, offset: u64, bytes: u64) -> Result<(wgpu::Buffer, u64)> {
        // All are made at once, so that how many there are does not depend on timing.
        while self.buffers.len() < self.count {
            let buffer = gpu.create_buffer(self.bytes, wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC)?;
            self.buffers.push_back(Staging { buffer, mapped: Mapped::new(Ok(()).into()), submission: None });
        }
        let padded = bytes.next_multiple_of(wgpu::MAP_ALIGNMENT);
        self.scratch.resize(self.scratch.len().max(padded as usize), 0);
        source.read(offset, &mut self.scratch[..bytes as usize])?;

        let (staging, at) = (&self.buffers[0], self.used);
        gpu.wait_mapped(&staging.mapped, staging.submission.as_ref())?;
        let view = staging.buffer.get_mapped_range_mut(at..at + padded);
        view.map_err(|error| Error::Device(error.to_string()))?.copy_from_slice(&self.scratch[..padded as usize]);
        self.used += padded;
        Ok((staging.buffer.clone(), at))
    }

    pub fn before_submit(&mut self, encoder: &wgpu::CommandEncoder) {
        if let Some(staging) = self.buffers.front_mut().filter(|_| self.used > 0) {
            staging.buffer.unmap();
            staging.mapped = super::readback::map_on_submit(encoder, &staging.buffer, wgpu::MapMode::Write);
        }
    }

    pub fn after_submit(&mut self, submission: Option<&wgpu::SubmissionIndex>) {
        if std::mem::take(&mut self.used) > 0 {
            self.buffers[0].submission = submission.cloned();
            self.buffers.rotate_left(1);
        }
    }
}

impl Stream {
    pub fn upload(&mut self, source: &dyn Source, bytes: u64, to: &Lease) -> Result<()> {
        let ring = usize::from(bytes > self.rings[0].bytes);
        let most = self.rings[ring].bytes;
        for offset in (0..bytes).step_by(most as usize) {
            let piece = most.min(bytes - offset);
            if self.rings[ring].used + piece > most {
                self.submit()?;
            }
            let (staging, at) = self.rings[ring].stage(&self.gpu, source, offset, piece)?;
            self.encoder().copy_buffer_to_buffer(&staging, at, &to.buffer, offset, piece.next_multiple_of(4));
        }
        self.gpu.count(|counters| counters.uploaded_bytes += bytes);
        Ok(())
    }
}
