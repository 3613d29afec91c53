//! Which values vary smoothly with the inputs of a gradient.
//!
//! Comparisons, rounding and casts to integers end that, since their derivative is truly 0. The bits of a float do not:
//! they stay active, so that a gradient which would have to go through them is refused.

use crate::graph::{DType, Function, Loop, Op, Prim};

/// For each node of `function`, whether its value is active, or each of its parts.
pub fn nodes(function: &Function, params: &[bool]) -> Vec<Vec<bool>> {
    let mut all: Vec<Vec<bool>> = params.iter().map(|&active| vec![active]).collect();
    for node in &function.nodes[function.params..] {
        let inputs = || Vec::from_iter(node.inputs.iter().map(|&input| all[input][0]));
        all.push(match &node.op {
            Op::Part(part) => {
                let whole = &all[node.inputs[0]];
                let is_kernels = matches!(function.nodes[node.inputs[0]].op, Op::Custom(_));
                vec![whole[*part.min(&(whole.len() - 1))] && (node.ty.dtype.is_float() || !is_kernels)]
            }
            Op::Stop => vec![inputs().get(1) == Some(&true)],
            Op::Call(callee, None) => results(callee, &inputs()),
            Op::Call(callee, Some(rule)) => {
                let (inputs, types) = (inputs(), callee.result_types());
                let varies = inputs[..rule.results.len()].contains(&true);
                callee.results.iter().zip(types).map(|(&y, ty)| inputs[y] || varies && ty.dtype.is_float()).collect()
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

fn passes(op: &Op, from: DType, to: DType) -> bool {
    match op {
        Op::Bitcast | Op::Quantize(_) | Op::Custom(_) => true,
        Op::Elementwise(Prim::Sign | Prim::Floor | Prim::Ceil | Prim::Round | Prim::FloorDivide) => false,
        Op::Checked(_) | Op::Search(_) | Op::SortRuns(_) => false,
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
        let (mut outputs, mut grew) = (results(&repeated.body, &params), false);
        for (carry, next) in params[1..].iter_mut().zip(&mut outputs).take(repeated.carries) {
            grew |= *next && !*carry;
            *carry |= *next;
            *next = *carry;
        }
        if !grew {
            return (params, outputs);
        }
    }
}
