//! The steps of a loop: its body's dispatches again and again, or those of its one kernel.

use super::Emitter;
use crate::Result;
use crate::compile::packing::{ALIGNMENT, pack_up_to};
use crate::graph::{Op, Trips};
use crate::kernels::{self, LoopKernel, Pace, Packed, Packs, Survey};
use crate::plan::{Caps, LoopPath, Repeat, Slot, Step};
use crate::program::{Body, LoopSchedule, Placement, Value};
use std::ops::Range;

/// The most threads that keep their state at once.
const MAX_RESUMED_THREADS: usize = 1 << 18;
/// The size of that state is at most about this, which is half of the least that an adapter can bind.
const MAX_STATE_BYTES: u64 = 1 << 26;

fn shares(from: &[Slot], to: &[Slot]) -> impl Iterator<Item = Step> {
    from.iter().zip(to).map(|(&from, &to)| Step::Share { from, to })
}

impl Emitter<'_> {
    pub(super) fn repeat(&mut self, value: Value, steps: &mut Vec<Step>) -> Result<()> {
        let body = &self.program.bodies[&value];
        if self.reported.insert(value) {
            self.plan.loops.push(match &body.placement {
                Placement::Kernel(schedule) => LoopPath::Kernel { lanes: schedule.items },
                Placement::Replay { reason, .. } => LoopPath::Replay { reason: reason.clone() },
                Placement::Inside => unreachable!("such a loop is part of a kernel"),
            });
        }
        steps.extend(shares(&body.inits, &body.carries));
        let (lasts, stacks) = body.outputs.split_at(body.carries.len());
        steps.extend(stacks.iter().map(|&stack| self.acquire(stack)));
        match (&body.placement, body.trips) {
            (Placement::Kernel(schedule), _) => self.loop_kernel(value, schedule, steps)?,
            (&Placement::Replay { tests_each_step, .. }, Trips::While { most }) => {
                let (condition, most) = (body.carries[0], most.map(|most| most as u32));
                let repeat =
                    Repeat::While { condition, bytes: self.program.ty(condition).bytes(), most, tests_each_step };
                steps.push(Step::Loop {
                    repeat,
                    carries: self.carries(body),
                    body: self.replay(body, 0..body.steps())?,
                });
            }
            _ => {
                for segment in self.segments(value, body) {
                    steps.push(Step::Loop {
                        repeat: counting(body, segment.clone()),
                        carries: self.carries(body),
                        body: self.replay(body, segment)?,
                    });
                }
            }
        }
        steps.extend(shares(&body.carries, lasts));
        Ok(())
    }

    /// The carries that a step changes, and their bytes.
    fn carries(&self, body: &Body) -> Vec<(Slot, u64)> {
        let changed = body.carries.iter().zip(&body.next).filter(|(carry, next)| carry != next);
        changed.map(|(&carry, _)| (carry, self.program.ty(carry).bytes())).collect()
    }

    fn new_slot(&mut self) -> Slot {
        self.plan.slots += 1;
        self.plan.slots - 1
    }

    /// The steps in their order, cut into runs whose rows, read or written, fit in one binding.
    fn segments(&self, value: Value, body: &Body) -> Vec<Range<usize>> {
        let indexed = self.program.nodes[body.step..value].iter().filter_map(|node| match &node.op {
            Op::Gather(at) | Op::Update(at) if self.program.base(node.inputs[node.inputs.len() - 1]) == body.step => {
                Some((at.stride * node.ty.dtype.size()) as u64)
            }
            _ => None,
        });
        let widest = indexed.chain(body.rows.iter().map(|&row| self.program.ty(row).bytes())).max();
        let (room, count) = (self.target.caps.max_binding_bytes - Caps::WINDOW_ALIGNMENT, body.steps());
        let length =
            widest.filter(|_| !body.trips.has_condition()).map_or(count, |bytes| (room / bytes.max(1)).max(1) as usize);
        let mut segments = Vec::from_iter((0..count).step_by(length).map(|first| first..count.min(first + length)));
        if matches!(body.trips, Trips::Counted { reverse: true, .. }) {
            segments.reverse();
        }
        segments
    }

    /// One step of a replayed loop.
    fn replay(&mut self, body: &Body, segment: Range<usize>) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        self.counters.push((body.step, segment));
        self.region(body.region, &mut steps)?;
        self.counters.pop();
        // Carries may take each other's places, so all are set aside before any is replaced.
        let aside = Vec::from_iter(body.carries.iter().map(|_| self.new_slot()));
        steps.extend(shares(&body.next, &aside).chain(shares(&aside, &body.carries)));
        Ok(steps)
    }

    fn loop_kernel(&mut self, node: Value, schedule: &LoopSchedule, steps: &mut Vec<Step>) -> Result<()> {
        let (body, depth) = (&self.program.bodies[&node], self.counters.len());
        let (lasts, stacks) = body.outputs.split_at(body.carries.len());
        let Survey { most_steps, arrays } = Survey::new(self.context(), node);
        let packs = &self.packs(&arrays, steps);
        let constant = Vec::from_iter(arrays[0].iter().copied().filter(|array| !body.carries.contains(array)));
        steps.extend(self.copies(packs, &constant, true));
        for segment in self.segments(node, body) {
            let mut chunk = Vec::from_iter(
                self.copies(packs, &body.carries, true).chain(lasts.iter().map(|&last| self.acquire(last))),
            );
            let kernel = |pace| LoopKernel { schedule, node, steps: segment.clone(), pace, depth, packs };
            match most_steps {
                None => self.resumed(schedule, kernel, &mut chunk)?,
                Some(most) => _ = self.dispatch(&kernel(Pace::Steps(most)), &[], 0..schedule.items, &mut chunk)?,
            }
            chunk.extend(self.copies(packs, lasts, false).chain(shares(lasts, &body.carries)));
            match most_steps {
                None => steps.extend(chunk),
                Some(most) => {
                    let repeat = counting(body, 0..segment.len().div_ceil(most));
                    steps.push(Step::Loop { repeat, carries: self.carries(body), body: chunk })
                }
            }
        }
        steps.extend(self.copies(packs, stacks, false));
        Ok(())
    }

    /// Dispatches the `kernel` that is made for a pace until all its items have finished, as many at a time as can
    /// keep their state.
    fn resumed<'a>(
        &mut self,
        &LoopSchedule { items, threads, .. }: &LoopSchedule,
        kernel: impl Fn(Pace) -> LoopKernel<'a>,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let state = self.new_slot();
        let mut batch = items.min(MAX_RESUMED_THREADS / threads);
        let first = kernel(Pace::Budget { state, items: 0..batch });
        let bytes = kernels::build(self.context(), &first, &[], 0..batch).state_bytes;
        batch = batch.div_ceil(bytes.div_ceil(MAX_STATE_BYTES) as usize);
        for items in (0..items).step_by(batch).map(|first| first..items.min(first + batch)) {
            let mut body = Vec::new();
            let bytes = self.dispatch(&kernel(Pace::Budget { state, items: items.clone() }), &[], items, &mut body)?;
            steps.push(Step::Acquire { slot: state, bytes });
            steps.push(Step::Loop { repeat: Repeat::Unfinished(state), carries: Vec::new(), body });
        }
        Ok(())
    }

    /// Acquires one buffer for the smaller of the `arrays` that are read, and one for those that are written, if there
    /// are too many to bind.
    fn packs(&mut self, arrays: &[Vec<Value>; 2], steps: &mut Vec<Step>) -> Packs {
        let (program, mut packs) = (self.program, Packs::default());
        let sizes =
            arrays.each_ref().map(|arrays| Vec::from_iter(arrays.iter().map(|&array| program.ty(array).bytes())));
        let limit = pack_up_to(&sizes, &self.target.caps).unwrap_or(0);
        for arrays in arrays {
            let (mut offsets, mut pack_bytes) = (Vec::new(), 0);
            for &array in arrays.iter().filter(|&&array| program.ty(array).bytes() <= limit) {
                offsets.push((array, pack_bytes));
                pack_bytes += program.ty(array).bytes().next_multiple_of(ALIGNMENT);
            }
            if pack_bytes > 0 {
                let pack = self.new_slot();
                steps.push(Step::Acquire { slot: pack, bytes: pack_bytes });
                packs.extend(offsets.into_iter().map(|(array, offset)| (array, Packed { pack, pack_bytes, offset })));
            }
        }
        packs
    }

    /// The copies that put those of `arrays` that are packed `inwards` into their pack, or take them out.
    fn copies(&self, packs: &Packs, arrays: &[Value], inwards: bool) -> impl Iterator<Item = Step> + use<> {
        let copies = arrays.iter().filter_map(|&array| {
            let (Packed { pack, offset, .. }, bytes) = (*packs.get(&array)?, self.program.ty(array).bytes());
            let (from, to) = if inwards { ((array, 0), (pack, offset)) } else { ((pack, offset), (array, 0)) };
            Some(Step::Copy { from, to, bytes })
        });
        Vec::from_iter(copies).into_iter()
    }
}

/// Counts through `range` in the direction of the loop.
fn counting(body: &Body, range: Range<usize>) -> Repeat {
    let reverse = matches!(body.trips, Trips::Counted { reverse: true, .. });
    Repeat::Count { range: range.start as u32..range.end as u32, reverse }
}
