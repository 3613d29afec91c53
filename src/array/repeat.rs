//! The one loop node that every kind of loop is made of.

use super::Spec;
use super::trace::Tracer;
use crate::graph::{Function, Loop, Op, Trips};
use crate::{Array, DType, Device};
use std::panic::Location;
use std::sync::Arc;

/// A loop whose body is being traced.
pub struct Repeat {
    tracer: Tracer,
    inits: Vec<Array>,
    trips: Trips,
    site: &'static Location<'static>,
    /// The number of the step, as a u32.
    pub step: Array,
    /// The carries as a step finds them.
    pub carries: Vec<Array>,
}

impl Repeat {
    #[track_caller]
    pub fn new(device: &Device, trips: Trips, inits: Vec<Array>) -> Self {
        let steps = trips.most().unwrap_or(0);
        assert!(steps <= i32::MAX as usize, "a loop can have at most {} steps, not {steps}", i32::MAX);
        let mut tracer = Tracer::new(device);
        tracer.may_not_run = trips == Trips::IF;
        let step = tracer.params([Spec::new(DType::U32, &[])]).remove(0);
        let carries = tracer.params(inits.iter().map(Spec::of));
        Self { carries, tracer, inits, trips, site: Location::caller(), step }
    }

    /// Keeps in the body even the work that is the same at every step.
    pub fn without_hoisting(mut self) -> Self {
        self.tracer.may_not_run = true;
        self
    }

    /// Says that a transform has made it from `original`, whose place in the user's code it takes.
    pub fn made_from(self, original: &Loop) -> Self {
        Self { site: original.site, ..self }
    }

    /// Ends the body, and gives the last carries and the stacks of `rows`.
    #[track_caller]
    pub fn finish(self, next: Vec<Array>, rows: Vec<Array>) -> (Vec<Array>, Vec<Array>) {
        let Self { tracer, inits, trips, site, step, .. } = self;
        let (device, carries, steps) = (step.device(), inits.len(), trips.most().unwrap_or(1));
        let mut body = tracer.finish::<Function>(&[next, rows].concat());
        for row in &mut body.outputs[carries..] {
            row.shape = [&[steps][..], &row.shape].concat().into();
        }
        if steps == 0 {
            return (inits, body.outputs[carries..].iter().map(|row| device.zeros(&row.shape, row.dtype)).collect());
        }
        let node = body.map(|body| Op::Loop(Arc::new(Loop { body, carries, trips, site })));
        let mut lasts = device.parts(node.function.clone(), node.inputs(device, &inits), &node.outputs);
        let stacks = lasts.split_off(carries);
        (lasts, stacks)
    }
}

/// Repeats `body` while `first`, and then the condition that it gives with its carries, is true.
///
/// The condition is one bool, or its axes are the first of every carry. `body` gets the condition, the step and the
/// carries, and must do no harm if no element of the condition is true.
#[track_caller]
pub fn repeat_masked(
    most: Option<usize>,
    first: Array,
    inits: Vec<Array>,
    body: impl FnOnce(&Array, &Array, &[Array]) -> (Array, Vec<Array>),
) -> Vec<Array> {
    let repeat = Repeat::new(&first.device().clone(), Trips::While { most }, [vec![first], inits].concat());
    let (again, next) = body(&repeat.carries[0], &repeat.step, &repeat.carries[1..]);
    let (condition, mut masked) = (&repeat.carries[0], Vec::new());
    for (new, old) in [again].into_iter().chain(next).zip(&repeat.carries) {
        let mut axes = if condition.size() == 1 { Vec::new() } else { condition.shape().to_vec() };
        axes.resize(old.ndim(), 1);
        masked.push(if new.id() == old.id() { new } else { condition.shaped(&axes).select(new, old) });
    }
    repeat.finish(masked, Vec::new()).0.split_off(1)
}
