//! The commands on their way to the GPU.

use super::Gpu;
use super::faults::Fault;
use super::first_batch::FirstBatch;
use super::marker::Marker;
use super::outbox::Submission;
use super::pipelines::Pipeline;
use super::pool::GroupKey;
use super::profile::Profiler;
use super::scratch::Scratch;
use super::upload::Ring;
use crate::Result;
use crate::plan::Dispatch;
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;

/// The dispatches of an evaluation's first batch, unless its [`FirstBatch`] has grown. Later ones grow by half, up to
/// the second number.
pub const FIRST_BATCH: usize = 32;
pub const MAX_BATCH: usize = 256;
/// The host waits rather than run further ahead than this many batches, which bounds its memory.
pub const MAX_IN_FLIGHT: usize = 32;
/// The most batches that wait for other threads. Past that, this one helps.
const MAX_HANDED_OVER: usize = 8;
const UNIFORM_BYTES: usize = 1 << 17;
const UNIFORM_ALIGNMENT: usize = 256;

/// Some bytes of a buffer, and the buffer's id.
pub struct Bound<'a> {
    pub buffer: &'a wgpu::Buffer,
    pub id: u64,
    pub offset: u64,
    pub bytes: u64,
}

pub struct Stream {
    pub gpu: Arc<Gpu>,
    /// Dispatches share a pass for as long as they can: each pass costs two native command buffers.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// The batch that is being recorded. Nobody may wait for it before it has ended.
    pub open: Submission,
    pub rings: [Ring; 2],
    pub scratch: Scratch,
    pub profiler: Option<Profiler>,
    pub marker: Option<Marker>,
    pub copy_kernel: Option<Arc<Pipeline>>,
    /// Whether the evaluation has enough dispatches to be worth waking other threads for.
    is_long: bool,
    /// Whether the last command is a copy.
    is_copying: bool,
    /// Whether an injected fault has killed the rest of this pass, or of this run of copies.
    is_killed: bool,
    in_flight: VecDeque<Submission>,
    /// The parameters of this batch's kernels that cannot have immediates.
    uniforms: Vec<u8>,
    uniform_buffer: Option<wgpu::Buffer>,
    /// Room for the key of one bind group.
    key: GroupKey,
    dispatches: usize,
    batch: usize,
    work: u64,
}

impl Stream {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        let (pass, encoder, profiler, in_flight, uniforms, uniform_buffer) = Default::default();
        Self {
            gpu,
            pass,
            encoder,
            open: Submission::default(),
            rings: Ring::pair(),
            scratch: Scratch::default(),
            profiler,
            marker: None,
            copy_kernel: None,
            is_long: false,
            is_copying: false,
            is_killed: false,
            in_flight,
            uniforms,
            uniform_buffer,
            key: GroupKey::default(),
            dispatches: 0,
            batch: FIRST_BATCH,
            work: 0,
        }
    }

    /// The encoder, for commands outside a pass.
    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.end_pass();
        self.encoder.get_or_insert_with(|| self.gpu.create_encoder())
    }

    /// The encoder for one more of a run of copies, unless the run has been killed.
    fn copier(&mut self) -> Option<&mut wgpu::CommandEncoder> {
        self.start_marker();
        self.encoder();
        self.is_copying = true;
        self.is_killed |= self.gpu.injected.strikes(Fault::KilledCopy);
        self.encoder.as_mut().filter(|_| !self.is_killed)
    }

    /// Each buffer comes with an offset.
    pub fn copy(&mut self, from: (&wgpu::Buffer, u64), to: (&wgpu::Buffer, u64), bytes: u64) {
        if let Some(encoder) = self.copier() {
            encoder.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, bytes);
        }
    }

    /// Zeroes the first `bytes` of `buffer`.
    pub fn clear(&mut self, buffer: &wgpu::Buffer, bytes: u64) {
        if let Some(encoder) = self.copier() {
            encoder.clear_buffer(buffer, 0, Some(bytes));
        }
    }

    fn end_copies(&mut self) {
        if std::mem::take(&mut self.is_copying)
            && let Some((marker, encoder)) = self.marker.as_mut().zip(self.encoder.as_mut())
        {
            if !std::mem::take(&mut self.is_killed) {
                marker.record_move(encoder);
            }
            marker.note_move();
        }
    }

    /// The open pass, or a new one. One that is timed under a `label` is always new.
    pub fn pass(&mut self, label: Option<&Arc<str>>) -> &mut wgpu::ComputePass<'static> {
        self.end_copies();
        if self.profiler.is_some() {
            self.end_pass();
        }
        self.pass.get_or_insert_with(|| {
            let encoder = self.encoder.get_or_insert_with(|| self.gpu.create_encoder());
            let timestamp_writes = self.profiler.as_mut().zip(label).map(|(profiler, label)| profiler.time(label));
            encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }).forget_lifetime()
        })
    }

    pub fn end_pass(&mut self) {
        if let Some((mut pass, marker)) = self.pass.take().zip(self.marker.as_mut()) {
            marker.end_pass(&mut pass, std::mem::take(&mut self.is_killed));
        }
    }

    /// Makes the buffer for the parameters of kernels that cannot have immediates.
    pub fn prepare_uniforms(&mut self) -> Result<()> {
        if self.uniform_buffer.is_none() {
            let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
            self.uniform_buffer = Some(self.gpu.create_buffer(UNIFORM_BYTES as u64, usage)?);
        }
        Ok(())
    }

    /// The last batch that has ended.
    pub fn last(&self) -> Option<Submission> {
        self.in_flight.back().cloned()
    }

    /// Starts an evaluation. Only one of more than [`FIRST_BATCH`] dispatches has a `first_batch`.
    pub fn start_evaluation(&mut self, first_batch: Option<&Arc<FirstBatch>>) {
        (self.is_long, self.scratch.taken) = (first_batch.is_some(), 0);
        if let Some(first_batch) = first_batch {
            self.batch = first_batch.dispatches();
            self.open.report_to(first_batch);
        }
    }

    pub fn dispatch(
        &mut self,
        dispatch: &Dispatch,
        pipeline: &Pipeline,
        buffers: &[Bound],
        params: &[u8],
        uniform: bool,
    ) -> Result<()> {
        let is_full = self.dispatches >= self.batch || self.uniforms.len() + params.len() > UNIFORM_BYTES;
        if is_full || self.dispatches > 0 && self.work + dispatch.work > self.gpu.max_work {
            let batch = MAX_BATCH.min(3 * self.batch / 2);
            self.submit()?;
            self.batch = batch;
        }
        if uniform {
            self.prepare_uniforms()?;
        }
        let uniforms = self.uniform_buffer.as_ref().filter(|_| uniform);
        let uniforms = uniforms.map(|buffer| Bound { buffer, id: 0, offset: 0, bytes: params.len() as u64 });
        let all = || buffers.iter().chain(&uniforms);
        self.key.0 = pipeline.layout_id;
        self.key.1.clear();
        self.key.1.extend(all().map(|bound| (bound.id, bound.offset, bound.bytes)));
        let group = self.gpu.bind_group(&self.key, || {
            let entries = all().zip(0..).map(|(&Bound { buffer, offset, bytes, .. }, binding)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: NonZeroU64::new(bytes),
                }),
            });
            let entries: Vec<_> = entries.collect();
            self.gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries,
            })
        });

        let offset = self.uniforms.len() as u32;
        if uniform {
            self.uniforms.extend(params);
            self.uniforms.resize(self.uniforms.len().next_multiple_of(UNIFORM_ALIGNMENT), 0);
        }
        self.end_copies();
        let is_killed = self.gpu.injected.strikes(Fault::Killed) || self.is_killed;
        let pass = self.pass(Some(&dispatch.label));
        pass.set_pipeline(&pipeline.pipeline);
        pass.set_bind_group(0, &group, &[offset][..usize::from(uniform)]);
        if !uniform && !params.is_empty() {
            pass.set_immediates(0, params);
        }
        let [x, y, z] = if is_killed { [0; 3] } else { dispatch.workgroups };
        pass.dispatch_workgroups(x, y, z);
        self.is_killed = is_killed;
        self.dispatches += 1;
        self.work += dispatch.work;
        Ok(())
    }

    /// Whether another thread should see to the batch. An application's callbacks must not run there.
    fn hands_over(&self) -> bool {
        let is_plain = self.uniforms.is_empty() && self.profiler.is_none() && !self.gpu.is_borrowed;
        let waiting = self.gpu.outbox.len();
        is_plain && (self.is_long || waiting > 0) && waiting < MAX_HANDED_OVER
    }

    /// Sends commands on their way, from this thread unless it `hands_over`. Whatever goes wrong fails the device.
    fn send(&mut self, encoder: wgpu::CommandEncoder, hands_over: bool) -> Submission {
        let (gpu, submission) = (&self.gpu, std::mem::take(&mut self.open));
        gpu.outbox.add(&submission, encoder);
        if gpu.injected.strikes(Fault::Lost) {
            gpu.device.destroy();
        }
        if hands_over {
            gpu.outbox.hand_over(&submission);
        } else {
            gpu.watched(|| gpu.outbox.send(&submission));
        }
        gpu.count(|counters| counters.submissions += 1);
        self.in_flight.push_back(submission.clone());
        submission
    }

    /// Hands everything so far to the GPU, without waiting for it.
    pub fn submit(&mut self) -> Result<()> {
        self.end_pass();
        self.end_copies();
        let dispatches = std::mem::take(&mut self.dispatches) as u64;
        (self.work, self.batch) = (0, FIRST_BATCH);
        self.gpu.count(|counters| counters.dispatches += dispatches);
        let (hands_over, Some(encoder)) = (self.hands_over(), self.encoder.take()) else { return self.gpu.healthy() };
        self.gpu.watched(|| {
            if let Some(buffer) = self.uniform_buffer.as_ref().filter(|_| !self.uniforms.is_empty()) {
                // This write runs after earlier batches and before this one, which is just what is needed.
                self.gpu.outbox.send_all();
                self.gpu.queue.write_buffer(buffer, 0, &self.uniforms);
                self.uniforms.clear();
            }
            self.rings.iter_mut().for_each(|ring| ring.end_batch(&encoder, &self.open));
        });
        let submission = self.send(encoder, hands_over);
        self.collect_times(&submission)?;
        if self.in_flight.len() > MAX_IN_FLIGHT {
            // Half at a time, so that most batches make no call.
            self.gpu.wait(self.in_flight.drain(..MAX_IN_FLIGHT / 2).next_back().as_ref())?;
        }
        self.gpu.healthy()
    }

    /// Reads the timestamps of a `submission` once it has ended. Before that, Metal may not have written them.
    fn collect_times(&mut self, submission: &Submission) -> Result<()> {
        let Some(profiler) = self.profiler.as_ref().filter(|profiler| profiler.has_times()) else { return Ok(()) };
        self.gpu.wait(Some(submission))?;
        let mut encoder = self.gpu.create_encoder();
        let times = profiler.resolve(&mut encoder);
        self.send(encoder, false);
        self.profiler.iter_mut().try_for_each(|profiler| profiler.collect(&self.gpu, &times))
    }
}
