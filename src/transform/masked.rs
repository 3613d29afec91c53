//! Loops and branches whose bodies are harmless where their condition is false, as [`Trips::While`] asks.

use super::interpret::{add, interpret};
use super::repeat::Repeat;
use crate::Array;
use crate::array::trace::Traced;
use crate::graph::{Callee, Function, Op, Trips};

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
        Op::Loop(repeated) if repeated.trips.has_condition() => true,
        Op::Loop(repeated) => repeated.body.nodes.iter().any(|node| can_do_harm(&node.op)),
        Op::Call(callee, _) => callee.nodes.iter().any(|node| can_do_harm(&node.op)),
        _ => false,
    }
}
