//! The one loop node that every kind of loop is made of.

use crate::array::Spec;
use crate::array::trace::Tracer;
use crate::graph::{Function, Loop, Op, Trips};
use crate::{Array, DType, Device, Structure};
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

/// Panics unless a body gave back a carry like the one that it was given.
#[track_caller]
pub fn check_carry(operation: &str, before: (&[Array], &Structure), after: (&[Array], &Structure)) {
    let paths = || before.1.paths("carry");
    assert!(
        before.1 == after.1,
        "{operation}: the body was given {:?}, and returned {:?}",
        paths(),
        after.1.paths("carry")
    );
    for (leaf, (old, new)) in before.0.iter().zip(after.0).enumerate() {
        assert!(
            Spec::of(old) == Spec::of(new),
            "{operation}: the body changed `{}` from {old:?} to {new:?}",
            paths()[leaf]
        );
    }
}
