//! Moving bytes to the GPU, through a ring of mapped buffers.
//!
//! An upload is a copy among the other commands. `Queue::write_buffer` would run before them, and so could overwrite
//! a recycled buffer that earlier work has yet to read. With unified memory, a large buffer that no work has used yet
//! is written in place instead, which is how a model's weights arrive.

use super::gpu::Mapped;
use super::outbox::Submission;
use super::stream::Stream;
use super::{Gpu, Lease};
use crate::{Error, Result, parallel};
use rayon::prelude::*;
use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What one thread reads at a time.
const PIECE_BYTES: usize = 1 << 19;

/// Supplies an array's bytes when they are first needed: row-major and little-endian.
///
/// It is called during an evaluation, so it must not evaluate arrays of the same device. A large array is read in
/// pieces, by several threads at once. If it panics, the evaluation fails with an error.
pub trait Source: Send + Sync {
    /// Fills `into` with the bytes from `offset` on.
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()>;
}

/// Writes some `bytes` of `source` into a mapped `buffer`, from `at` on.
fn fill(buffer: &wgpu::Buffer, at: u64, source: &dyn Source, bytes: Range<u64>) -> Result<()> {
    let len = bytes.end - bytes.start;
    let view = buffer.get_mapped_range_mut(at..at + len.next_multiple_of(wgpu::MAP_ALIGNMENT));
    let mut view = view.map_err(|error| Error::Device(error.to_string()))?;
    let (mut rest, mut pieces) = (view.slice(..len as usize), Vec::new());
    while !rest.is_empty() {
        let start = bytes.start + (pieces.len() * PIECE_BYTES) as u64;
        pieces.extend(rest.split_off(..PIECE_BYTES.min(rest.len())).map(|piece| (start, piece)));
    }
    // Mapped memory is write-only, and a source needs a slice.
    let fill_piece = |scratch: &mut Vec<u8>, (start, mut piece): (u64, wgpu::WriteOnly<[u8]>)| {
        scratch.resize(piece.len(), 0);
        // A panic would keep the evaluation from noting which arrays it has overwritten.
        let outcome = catch_unwind(AssertUnwindSafe(|| source.read(start, scratch)));
        outcome
            .unwrap_or_else(|_| Err(Error::Invalid("an array's `Source` panicked".into())))
            .map(|()| piece.copy_from_slice(scratch))
    };
    match pieces.len() {
        1 => fill_piece(&mut Vec::new(), pieces.remove(0)),
        _ => parallel::run(|| pieces.into_par_iter().try_for_each_init(Vec::new, fill_piece)),
    }
}

/// Writes straight into a `buffer` that no command has named, so that mapping it waits for nothing.
fn write_in_place(gpu: &Gpu, source: &dyn Source, bytes: Range<u64>, buffer: &wgpu::Buffer) -> Result<()> {
    let mapped = Mapped::default();
    let signal = mapped.clone();
    let padded = (bytes.end - bytes.start).next_multiple_of(wgpu::MAP_ALIGNMENT);
    gpu.watched(|| buffer.map_async(wgpu::MapMode::Write, ..padded, move |outcome| drop(signal.set(outcome))));
    gpu.poll(wgpu::PollType::Poll)?;
    gpu.wait_mapped(&mapped, None)?;
    let filled = fill(buffer, 0, source, bytes);
    gpu.watched(|| buffer.unmap());
    filled
}

struct Staging {
    buffer: wgpu::Buffer,
    mapped: Mapped,
    submission: Option<Submission>,
}

/// Staging buffers that take turns. The first is being filled.
pub struct Ring {
    count: usize,
    bytes: u64,
    buffers: VecDeque<Staging>,
    used: u64,
}

impl Ring {
    /// A ring for small uploads, and one that only large uploads pay for.
    pub fn pair() -> [Self; 2] {
        [(8, 1 << 18), (3, 1 << 24)].map(|(count, bytes)| Self { count, bytes, buffers: VecDeque::new(), used: 0 })
    }

    /// Makes all the buffers at once, so that how many there are does not depend on timing.
    fn prepare(&mut self, gpu: &Gpu) -> Result<()> {
        while self.buffers.len() < self.count {
            let buffer = gpu.create_buffer(self.bytes, wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC)?;
            self.buffers.push_back(Staging { buffer, mapped: Mapped::new(Ok(()).into()), submission: None });
        }
        Ok(())
    }

    /// Puts `bytes` of `source` in the first buffer, which has room, and says where.
    fn stage(&mut self, gpu: &Gpu, source: &dyn Source, offset: u64, bytes: u64) -> Result<(wgpu::Buffer, u64)> {
        let padded = bytes.next_multiple_of(wgpu::MAP_ALIGNMENT);
        let (staging, at) = (&self.buffers[0], self.used);
        gpu.wait_mapped(&staging.mapped, staging.submission.as_ref())?;
        fill(&staging.buffer, at, source, offset..offset + bytes)?;
        self.used += padded;
        Ok((staging.buffer.clone(), at))
    }

    /// Gives the first buffer, if it has been used, to the batch that ends with `encoder`.
    pub fn end_batch(&mut self, encoder: &wgpu::CommandEncoder, submission: &Submission) {
        if std::mem::take(&mut self.used) > 0 {
            let staging = &mut self.buffers[0];
            staging.buffer.unmap();
            staging.mapped = super::readback::map_on_submit(encoder, &staging.buffer, wgpu::MapMode::Write);
            staging.submission = Some(submission.clone());
            self.buffers.rotate_left(1);
        }
    }
}

impl Stream {
    /// The number of the ring for an upload of `bytes`, which is then ready.
    pub fn prepare_upload(&mut self, bytes: u64) -> Result<usize> {
        let ring = usize::from(bytes > self.rings[0].bytes);
        self.rings[ring].prepare(&self.gpu).map(|()| ring)
    }

    /// Fills the buffer of `to` with some `bytes` of `source`.
    pub fn upload(&mut self, source: &dyn Source, bytes: Range<u64>, to: &Lease) -> Result<()> {
        if to.start_using() && to.buffer.usage().contains(wgpu::BufferUsages::MAP_WRITE) {
            return write_in_place(&self.gpu, source, bytes, &to.buffer);
        }
        let ring = self.prepare_upload(bytes.end - bytes.start)?;
        let most = self.rings[ring].bytes;
        for offset in bytes.clone().step_by(most as usize) {
            let piece = most.min(bytes.end - offset);
            if self.rings[ring].used + piece > most {
                self.submit()?;
            }
            let (staging, at) = self.rings[ring].stage(&self.gpu, source, offset, piece)?;
            self.copy((&staging, at), (&to.buffer, offset - bytes.start), piece.next_multiple_of(4));
        }
        Ok(())
    }
}
