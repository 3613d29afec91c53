//! The words in which kernels report bad indices, and their way back to the host.

use super::stream::{MAX_IN_FLIGHT, Stream};
use super::{Deferred, Lease, Readback};
use crate::plan::CheckDependents;
use crate::{Error, Result};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// Each check has two words: whether it failed, and with what index.
const CHECK_BYTES: u64 = 8;

/// The status buffer has room for at least this many, so that few programs ever replace it.
const MIN_CHECKS: usize = 256;

/// The status buffer, and the staging buffers that take turns to bring it back.
///
/// There is one for each batch that can be in flight, so how far the GPU lags behind never makes another.
pub struct Reports {
    /// Cached bind groups know it by its size, so it is only ever replaced by a larger one.
    pub buffer: wgpu::Buffer,
    turns: VecDeque<(Arc<Lease>, Option<Arc<Status>>)>,
}

impl Reports {
    /// The reports in `place`, made ready for a plan with so many `checks`.
    pub fn prepare<'a>(place: &'a mut Option<Self>, stream: &Stream, checks: usize) -> Result<&'a mut Self> {
        let bytes = CHECK_BYTES * checks.max(MIN_CHECKS).next_power_of_two() as u64;
        if place.as_ref().is_none_or(|reports| reports.buffer.size() < bytes) {
            let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
            let larger = Self { buffer: stream.gpu.create_buffer(bytes, usage)?, turns: VecDeque::new() };
            place.replace(larger).iter_mut().for_each(Self::trim);
        }
        let reports = place.as_mut().expect("it has just been filled");
        while reports.turns.len() < MAX_IN_FLIGHT {
            reports.turns.push_back((stream.staging(reports.buffer.size())?, None));
        }
        Ok(reports)
    }

    /// Records a read of what has been reported so far. The caller submits it.
    pub fn read(&mut self, stream: &mut Stream, check_dependents: &Arc<CheckDependents>) -> Result<Arc<Status>> {
        self.turns.rotate_left(1);
        let (staging, status) = &mut self.turns[0];
        status.take().inspect(|earlier| earlier.settle());
        let readback =
            stream.record_read(staging.clone(), &self.buffer, 0..CHECK_BYTES * check_dependents.checks.len() as u64)?;
        Ok(status
            .insert(Arc::new(Status { check_dependents: check_dependents.clone(), failures: Deferred::new(readback) }))
            .clone())
    }

    /// Waits for every status, and gives the staging buffers back.
    pub fn trim(&mut self) {
        self.turns.drain(..).flat_map(|turn| turn.1).for_each(|status| status.settle());
    }
}

/// The outcome of the checks of one evaluation.
pub struct Status {
    check_dependents: Arc<CheckDependents>,
    failures: Deferred<Readback, Result<BTreeMap<usize, Error>>>,
}

impl Status {
    /// Whether the outcome is known, or has arrived.
    pub fn has_arrived(&self) -> bool {
        self.failures.is_made_or(Readback::has_arrived)
    }

    fn settle(&self) {
        let _ = self.failures();
    }

    /// Waits for the evaluation, and gives the errors of the checks that failed, by number.
    pub fn failures(&self) -> Result<&BTreeMap<usize, Error>> {
        let failures =
            self.failures.get_or_make(|readback| readback.wait(|bytes| decode(bytes, &self.check_dependents.checks)));
        failures.as_ref().map_err(Error::clone)
    }
}

fn decode(bytes: &[u8], messages: &[String]) -> BTreeMap<usize, Error> {
    let reports = bytemuck::pod_collect_to_vec::<u8, [i32; 2]>(bytes).into_iter().enumerate();
    let failed = reports.filter(|(_, [failed, _])| *failed != 0);
    failed
        .map(|(check, [_, index])| (check, Error::Index(messages[check].replace("{index}", &index.to_string()))))
        .collect()
}
