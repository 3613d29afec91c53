//! Moving bytes to the host.

use super::gpu::Mapped;
use super::marker::{MARKER_BYTES, check_passes};
use super::outbox::Submission;
use super::pool::Usage;
use super::stream::Stream;
use super::{Gpu, Lease, lock};
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

pub(super) fn map_on_submit(encoder: &wgpu::CommandEncoder, buffer: &wgpu::Buffer, mode: wgpu::MapMode) -> Mapped {
    let mapped = Mapped::default();
    let signal = mapped.clone();
    encoder.map_buffer_on_submit(buffer, mode, .., move |outcome| drop(signal.set(outcome)));
    mapped
}

/// Bytes that are on their way to the host.
pub struct Readback {
    staging: Arc<Lease>,
    bytes: usize,
    /// What the marker, which follows the bytes, must have counted.
    passes: Option<u32>,
    mapped: Mapped,
    submission: Submission,
}

/// The end of the work so far.
pub enum Fence {
    Submitted(Arc<Gpu>, Option<Submission>),
    Marked(Readback),
}

impl Fence {
    pub fn wait(self) -> Result<()> {
        match self {
            Self::Submitted(gpu, submission) => gpu.wait(submission.as_ref()),
            Self::Marked(readback) => readback.wait(|_| ()),
        }
    }
}

impl Stream {
    /// A buffer to read `bytes` through.
    pub fn staging(&self, bytes: u64) -> Result<Arc<Lease>> {
        let marker = if self.marker.is_some() { MARKER_BYTES } else { 0 };
        self.gpu.acquire(Usage::Readback, bytes.next_multiple_of(4) + marker).map(Arc::new)
    }

    /// Submits everything so far, and then a copy of some `bytes` of `from`. The first must start a word.
    pub fn read(&mut self, from: &wgpu::Buffer, bytes: Range<u64>) -> Result<Readback> {
        let readback = self.record_read(self.staging(bytes.end - bytes.start)?, from, bytes)?;
        self.submit().map(|()| readback)
    }

    /// Like [`Self::read`], through the given buffer. The caller submits before anyone waits for it or drops it.
    pub fn record_read(&mut self, staging: Arc<Lease>, from: &wgpu::Buffer, bytes: Range<u64>) -> Result<Readback> {
        // wgpu remembers a mapping that was cancelled. When its submission ends, it would map the buffer for this read,
        // with the other's bytes.
        let abandoned = lock(&staging.abandoned).clone();
        abandoned.into_iter().try_for_each(|submission| self.gpu.wait(Some(&submission)))?;
        let size = bytes.end - bytes.start;
        let padded = size.next_multiple_of(4);
        let passes = self.copy_with_marker((from, bytes.start), &staging.buffer, padded);
        let mapped = map_on_submit(self.encoder(), &staging.buffer, wgpu::MapMode::Read);
        Ok(Readback { staging, bytes: size as usize, passes, mapped, submission: self.open.clone() })
    }

    pub fn fence(&mut self) -> Result<Fence> {
        match self.marker.as_ref().map(|marker| marker.buffer().clone()) {
            Some(marker) => self.read(&marker, 0..MARKER_BYTES).map(Fence::Marked),
            None => Ok(Fence::Submitted(self.gpu.clone(), self.last())),
        }
    }
}

impl Readback {
    /// Like [`Self::is_ready`], without asking the GPU.
    pub(super) fn has_arrived(&self) -> bool {
        self.mapped.get().is_some()
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_ready(&self) -> bool {
        self.has_arrived() || self.staging.gpu().poll(wgpu::PollType::Poll).is_err() || self.has_arrived()
    }

    /// Waits for the work that makes these bytes, and for nothing later.
    pub fn wait<T>(&self, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.staging.gpu().wait_mapped(&self.mapped, Some(&self.submission))?;
        let view = self.staging.buffer.get_mapped_range(..).map_err(|error| Error::Device(error.to_string()))?;
        if let Some(passes) = self.passes {
            check_passes(self.staging.gpu(), &view[self.bytes.next_multiple_of(4)..], passes)?;
        }
        Ok(take(&view[..self.bytes]))
    }
}

impl Drop for Readback {
    fn drop(&mut self) {
        *lock(&self.staging.abandoned) = (!self.has_arrived()).then(|| self.submission.clone());
        // Commands that have yet to leave would ask for the mapping afterwards.
        self.staging.gpu().outbox.send(&self.submission);
        // This also cancels a mapping that is still to come. A buffer whose mapping failed is not mapped.
        let _ = self.staging.gpu().scoped(wgpu::ErrorFilter::Validation, || self.staging.buffer.unmap());
    }
}
