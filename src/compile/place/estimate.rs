//! Rough times of one step of a loop, in cycles, by which the ways to run it are compared.

use crate::graph::Op;
use crate::plan::{Caps, TuningProfile};
use crate::program::{Body, Program, Value};

/// What a core is taken to have: threads that run in lockstep, such sets that it advances at once, and the most
/// workgroups, threads and words of workgroup memory that it holds.
pub const LOCKSTEP: usize = 32;
const SCHEDULERS: usize = 4;
const RESIDENT: [usize; 3] = [32, 2048, 24 << 10];
/// The cycles from one instruction of a thread to the next, and those of a barrier or a shuffle.
const INSTRUCTION_CYCLES: f64 = 2.5;
const BARRIER_CYCLES: f64 = 30.0;
/// The steps that a loop with a condition is taken to have.
const TYPICAL_TRIPS: usize = 8;

pub fn typical_trips(body: &Body) -> u64 {
    (if body.trips.has_condition() { body.steps().min(TYPICAL_TRIPS) } else { body.steps() }) as u64
}

/// What one thread of a loop kernel does in a step.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub instructions: f64,
    pub barriers: f64,
    /// The size of its code.
    pub statements: f64,
    /// Whether items take different ways through it.
    pub diverges: bool,
}

impl Effort {
    /// The threads of a workgroup, where each of `items` has `threads`.
    pub fn workgroup(&self, profile: &TuningProfile, items: usize, threads: usize) -> usize {
        match threads {
            // Threads in lockstep wait for each other, so items that diverge are spread as thinly as the GPU allows.
            1 if self.diverges => items.div_ceil(profile.cores * SCHEDULERS).next_power_of_two().min(64),
            // Few items go in small workgroups, to reach more of the cores.
            1 if items < profile.resident_threads() => 64,
            1 => 256,
            _ => threads.max(LOCKSTEP),
        }
    }

    /// An item waits for its own results, and a core has to issue the work of all its items. The two overlap in part.
    pub fn cycles(&self, profile: &TuningProfile, items: usize, threads: usize, memory_words: usize) -> f64 {
        let workgroup = self.workgroup(profile, items, threads);
        let per_core = (items * threads).div_ceil(workgroup).div_ceil(profile.cores);
        let (resident, waste) = match threads {
            1 => (RESIDENT[1] / workgroup, if self.diverges { waiting(workgroup.min(LOCKSTEP)) } else { 1.0 }),
            // The largest workgroups do without subgroups, and are short of registers.
            _ => {
                let by_memory = RESIDENT[2] / (memory_words * workgroup / threads);
                ((RESIDENT[1] / workgroup).min(by_memory), if threads > Caps::MAX_SUBGROUP_THREADS { 1.1 } else { 1.0 })
            }
        };
        let latency = self.instructions * INSTRUCTION_CYCLES + self.barriers * BARRIER_CYCLES;
        let waves = per_core.div_ceil(resident.clamp(1, RESIDENT[0]));
        let issue = (per_core * workgroup.div_ceil(LOCKSTEP)) as f64 * self.instructions / SCHEDULERS as f64;
        let latency = waves as f64 * latency;
        waste * (latency.max(issue) + 0.5 * latency.min(issue))
    }
}

/// What one step of a replayed loop does.
#[derive(Clone, Copy, Default)]
pub struct Replay {
    pub dispatches: f64,
    pub instructions: f64,
}

impl Replay {
    pub fn of(program: &Program, node: Value, body: &Body) -> Self {
        // Each output is stored, and loaded again by the next step.
        let stored = body.carries.iter().chain(&body.rows).map(|&value| program.ty(value).len).sum::<usize>();
        let mut step = Self { dispatches: 1.0, instructions: 32.0 * stored as f64 };
        for value in (body.step..node).filter(|&value| program.region(value) == body.region && !program.is_free(value))
        {
            let (node, first_len) =
                (&program.nodes[value], program.nodes[value].inputs.first().map_or(0, |&input| program.ty(input).len));
            let (dispatches, instructions) = match &node.op {
                Op::Input | Op::Part(_) => (0.0, 0.0),
                Op::Loop(_) => {
                    let (inner, trips) =
                        (Self::of(program, value, &program.bodies[&value]), typical_trips(&program.bodies[&value]));
                    (inner.dispatches * trips as f64, inner.instructions * trips as f64)
                }
                Op::Matmul(matmul) => {
                    (1.0, 1.5 * node.ty.len as f64 * matmul.k as f64 + 32.0 * program.ty(node.inputs[1]).len as f64)
                }
                Op::Attention(attention) => (1.0, 4.0 * first_len as f64 * attention.keys as f64),
                Op::Update(_) => (1.0, 32.0 * program.ty(node.inputs[1]).len as f64),
                Op::Reduce(_) => (1.0, 16.0 * first_len as f64),
                op => match op.pointwise_cost() {
                    Some(cost) => (0.0, ((cost + 1) * node.ty.len) as f64),
                    None => (4.0, 128.0 * node.inputs.iter().map(|&input| program.ty(input).len).sum::<usize>() as f64),
                },
            };
            step = Self { dispatches: step.dispatches + dispatches, instructions: step.instructions + instructions };
        }
        step
    }

    /// If the items `diverge`, each does the work of the slowest.
    pub fn cycles(&self, profile: &TuningProfile, diverge: bool) -> f64 {
        // Fusion seldom does as well as these counts assume.
        let dispatching = 1.5 * self.dispatches * profile.dispatch_cycles as f64;
        let computing = self.instructions / (profile.cores * SCHEDULERS * LOCKSTEP) as f64;
        (dispatching + computing) * if diverge { waiting(4 * LOCKSTEP) } else { 1.0 }
    }
}

/// How much longer the slowest of so many items that diverge takes than a typical one.
fn waiting(items: usize) -> f64 {
    1.0 + f64::from(items.ilog2()) / 3.0
}
