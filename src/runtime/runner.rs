//! What a device does, one thing at a time.

use super::first_batch::FirstBatch;
use super::marker::Marker;
use super::pipelines::{Pipeline, Pipelines};
use super::pool::Usage;
use super::profile::Profiler;
use super::rehearsal::{Needs, may_differ};
use super::run::Run;
use super::status::Reports;
use super::stream::{FIRST_BATCH, Stream};
use super::upload::Ring;
use super::{Fault, Fence, Gpu, Lease, Profile, Readback, Source, Status, lock};
use crate::plan::{Binding, Caps, Plan, Step};
use crate::{Error, Result};
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// A plan and its compiled kernels.
pub struct Executable {
    pub plan: Plan,
    pub(super) pipelines: Vec<Arc<Pipeline>>,
    pub(super) is_guarded: bool,
    /// For each slot, whether its buffer may end up as an output.
    pub(super) is_kept: Vec<bool>,
    /// Whether a rehearsal takes the very trips that a run takes, and so can tell when a larger buffer is free to borrow.
    pub(super) has_known_trips: bool,
    overwrites: bool,
    /// What its last rehearsal took, and after how many trims. A trim also frees the staging buffers that it made.
    needs: Mutex<Option<(u64, Needs)>>,
    /// The bytes of its largest buffer.
    largest: u64,
    /// The dispatches that bind a scratch buffer.
    scratches: usize,
    /// None if all its dispatches fit in the shortest batch.
    first_batch: Option<Arc<FirstBatch>>,
}

fn kept_slots(plan: &Plan) -> Vec<bool> {
    let mut sources = vec![Vec::new(); plan.slots];
    Step::visit(&plan.steps, &mut |step| {
        if let Step::Share { from, to } = *step {
            sources[to].push(from);
        }
    });
    let (mut is_kept, mut pending) = (vec![false; plan.slots], plan.outputs.clone());
    while let Some(slot) = pending.pop() {
        is_kept[slot] = true;
        pending.append(&mut sources[slot]);
    }
    is_kept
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

impl Input {
    pub(super) fn is_donated(&self) -> bool {
        matches!(self, Self::Buffer { donated: true, .. })
    }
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
    pub(super) stream: Stream,
    pipelines: Pipelines,
    reports: Option<Reports>,
    trims: u64,
}

impl Runner {
    pub fn new(gpu: Arc<Gpu>, caps: &Caps) -> Result<Self> {
        let mut stream = Stream::new(gpu);
        stream.marker = caps.fails_silently.then(|| Marker::new(&stream.gpu)).transpose()?;
        // Counts start once the device is open, so that they are the same on every back end.
        stream.gpu.count(|counters| *counters = Default::default());
        Ok(Self { stream, pipelines: Pipelines::new(), reports: None, trims: 0 })
    }

    pub fn prepare(&mut self, plan: Plan, caps: &Caps) -> Result<Executable> {
        let pipelines = self.pipelines.get(&self.stream.gpu, &plan.kernels)?;
        let (mut overwrites, mut has_known_trips, mut largest, mut scratches) = (false, true, 0, 0);
        Step::visit(&plan.steps, &mut |step| match *step {
            Step::Own { .. } => overwrites = true,
            Step::Loop { ref repeat, .. } => has_known_trips &= !may_differ(repeat),
            Step::Acquire { bytes, .. } | Step::Upload { bytes, .. } => largest = bytes.max(largest),
            Step::Dispatch(ref dispatch) => scratches += usize::from(dispatch.bindings.contains(&Binding::Scratch)),
            _ => {}
        });
        let first_batch = (plan.dispatches() > FIRST_BATCH as u64).then(|| Arc::new(FirstBatch::new()));
        let is_kept = kept_slots(&plan);
        Ok(Executable {
            plan,
            pipelines,
            is_guarded: caps.guarded,
            is_kept,
            has_known_trips,
            overwrites,
            needs: Mutex::default(),
            largest,
            scratches,
            first_batch,
        })
    }

    /// Submits the plan. If it fails, so that it can be tried again, its inputs are as they were: one that overwrites
    /// any is first rehearsed, to get all its memory before it writes.
    ///
    /// If a result `is_read` next, the plan's last batch stays open for that. The caller must then [`Runner::submit`].
    pub fn run(&mut self, executable: &Executable, inputs: &[Input], is_read: bool) -> Result<Outputs, Failure> {
        let gpu = self.stream.gpu.clone();
        let _running = gpu.start_evaluation();
        let mut spent = Vec::new();
        let outputs = self.try_run(executable, inputs, &mut spent);
        let submitted = if is_read && outputs.is_ok() { Ok(()) } else { self.submit() };
        outputs.and_then(|outputs| submitted.map(|()| outputs)).map_err(|error| Failure { error, spent })
    }

    fn try_run(&mut self, executable: &Executable, inputs: &[Input], spent: &mut Vec<usize>) -> Result<Outputs> {
        let (plan, Self { stream, reports, trims: own_trims, .. }) = (&executable.plan, self);
        stream.gpu.healthy()?;
        stream.gpu.check_budget(executable.largest)?;
        stream.prepare_scratch(executable.scratches)?;
        let checks = plan.check_dependents.checks.len();
        let mut reports = (checks > 0).then(|| Reports::prepare(reports, stream, checks)).transpose()?;
        let mut stand_ins = None;
        if executable.overwrites && inputs.iter().any(Input::is_donated) {
            let mut known = lock(&executable.needs);
            stand_ins = match &*known {
                Some((trims, needs)) if trims == own_trims && needs.are_met(&stream.gpu, inputs) => {
                    Some(needs.stand_ins.clone())
                }
                _ => {
                    let mut rehearsal = Run::new(executable, inputs, stream, None, true);
                    rehearsal.all()?;
                    let needs = rehearsal.taken.zip(rehearsal.stand_ins.clone());
                    *known = needs.map(|(taken, stand_ins)| (*own_trims, Needs::new(inputs, taken, stand_ins)));
                    rehearsal.stand_ins
                }
            };
        }
        stream.start_evaluation(executable.first_batch.as_ref());
        if let Some(reports) = &reports {
            stream.clear(&reports.buffer, reports.buffer.size());
        }
        let mut run = Run::new(executable, inputs, stream, reports.as_deref_mut(), false);
        run.stand_ins = stand_ins;
        let buffers = run.all();
        spent.extend(run.spent);
        Ok(Outputs {
            buffers: buffers?,
            status: reports.map(|reports| reports.read(stream, &plan.check_dependents)).transpose()?,
        })
    }

    pub fn submit(&mut self) -> Result<()> {
        self.stream.submit()
    }

    pub fn fence(&mut self) -> Result<Fence> {
        self.stream.fence()
    }

    pub fn inject(&mut self, fault: Option<(Fault, u64)>) -> Result<()> {
        if matches!(fault, Some((Fault::Killed | Fault::KilledCopy, _))) && self.stream.marker.is_none() {
            // Their staging buffers have no room for the marker.
            self.reports.iter_mut().for_each(Reports::trim);
            self.stream.marker = Some(Marker::new(&self.stream.gpu)?);
        }
        self.stream.gpu.injected.set(fault);
        Ok(())
    }

    /// The `bytes` must lie in one buffer.
    pub fn read(&mut self, from: &Lease, bytes: Range<u64>) -> Result<Readback> {
        let (piece, start) = from.locate(bytes.start);
        self.stream.read(&piece.buffer, start..start + (bytes.end - bytes.start))
    }

    pub fn reserve(&mut self, sizes: &[u64]) -> Result<()> {
        let gpu = &self.stream.gpu;
        gpu.check_budget(sizes.iter().sum())?;
        let running = gpu.start_evaluation();
        let taken = sizes.iter().map(|&bytes| gpu.acquire(Usage::Storage, bytes)).collect::<Result<Vec<_>>>().map(drop);
        drop(running);
        taken.inspect_err(|_| gpu.evict(0))
    }

    /// Frees the staging and scratch buffers, and everything in the pool.
    pub fn trim(&mut self) -> Result<()> {
        self.stream.gpu.wait_idle()?;
        self.trims += 1;
        self.reports.iter_mut().for_each(Reports::trim);
        (self.stream.rings, self.stream.scratch) = (Ring::pair(), Default::default());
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
