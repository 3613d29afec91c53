//! Turns groups into steps, cutting each kernel until it is within the adapter's limits.

use super::fuse::Item;
use super::release::with_releases;
use super::{MAX_ELEMENTS, select};
use crate::graph::{Op, Trips};
use crate::kernels::{self, Built, Context, KernelGenerator, LoopKernel};
use crate::plan::{Binding, Caps, Checks, Dispatch, Kernel, LoopPath, Plan, Repeat, Slot, Step, Target};
use crate::program::{Body, Group, Node, Placement, Program, Role, Value};
use crate::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;

struct Emitter<'a> {
    program: &'a Program,
    regions: &'a FxHashMap<usize, Vec<Item>>,
    target: &'a Target,
    plan: Plan,
    kernels: FxHashMap<Arc<Kernel>, usize>,
    counters: Vec<(Value, Range<usize>)>,
    reported: FxHashSet<Value>,
}

pub fn emit(program: &Program, regions: &FxHashMap<usize, Vec<Item>>, target: &Target) -> Result<Plan> {
    let (caps, plan) =
        (&target.caps, Plan { outputs: program.results.clone(), slots: program.nodes.len(), ..Plan::default() });
    let (kernels, counters, reported) = Default::default();
    let mut emitter = Emitter { program, regions, target, plan, kernels, counters, reported };
    for value in (0..program.nodes.len()).filter(|&value| program.stored[value]) {
        let ty = program.ty(value);
        if ty.bytes() > caps.max_buffer_bytes || ty.len > MAX_ELEMENTS {
            let (bytes, limit) = (ty.bytes(), caps.max_buffer_bytes);
            return Err(Error::Limit(format!("an array of {ty} takes {bytes} bytes, and a buffer can hold {limit}")));
        }
    }

    let mut steps = Vec::new();
    emitter.region(0, &mut steps)?;
    let (steps, inputs) = with_releases(with_uploads(steps, program), &program.results);
    let inputs = inputs.into_iter().filter_map(|slot| match program.nodes[slot].role {
        Role::Buffer(input) => Some((slot, input)),
        _ => None,
    });
    Ok(Plan { inputs: inputs.collect(), steps, ..emitter.plan })
}

/// Uploads each host input just before it is needed, so that one which is only converted is soon gone again.
fn with_uploads(steps: Vec<Step>, program: &Program) -> Vec<Step> {
    fn needs(step: &Step) -> Vec<Slot> {
        match step {
            Step::Loop { body, .. } => body.iter().flat_map(needs).collect(),
            step => step.needs(),
        }
    }
    let (mut all, mut uploaded) = (Vec::new(), FxHashSet::default());
    for step in steps.into_iter().map(Some).chain([None]) {
        for slot in step.as_ref().map_or_else(|| program.results.clone(), needs) {
            if let Some(Role::Host(input)) = program.nodes.get(slot).map(|node| node.role)
                && uploaded.insert(slot)
            {
                all.push(Step::Upload { slot, bytes: program.ty(slot).bytes(), input });
            }
        }
        all.extend(step);
    }
    all
}

fn shares(from: &[Slot], to: &[Slot]) -> impl Iterator<Item = Step> {
    from.iter().zip(to).map(|(&from, &to)| Step::Share { from, to })
}

impl Emitter<'_> {
    fn acquire(&self, slot: Value) -> Step {
        Step::Acquire { slot, bytes: self.program.ty(slot).bytes() }
    }

    fn region(&mut self, region: usize, steps: &mut Vec<Step>) -> Result<()> {
        for item in self.regions.get(&region).into_iter().flatten() {
            match item {
                Item::Blank(value) => steps.push(self.acquire(*value)),
                Item::Group(group) => self.group(group, steps)?,
                Item::Custom(value) => self.custom(*value, steps)?,
                Item::Loop(value) => self.repeat(*value, steps)?,
            }
        }
        Ok(())
    }

    fn group(&mut self, group: &Group, steps: &mut Vec<Step>) -> Result<()> {
        let outputs: Vec<Value> = group
            .with_siblings()
            .chain(group.prologue.as_deref())
            .flat_map(|group| group.outputs.iter().copied())
            .collect();
        for &slot in &outputs {
            match &self.program.nodes[slot] {
                Node { op: Op::Update(_), inputs, ty, .. } => {
                    steps.extend([Step::Share { from: inputs[0], to: slot }, Step::Own { slot, bytes: ty.bytes() }]);
                }
                _ => steps.push(self.acquire(slot)),
            }
        }
        let kernel = kernels::for_group(self.program, group, select::schedule(self.program, self.target, group));
        self.dispatch(&*kernel, &outputs, 0..kernel.units(), steps)
    }

    fn custom(&mut self, value: Value, steps: &mut Vec<Step>) -> Result<()> {
        let Node { op: Op::Custom(custom), inputs, .. } = &self.program.nodes[value] else {
            unreachable!("the item is a user's shader")
        };
        let sizes = Vec::from_iter(inputs.iter().map(|&input| self.program.ty(input).bytes()));
        let needs = [
            ("buffers", inputs.len() as u64, self.target.caps.max_bindings as u64),
            ("bytes in one buffer", sizes.iter().copied().fold(0, u64::max), self.target.caps.max_binding_bytes),
            (
                "workgroups along one axis",
                custom.workgroups.into_iter().fold(0, usize::max) as u64,
                self.target.caps.max_workgroups,
            ),
        ];
        if let Some((what, needed, most)) = needs.into_iter().find(|need| need.1 > need.2) {
            return Err(Error::Limit(format!("`{}` needs {needed} {what}, and a kernel can have {most}", custom.name)));
        }
        let (mut bindings, mut output) = (Vec::new(), value);
        for ((&input, &writes), &bytes) in inputs.iter().zip(&custom.writes).zip(&sizes) {
            if writes {
                output += 1;
                steps.extend([Step::Share { from: input, to: output }, Step::Own { slot: output, bytes }]);
            }
            bindings.push(Binding::Window(if writes { output } else { input }, 0..bytes.next_multiple_of(4)));
        }
        let (source, writes) = (custom.source.to_string(), custom.writes.clone());
        let kernel =
            self.number(Kernel { source, library: "", writes, param_bytes: 0, uniform: false, checks: Checks::All });
        // What it does is unknown, so this guesses at some work for each byte.
        let (workgroups, work) = (custom.workgroups.map(|count| count as u32), 64 * sizes.iter().sum::<u64>());
        let label = custom.name.as_str().into();
        steps.push(Step::Dispatch(Dispatch { kernel, label, bindings, params: Vec::new(), workgroups, work }));
        Ok(())
    }

    /// The place of `kernel` among the plan's.
    fn number(&mut self, kernel: Kernel) -> usize {
        *self.kernels.entry(Arc::new(kernel)).or_insert_with_key(|kernel| {
            self.plan.kernels.push(kernel.clone());
            self.plan.kernels.len() - 1
        })
    }

    fn repeat(&mut self, value: Value, steps: &mut Vec<Step>) -> Result<()> {
        let body = &self.program.bodies[&value];
        if self.reported.insert(value) {
            self.plan.loops.push(match &body.placement {
                Placement::Kernel { division, .. } => LoopPath::Kernel { lanes: division.lanes },
                Placement::Replay(reason) => LoopPath::Replay { reason: reason.clone() },
                Placement::Inside => unreachable!("such a loop is part of a kernel"),
            });
        }
        steps.extend(shares(&body.inits, &body.carries));
        let (lasts, stacks) = body.outputs.split_at(body.carries.len());
        steps.extend(stacks.iter().map(|&stack| self.acquire(stack)));
        match body.trips {
            Trips::While => {
                steps.push(Step::Loop { repeat: Repeat::While(body.carries[0]), body: self.replay(body, 0..1)? })
            }
            Trips::Counted { steps: count, reverse } => {
                let length = self.segment_length(value, body);
                let mut segments: Vec<_> =
                    (0..count).step_by(length).map(|first| first..count.min(first + length)).collect();
                if reverse {
                    segments.reverse();
                }
                for segment in segments {
                    let (range, body) = match body.placement {
                        Placement::Kernel { division, most_steps } => {
                            let (count, depth) = (segment.len().div_ceil(most_steps), self.counters.len());
                            (0..count, self.chunk(&LoopKernel { body, division, steps: segment, most_steps, depth })?)
                        }
                        _ => (segment.clone(), self.replay(body, segment)?),
                    };
                    steps.push(Step::Loop {
                        repeat: Repeat::Count { range: range.start as u32..range.end as u32, reverse },
                        body,
                    });
                }
            }
        }
        steps.extend(shares(&body.carries, lasts));
        Ok(())
    }

    /// The most steps whose rows, read or written, fit in one binding.
    fn segment_length(&self, value: Value, body: &Body) -> usize {
        let indexed = self.program.nodes[body.step..value].iter().filter_map(|node| match &node.op {
            Op::Gather(at) | Op::Update(at) if self.program.base(node.inputs[node.inputs.len() - 1]) == body.step => {
                Some((at.stride * node.ty.dtype.size()) as u64)
            }
            _ => None,
        });
        let widest = indexed.chain(body.rows.iter().map(|&row| self.program.ty(row).bytes())).max();
        let room = self.target.caps.max_binding_bytes - Caps::WINDOW_ALIGNMENT;
        widest.map_or(u32::MAX as usize, |bytes| (room / bytes.max(1)).max(1) as usize)
    }

    /// One step of a replayed loop.
    fn replay(&mut self, body: &Body, segment: Range<usize>) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        self.counters.push((body.step, segment));
        self.region(body.region, &mut steps)?;
        self.counters.pop();
        // Carries may take each other's places, so all are set aside before any is replaced.
        let aside = Vec::from_iter(self.plan.slots..self.plan.slots + body.carries.len());
        self.plan.slots += aside.len();
        steps.extend(shares(&body.next, &aside).chain(shares(&aside, &body.carries)));
        Ok(steps)
    }

    /// One dispatch's worth of the steps of a loop kernel.
    fn chunk(&mut self, kernel @ LoopKernel { body, .. }: &LoopKernel) -> Result<Vec<Step>> {
        let lasts = &body.outputs[..body.carries.len()];
        let mut steps: Vec<Step> = lasts.iter().map(|&last| self.acquire(last)).collect();
        self.dispatch(kernel, &[], 0..kernel.units(), &mut steps)?;
        steps.extend(shares(lasts, &body.carries));
        Ok(steps)
    }

    /// Dispatches some `units` of a kernel, halving them while that brings it nearer to the limits.
    fn dispatch(
        &mut self,
        kernel: &dyn KernelGenerator,
        computed: &[Value],
        units: Range<usize>,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let caps = &self.target.caps;
        let context = Context { program: self.program, target: self.target, counters: &self.counters };
        let Built { kernel: shader, bindings, params, launch, extra_windows } =
            kernels::build(context, kernel, computed, units.clone());
        let binds_too_many = caps.is_short_of(bindings.len());
        let too_large = binds_too_many
            || launch.workgroups as u64 > caps.max_workgroups
            || launch.work > Caps::MAX_WORK && launch.workgroups > 1;
        let middle = units.start + units.len() / 2;
        let half_is_simpler =
            || kernels::build(context, kernel, computed, units.start..middle).extra_windows < extra_windows;
        if units.len() > 1 && (too_large || extra_windows > 0 && half_is_simpler()) {
            self.dispatch(kernel, computed, units.start..middle, steps)?;
            return self.dispatch(kernel, computed, middle..units.end, steps);
        }

        let label = launch.label;
        if binds_too_many {
            let (most, bytes) = (caps.max_bindings, caps.max_binding_bytes);
            return Err(Error::Limit(format!(
                "`{label}` reads more at once than {most} bindings of {bytes} bytes can hold"
            )));
        }
        if launch.iterations > caps.max_iterations {
            return Err(Error::Limit(format!(
                "`{label}` would loop more than {} times in one thread",
                caps.max_iterations
            )));
        }
        let kernel = self.number(shader);
        let (workgroups, work) = ([launch.workgroups as u32, 1, 1], launch.work);
        steps.push(Step::Dispatch(Dispatch { kernel, label: label.into(), bindings, params, workgroups, work }));
        Ok(())
    }
}
