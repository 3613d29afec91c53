//! Makes a body harmless where its condition is false, as [`Trips::While`](crate::graph::Trips::While) asks.

use super::grad::with_gradient;
use super::interpret::{add, interpret};
use crate::Array;
use crate::array::Spec;
use crate::array::repeat::Repeat;
use crate::array::trace::{Traced, Tracer};
use crate::graph::{Callee, Function, Op};

/// Unless `is_active`, what runs under this fails no check, no loop in it goes on, and no rule in it gives a gradient.
pub struct Mask {
    /// One bool with no axes.
    pub is_active: Array,
    /// Whether arrays of indices that are plain data are checked all the same. A loop can then do that, and all that
    /// follows from it, once and for all its lanes.
    pub checks_data: bool,
}

impl Mask {
    pub fn call(&self, traced: &Traced, arguments: &[Array]) -> Vec<Array> {
        let results =
            self.run(&traced.function, arguments.iter().chain(&traced.captures).map(Array::flatten).collect());
        results.iter().zip(&traced.outputs).map(|(result, spec)| result.shaped(&spec.shape)).collect()
    }

    fn or_zeros(&self, x: &Array) -> Array {
        self.is_active.select(x, x.zeros_like())
    }

    fn run(&self, function: &Function, params: Vec<Array>) -> Vec<Array> {
        let device = self.is_active.device();
        interpret(function, params, |op, mut inputs, outputs| match op {
            _ if !can_do_harm(op) => add(device, op, &inputs, outputs),
            Op::Checked(_) if self.checks_data && inputs[0].size() > 1 && !inputs[0].is_traced() => {
                add(device, op, &inputs, outputs)
            }
            Op::Call(callee, Callee::Checkpoint) => super::checkpoint(inputs, |inputs| self.run(callee, inputs)),
            Op::Call(_, Callee::WithGradient(rule)) => self.with_rule(rule, &inputs, outputs.len()),
            Op::Call(callee, _) => self.run(callee, inputs),
            Op::Loop(repeated) if !repeated.trips.has_condition() => {
                let captures = inputs.split_off(repeated.carries);
                let repeat = Repeat::new(device, repeated.trips, inputs).made_from(repeated);
                let params = [&[repeat.step.flatten()], &repeat.carries[..], &captures].concat();
                let mut next = self.run(&repeated.body, params);
                let rows = next.split_off(repeated.carries);
                let (lasts, stacks) = repeat.finish(next, rows);
                lasts.iter().chain(&stacks).map(Array::flatten).collect()
            }
            // The first input is an index, which is right if it is 0, or the condition of a loop that is masked
            // already.
            _ => {
                inputs[0] = self.or_zeros(&inputs[0]);
                add(device, op, &inputs, outputs)
            }
        })
    }

    /// The `results` of a `custom_vjp`, with its `rule` masked. A user's rule need not take a zero cotangent to zero.
    fn with_rule(&self, rule: &Function, inputs: &[Array], results: usize) -> Vec<Array> {
        let mut tracer = Tracer::new(self.is_active.device());
        let params = tracer.params(rule.nodes[..rule.params].iter().map(|param| Spec::flat(param.ty)));
        let gradients = Vec::from_iter(self.run(rule, params).iter().map(|gradient| self.or_zeros(gradient)));
        let Traced { function, captures: more, .. } = tracer.finish(&gradients);
        let (xs, rest) = inputs.split_at(gradients.len());
        let (ys, captures) = rest.split_at(results);
        with_gradient(xs, ys, function, &[captures, &more].concat())
    }
}

/// Whether it could fail, never end or spoil a gradient, on inputs that were not meant for it.
fn can_do_harm(op: &Op) -> bool {
    match op {
        Op::Checked(_) | Op::Call(_, Callee::WithGradient(_)) => true,
        Op::Call(_, Callee::Composite(_)) => false,
        Op::Loop(repeated) if repeated.trips.has_condition() => true,
        Op::Loop(repeated) => repeated.body.nodes.iter().any(|node| can_do_harm(&node.op)),
        Op::Call(callee, _) => callee.nodes.iter().any(|node| can_do_harm(&node.op)),
        _ => false,
    }
}
