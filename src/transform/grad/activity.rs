//! Which values vary smoothly with the inputs of a gradient, and which its result varies with.
//!
//! Comparisons, rounding and casts to integers end that, since their derivative is truly 0. The bits of a float do not:
//! they stay active, so that a gradient which would have to go through them is refused.

use crate::graph::{Callee, DType, Function, Loop, Op, Prim, join};
use rustc_hash::FxHashMap;

/// For each node of `function`, whether its value is active, or each of its parts.
pub fn nodes(function: &Function, params: &[bool]) -> Vec<Vec<bool>> {
    let mut all: Vec<Vec<bool>> = params.iter().map(|&active| vec![active]).collect();
    for node in &function.nodes[function.params..] {
        let inputs = || Vec::from_iter(node.inputs.iter().map(|&input| all[input][0]));
        all.push(match &node.op {
            Op::Part(part) => {
                let whole = &all[node.inputs[0]];
                vec![whole[*part.min(&(whole.len() - 1))]]
            }
            Op::Stop => vec![false],
            Op::Call(callee, Callee::Plain | Callee::Checkpoint) => results(callee, &inputs()),
            Op::Call(callee, Callee::WithGradient(rule)) => {
                let (inputs, types) = (inputs(), callee.result_types());
                let varies = inputs[..rule.results.len()].contains(&true);
                callee.results.iter().zip(types).map(|(&y, ty)| inputs[y] || varies && ty.dtype.is_float()).collect()
            }
            Op::Call(callee, Callee::Composite(_)) => {
                let varies = inputs().contains(&true);
                callee.result_types().map(|ty| varies && ty.dtype.is_float()).collect()
            }
            Op::Loop(repeated) => settle(repeated, &inputs()).1,
            op => {
                let mut active = node.inputs.iter().filter(|&&input| all[input][0]);
                vec![active.any(|&input| passes(op, function.nodes[input].ty.dtype, node.ty.dtype))]
            }
        });
    }
    all
}

pub fn passes(op: &Op, from: DType, to: DType) -> bool {
    match op {
        Op::Bitcast | Op::Quantize(_) | Op::Fourier(_) | Op::Custom(_) => true,
        Op::Elementwise(Prim::Sign | Prim::Floor | Prim::Ceil | Prim::Round | Prim::FloorDivide) => false,
        Op::Checked(_) | Op::Search(_) | Op::Sort(_) | Op::GroupRows(_) => false,
        Op::Cast => from.is_float() == to.is_float() && to != DType::Bool,
        _ => to.is_float() || !from.is_float() && to != DType::Bool,
    }
}

fn results(function: &Function, params: &[bool]) -> Vec<bool> {
    let all = nodes(function, params);
    function.results.iter().map(|&result| all[result][0]).collect()
}

/// Which parameters of a loop's body are active at some step, and which of the loop's outputs.
pub fn settle(repeated: &Loop, inputs: &[bool]) -> (Vec<bool>, Vec<bool>) {
    let mut params = [&[false], inputs].concat();
    loop {
        let mut outputs = results(&repeated.body, &params);
        if !join(&mut params[1..=repeated.carries], &mut outputs) {
            return (params, outputs);
        }
    }
}

/// Which parameters of `function` a cotangent can get to from the `seeded` results.
pub fn reached(function: &Function, seeded: &[bool]) -> Vec<bool> {
    let mut reached = vec![false; function.nodes.len()];
    let mut parts: FxHashMap<usize, Vec<bool>> = FxHashMap::default();
    function.results.iter().zip(seeded).for_each(|(&result, &seeded)| reached[result] |= seeded);
    for (index, node) in function.nodes.iter().enumerate().rev() {
        if !reached[index] {
            continue;
        }
        if let Op::Part(part) = node.op {
            let whole = node.inputs[0];
            let count = function.nodes[whole].callee().map_or(part + 1, |callee| callee.results.len());
            let seeded = parts.entry(whole).or_default();
            seeded.resize(count.max(seeded.len()), false);
            (seeded[part], reached[whole]) = (true, true);
            continue;
        }
        let inputs = match &node.op {
            Op::Stop => vec![false],
            Op::Call(callee, Callee::Plain | Callee::Checkpoint) => self::reached(callee, &parts[&index]),
            Op::Loop(repeated) => reached_in_loop(&repeated.body, repeated.carries, &parts[&index]).split_off(1),
            op => vec![op.has_parts() || passes(op, DType::F32, node.ty.dtype); node.inputs.len()],
        };
        for (&input, is_reached) in node.inputs.iter().zip(inputs) {
            reached[input] |= is_reached && function.nodes[input].ty.dtype.is_float();
        }
    }
    reached.truncate(function.params);
    reached
}

/// [`reached`] for a loop's body, over all its steps.
pub fn reached_in_loop(body: &Function, carries: usize, seeded: &[bool]) -> Vec<bool> {
    let mut seeded = seeded.to_vec();
    loop {
        let mut params = reached(body, &seeded);
        if !join(&mut seeded[..carries], &mut params[1..]) {
            return params;
        }
    }
}
