//! Moving bytes to the host: results, and the status of an evaluation's checks.

use super::gpu::Mapped;
use super::pool::Usage;
use super::stream::Stream;
use super::{Lease, lock};
use crate::plan::STATUS_SITES;
use crate::{Error, Result};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

pub const STATUS_BYTES: u64 = 8 * STATUS_SITES as u64;

pub(super) fn map_on_submit(encoder: &wgpu::CommandEncoder, buffer: &wgpu::Buffer, mode: wgpu::MapMode) -> Mapped {
    let mapped = Mapped::default();
    let signal = mapped.clone();
    encoder.map_buffer_on_submit(buffer, mode, .., move |outcome| drop(signal.set(outcome)));
    mapped
}

/// Bytes that are on their way to the host.
pub struct Readback {
    staging: Lease,
    bytes: usize,
    mapped: Mapped,
    submission: Option<wgpu::SubmissionIndex>,
}

impl Stream {
    /// Submits everything so far, and then a copy of some `bytes` of `from`. The first must start a word.
    pub fn read(&mut self, from: &wgpu::Buffer, bytes: Range<u64>) -> Result<Readback> {
        let size = bytes.end - bytes.start;
        let staging = self.gpu.acquire(Usage::Readback, size)?;
        let encoder = self.encoder();
        encoder.copy_buffer_to_buffer(from, bytes.start, &staging.buffer, 0, size.next_multiple_of(4));
        let mapped = map_on_submit(encoder, &staging.buffer, wgpu::MapMode::Read);
        let submitted = self.submit();
        let readback = Readback { staging, bytes: size as usize, mapped, submission: self.last() };
        submitted.map(|()| readback)
    }
}

impl Readback {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_ready(&self) -> bool {
        self.mapped.get().is_some()
            || self.staging.gpu().poll(wgpu::PollType::Poll).is_err()
            || self.mapped.get().is_some()
    }

    /// Waits for the work that makes these bytes, and for nothing later.
    pub fn wait<T>(&self, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.staging.gpu().wait_mapped(&self.mapped, self.submission.as_ref())?;
        let view = self.staging.buffer.get_mapped_range(..).map_err(|error| Error::Device(error.to_string()))?;
        Ok(take(&view[..self.bytes]))
    }
}

impl Drop for Readback {
    fn drop(&mut self) {
        // This also cancels a mapping that is still to come. A buffer whose mapping failed is not mapped.
        let _ = self.staging.gpu().scoped(wgpu::ErrorFilter::Validation, || self.staging.buffer.unmap());
    }
}

/// The outcome of the checks of one evaluation.
pub struct Status {
    pending: Mutex<Option<Arc<Readback>>>,
    /// The sites that failed, one bit each, and their errors.
    failures: OnceLock<Vec<(u64, Error)>>,
    messages: Arc<[String]>,
}

impl Status {
    pub(super) fn new(readback: Readback, messages: Arc<[String]>) -> Self {
        Self { pending: Mutex::new(Some(Arc::new(readback))), failures: OnceLock::new(), messages }
    }

    /// Whether the outcome is known, or has arrived.
    pub fn has_arrived(&self) -> bool {
        lock(&self.pending).as_ref().is_none_or(|readback| readback.mapped.get().is_some())
    }

    /// Waits for the evaluation, and gives the first failure among `sites`.
    pub fn check(&self, sites: u64) -> Result<()> {
        let failures = self.failures.get_or_init(|| {
            let readback = lock(&self.pending).clone().expect("it is taken only here");
            let failures = readback.wait(|bytes| self.decode(bytes)).unwrap_or_else(|error| vec![(u64::MAX, error)]);
            lock(&self.pending).take();
            failures
        });
        failures.iter().find(|failure| failure.0 & sites != 0).map_or(Ok(()), |failure| Err(failure.1.clone()))
    }

    fn decode(&self, bytes: &[u8]) -> Vec<(u64, Error)> {
        let sites = bytemuck::pod_collect_to_vec::<u8, [i32; 2]>(bytes).into_iter().enumerate();
        let failed = sites.filter(|(_, [check, _])| *check != 0).map(|(site, [check, index])| {
            (1 << site, Error::Index(self.messages[check as usize - 1].replace("{index}", &index.to_string())))
        });
        failed.collect()
    }
}
