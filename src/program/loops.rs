//! Loops, and where they run.

use super::Value;
use crate::graph::Trips;

/// A loop, without whatever nothing needs.
#[derive(Clone)]
pub struct Body {
    pub region: usize,
    pub trips: Trips,
    pub step: Value,
    pub inits: Vec<Value>,
    pub carries: Vec<Value>,
    pub next: Vec<Value>,
    /// What each step adds to the stacks. After selection a replayed loop has none: its stacks are carries.
    pub rows: Vec<Value>,
    /// The last carries, then the stacks.
    pub outputs: Vec<Value>,
    pub placement: Placement,
}

impl Body {
    /// How many steps it has, or 1 if that depends on a condition.
    pub fn steps(&self) -> usize {
        if let Trips::Counted { steps, .. } = self.trips { steps } else { 1 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    /// It has no dispatches of its own: it is inside a loop kernel, or has not been placed yet.
    Inside,
    /// It is one kernel, which takes at most this many steps in a dispatch.
    Kernel { division: Division, most_steps: usize },
    /// Its body's kernels are dispatched at each step, for this reason.
    Replay(String),
}

/// How the carries of a loop kernel are shared among threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Division {
    /// The equal parts that each carry is cut into.
    pub lanes: usize,
    /// How many of them depend on each other, and so share a workgroup. It is 1 if all are independent.
    pub coupled: usize,
    /// The threads that share each lane's long reductions.
    pub threads_per_lane: usize,
}

impl Division {
    /// The most elements of one carry or row in a lane, and the longest reduction of an independent lane.
    pub const MAX_WIDTH: usize = 32;
    /// The largest workgroup that every adapter has.
    pub const MAX_COUPLED: usize = 256;

    /// The sets of lanes that are independent of each other.
    pub fn units(self) -> usize {
        self.lanes / self.coupled
    }
}
