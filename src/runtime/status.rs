//! The words in which kernels report bad indices, and their way back to the host.

use super::stream::{MAX_IN_FLIGHT, Stream};
use super::{Lease, Readback, lock};
use crate::plan::STATUS_SITES;
use crate::{Error, Result};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

pub const STATUS_BYTES: u64 = 8 * STATUS_SITES as u64;

/// The status buffer, and the staging buffers that take turns to bring it back.
///
/// There is one for each submission that can be in flight, so how far the GPU lags behind never makes another.
pub struct Reports {
    /// Cached bind groups name it, so it lasts as long as the device.
    pub buffer: wgpu::Buffer,
    turns: VecDeque<(Arc<Lease>, Option<Arc<Status>>)>,
}

impl Reports {
    pub fn new(stream: &Stream) -> Result<Self> {
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        Ok(Self { buffer: stream.gpu.create_buffer(STATUS_BYTES, usage)?, turns: VecDeque::new() })
    }

    pub fn prepare(&mut self, stream: &Stream) -> Result<()> {
        while self.turns.len() < MAX_IN_FLIGHT {
            self.turns.push_back((stream.staging(STATUS_BYTES)?, None));
        }
        Ok(())
    }

    /// Starts reading what has been reported so far.
    pub fn read(&mut self, stream: &mut Stream, messages: &Arc<[String]>) -> Result<Arc<Status>> {
        self.turns.rotate_left(1);
        let (staging, status) = &mut self.turns[0];
        status.take().inspect(|earlier| earlier.settle());
        let readback = stream.read_through(staging.clone(), &self.buffer, 0..STATUS_BYTES)?;
        Ok(status.insert(Arc::new(Status::new(readback, messages.clone()))).clone())
    }

    /// Waits for every status, and gives the staging buffers back.
    pub fn trim(&mut self) {
        self.turns.drain(..).flat_map(|turn| turn.1).for_each(|status| status.settle());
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
    fn new(readback: Readback, messages: Arc<[String]>) -> Self {
        Self { pending: Mutex::new(Some(Arc::new(readback))), failures: OnceLock::new(), messages }
    }

    /// Whether the outcome is known, or has arrived.
    pub fn has_arrived(&self) -> bool {
        lock(&self.pending).as_ref().is_none_or(|readback| readback.has_arrived())
    }

    fn settle(&self) {
        let _ = self.check(0);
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
