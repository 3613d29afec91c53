//! Which checks of indices an evaluated array still has to pass.
//!
//! Evaluation does not wait for the GPU, so an array may be used before anyone knows whether its indices were good. It
//! therefore points at the checks of the evaluation that made it, which include the pending checks of that evaluation's
//! inputs. Reading the array waits for them.

use crate::plan::{CheckDependents, Origin};
use crate::runtime::{Deferred, MAX_IN_FLIGHT, Status};
use crate::{Error, Result};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

/// More than there can be batches in flight, so only evaluations that submit nothing ever wait for this.
const MAX_OPEN_SETS: usize = 2 * MAX_IN_FLIGHT;

/// The checks of an evaluation, and which of its outputs the array is. Most arrays have none.
#[derive(Clone, Default)]
pub struct PendingChecks(Option<(Arc<CheckSet>, usize)>);

impl PendingChecks {
    /// Waits for the checks, and gives the first that failed.
    pub fn wait(&self) -> Result<()> {
        self.failure().cloned().map_or(Ok(()), Err)
    }

    fn failure(&self) -> Option<&Error> {
        let (set, output) = self.0.as_ref()?;
        set.failures().get(output)
    }

    /// Itself, unless the checks are known to have passed.
    pub fn unless_passed(&self) -> Option<Self> {
        let (set, output) = self.0.as_ref()?;
        set.0.get().is_none_or(|failed| failed.contains_key(output)).then(|| self.clone())
    }
}

/// What decides whether the outputs of an evaluation are right.
pub struct CheckInputs {
    pub dependents: Arc<CheckDependents>,
    pub status: Option<Arc<Status>>,
    /// The inputs whose own checks are pending or have failed, by number.
    pub inputs: FxHashMap<usize, PendingChecks>,
}

impl CheckInputs {
    /// Waits for the checks, and gives the errors of the outputs that failed.
    fn failed_outputs(&self) -> FxHashMap<usize, Error> {
        let checks = match self.status.as_deref().map(Status::failures).transpose() {
            Ok(checks) => checks.filter(|failed| !failed.is_empty()),
            Err(error) => return (0..self.dependents.outputs.len()).map(|output| (output, error.clone())).collect(),
        };
        if checks.is_none() && self.inputs.values().all(|input| input.failure().is_none()) {
            return FxHashMap::default();
        }
        let reached = self.dependents.spread(|origin| match origin {
            Origin::Input(input) => self.inputs.get(&input)?.failure(),
            Origin::Check(check) => checks?.get(&check),
        });
        reached.into_iter().enumerate().filter_map(|(output, error)| Some((output, error?.clone()))).collect()
    }
}

/// The errors of one evaluation's outputs. Working them out drops the inputs, which lets go of earlier evaluations'
/// sets.
struct CheckSet(Deferred<CheckInputs, FxHashMap<usize, Error>>);

impl CheckSet {
    fn failures(&self) -> &FxHashMap<usize, Error> {
        self.0.get_or_make(CheckInputs::failed_outputs)
    }

    fn has_arrived(&self) -> bool {
        self.0.is_made_or(|inputs| inputs.status.as_deref().is_none_or(Status::has_arrived))
    }
}

/// A device's sets whose errors are not worked out yet, oldest first. Closing them in that order keeps their chains
/// short.
#[derive(Default)]
pub struct OpenCheckSets(VecDeque<Weak<CheckSet>>);

impl OpenCheckSets {
    /// The pending checks of each output of an evaluation.
    pub fn open(&mut self, inputs: CheckInputs) -> impl Iterator<Item = PendingChecks> + use<> {
        let outputs = inputs.dependents.outputs.len();
        let can_fail = inputs.status.is_some() || !inputs.inputs.is_empty();
        let set = can_fail.then(|| Arc::new(CheckSet(Deferred::new(inputs))));
        self.0.extend(set.as_ref().map(Arc::downgrade));
        (0..outputs).map(move |output| PendingChecks(set.clone().map(|set| (set, output))))
    }

    /// Closes those whose checks have come back.
    pub fn close_arrived(&mut self) {
        while let Some(oldest) = self.0.front() {
            if let Some(set) = oldest.upgrade() {
                if !set.has_arrived() && self.0.len() <= MAX_OPEN_SETS {
                    break;
                }
                set.failures();
            }
            self.0.pop_front();
        }
    }
}
