//! Proves that a plan returns every temporary.

use super::{Plan, Slot, Step};
use std::collections::BTreeSet;

impl Plan {
    /// Checks that no slot is used empty or filled twice, that each trip round a loop ends as it began, and that only
    /// the outputs are left.
    pub(crate) fn check(&self) -> Result<(), String> {
        let mut full = self.inputs.iter().map(|input| input.0).collect();
        check(&self.steps, &mut full)?;
        same(&full, &self.outputs.iter().copied().collect(), "at the end")
    }
}

fn check(steps: &[Step], full: &mut BTreeSet<Slot>) -> Result<(), String> {
    for step in steps {
        if let Some(slot) = step.needs().iter().find(|slot| !full.contains(slot)) {
            return Err(format!("%{slot} is used while empty"));
        }
        if let Some(slot) = step.fills().filter(|&slot| !full.insert(slot)) {
            return Err(format!("%{slot} is filled twice"));
        }
        match step {
            Step::Release { slot } => drop(full.remove(slot)),
            Step::Loop { body, .. } => {
                let before = full.clone();
                check(body, full)?;
                same(full, &before, "after a loop's body")?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn same(full: &BTreeSet<Slot>, expected: &BTreeSet<Slot>, when: &str) -> Result<(), String> {
    full.symmetric_difference(expected).next().map_or(Ok(()), |slot| Err(format!("%{slot} is unbalanced {when}")))
}

#[cfg(test)]
mod tests {
    use crate::plan::{Plan, Repeat, Step};

    fn verdict(steps: Vec<Step>) -> Result<(), String> {
        Plan { steps, ..Plan::default() }.check()
    }

    #[test]
    fn leaks_and_double_releases_are_caught() {
        let (acquire, release) = (|| Step::Acquire { slot: 0, bytes: 4 }, || Step::Release { slot: 0 });
        let looped = |body| Step::Loop { repeat: Repeat::Count { range: 0..2, reverse: false }, carries: vec![], body };
        assert_eq!(verdict(vec![looped(vec![acquire(), release()])]), Ok(()));
        assert_eq!(verdict(vec![acquire()]).unwrap_err(), "%0 is unbalanced at the end");
        assert_eq!(verdict(vec![acquire(), acquire()]).unwrap_err(), "%0 is filled twice");
        assert_eq!(verdict(vec![acquire(), release(), release()]).unwrap_err(), "%0 is used while empty");
        assert!(verdict(vec![looped(vec![acquire()]), release()]).unwrap_err().contains("after a loop's body"));
    }
}
