//! A whole loop as one kernel, by the [`LoopSchedule`] that was made for it.
//!
//! Each item loads its share of the carries, runs the steps, storing its share of each row as it goes, and stores the
//! carries. Those have separate buffers to come from and go to. Inner loops and branches are plain control flow, since
//! the threads of an item always take the same way.

mod item;
mod steps;
mod sums;
mod writes;

pub use item::Item;

use super::bindings::{Access, Mode};
use super::builder::Launch;
use super::index::Index;
use super::{Builder, Context, KernelGenerator};
use crate::graph::Trips;
use crate::ir::passes::{self, Budget, Cost, SavedState};
use crate::ir::{Builtin, Expr, Memory};
use crate::plan::{Param, Slot};
use crate::program::{LoopSchedule, Placement, Program, Value};
use rustc_hash::FxHashMap;
use std::ops::Range;
use steps::Steps;

/// Instructions that one thread may run in a dispatch.
const MAX_SERIAL_WORK: u64 = 1 << 24;
/// Threads that run in lockstep add up their ways through the code. This is the most of a software adapter's, which are
/// the ones that cap iterations.
const MAX_LOCKSTEP: usize = 16;

/// Some steps of the loop `node`. A unit is one item.
pub struct LoopKernel<'a> {
    pub schedule: &'a LoopSchedule,
    pub node: Value,
    pub steps: Range<usize>,
    pub pace: Pace,
    /// How many loops of the plan lie around the one that counts the dispatches.
    pub depth: usize,
    pub packs: &'a Packs,
}

/// How the work of a loop kernel is cut into dispatches.
#[derive(Clone)]
pub enum Pace {
    /// Each takes this many steps.
    Steps(usize),
    /// Each goes on until its budget is used up. These `items` keep their state in the buffer of the slot.
    Budget { state: Slot, items: Range<usize> },
}

/// For each array that shares a buffer with others, where it is.
pub type Packs = FxHashMap<Value, Packed>;

#[derive(Clone, Copy)]
pub struct Packed {
    pub pack: Slot,
    pub pack_bytes: u64,
    pub offset: u64,
}

/// What has to be known of a loop kernel before it can be dispatched.
pub struct Survey {
    /// The steps that a dispatch can take, even at their worst. There are none if the kernel must watch its budget.
    pub most_steps: Option<usize>,
    /// The arrays that it reads, and those that it writes.
    pub arrays: [Vec<Value>; 2],
}

impl Survey {
    pub fn new(context: Context, node: Value) -> Self {
        let (body, caps, packs) = (&context.program.bodies[&node], &context.target.caps, &Packs::default());
        let schedule = schedule_of(context.program, node);
        let kernel = LoopKernel { schedule, node, steps: 0..body.steps(), pace: Pace::Steps(1), depth: 0, packs };
        let (mut b, mut step) = (Builder::new(context, &[]), Cost::default());
        let all = b.entry_point(1, |b| {
            kernel.enter(b, 0..schedule.items);
            step = kernel.run(b);
        });
        let (instructions, iterations) = (1 + step.instructions, 1 + step.iterations);
        let spare = caps.max_iterations.saturating_sub(all.iterations.saturating_sub(iterations));
        let by_thread = (spare / iterations).min(MAX_SERIAL_WORK / instructions);
        let by_all = caps.max_work / 2 / (instructions.saturating_mul((schedule.items * schedule.threads) as u64));
        // A condition has to be carried from one dispatch to the next, which only the saved state does.
        let most_steps = match body.trips.has_condition() {
            true if by_thread < body.steps() as u64 => 0,
            true => body.steps(),
            false => by_thread.min(by_all.max(1)) as usize,
        };
        // Items are dispatched as few at a time as their worst case asks for. If those would leave the GPU mostly idle
        // for the sake of a bound that they may never reach, it is better to stop them when they have really done much.
        let threads_at_once = caps.max_work / instructions.saturating_mul(most_steps.max(1) as u64);
        let busy_threads = (schedule.items * schedule.threads).min(context.target.profile.busy_threads());
        let is_starved = threads_at_once < busy_threads as u64 && may_end_early(context.program, node);
        let most_steps = (most_steps > 0 && !is_starved).then_some(most_steps);
        let arrays = [true, false].map(|is_read| {
            let mut slots =
                Vec::from_iter(b.accesses.iter().filter(|it| (it.mode == Mode::Read) == is_read).map(|it| it.slot));
            slots.dedup();
            slots
        });
        Self { most_steps, arrays }
    }
}

/// Whether the loop `node`, or one inside it, is a `while`.
fn may_end_early(program: &Program, node: Value) -> bool {
    let mut loops = (program.bodies[&node].step..=node).filter_map(|value| program.bodies.get(&value));
    loops.any(|body| body.trips.has_condition() && body.trips != Trips::IF)
}

fn schedule_of(program: &Program, node: Value) -> &LoopSchedule {
    let Placement::Kernel(schedule) = &program.bodies[&node].placement else { unreachable!("it is a kernel") };
    schedule
}

impl LoopKernel<'_> {
    /// Finds the thread's item among `items`, and gives its number.
    fn enter(&self, b: &mut Builder, items: Range<usize>) -> Expr {
        let LoopSchedule { threads, workgroup, .. } = *self.schedule;
        let [first, end] = [items.start, items.end].map(|item| b.runtime_u32(item));
        let [group, thread] = [Builtin::Workgroup, Builtin::Thread].map(Expr::builtin);
        let wanted =
            first + group * (workgroup / threads) + if threads < workgroup { thread / threads } else { 0.into() };
        if threads == 1 {
            b.code.return_if(wanted.at_least(&end));
        }
        // Threads past the last item repeat it, so that all reach every barrier.
        let item = b.code.snapshot("item", if self.schedule.sharers() > 1 { wanted.min(end - 1) } else { wanted });
        b.enter_item(b.program.bodies[&self.node].region, schedule_of(b.program, self.node), &item, items);
        item
    }

    /// Generates this dispatch's steps and stores the carries, and says what one step costs.
    fn run(&self, b: &mut Builder) -> Cost {
        let (body, steps) = (&b.program.bodies[&self.node], self.steps.clone());
        let [mut first, mut count] = [steps.start, steps.len()].map(|size| b.runtime_u32(size));
        let mut most = steps.len();
        if let Pace::Steps(chunk) = self.pace {
            let chunk_param = b.runtime_u32(chunk);
            let done = b.param(Param::Counter(self.depth)) * &chunk_param;
            first = b.code.snapshot("first_step", first + &done);
            count = b.code.snapshot("steps", (count - done).min(chunk_param));
            most = most.min(chunk);
        }
        let step = b.run_loop(self.node, Steps { first, count, most, steps });
        for (&carry, &last) in body.carries.iter().zip(&body.outputs) {
            b.store_share(carry, self.schedule.stages[&carry].share, last, &Index::default());
        }
        step
    }

    /// Generates all the steps of `item`, as code that stops when the budget is used up. It gives the size of the state
    /// of all the `items`, and what a thread does at most.
    fn run_within_budget(&self, b: &mut Builder, item: Expr, slot: Slot, items: &Range<usize>) -> (u64, Cost) {
        let (schedule, all_threads) = (self.schedule, items.len() * self.schedule.threads);
        let lockstep = if schedule.threads == 1 { schedule.workgroup.min(MAX_LOCKSTEP) } else { 1 } as u64;
        let budget = Budget { instructions: MAX_SERIAL_WORK / lockstep, iterations: b.caps.max_iterations / lockstep };
        let instructions = budget.instructions.min(b.caps.max_work / all_threads as u64);
        let allowed = b.runtime_u32((Budget::UNITS * instructions / budget.instructions) as usize);

        let body = b.block(|b| _ = self.run(b));
        let (member, access) = (b.item().thread.clone(), b.accesses.len());
        let state = SavedState {
            buffer: Memory::Buffer(access),
            threads: b.runtime_u32(all_threads),
            thread: (item - b.runtime_u32(items.start)) * schedule.threads + &member,
            is_first: b.param(Param::Counter(self.depth)).equals(0),
            memory: (b.item_memory(), schedule.memory_words * schedule.sharers()),
            member: member * schedule.sharers() + &b.item().place,
            members: schedule.threads * schedule.sharers(),
        };
        let words = passes::add_resumable(&mut b.code, body, &state, budget, allowed);
        let size = 4 * (1 + words * all_threads) as u64;
        b.accesses.push(Access { slot, size, mode: Mode::State, element_bytes: 4, bytes: 0..size });
        (size, Cost { instructions, iterations: budget.iterations, loops: 0 })
    }
}

impl KernelGenerator for LoopKernel<'_> {
    fn units(&self) -> usize {
        self.schedule.items
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (&LoopSchedule { items, threads, workgroup, .. }, mut limited) = (self.schedule, None);
        b.packs = self.packs.clone();
        b.go_unchecked();
        let cost = b.entry_point(workgroup, |b| {
            let item = self.enter(b, units.clone());
            match &self.pace {
                Pace::Steps(_) => _ = self.run(b),
                Pace::Budget { state, items } => limited = Some(self.run_within_budget(b, item, *state, items)),
            }
        });
        let (state_bytes, cost) = limited.unwrap_or((0, cost));
        b.state_bytes = state_bytes;
        Launch {
            label: format!("loop of {items}x{threads} threads"),
            workgroups: (units.len() * threads).div_ceil(workgroup),
            work: ((units.len() * threads) as u64).saturating_mul(cost.instructions),
            iterations: cost.iterations,
        }
    }
}
