//! A plan is everything that one evaluation does, as plain data. The compiler writes it and the runtime runs it.

mod caps;
mod check;
mod class;
mod dependents;
mod display;
#[cfg(test)]
pub mod imagined;
mod tuning;

use crate::wgsl::with_library;
pub use caps::{Caps, Target};
pub use class::Class;
pub use dependents::{Cause, CheckDependents, Origin};
use std::ops::Range;
use std::sync::Arc;
pub use tuning::{AttentionTile, MatvecShape, Settings, TileShape, Tuning, TuningProfile};

/// A place for one buffer while a plan runs. Several slots may share a buffer.
pub type Slot = usize;

/// The steps of one evaluation. Print it to see what was fused, and which way each loop runs.
#[derive(Debug, Default)]
pub struct Plan {
    /// Slots that start full, each with the number of the input that fills it.
    pub(crate) inputs: Vec<(Slot, usize)>,
    pub(crate) steps: Vec<Step>,
    /// Slots that end full.
    pub(crate) outputs: Vec<Slot>,
    pub(crate) slots: usize,
    pub(crate) kernels: Vec<Arc<Kernel>>,
    pub(crate) check_dependents: Arc<CheckDependents>,
    pub(crate) loops: Vec<LoopPath>,
}

#[derive(Debug)]
pub enum Step {
    /// Fills an empty slot from the pool.
    Acquire {
        slot: Slot,
        bytes: u64,
    },
    /// Fills an empty slot from the pool, with the bytes of an input that is still on the host.
    Upload {
        slot: Slot,
        bytes: u64,
        input: usize,
    },
    /// Fills an empty slot with another's buffer.
    Share {
        from: Slot,
        to: Slot,
    },
    /// Makes a slot's buffer safe to overwrite: it is copied if anything else still needs it.
    Own {
        slot: Slot,
        bytes: u64,
    },
    /// Copies between two full slots. Each comes with an offset in bytes.
    Copy {
        from: (Slot, u64),
        to: (Slot, u64),
        bytes: u64,
    },
    Dispatch(Dispatch),
    /// Empties a slot. The last slot to hold a temporary returns it to the pool.
    Release {
        slot: Slot,
    },
    Loop {
        repeat: Repeat,
        /// The slots that a trip may leave with another buffer than it found there, and their bytes.
        carries: Vec<(Slot, u64)>,
        body: Vec<Step>,
    },
}

#[derive(Debug)]
pub enum Repeat {
    /// Once for each value of the counter.
    Count { range: Range<u32>, reverse: bool },
    /// While any of the `bytes` of the condition is not 0, and `most` times at most. Unless it is read back to test
    /// each step, the body is masked, and may run some more times.
    While { condition: Slot, bytes: u64, most: Option<u32>, tests_each_step: bool },
    /// Until the body leaves the slot's first word 0, as it finds it each time.
    Unfinished(Slot),
}

#[derive(Debug)]
pub struct Dispatch {
    /// An index into the plan's kernels.
    pub kernel: usize,
    pub label: Arc<str>,
    pub bindings: Vec<Binding>,
    pub params: Vec<Param>,
    pub workgroups: [u32; 3],
    /// Roughly the instructions that it runs.
    pub work: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Binding {
    Whole(Slot),
    /// Bytes of a buffer that is larger than a binding may be.
    Window(Slot, Range<u64>),
    /// Zeros, of [`Caps::SCRATCH_BYTES`], which the dispatch must leave as it found them.
    Scratch,
    Status,
}

impl Binding {
    pub fn slot(&self) -> Option<Slot> {
        match self {
            Self::Whole(slot) | Self::Window(slot, _) => Some(*slot),
            Self::Scratch | Self::Status => None,
        }
    }
}

/// One word of a dispatch's immediates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Param {
    Word(u32),
    /// The bits of a scalar input.
    Scalar(usize),
    /// The counter of the enclosing loop at this depth, the outermost being 0.
    Counter(usize),
}

/// A shader and the layout of what it binds.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(crate) source: String,
    /// For each storage binding, whether the shader writes it.
    pub(crate) writes: Vec<bool>,
    /// A multiple of 16.
    pub(crate) param_bytes: u32,
    /// Parameters come in a uniform buffer after the last binding, not as immediates.
    pub(crate) uniform: bool,
    pub(crate) checks: Checks,
}

/// What wgpu adds to a shader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Checks {
    /// Only integer division by zero is guarded.
    Fewest,
    /// Indices are bounded too.
    Usual,
    /// Workgroup memory is zeroed too. If the adapter is not what it claims, the result is wrong but does no harm.
    Trial,
    /// For a user's shader: loops are bounded and workgroup memory is zeroed too, and bindings may be as short as its
    /// arrays.
    All,
}

impl Kernel {
    /// The whole shader. A user's own does not get the library.
    pub fn wgsl(&self) -> String {
        if self.checks == Checks::All { self.source.clone() } else { with_library(&self.source) }
    }
}

/// How a loop runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoopPath {
    /// As one kernel, which keeps the carry in registers and workgroup memory.
    Kernel {
        /// The independent items, such as chains, that the carry divides into. Each has a thread or a workgroup.
        lanes: usize,
    },
    /// As its body's kernels, planned once and dispatched for each step.
    Replay {
        /// What keeps it from being one kernel: the line of the loop, the array and the limit.
        reason: String,
    },
}

impl Plan {
    /// How many kernels it dispatches. The body of a `while_loop` counts once.
    pub fn dispatches(&self) -> u64 {
        fn count(steps: &[Step]) -> u64 {
            let each = steps.iter().map(|step| match step {
                Step::Dispatch(_) => 1,
                Step::Loop { repeat: Repeat::Count { range, .. }, body, .. } => range.len() as u64 * count(body),
                Step::Loop { body, .. } => count(body),
                _ => 0,
            });
            each.sum()
        }
        count(&self.steps)
    }

    /// How each loop runs, outer ones first. Loops inside a loop kernel are part of it, and not listed.
    pub fn loops(&self) -> &[LoopPath] {
        &self.loops
    }

    /// The WGSL of each distinct kernel.
    pub fn shaders(&self) -> impl Iterator<Item = String> {
        self.kernels.iter().map(|kernel| kernel.wgsl())
    }
}

impl Step {
    /// The slot that this step fills.
    pub fn fills(&self) -> Option<Slot> {
        match self {
            Self::Acquire { slot, .. } | Self::Upload { slot, .. } | Self::Share { to: slot, .. } => Some(*slot),
            _ => None,
        }
    }

    /// The slots that must be full for this step, not counting a loop's body.
    pub fn needs(&self) -> Vec<Slot> {
        match self {
            Self::Share { from: slot, .. } | Self::Own { slot, .. } | Self::Release { slot } => vec![*slot],
            Self::Loop { repeat: Repeat::While { condition: slot, .. } | Repeat::Unfinished(slot), .. } => vec![*slot],
            Self::Copy { from, to, .. } => vec![from.0, to.0],
            Self::Dispatch(dispatch) => dispatch.bindings.iter().filter_map(Binding::slot).collect(),
            _ => Vec::new(),
        }
    }

    /// Calls `each` on `steps` and on the steps of their loops.
    pub fn visit(steps: &[Self], each: &mut impl FnMut(&Self)) {
        for step in steps {
            each(step);
            if let Self::Loop { body, .. } = step {
                Self::visit(body, each);
            }
        }
    }
}
