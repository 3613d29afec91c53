//! Which checks an evaluated array still has to pass.
//!
//! Evaluation does not wait for the GPU, so an array may be used before anyone knows whether its indices were good.
//! It therefore points at a trial of the evaluation that made it, which rests on that evaluation's checks and on the
//! trials of its inputs. Reading the array waits for the verdict.

use crate::plan::{Blame, Origin};
use crate::runtime::{Deferred, MAX_IN_FLIGHT, Status};
use crate::{Error, Result};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

/// More than there can be submissions in flight, so only evaluations that submit nothing ever wait for this.
const MAX_OPEN_TRIALS: usize = 2 * MAX_IN_FLIGHT;

/// A trial, and the output of it that the array is. Most arrays have none.
#[derive(Clone, Default)]
pub struct Suspicion(Option<(Arc<Trial>, usize)>);

impl Suspicion {
    /// Waits for the checks, and gives the first that failed.
    pub fn verdict(&self) -> Result<()> {
        self.failure().cloned().map_or(Ok(()), Err)
    }

    fn failure(&self) -> Option<&Error> {
        let (trial, output) = self.0.as_ref()?;
        trial.verdicts().get(output)
    }

    /// Itself, unless it is known to have passed.
    pub fn unless_cleared(&self) -> Option<Self> {
        let (trial, output) = self.0.as_ref()?;
        trial.0.get().is_none_or(|failed| failed.contains_key(output)).then(|| self.clone())
    }
}

/// What decides whether the outputs of an evaluation are right.
pub struct Evidence {
    pub blame: Arc<Blame>,
    pub status: Option<Arc<Status>>,
    /// The inputs that are still suspect, by number.
    pub inputs: FxHashMap<usize, Suspicion>,
}

impl Evidence {
    /// Waits for the checks, and gives the errors of the outputs that failed.
    fn weigh(&self) -> FxHashMap<usize, Error> {
        let checks = match self.status.as_deref().map(Status::failures).transpose() {
            Ok(checks) => checks.filter(|failed| !failed.is_empty()),
            Err(error) => return (0..self.blame.outputs.len()).map(|output| (output, error.clone())).collect(),
        };
        if checks.is_none() && self.inputs.values().all(|input| input.failure().is_none()) {
            return FxHashMap::default();
        }
        let reached = self.blame.spread(|origin| match origin {
            Origin::Input(input) => self.inputs.get(&input)?.failure(),
            Origin::Check(check) => checks?.get(&check),
        });
        reached.into_iter().enumerate().filter_map(|(output, error)| Some((output, error?.clone()))).collect()
    }
}

/// The errors of an evaluation's outputs. Reaching them drops the evidence, which lets go of the earlier trials.
struct Trial(Deferred<Evidence, FxHashMap<usize, Error>>);

impl Trial {
    fn verdicts(&self) -> &FxHashMap<usize, Error> {
        self.0.get_or_make(Evidence::weigh)
    }

    fn has_arrived(&self) -> bool {
        self.0.is_made_or(|evidence| evidence.status.as_deref().is_none_or(Status::has_arrived))
    }
}

/// A device's open trials, oldest first. Closing them in that order keeps each chain of them short.
#[derive(Default)]
pub struct Trials(VecDeque<Weak<Trial>>);

impl Trials {
    /// The suspicion of each output of an evaluation.
    pub fn open(&mut self, evidence: Evidence) -> impl Iterator<Item = Suspicion> + use<> {
        let outputs = evidence.blame.outputs.len();
        let is_in_doubt = evidence.status.is_some() || !evidence.inputs.is_empty();
        let trial = is_in_doubt.then(|| Arc::new(Trial(Deferred::new(evidence))));
        self.0.extend(trial.as_ref().map(Arc::downgrade));
        (0..outputs).map(move |output| Suspicion(trial.clone().map(|trial| (trial, output))))
    }

    /// Closes those whose checks have come back.
    pub fn close_arrived(&mut self) {
        while let Some(oldest) = self.0.front() {
            if let Some(trial) = oldest.upgrade() {
                if !trial.has_arrived() && self.0.len() <= MAX_OPEN_TRIALS {
                    break;
                }
                trial.verdicts();
            }
            self.0.pop_front();
        }
    }
}
