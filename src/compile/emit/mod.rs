//! Turns groups into steps, cutting each kernel until it is within the adapter's limits.

mod loops;

use super::fuse::Item;
use super::release::with_releases;
use super::{MAX_ELEMENTS, select};
use crate::graph::Op;
use crate::kernels::{self, Built, Bundle, Context, KernelGenerator};
use crate::plan::{Binding, Checks, Dispatch, Kernel, Plan, Slot, Step, Target};
use crate::program::{Group, Node, Program, Role, Value};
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
    let plan = Plan { outputs: program.results.clone(), slots: program.nodes.len(), ..Plan::default() };
    let (kernels, counters, reported) = Default::default();
    let mut emitter = Emitter { program, regions, target, plan, kernels, counters, reported };
    let mut stored = (0..program.nodes.len()).filter(|&value| program.stored[value]).map(|value| program.ty(value));
    if let Some(ty) = stored.find(|ty| ty.len > MAX_ELEMENTS) {
        return Err(Error::Limit(format!("an array of {ty} has more than {MAX_ELEMENTS} elements")));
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

impl Emitter<'_> {
    fn context(&self) -> Context<'_> {
        Context { program: self.program, target: self.target, counters: &self.counters }
    }

    fn acquire(&self, slot: Value) -> Step {
        Step::Acquire { slot, bytes: self.program.ty(slot).bytes() }
    }

    fn region(&mut self, region: usize, steps: &mut Vec<Step>) -> Result<()> {
        for item in self.regions.get(&region).into_iter().flatten() {
            match item {
                Item::Blank(value) => steps.push(self.acquire(*value)),
                Item::Groups(groups) => self.groups(groups, steps)?,
                Item::Custom(value) => self.custom(*value, steps)?,
                Item::Loop(value) => self.repeat(*value, steps)?,
            }
        }
        Ok(())
    }

    /// Gives each of `outputs` a buffer. That of an update is the one that it overwrites.
    fn prepare(&self, outputs: &[Value], steps: &mut Vec<Step>) {
        for &slot in outputs {
            match &self.program.nodes[slot] {
                Node { op: Op::Update(_), inputs, ty, .. } => {
                    steps.extend([Step::Share { from: inputs[0], to: slot }, Step::Own { slot, bytes: ty.bytes() }]);
                }
                _ => steps.push(self.acquire(slot)),
            }
        }
    }

    /// One group is cut to the adapter's limits. Several share a dispatch if that is within them, and are halved if not.
    fn groups(&mut self, groups: &[Group], steps: &mut Vec<Step>) -> Result<()> {
        let (program, target) = (self.program, self.target);
        let outputs = Vec::from_iter(groups.iter().flat_map(Group::results));
        let schedules = select::schedules(program, target, groups);
        let mut kernels =
            Vec::from_iter(groups.iter().zip(schedules).map(|(group, it)| kernels::for_group(program, group, it)));
        if groups.len() == 1 {
            let kernel = kernels.remove(0);
            self.prepare(&outputs, steps);
            return self.dispatch(&*kernel, &outputs, 0..kernel.units(), steps).map(drop);
        }
        let built = kernels::build(self.context(), &Bundle(kernels), &outputs, 0..1);
        if self.is_too_large(&built) || built.extra_windows > 0 {
            return groups.chunks(groups.len().div_ceil(2)).try_for_each(|half| self.groups(half, steps));
        }
        self.prepare(&outputs, steps);
        self.launch(built, steps)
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
        let kernel = self.number(Kernel { source, writes, param_bytes: 0, uniform: false, checks: Checks::All });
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

    /// Dispatches some `units` of a kernel, halving them while that brings it nearer to the limits. It gives the
    /// size of the state that they keep between dispatches.
    fn dispatch(
        &mut self,
        kernel: &dyn KernelGenerator,
        computed: &[Value],
        units: Range<usize>,
        steps: &mut Vec<Step>,
    ) -> Result<u64> {
        let context = self.context();
        let built @ Built { extra_windows, state_bytes, .. } = kernels::build(context, kernel, computed, units.clone());
        let middle = units.start + units.len() / 2;
        let half_is_simpler =
            || kernels::build(context, kernel, computed, units.start..middle).extra_windows < extra_windows;
        if units.len() > 1 && (self.is_too_large(&built) || extra_windows > 0 && half_is_simpler()) {
            let first = self.dispatch(kernel, computed, units.start..middle, steps)?;
            return Ok(first.max(self.dispatch(kernel, computed, middle..units.end, steps)?));
        }
        self.launch(built, steps).map(|()| state_bytes)
    }

    fn is_too_large(&self, Built { bindings, launch, .. }: &Built) -> bool {
        let caps = &self.target.caps;
        caps.is_short_of(bindings.len())
            || launch.workgroups as u64 > caps.max_workgroups
            || launch.work > caps.max_work && launch.workgroups > 1
    }

    /// Adds the step that runs a kernel, unless that is past a limit which no cutting can help.
    fn launch(
        &mut self,
        Built { kernel: shader, bindings, params, launch, .. }: Built,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let (caps, label) = (&self.target.caps, launch.label);
        if caps.is_short_of(bindings.len()) {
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
