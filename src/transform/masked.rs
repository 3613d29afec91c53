//! Loops and branches whose bodies are harmless where their condition is false, as [`Trips::While`](crate::graph::Trips::While) asks.

use super::interpret::{add, interpret};
use crate::Array;
use crate::array::repeat::Repeat;
use crate::array::trace::Traced;
use crate::graph::{Callee, Function, Op};

impl Traced {
    /// Calls the function so that, unless the one bool `is_active`, it fails no check and no loop in it goes on.
    pub(super) fn call_masked(&self, is_active: &Array, arguments: &[Array]) -> Vec<Array> {
        if !self.function.nodes.iter().any(|node| can_do_harm(&node.op)) {
            return self.call(is_active.device(), arguments);
        }
        let inputs = arguments.iter().chain(&self.captures).map(Array::flatten).collect();
        let results = masked(&self.function, inputs, &is_active.shaped(&[]));
        results.iter().zip(&self.outputs).map(|(result, spec)| result.shaped(&spec.shape)).collect()
    }
}

fn masked(function: &Function, params: Vec<Array>, is_active: &Array) -> Vec<Array> {
    let device = is_active.device();
    interpret(function, params, |op, mut inputs, outputs| match op {
        _ if !can_do_harm(op) => add(device, op, &inputs, outputs),
        Op::Call(callee, Callee::Checkpoint) => super::checkpoint(inputs, |inputs| masked(callee, inputs, is_active)),
        Op::Call(callee, _) => masked(callee, inputs, is_active),
        Op::Loop(repeated) if !repeated.trips.has_condition() => {
            let captures = inputs.split_off(repeated.carries);
            let repeat = Repeat::new(device, repeated.trips, inputs).made_from(repeated);
            let params = [&[repeat.step.flatten()], &repeat.carries[..], &captures].concat();
            let mut next = masked(&repeated.body, params, is_active);
            let rows = next.split_off(repeated.carries);
            let (lasts, stacks) = repeat.finish(next, rows);
            lasts.iter().chain(&stacks).map(Array::flatten).collect()
        }
        // The first input is an index, which is right if it is 0, or the condition of a loop that is masked already.
        _ => {
            inputs[0] = is_active.select(&inputs[0], inputs[0].zeros_like());
            add(device, op, &inputs, outputs)
        }
    })
}

/// Whether it could fail, or never end, on inputs that were not meant for it.
fn can_do_harm(op: &Op) -> bool {
    match op {
        Op::Checked(_) => true,
        Op::Call(_, Callee::Composite(_)) => false,
        Op::Loop(repeated) if repeated.trips.has_condition() => true,
        Op::Loop(repeated) => repeated.body.nodes.iter().any(|node| can_do_harm(&node.op)),
        Op::Call(callee, _) => callee.nodes.iter().any(|node| can_do_harm(&node.op)),
        _ => false,
    }
}
