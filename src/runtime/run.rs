//! Carries out a plan's steps.

use super::pool::Usage;
use super::rehearsal::{CarriedInput, REHEARSED_TRIPS, always_has_input, may_differ};
use super::status::Reports;
use super::stream::{Bound, Stream};
use super::{Executable, Input, Lease, Source};
use crate::Result;
use crate::plan::{Binding, Caps, Dispatch, Param, Repeat, Slot, Step};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::Arc;

/// A masked loop's condition is first read after this many steps, and in the end after each so many.
const FIRST_TEST: usize = 4;
const MAX_UNTESTED: usize = 32;

/// A run keeps this many released buffers of up to this size for its own later steps, which is quicker than the pool.
const MAX_SPARES: usize = 16;
const MAX_SPARE_BYTES: u64 = 1 << 16;

/// NaN in every float dtype, and an index out of every range.
struct Poison;

impl Source for Poison {
    fn read(&self, _: u64, into: &mut [u8]) -> Result<()> {
        into.fill(0xff);
        Ok(())
    }
}

/// The buffer that a slot holds.
#[derive(Clone)]
enum Held {
    /// That of the input with this number. A model has hundreds, which this way cost no allocation.
    Input(usize),
    Acquired(Arc<Lease>),
}

impl Held {
    fn lease<'a>(&'a self, inputs: &'a [Input]) -> &'a Arc<Lease> {
        match self {
            Self::Input(input) => {
                let Input::Buffer { lease, .. } = &inputs[*input] else { unreachable!("the plan has these inputs") };
                lease
            }
            Self::Acquired(lease) => lease,
        }
    }
}

/// One pass over a plan.
pub struct Run<'a> {
    executable: &'a Executable,
    inputs: &'a [Input],
    stream: &'a mut Stream,
    reports: Option<&'a mut Reports>,
    /// A rehearsal only takes the memory that the plan needs, and returns it.
    is_rehearsal: bool,
    /// The inputs that have been overwritten.
    pub spent: FxHashSet<usize>,
    /// The size and the id of each buffer that a rehearsal has taken, unless it needed more than those.
    pub taken: Option<Vec<(u64, u64)>>,
    /// The size of each stand-in that the rehearsal took, by the number of its request. A run that has been rehearsed
    /// takes those and no others: the pool has changed since, so choosing afresh could leave it short.
    pub stand_ins: Option<FxHashMap<usize, u64>>,
    /// The buffers asked for so far.
    requests: usize,
    slots: Vec<Option<Held>>,
    /// For each input, how many slots hold it.
    holders: Vec<u32>,
    spares: VecDeque<Arc<Lease>>,
    counters: Vec<u32>,
    /// Room for the parameters of one dispatch.
    params: Vec<u32>,
}

impl<'a> Run<'a> {
    pub fn new(
        executable: &'a Executable,
        inputs: &'a [Input],
        stream: &'a mut Stream,
        reports: Option<&'a mut Reports>,
        is_rehearsal: bool,
    ) -> Self {
        let (mut slots, mut holders) = (vec![None; executable.plan.slots], vec![0; inputs.len()]);
        for &(slot, input) in &executable.plan.inputs {
            slots[slot] = Some(Held::Input(input));
            holders[input] += 1;
        }
        let (spent, requests, spares, counters, params) = Default::default();
        let (taken, stand_ins) = (is_rehearsal.then(Vec::new), is_rehearsal.then(FxHashMap::default));
        Self {
            executable,
            inputs,
            stream,
            reports,
            is_rehearsal,
            spent,
            taken,
            stand_ins,
            requests,
            slots,
            holders,
            spares,
            counters,
            params,
        }
    }

    /// Records all the steps, and gives the outputs.
    pub fn all(&mut self) -> Result<Vec<Arc<Lease>>> {
        let plan = &self.executable.plan;
        self.steps(&plan.steps)?;
        Ok(plan.outputs.iter().map(|&slot| self.lease(slot)).collect())
    }

    fn lease(&self, slot: Slot) -> Arc<Lease> {
        self.slots[slot].as_ref().expect("plans are checked").lease(self.inputs).clone()
    }

    /// Gives `slot` a buffer for commands to write.
    fn fill(&mut self, slot: Slot, bytes: u64) -> Result<Arc<Lease>> {
        let lease = self.acquire(slot, bytes)?;
        if !self.is_rehearsal {
            lease.pieces().for_each(|(piece, _)| _ = piece.start_using());
        }
        Ok(lease)
    }

    /// A larger buffer for the latest request.
    fn stand_in(&mut self, bytes: u64) -> Option<Lease> {
        let gpu = &self.stream.gpu;
        match &mut self.stand_ins {
            None => gpu.stand_in(bytes),
            Some(_) if !self.executable.has_known_trips => None,
            Some(sizes) if self.is_rehearsal => {
                gpu.stand_in(bytes).inspect(|lease| _ = sizes.insert(self.requests, lease.bytes()))
            }
            Some(sizes) => gpu.stand_in_of(*sizes.get(&self.requests)?, bytes),
        }
    }

    fn acquire(&mut self, slot: Slot, bytes: u64) -> Result<Arc<Lease>> {
        self.requests += 1;
        let (size, is_kept) = (self.stream.gpu.size_class(bytes), self.executable.is_kept[slot]);
        let spare =
            self.spares.iter().position(|spare| spare.wanted_bytes() == size && !(is_kept && spare.is_stand_in()));
        let lease = match spare.and_then(|spare| self.spares.remove(spare)) {
            Some(spare) => spare,
            None => {
                if !self.spares.is_empty() && self.stream.gpu.check_budget(size).is_err() {
                    self.spares.clear();
                }
                let stand_in = (!is_kept).then(|| self.stand_in(bytes)).flatten();
                let lease = stand_in.map_or_else(|| self.acquire_from_pool(bytes), Ok)?;
                self.taken
                    .iter_mut()
                    .for_each(|taken| taken.extend(lease.pieces().map(|(it, _)| (it.bytes(), it.id()))));
                Arc::new(lease)
            }
        };
        if self.executable.is_guarded {
            self.upload(&Poison, lease.pieces().map(|(piece, _)| piece.bytes()).sum(), &lease)?;
        }
        self.slots[slot] = Some(Held::Acquired(lease.clone()));
        Ok(lease)
    }

    fn acquire_from_pool(&mut self, bytes: u64) -> Result<Lease> {
        self.stream.gpu.acquire(Usage::Storage, bytes).or_else(|_| {
            // That has emptied the pool, so a rehearsal that went on with a spare would count on buffers that are gone.
            if !self.is_rehearsal {
                self.spares.clear();
            }
            // Batches that are not yet submitted keep alive the buffers that the pool has let go of.
            self.stream.submit()?;
            self.stream.gpu.acquire(Usage::Storage, bytes)
        })
    }

    fn share(&mut self, from: Slot, to: Slot) {
        self.slots[to] = self.slots[from].clone();
        if let Some(Held::Input(input)) = self.slots[to] {
            self.holders[input] += 1;
        }
    }

    fn release(&mut self, slot: Slot) {
        let is_spare = |lease: &Arc<Lease>| Arc::strong_count(lease) == 1 && lease.wanted_bytes() <= MAX_SPARE_BYTES;
        match self.slots[slot].take() {
            Some(Held::Input(input)) => self.holders[input] -= 1,
            Some(Held::Acquired(lease)) if is_spare(&lease) => self.spares.push_back(lease),
            _ => {}
        }
        if self.spares.len() > MAX_SPARES {
            self.spares.pop_front();
        }
    }

    fn upload(&mut self, source: &dyn Source, bytes: u64, to: &Lease) -> Result<()> {
        if self.is_rehearsal {
            self.stream.prepare_upload(bytes).map(drop)
        } else {
            to.covering(bytes).try_for_each(|(piece, bytes)| self.stream.upload(source, bytes, piece))
        }
    }

    fn steps(&mut self, steps: &[Step]) -> Result<()> {
        for step in steps {
            match *step {
                Step::Acquire { slot, bytes } => drop(self.fill(slot, bytes)?),
                Step::Upload { slot, bytes, input } => {
                    let Input::Host(source) = &self.inputs[input] else {
                        unreachable!("the plan was made for these inputs")
                    };
                    let (lease, _span) = (self.acquire(slot, bytes)?, tracing::debug_span!("upload", bytes).entered());
                    self.upload(&**source, bytes, &lease)?;
                    self.stream.gpu.count(|counters| counters.uploaded_bytes += bytes * u64::from(!self.is_rehearsal));
                }
                Step::Share { from, to } => self.share(from, to),
                Step::Own { slot, bytes } => self.own(slot, bytes)?,
                Step::Copy { from, to, bytes } => {
                    self.copy((&self.lease(from.0), from.1), (&self.lease(to.0), to.1), bytes)
                }
                Step::Dispatch(ref dispatch) => self.dispatch(dispatch)?,
                Step::Release { slot } => self.release(slot),
                Step::Loop { ref repeat, ref carries, ref body } => self.repeat(repeat, carries, body)?,
            }
        }
        Ok(())
    }

    fn own(&mut self, slot: Slot, bytes: u64) -> Result<()> {
        match *self.slots[slot].as_ref().expect("plans are checked") {
            Held::Acquired(ref lease) if Arc::strong_count(lease) == 1 => return Ok(()),
            Held::Input(input) if self.holders[input] == 1 && self.inputs[input].is_donated() => {
                self.spent.insert(input);
                return Ok(());
            }
            _ => {}
        }
        let old = self.lease(slot);
        self.release(slot);
        let copy = self.fill(slot, bytes)?;
        if self.is_rehearsal {
            return self.stream.prepare_copy(bytes).map(drop);
        }
        self.stream.gpu.count(|counters| counters.copied_bytes += bytes);
        self.stream.copy_array(&old, &copy, bytes)
    }

    fn copy(&mut self, from: (&Lease, u64), to: (&Lease, u64), bytes: u64) {
        if !self.is_rehearsal {
            let [from, to] = [from, to].map(|(lease, offset)| lease.locate(offset));
            self.stream.copy((&from.0.buffer, from.1), (&to.0.buffer, to.1), bytes.next_multiple_of(4));
        }
    }

    fn repeat(&mut self, repeat: &Repeat, carries: &[(Slot, u64)], body: &[Step]) -> Result<()> {
        let most = if self.is_rehearsal { REHEARSED_TRIPS } else { usize::MAX };
        for trip in 0..most {
            let counter = match *repeat {
                Repeat::Count { ref range, .. } if trip >= range.len() => break,
                Repeat::Count { ref range, reverse: false } => range.start + trip as u32,
                Repeat::Count { ref range, reverse: true } => range.end - 1 - trip as u32,
                Repeat::While { most: Some(most), .. } if trip >= most as usize => break,
                Repeat::While { condition, bytes, tests_each_step, .. } => {
                    // Tests grow rarer, so that neither they nor the steps in vain are a large part of the work.
                    let is_tested = tests_each_step
                        || trip >= FIRST_TEST && (trip.is_power_of_two() || trip.is_multiple_of(MAX_UNTESTED));
                    if (is_tested || self.is_rehearsal) && !self.is_set(condition, bytes)? {
                        break;
                    }
                    trip as u32
                }
                Repeat::Unfinished(slot) if trip > 0 && !self.is_set(slot, 4)? => break,
                Repeat::Unfinished(slot) => {
                    if !self.is_rehearsal {
                        self.stream.clear(&self.lease(slot).buffer, 4);
                    }
                    u32::from(trip > 0)
                }
            };
            self.counters.push(counter);
            match self.is_rehearsal && may_differ(repeat) {
                true => self.rehearse_any_trip(carries, body)?,
                false => self.steps(body)?,
            }
            self.counters.pop();
        }
        Ok(())
    }

    /// Rehearses a trip, and then takes as much memory as any number of trips could leave the carries needing.
    fn rehearse_any_trip(&mut self, carries: &[(Slot, u64)], body: &[Step]) -> Result<()> {
        let before = self.carried_inputs(carries);
        self.steps(body)?;
        let after = self.carried_inputs(carries);
        for (number, &(slot, bytes)) in carries.iter().enumerate() {
            if always_has_input(number, &before, &after) {
                continue;
            }
            // In the run the carry may still hold either input, which a later update would then have to copy.
            [before[number], after[number]].iter().flatten().for_each(|held| self.holders[held.input] += 1);
            let is_shared = matches!(&self.slots[slot], Some(Held::Acquired(lease)) if Arc::strong_count(lease) > 1);
            if is_shared || after[number].is_some() {
                self.release(slot);
                self.acquire(slot, bytes)?;
            }
        }
        Ok(())
    }

    fn carried_inputs(&self, carries: &[(Slot, u64)]) -> Vec<Option<CarriedInput>> {
        let carried = |&(slot, _): &(Slot, u64)| {
            let Some(Held::Input(input)) = self.slots[slot] else { return None };
            Some(CarriedInput {
                input,
                is_alone: self.holders[input] == 1,
                is_donated: self.inputs[input].is_donated(),
            })
        };
        carries.iter().map(carried).collect()
    }

    /// Reads whether any of the first `bytes` of a slot is not 0. A failed check ends the evaluation, since a loop's
    /// condition might now never be false.
    fn is_set(&mut self, slot: Slot, bytes: u64) -> Result<bool> {
        if self.is_rehearsal {
            self.taken = None;
            return self.stream.staging(bytes).map(|_| true);
        }
        let status =
            self.reports.as_mut().map(|reports| reports.read(self.stream, &self.executable.plan.check_dependents));
        let flags = self.stream.read(&self.lease(slot).buffer, 0..bytes)?;
        let is_set = flags.wait(|bytes| bytes.iter().any(|&byte| byte != 0))?;
        if let Some(status) = status.transpose()?.filter(|_| is_set) {
            status.failures()?.values().next().cloned().map_or(Ok(()), Err)?;
        }
        Ok(is_set)
    }

    fn dispatch(&mut self, dispatch: &Dispatch) -> Result<()> {
        let Executable { plan, pipelines, .. } = self.executable;
        let uniform = plan.kernels[dispatch.kernel].uniform;
        if self.is_rehearsal {
            return if uniform { self.stream.prepare_uniforms() } else { Ok(()) };
        }
        let scratch = dispatch.bindings.contains(&Binding::Scratch).then(|| self.stream.take_scratch());
        let lease = |slot: &Slot| self.slots[*slot].as_ref().expect("plans are checked").lease(self.inputs);
        let buffers = dispatch.bindings.iter().map(|binding| {
            let (lease, bytes) = match binding {
                Binding::Whole(slot) => (lease(slot), 0..lease(slot).bytes().min(self.stream.gpu.max_binding_bytes)),
                Binding::Window(slot, bytes) => (lease(slot), bytes.clone()),
                Binding::Scratch => (scratch.as_ref().expect("it has been taken"), 0..Caps::SCRATCH_BYTES as u64),
                Binding::Status => {
                    let buffer = &self.reports.as_ref().expect("the plan has checks").buffer;
                    return Bound { buffer, id: 0, offset: 0, bytes: buffer.size() };
                }
            };
            let (piece, offset) = lease.locate(bytes.start);
            Bound { buffer: &piece.buffer, id: piece.id(), offset, bytes: bytes.end - bytes.start }
        });
        let params = dispatch.params.iter().map(|param| match *param {
            Param::Word(word) => word,
            Param::Counter(depth) => self.counters[depth],
            Param::Scalar(input) => match self.inputs[input] {
                Input::Scalar(bits) => bits,
                _ => unreachable!("the plan was made for these inputs"),
            },
        });
        self.params.clear();
        self.params.extend(params);
        let (buffers, params) = (SmallVec::<[Bound; 16]>::from_iter(buffers), bytemuck::cast_slice(&self.params));
        self.stream.dispatch(dispatch, &pipelines[dispatch.kernel], &buffers, params, uniform)
    }
}
