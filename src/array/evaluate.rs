//! Evaluation: snapshot the graph, find or make its plan, run it, and commit the results.

use super::checks::{CheckInputs, OpenCheckSets, PendingChecks};
use super::{Array, Device, Handle};
use crate::compile;
use crate::graph::{Function, Id, Snapshot};
use crate::plan::{Plan, Target};
use crate::program::Role;
use crate::runtime::{Executable, Input, Lease, Outputs, Runner};
use crate::{Error, Result, Source};
use lru::LruCache;
use rustc_hash::FxBuildHasher;
use std::sync::Arc;

/// Bounds on the cache of plans.
const MAX_PLANS: usize = 256;
const MAX_CACHED_SLOTS: usize = 1 << 20;

/// What a node without inputs holds.
#[derive(Clone)]
pub(crate) enum Data {
    /// The bits of one number. Those of a half type are the bits of its f32.
    Scalar(u32),
    Host(Arc<dyn Source>),
    Stored(Stored),
    /// An evaluation that failed had already overwritten it.
    Lost(Arc<Error>),
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(super) buffer: Arc<Lease>,
    pub(super) checks: PendingChecks,
}

impl Data {
    fn stored(&self) -> Option<&Stored> {
        if let Self::Stored(stored) = self { Some(stored) } else { None }
    }
}

pub(super) struct Engine {
    pub runner: Runner,
    /// Plans own no arrays, and numbers are inputs, so the key is the graph's structure and sizes alone.
    plans: LruCache<(Function, Vec<Role>), Arc<Executable>, FxBuildHasher>,
    cached_slots: usize,
    open_checks: OpenCheckSets,
}

impl Engine {
    pub fn new(runner: Runner) -> Self {
        Self {
            runner,
            plans: LruCache::unbounded_with_hasher(FxBuildHasher),
            cached_slots: 0,
            open_checks: OpenCheckSets::default(),
        }
    }

    fn executable(&mut self, device: &Device, key: (Function, Vec<Role>)) -> Result<Arc<Executable>> {
        if let Some(known) = self.plans.get(&key) {
            return Ok(known.clone());
        }
        let (target, _span) = (&device.0.target, tracing::debug_span!("plan", nodes = key.0.nodes.len()).entered());
        let executable = Arc::new(self.runner.prepare(compile::plan(&key.0, &key.1, target)?, &target.caps)?);
        device.0.gpu.count(|counters| counters.plans_created += 1);
        while (self.plans.len() >= MAX_PLANS || self.cached_slots > MAX_CACHED_SLOTS)
            && let Some((_, oldest)) = self.plans.pop_lru()
        {
            self.cached_slots -= oldest.plan.slots;
        }
        self.cached_slots += executable.plan.slots;
        self.plans.put(key, executable.clone());
        device.0.gpu.note(|memory| memory.plans = self.plans.len());
        Ok(executable)
    }
}

fn roles(snapshot: &Snapshot<Data>) -> Result<Vec<Role>> {
    let roles = snapshot.inputs.iter().enumerate().map(|(input, (data, _))| match data {
        Data::Scalar(_) => Ok(Role::Scalar(input)),
        Data::Host(_) => Ok(Role::Host(input)),
        Data::Stored(_) => Ok(Role::Buffer(input)),
        Data::Lost(error) => Err(Error::clone(error)),
    });
    roles.collect()
}

impl Device {
    /// Computes `arrays` in one plan and waits for them. Arrays on the way that are still held are kept as well.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.linspace(0.0, 1.0, 100);
    /// let (mean, peak) = (x.mean(..), x.max(..));
    /// gpu.eval([&mean, &peak])?;
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn eval<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        let (stored, fence) =
            self.evaluate(&self.ids(arrays), false, |runner, stored| Ok((stored, runner.fence()?)))?;
        fence.wait()?;
        stored.iter().try_for_each(|stored| stored.checks.wait())
    }

    /// Hands the work for `arrays` to the GPU, and returns without waiting for it.
    ///
    /// A bad index is reported when an array that depends on it is read. It does wait for a `while_loop` to end,
    /// and for the condition of a large `cond`.
    #[track_caller]
    pub fn eval_async<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        self.evaluate(&self.ids(arrays), false, |_, _| Ok(()))
    }

    /// The plan that evaluating `arrays` now would run. It runs nothing.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let y = gpu.linspace(0.0, 1.0, 100).softmax(-1);
    /// let plan = gpu.plan([&y])?;
    /// assert_eq!(plan.dispatches(), 1, "{plan}");
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn plan<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<Plan> {
        self.plan_for(arrays, &self.0.target)
    }

    /// The plan that another adapter would get.
    #[track_caller]
    pub(crate) fn plan_for<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>, target: &Target) -> Result<Plan> {
        let snapshot = self.snapshot(&self.ids(arrays), target)?;
        compile::plan(&snapshot.function, &roles(&snapshot)?, target)
    }

    /// The plan for an `array` of which nothing is on the GPU yet, with its inputs and the number of the output
    /// that is the array.
    #[cfg(test)]
    pub(crate) fn plan_with_inputs(&self, array: &Array, target: &Target) -> Result<(Plan, Vec<Input>, usize)> {
        let Snapshot { function, ids, inputs, offsets } = self.snapshot(&[array.id()], target)?;
        let output = function.results.iter().position(|&result| ids[result] == array.id()).expect("it is the root");
        let inputs = inputs.into_iter().map(|(data, _)| match data {
            Data::Scalar(bits) => Input::Scalar(bits),
            Data::Host(source) => Input::Host(source),
            _ => panic!("part of {array:?} has been evaluated"),
        });
        Ok((self.plan_for([array], target)?, inputs.chain(offsets.into_iter().map(Input::Scalar)).collect(), output))
    }

    /// The work that is left to do for `arrays`, before fusion, in the language of Graphviz. Values there are flat, so
    /// it shows their lengths and not their shapes.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let dot = gpu.graphviz([&gpu.arange(9).exp().sum(..)])?; // for `dot -Tsvg`
    /// assert!(dot.contains("Exp\\nf32[9]"));
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn graphviz<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<String> {
        Ok(self.snapshot(&self.ids(arrays), &self.0.target)?.function.to_graphviz())
    }

    fn snapshot(&self, roots: &[Id], target: &Target) -> Result<Snapshot<Data>> {
        let mut arena = self.arena();
        if roots.iter().any(|&root| arena.is_traced(root)) {
            return Err(Error::Tracer);
        }
        let roots: Vec<Id> =
            roots.iter().copied().filter(|&root| arena.data(root).and_then(Data::stored).is_none()).collect();
        Ok(arena.snapshot(&roots, |data| matches!(data, Data::Host(_)), target.caps.max_binding_bytes))
    }

    /// Submits the work for `roots`, then calls `next` with their values before any other work is submitted.
    /// If that reads one, `is_read` lets the read share a batch with the work.
    pub(super) fn evaluate<T>(
        &self,
        roots: &[Id],
        is_read: bool,
        next: impl FnOnce(&mut Runner, Vec<Stored>) -> Result<T>,
    ) -> Result<T> {
        let _span = tracing::debug_span!("evaluate", arrays = roots.len()).entered();
        let mut engine = self.engine()?;
        self.submit_or_postpone(&mut engine, roots, is_read)?;
        let arena = self.arena();
        let stored = roots.iter().filter_map(|&root| arena.data(root)?.stored().cloned()).collect();
        drop(arena);
        let result = next(&mut engine.runner, stored);
        let result = if is_read { engine.runner.submit().and(result) } else { result };

        // Chains that nobody reads would otherwise grow for ever. One that fails stays lazy, and fails when it is read.
        let ends = self.arena().take_deep();
        let handles: Vec<Handle> = ends.iter().map(|&id| Handle { device: self.clone(), id }).collect();
        if handles.len() > 1 && self.submit(&mut engine, &ends, false).is_ok() {
            return result;
        }
        for &end in ends.iter().rev().filter(|&&end| self.arena().is_deep(end)) {
            drop(self.submit_or_postpone(&mut engine, &[end], false));
        }
        result
    }

    fn submit_or_postpone(&self, engine: &mut Engine, roots: &[Id], is_read: bool) -> Result<()> {
        self.submit(engine, roots, is_read).inspect_err(|_| roots.iter().for_each(|&root| self.arena().postpone(root)))
    }

    fn submit(&self, engine: &mut Engine, roots: &[Id], is_read: bool) -> Result<()> {
        let snapshot = self.snapshot(roots, &self.0.target)?;
        if snapshot.function.results.is_empty() {
            return Ok(());
        }
        let roles = roles(&snapshot)?;
        let Snapshot { function, ids, inputs, offsets } = snapshot;
        engine.open_checks.close_arrived();
        let unchecked = inputs.iter().enumerate();
        let unchecked =
            unchecked.filter_map(|(input, (data, _))| Some((input, data.stored()?.checks.unless_passed()?))).collect();
        let results: Vec<Id> = function.results.iter().map(|&result| ids[result]).collect();
        let executable = engine.executable(self, (function, roles))?;
        let inputs = inputs.into_iter().map(|(data, needed_later)| match data {
            Data::Scalar(bits) => Input::Scalar(bits),
            Data::Host(source) => Input::Host(source),
            // Its node and this snapshot make two owners. A third is another node, or a read under way.
            Data::Stored(Stored { buffer, .. }) => {
                Input::Buffer { donated: !needed_later && Arc::strong_count(&buffer) == 2, lease: buffer }
            }
            Data::Lost(_) => unreachable!("it has no role"),
        });

        let inputs = Vec::from_iter(inputs.chain(offsets.into_iter().map(Input::Scalar)));
        let outcome = engine.runner.run(&executable, &inputs, is_read);
        drop(inputs);
        let (values, outcome): (Vec<(Id, Data)>, _) = match outcome {
            Ok(Outputs { buffers, status }) => {
                let checks =
                    CheckInputs { dependents: executable.plan.check_dependents.clone(), status, inputs: unchecked };
                let each = buffers.into_iter().zip(engine.open_checks.open(checks));
                let values = each.map(|(buffer, checks)| Data::Stored(Stored { buffer, checks }));
                (results.into_iter().zip(values).collect(), Ok(()))
            }
            Err(failure) => (
                failure.spent.iter().map(|&input| (ids[input], Data::Lost(failure.error.clone().into()))).collect(),
                Err(failure.error),
            ),
        };
        let (mut freed, mut arena) = (Vec::new(), self.arena());
        values.into_iter().for_each(|(id, data)| arena.commit(id, data, &mut freed));
        drop((arena, freed));
        outcome
    }
}

impl Array {
    /// Computes this array and waits for it. See [`Device::eval`].
    pub fn eval(&self) -> Result<()> {
        self.device().eval([self])
    }

    /// Starts computing this array. See [`Device::eval_async`].
    pub fn eval_async(&self) -> Result<()> {
        self.device().eval_async([self])
    }
}
