//! Releases every slot right after its last use.

use crate::plan::{Slot, Step};
use std::collections::BTreeSet;

type Live = BTreeSet<Slot>;

/// Gives `steps` with their releases, and the slots that must be full before the first.
pub fn with_releases(steps: Vec<Step>, outputs: &[Slot]) -> (Vec<Step>, Live) {
    let mut live = outputs.iter().copied().collect();
    (backwards(steps, &mut live), live)
}

fn releases(slots: impl IntoIterator<Item = Slot>) -> impl Iterator<Item = Step> {
    slots.into_iter().map(|slot| Step::Release { slot })
}

/// `live` goes from the slots needed after `steps` to those needed before them.
fn backwards(steps: Vec<Step>, live: &mut Live) -> Vec<Step> {
    let mut reversed = Vec::with_capacity(2 * steps.len());
    for mut step in steps.into_iter().rev() {
        let (needs, fills) = (needed_before(&step), step.fills());
        reversed.extend(releases(needs.iter().copied().chain(fills).filter(|slot| !live.contains(slot))));
        live.extend(needs);
        if let Some(slot) = fills {
            live.remove(&slot);
        }
        if let Step::Loop { body, .. } = &mut step {
            let mut at_start = live.clone();
            let inner = backwards(std::mem::take(body), &mut at_start);
            // A carry that the body replaces without reading it.
            *body = releases(live.difference(&at_start).copied()).chain(inner).collect();
        }
        reversed.push(step);
    }
    reversed.reverse();
    reversed
}

/// The slots that a step reads before it has filled them itself.
fn needed_before(step: &Step) -> Live {
    let mut needed = Live::new();
    if let Step::Loop { body, .. } = step {
        for step in body.iter().rev() {
            if let Some(slot) = step.fills() {
                needed.remove(&slot);
            }
            needed.extend(needed_before(step));
        }
    }
    needed.extend(step.needs());
    needed
}
