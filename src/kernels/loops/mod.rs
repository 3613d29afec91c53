//! A whole loop as one kernel.
//!
//! The carries are cut into equal lanes, one for each thread, and each element of a lane is a variable. The body is
//! then generated element by element, with short reductions unrolled and inner loops kept as loops. If every element
//! that it asks of a carry is in the thread's own lane, the lanes are independent. A small carry that cannot be cut,
//! such as a random key, is computed whole by every thread.
//!
//! Lanes that depend on their neighbours, as the states of a recurrent layer do, are coupled: they fill one workgroup,
//! and at each step put their carries in its memory, where the others can read them.

mod lanes;
mod sums;

pub use lanes::Lanes;

use super::builder::Launch;
use super::index::Index;
use super::{Builder, Built, Context, KernelGenerator};
use crate::ir::{Builtin, Expr, Statement, passes};
use crate::plan::Param;
use crate::program::{Body, Division, Value};
use lanes::Trips;
use std::ops::Range;

/// Some steps of a loop, cut into one chunk for each dispatch. A unit is one independent lane, or one set of coupled
/// ones.
///
/// A thread loads its share of the carries, runs the steps, storing its share of each row as it goes, and stores the
/// carries. Those have separate buffers to come from and go to.
pub struct LoopKernel<'a> {
    pub body: &'a Body,
    pub division: Division,
    pub steps: Range<usize>,
    pub most_steps: usize,
    /// How many loops of the plan lie around the one that counts the chunks.
    pub depth: usize,
}

/// What one step of a loop kernel takes in one thread.
pub struct StepCost {
    pub instructions: u64,
    pub iterations: u64,
    /// The iterations that a dispatch takes besides those of its steps.
    pub other_iterations: u64,
    pub bindings: usize,
    pub workgroup_bytes: usize,
}

/// The cost of a step of `body` with its carries cut by `division`, or what keeps it from being cut like that.
pub fn step_cost(context: Context, body: &Body, division: Division) -> Result<StepCost, String> {
    let mut b = Builder::new(context, &[]);
    let cost = b.entry_point(1, |b| {
        b.enter_lanes(body, division, Expr::builtin(Builtin::Workgroup), 0..division.units(), true);
        let trips = Trips { first: 0.into(), count: 1.into(), most: 1, steps: 0..body.steps() };
        b.run_loop(body, &body.carries, trips, |_, _, _, _| {});
    });
    b.state().obstacle.take().map_or(Ok(()), Err)?;
    let last = b.code.shader.functions.last().and_then(|main| main.body.last());
    let Some(Statement::For { body: step, .. }) = last else { unreachable!("the trial ends with its loop") };
    let step = passes::cost(step);
    Ok(StepCost {
        instructions: 1 + step.instructions,
        iterations: 1 + step.iterations,
        other_iterations: cost.iterations - step.iterations - 1,
        // A carry is written as well as read, and one more for each leaves room for windows.
        bindings: b.accesses.len()
            + usize::from(b.reports_status && !b.caps.guarded)
            + 2 * body.carries.len()
            + body.rows.len(),
        workgroup_bytes: 4 * b.code.shader.workgroup_words,
    })
}

impl Builder<'_> {
    /// Writes this thread's `elements` of a value that is cut `like` another, from `start` on in `output`.
    fn store_share(&mut self, like: Value, output: Value, start: &Index, elements: &[Expr]) {
        let is_first = self.state().is_first_thread.clone();
        let is_writer = if self.is_whole(like) { is_first & self.state().lane_number.equals(0) } else { is_first };
        self.when(is_writer, |b| {
            for (at, element) in b.own_positions(like).into_iter().zip(elements) {
                b.write(output, &(at + start), element);
            }
        });
    }
}

impl KernelGenerator for LoopKernel<'_> {
    fn units(&self) -> usize {
        self.division.units()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Self {
            body,
            division: division @ Division { lanes, coupled, threads_per_lane },
            ref steps,
            most_steps,
            depth,
        } = *self;
        let (lasts, stacks) = body.outputs.split_at(body.carries.len());
        // Few lanes go in small workgroups, to reach more of the GPU's cores.
        let independent = if lanes >= b.profile.resident_threads() { 256 } else { 64 };
        let threads = if coupled > 1 { coupled * threads_per_lane } else { independent };
        let cost = b.entry_point(threads, |b| {
            let [first, end] = [units.start, units.end].map(|unit| b.runtime_u32(unit));
            let [workgroup, thread] = [Builtin::Workgroup, Builtin::Thread].map(Expr::builtin);
            let unit =
                b.code.snapshot("unit", first + if coupled > 1 { workgroup } else { workgroup * threads + thread });
            if coupled == 1 {
                b.code.return_if(unit.at_least(end));
            }
            b.enter_lanes(body, division, unit, units.clone(), false);

            let [start, end, chunk] = [steps.start, steps.end, most_steps].map(|size| b.runtime_u32(size));
            let first = start + b.param(Param::Counter(depth)) * &chunk;
            let first = b.code.snapshot("first_step", first);
            let count = b.code.snapshot("steps", (end - &first).min(chunk));
            let trips = Trips { first, count, most: most_steps.min(steps.len()), steps: steps.clone() };
            let carries = b.run_loop(body, &body.carries, trips, |b, row, step, elements| {
                let start = step * b.program.ty(body.rows[row]).len as i64;
                b.store_share(body.rows[row], stacks[row], &start, elements);
            });
            for (&last, elements) in lasts.iter().zip(carries) {
                b.store_share(last, last, &Index::default(), &elements);
            }
        });
        assert_eq!(b.state().obstacle, None, "a part of a loop kernel fits if the whole does");
        let all_threads = units.len() * coupled * threads_per_lane;
        b.finish(Launch {
            label: format!("loop of {lanes} lanes"),
            workgroups: all_threads.div_ceil(threads),
            work: all_threads as u64 * cost.instructions,
            iterations: cost.iterations,
        })
    }
}
