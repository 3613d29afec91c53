//! What a plan that overwrites its inputs needs from the pool, so that it has to be rehearsed only once.

use super::{Gpu, Input};
use crate::plan::Repeat;
use rustc_hash::FxHashMap;

/// A rehearsal takes at most this many trips round a loop.
pub const REHEARSED_TRIPS: usize = 4;

/// Whether the run of a loop may leave its carries with other buffers than its rehearsal does.
pub fn may_differ(repeat: &Repeat) -> bool {
    match repeat {
        Repeat::Count { range, .. } => range.len() > REHEARSED_TRIPS,
        Repeat::While { .. } => true,
        Repeat::Unfinished(_) => false,
    }
}

/// An input that a loop's carry holds.
#[derive(Clone, Copy, PartialEq)]
pub struct CarriedInput {
    pub input: usize,
    /// Whether no other slot holds it.
    pub is_alone: bool,
    pub is_donated: bool,
}

/// Whether this `carry` has an input to itself after any number of trips, given what all held `before` and `after` one.
/// It does if it keeps its own, or if it is one of a ring of carries that pass donated inputs round.
pub fn always_has_input(carry: usize, before: &[Option<CarriedInput>], after: &[Option<CarriedInput>]) -> bool {
    let giver = |&taker: &usize| {
        let held = after[taker].filter(|held| held.is_alone)?;
        before.iter().position(|&other| other == Some(held)).filter(|&giver| giver == taker || held.is_donated)
    };
    std::iter::successors(giver(&carry), giver).take(before.len()).any(|giver| giver == carry)
}

/// The buffers that a rehearsal took, given which inputs were donated.
pub struct Needs {
    donated: Vec<bool>,
    /// Each size, and how many of that.
    sizes: Vec<(u64, usize)>,
    /// Which of them stood in for smaller ones, as in [`Run::stand_ins`](super::run::Run::stand_ins).
    pub stand_ins: FxHashMap<usize, u64>,
}

impl Needs {
    /// `taken` has the size and the id of each buffer, as often as it was taken.
    pub fn new(inputs: &[Input], mut taken: Vec<(u64, u64)>, stand_ins: FxHashMap<usize, u64>) -> Self {
        taken.sort_unstable();
        taken.dedup();
        let sizes = taken.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, same.len())).collect();
        Self { donated: inputs.iter().map(Input::is_donated).collect(), sizes, stand_ins }
    }

    /// Whether a run on `inputs` would find all its buffers idle.
    pub fn are_met(&self, gpu: &Gpu, inputs: &[Input]) -> bool {
        let is_alike = inputs.iter().map(Input::is_donated).eq(self.donated.iter().copied());
        !self.sizes.is_empty() && is_alike && gpu.has_idle(&self.sizes)
    }
}
