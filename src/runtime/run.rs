//! Carries out a plan's steps.

use super::pipelines::{Pipeline, Pipelines};
use super::pool::Usage;
use super::profile::Profiler;
use super::readback::STATUS_BYTES;
use super::stream::{Bound, Stream};
use super::upload::Ring;
use super::{Gpu, Lease, Profile, Readback, Source, Status};
use crate::plan::{Binding, Dispatch, Param, Plan, Repeat, Slot, Step};
use crate::{Error, Result};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// Enough trips for a loop to have taken all the buffers that it goes on to reuse.
const REHEARSED_TRIPS: usize = 4;

/// A plan and its compiled kernels.
pub struct Executable {
    pub plan: Plan,
    pipelines: Vec<Arc<Pipeline>>,
    overwrites: bool,
    /// The bytes of its largest buffer.
    largest: u64,
}

pub enum Input {
    Scalar(u32),
    Host(Arc<dyn Source>),
    /// Nothing else needs a `donated` buffer, so the plan may update it in place.
    Buffer {
        lease: Arc<Lease>,
        donated: bool,
    },
}

pub struct Outputs {
    pub buffers: Vec<Arc<Lease>>,
    /// None if the plan checks nothing.
    pub status: Option<Arc<Status>>,
}

pub struct Failure {
    pub error: Error,
    /// The inputs that had been overwritten by then.
    pub spent: Vec<usize>,
}

/// Runs plans on one device, one at a time.
pub struct Runner {
    stream: Stream,
    pipelines: Pipelines,
    status: Option<wgpu::Buffer>,
    /// Statuses that still hold a staging buffer.
    unread: VecDeque<Arc<Status>>,
}

impl Runner {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self { stream: Stream::new(gpu), pipelines: Pipelines::new(), status: None, unread: VecDeque::new() }
    }

    pub fn prepare(&mut self, plan: Plan) -> Result<Executable> {
        let pipelines = self.pipelines.get(&self.stream.gpu, &plan.kernels)?;
        let (mut overwrites, mut largest) = (false, 0);
        Step::visit(&plan.steps, &mut |step| match *step {
            Step::Own { .. } => overwrites = true,
            Step::Acquire { bytes, .. } | Step::Upload { bytes, .. } => largest = bytes.max(largest),
            _ => {}
        });
        Ok(Executable { plan, pipelines, overwrites, largest })
    }

    /// Submits the plan. If it fails, so that it can be tried again, its inputs are as they were: one that overwrites
    /// any is first rehearsed, to get all its memory before it writes.
    pub fn run(&mut self, executable: &Executable, inputs: &[Input]) -> Result<Outputs, Failure> {
        let gpu = self.stream.gpu.clone();
        let _running = gpu.start_evaluation();
        let mut spent = Vec::new();
        let outputs = self.try_run(executable, inputs, &mut spent);
        let submitted = self.stream.submit();
        outputs.and_then(|outputs| submitted.map(|()| outputs)).map_err(|error| Failure { error, spent })
    }

    fn try_run(&mut self, executable: &Executable, inputs: &[Input], spent: &mut Vec<usize>) -> Result<Outputs> {
        self.collect_statuses();
        let (plan, gpu) = (&executable.plan, self.stream.gpu.clone());
        gpu.check_budget(executable.largest)?;
        if !plan.checks.is_empty() && self.status.is_none() {
            let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
            self.status = Some(gpu.create_buffer(STATUS_BYTES, usage)?);
        }
        let status = self.status.as_ref().filter(|_| !plan.checks.is_empty());
        if executable.overwrites && inputs.iter().any(|input| matches!(input, Input::Buffer { donated: true, .. })) {
            Run::new(&gpu, executable, inputs, None, status, &mut Vec::new()).steps(&plan.steps)?;
        }
        if let Some(status) = status {
            self.stream.encoder().clear_buffer(status, 0, None);
        }
        let mut run = Run::new(&gpu, executable, inputs, Some(&mut self.stream), status, spent);
        run.steps(&plan.steps)?;
        let buffers = plan.outputs.iter().map(|output| run.held(output.slot).lease.clone()).collect();
        let readback = status.map(|status| self.stream.read(status, 0..STATUS_BYTES)).transpose()?;
        let status = readback.map(|readback| Arc::new(Status::new(readback, plan.checks.clone())));
        self.unread.extend(status.clone());
        Ok(Outputs { buffers, status })
    }

    fn collect_statuses(&mut self) {
        while let Some(status) = self.unread.pop_front_if(|status| status.has_arrived()) {
            let _ = status.check(0);
        }
    }

    pub fn read(&mut self, from: &Lease, bytes: Range<u64>) -> Result<Readback> {
        self.stream.read(&from.buffer, bytes)
    }

    pub fn reserve(&mut self, sizes: &[u64]) -> Result<()> {
        let gpu = &self.stream.gpu;
        gpu.check_budget(sizes.iter().sum())?;
        let running = gpu.start_evaluation();
        let taken = sizes.iter().map(|&bytes| gpu.acquire(Usage::Storage, bytes)).collect::<Result<Vec<_>>>().map(drop);
        drop(running);
        taken.inspect_err(|_| gpu.evict(0))
    }

    /// Frees the staging buffers and everything in the pool.
    pub fn trim(&mut self) -> Result<()> {
        self.stream.gpu.wait_idle()?;
        self.collect_statuses();
        self.stream.rings = Ring::pair();
        self.stream.gpu.evict(0);
        self.stream.gpu.wait_idle()
    }

    pub fn start_profile(&mut self) -> Result<()> {
        if self.stream.profiler.is_some() {
            return Err(Error::Invalid("this device is already being profiled".into()));
        }
        self.stream.profiler = Some(Profiler::new(&self.stream.gpu)?);
        Ok(())
    }

    pub fn finish_profile(&mut self) -> Profile {
        self.stream.profiler.take().map(Profiler::finish).unwrap_or_default()
    }
}

/// A buffer that some slots hold.
struct Held {
    lease: Arc<Lease>,
    /// The input that it came as.
    input: Option<usize>,
}

/// One pass over a plan. Without a stream it is a rehearsal, which only takes buffers and returns them.
struct Run<'a> {
    gpu: &'a Arc<Gpu>,
    executable: &'a Executable,
    inputs: &'a [Input],
    stream: Option<&'a mut Stream>,
    status: Option<&'a wgpu::Buffer>,
    spent: &'a mut Vec<usize>,
    slots: Vec<Option<Rc<Held>>>,
    counters: Vec<u32>,
}

impl<'a> Run<'a> {
    fn new(
        gpu: &'a Arc<Gpu>,
        executable: &'a Executable,
        inputs: &'a [Input],
        stream: Option<&'a mut Stream>,
        status: Option<&'a wgpu::Buffer>,
        spent: &'a mut Vec<usize>,
    ) -> Self {
        let mut slots = vec![None; executable.plan.slots];
        for &(slot, input) in &executable.plan.inputs {
            let Input::Buffer { lease, .. } = &inputs[input] else {
                unreachable!("the plan was made for these inputs")
            };
            slots[slot] = Some(Rc::new(Held { lease: lease.clone(), input: Some(input) }));
        }
        Self { gpu, executable, inputs, stream, status, spent, slots, counters: Vec::new() }
    }

    fn held(&self, slot: Slot) -> Rc<Held> {
        self.slots[slot].clone().expect("plans are checked")
    }

    fn fill(&mut self, slot: Slot, bytes: u64) -> Result<Arc<Lease>> {
        let lease = Arc::new(self.gpu.acquire(Usage::Storage, bytes)?);
        self.slots[slot] = Some(Rc::new(Held { lease: lease.clone(), input: None }));
        Ok(lease)
    }

    fn steps(&mut self, steps: &[Step]) -> Result<()> {
        for step in steps {
            match *step {
                Step::Acquire { slot, bytes } => drop(self.fill(slot, bytes)?),
                Step::Upload { slot, bytes, input } => {
                    let lease = self.fill(slot, bytes)?;
                    if let (Some(stream), Input::Host(source)) = (&mut self.stream, &self.inputs[input]) {
                        stream.upload(&**source, bytes, &lease)?;
                    }
                }
                Step::Share { from, to } => self.slots[to] = Some(self.held(from)),
                Step::Own { slot, bytes } => self.own(slot, bytes)?,
                Step::Dispatch(ref dispatch) => self.dispatch(dispatch)?,
                Step::Release { slot } => self.slots[slot] = None,
                Step::Loop { ref repeat, ref body } => self.repeat(repeat, body)?,
            }
        }
        Ok(())
    }

    fn own(&mut self, slot: Slot, bytes: u64) -> Result<()> {
        let old = self.slots[slot].take().expect("plans are checked");
        let is_ours = old.input.is_none_or(|input| matches!(self.inputs[input], Input::Buffer { donated: true, .. }));
        if is_ours && Rc::strong_count(&old) == 1 {
            self.spent.extend(old.input);
            self.slots[slot] = Some(Rc::new(Held { lease: old.lease.clone(), input: None }));
            return Ok(());
        }
        let copy = self.fill(slot, bytes)?;
        if let Some(stream) = &mut self.stream {
            stream.encoder().copy_buffer_to_buffer(&old.lease.buffer, 0, &copy.buffer, 0, bytes.next_multiple_of(4));
            self.gpu.count(|counters| counters.copied_bytes += bytes);
        }
        Ok(())
    }

    fn repeat(&mut self, repeat: &Repeat, body: &[Step]) -> Result<()> {
        let most = if self.stream.is_some() { usize::MAX } else { REHEARSED_TRIPS };
        for trip in 0..most {
            let counter = match repeat {
                Repeat::Count { range, .. } if trip >= range.len() => break,
                Repeat::Count { range, reverse: false } => range.start + trip as u32,
                Repeat::Count { range, reverse: true } => range.end - 1 - trip as u32,
                Repeat::While(slot) if self.goes_on(*slot)? => 0,
                Repeat::While(_) => break,
            };
            self.counters.push(counter);
            self.steps(body)?;
            self.counters.pop();
        }
        Ok(())
    }

    /// Reads a loop's condition. A failed check ends the evaluation, since the condition might now never be false.
    fn goes_on(&mut self, slot: Slot) -> Result<bool> {
        let condition = self.held(slot);
        let Some(stream) = &mut self.stream else { return Ok(true) };
        let condition = stream.read(&condition.lease.buffer, 0..1)?;
        if let Some(status) = self.status {
            Status::new(stream.read(status, 0..STATUS_BYTES)?, self.executable.plan.checks.clone()).check(u64::MAX)?;
        }
        condition.wait(|bytes| bytes[0] != 0)
    }

    fn dispatch(&mut self, dispatch: &Dispatch) -> Result<()> {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        let lease = |slot: &Slot| &self.slots[*slot].as_ref().expect("plans are checked").lease;
        let buffers = dispatch.bindings.iter().map(|binding| {
            let (lease, bytes) = match binding {
                Binding::Whole(slot) => (lease(slot), 0..lease(slot).bytes().min(self.gpu.max_binding_bytes)),
                Binding::Window(slot, bytes) => (lease(slot), bytes.clone()),
                Binding::Status => {
                    return Bound {
                        buffer: self.status.expect("the plan has checks"),
                        id: 0,
                        offset: 0,
                        bytes: STATUS_BYTES,
                    };
                }
            };
            Bound { buffer: &lease.buffer, id: lease.id(), offset: bytes.start, bytes: bytes.end - bytes.start }
        });
        let params = dispatch.params.iter().map(|param| match *param {
            Param::Word(word) => word,
            Param::Counter(depth) => self.counters[depth],
            Param::Scalar(input) => match self.inputs[input] {
                Input::Scalar(bits) => bits,
                _ => unreachable!("the plan was made for these inputs"),
            },
        });
        let (buffers, params): (Vec<_>, Vec<u32>) = (buffers.collect(), params.collect());
        let Executable { plan, pipelines, .. } = self.executable;
        let uniform = plan.kernels[dispatch.kernel].uniform;
        stream.dispatch(dispatch, &pipelines[dispatch.kernel], &buffers, bytemuck::cast_slice(&params), uniform)
    }
}
