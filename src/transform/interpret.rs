//! Going through a traced function node by node, which is how a transform makes a new function from it.

use crate::array::Spec;
use crate::graph::{Function, Node, Op, Type};
use crate::{Array, Device};

/// Runs `function` on values of the transform's own kind.
///
/// `rule` gets each operation, its inputs and the types of its outputs, and gives a value for each output.
pub fn interpret<V: Clone>(
    function: &Function,
    params: Vec<V>,
    mut rule: impl FnMut(&Op, Vec<V>, &[Type]) -> Vec<V>,
) -> Vec<V> {
    let mut values = Vec::from_iter(params.into_iter().map(|param| vec![param]));
    for (index, Node { op, inputs, .. }) in function.nodes.iter().enumerate().skip(function.params) {
        values.push(match op {
            Op::Part(part) => vec![values[inputs[0]][*part].clone()],
            _ => rule(op, inputs.iter().map(|&input| values[input][0].clone()).collect(), &outputs(function, index)),
        });
    }
    function.results.iter().map(|&result| values[result][0].clone()).collect()
}

/// The types of the outputs of node `index`. That of a kernel's output which nothing uses may be empty.
fn outputs(function: &Function, index: usize) -> Vec<Type> {
    let node = &function.nodes[index];
    match &node.op {
        Op::Call(callee, _) => callee.result_types().collect(),
        Op::Loop(repeated) => repeated.output_types().collect(),
        op if op.has_parts() => {
            let mut types = Vec::new();
            for user in function.nodes[index..].iter().filter(|user| user.inputs[..] == [index]) {
                let Op::Part(part) = user.op else { unreachable!("only its parts use it") };
                types.resize(types.len().max(part + 1), Type { len: 0, ..user.ty });
                types[part] = user.ty;
            }
            types
        }
        _ => vec![node.ty],
    }
}

/// Adds `op` to the graph, and gives its flat outputs.
pub fn add(device: &Device, op: &Op, inputs: &[Array], outputs: &[Type]) -> Vec<Array> {
    if op.has_parts() {
        return device.parts(op.clone(), device.ids(inputs), &Vec::from_iter(outputs.iter().copied().map(Spec::flat)));
    }
    vec![device.node(op.clone(), &Vec::from_iter(inputs), outputs[0].dtype, &[outputs[0].len])]
}
