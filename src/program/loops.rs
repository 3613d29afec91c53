//! Loops, and where they run.

use super::Value;
use crate::graph::Trips;
use rustc_hash::FxHashMap;
use std::panic::Location;

/// A loop, without whatever nothing needs. Its nodes are those from `step` up to the loop's own.
#[derive(Clone)]
pub struct Body {
    pub region: usize,
    pub trips: Trips,
    pub site: &'static Location<'static>,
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
    /// The most steps that it can take. Steps are counted in u32.
    pub fn steps(&self) -> usize {
        self.trips.most().unwrap_or(u32::MAX as usize)
    }

    /// The carry that says whether it goes on, if it has one.
    pub fn condition(&self) -> Option<Value> {
        self.trips.has_condition().then(|| self.carries[0])
    }

    /// Gives each value that it names another number. Its outputs are left for the caller to add again.
    pub fn renumber(&mut self, new: &[Value]) {
        let Self { step, inits, carries, next, rows, outputs, placement, .. } = self;
        [inits, carries, next, rows].into_iter().flatten().chain([step]).for_each(|value| *value = new[*value]);
        outputs.clear();
        if let Placement::Kernel(schedule) = placement {
            schedule.stages = schedule.stages.drain().map(|(value, stage)| (new[value], stage)).collect();
        }
    }
}

#[derive(Clone)]
pub enum Placement {
    /// It has no dispatches of its own: it is inside a loop kernel, or has not been placed yet.
    Inside,
    Kernel(LoopSchedule),
    /// Its body's kernels are dispatched at each step.
    Replay {
        reason: String,
        /// Whether the host reads the condition before every step. If not, some masked steps may be run in vain.
        tests_each_step: bool,
    },
}

/// How a loop runs as one kernel.
///
/// Its values are cut into `items` that do not depend on each other. Each item has `threads`: one, a whole
/// workgroup, or part of one if all items take the same way through the code. It computes the values that have a
/// [`Stage`] in their order, and any other wherever that is read.
#[derive(Clone)]
pub struct LoopSchedule {
    pub items: usize,
    pub threads: usize,
    /// The threads of a workgroup.
    pub workgroup: usize,
    pub stages: FxHashMap<Value, Stage>,
    /// What an item stores of each row of the outermost loop.
    pub rows: Vec<Share>,
    /// The size of an item's memory: that of its workgroup, or an array of its one thread. It starts with
    /// [`LoopSchedule::scratch_words`].
    pub memory_words: usize,
}

impl LoopSchedule {
    /// The most threads that share each of several sums. One thread then adds up their parts.
    pub const MAX_MEMBERS: usize = 32;

    /// The items that share the memory of a workgroup. Their words take turns in it.
    pub fn sharers(&self) -> usize {
        if self.threads > 1 { self.workgroup / self.threads } else { 1 }
    }

    /// The memory through which `threads` exchange their parts of a sum, which each have so many `words`.
    pub fn scratch_words(threads: usize, words: usize) -> usize {
        if threads > 1 { words * (threads + threads.div_ceil(16)) } else { 0 }
    }
}

/// The part of a value that one item has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub len: usize,
    /// The value is `[outer, items, inner]`. Without this, every item has the whole of it.
    pub inner: Option<usize>,
}

impl Share {
    /// The share of a value that has one element for each run of `len` in this one, whose elements are `stride` apart.
    pub fn of_runs(self, len: usize, stride: usize) -> Self {
        Self { len: self.len / len, inner: self.inner.map(|inner| if inner > stride { inner / len } else { inner }) }
    }
}

/// Which threads of an item take which elements of a share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mapping {
    /// Each thread takes them all, and has a register for each.
    Replicated,
    /// The threads take them in turns, for this many rounds. Each has a register for each round.
    Spread(usize),
    /// The same, but the rounds are a loop, so the elements can only be kept in memory.
    Looped(usize),
}

impl Mapping {
    /// The most registers that one value takes in a thread that works alone, and in each of several.
    const ALONE: usize = 64;
    const REPLICATED: usize = 4;
    pub const MAX_ROUNDS: usize = 8;

    pub fn new(len: usize, threads: usize) -> Self {
        match len.div_ceil(threads) {
            _ if len <= if threads == 1 { Self::ALONE } else { Self::REPLICATED } => Self::Replicated,
            rounds if rounds <= Self::MAX_ROUNDS => Self::Spread(rounds),
            rounds => Self::Looped(rounds),
        }
    }
}

/// A value that a loop kernel computes once in each step, and keeps.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub share: Share,
    /// Where it starts in the item's memory, unless registers are enough. An update in place has its target's.
    pub memory: Option<usize>,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// A thread computes each of its elements alone.
    Elements,
    /// Each element is a sum, or another reduction, which this many threads share.
    Sums { members: usize },
    /// The same for a `scatter_add` whose indices are fixed. They are sorted before the loop, so that each place finds
    /// its own values without looking at the others.
    SortedSums { members: usize },
    /// Running sums, with this many threads for each row.
    Prefix { members: usize },
    /// The target is copied, and then the threads take these `values` and write them in.
    Update { values: Share },
    /// The same, but one thread takes all those that may go to one place.
    Scatter { values: Share },
    /// A carry. One that is too large for registers may have its next value gathered at `staging` first.
    Carry { staging: Option<usize> },
    /// A stack of an inner loop.
    Stack,
}
