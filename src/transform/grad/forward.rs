//! Forward-mode derivatives: each value is computed together with its tangent.

use super::activity::{passes, settle};
use super::elementwise::{times_slope, wide};
use super::tape::no_gradient;
use super::{check_floats, check_like, vjp};
use crate::array::Spec;
use crate::array::repeat::Repeat;
use crate::array::trace::Tracer;
use crate::graph::{Callee, Composite, Convolution, Function, Loop, Matmul, Op, Prim, Reduction, Running, Type};
use crate::ops::{Winners, convolve};
use crate::transform::interpret::{add, interpret};
use crate::transform::tree::{flatten, unflatten};
use crate::{Array, DType, Device, Tree};

/// What `function` gives at `x`, and how fast that changes as `x` moves along `tangent`, which has its shapes.
///
/// It costs about twice as much as `function`, stores nothing, and goes through [`while_loop`](crate::while_loop) too.
/// An output that is not a float has zeros as its tangent.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (x, direction) = (gpu.array(&[1.0f32, 2.0], [2]), gpu.array(&[10.0f32, 100.0], [2]));
/// let (y, change) = lazuli::jvp(x, direction, |x| x.square().sum(..));
/// assert_eq!((y.item::<f32>()?, change.item::<f32>()?), (5.0, 420.0));
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn jvp<X: Tree, Y: Tree>(x: X, tangent: X, function: impl FnOnce(X) -> Y) -> (Y, Y) {
    let ((arguments, input), (tangents, structure)) = (flatten(x), flatten(tangent));
    let (device, specs) = (check_floats("jvp", &arguments, &input), Vec::from_iter(arguments.iter().map(Spec::of)));
    check_like("jvp: the tangent", (&tangents, &structure), (&specs, &input));
    let mut tracer = Tracer::new(device);
    let (results, output) = flatten(function(unflatten(&input, tracer.params(specs))));
    let traced = tracer.finish::<Function>(&results);

    let given = arguments
        .iter()
        .zip(tangents)
        .map(|(x, tangent)| Dual { value: x.flatten(), tangent: Some(tangent.astype(DType::F32).flatten()) });
    let results =
        call(device, &traced.function, given.chain(traced.captures.into_iter().map(Dual::constant)).collect());
    let shaped = |part: fn(&Dual) -> Array| {
        let arrays = results
            .iter()
            .zip(&traced.outputs)
            .map(|(result, spec)| part(result).astype(spec.dtype).shaped(&spec.shape));
        unflatten(&output, arrays)
    };
    (shaped(|dual| dual.value.clone()), shaped(Dual::tangent_or_zeros))
}

/// A flat value, and its tangent in f32 unless that is known to be zero.
#[derive(Clone)]
struct Dual {
    value: Array,
    tangent: Option<Array>,
}

impl Dual {
    fn constant(value: Array) -> Self {
        Self { value, tangent: None }
    }

    fn tangent_or_zeros(&self) -> Array {
        self.tangent.clone().unwrap_or_else(|| self.value.device().zeros(self.value.shape(), DType::F32))
    }
}

fn call(device: &Device, function: &Function, params: Vec<Dual>) -> Vec<Dual> {
    interpret(function, params, |op, inputs, outputs| {
        let values = Vec::from_iter(inputs.iter().map(|input| input.value.clone()));
        let varies = *op != Op::Stop && inputs.iter().any(|input| input.tangent.is_some());
        match op {
            _ if !varies => add(device, op, &values, outputs).into_iter().map(Dual::constant).collect(),
            Op::Call(_, Callee::Composite(composite)) => {
                let value = || add(device, op, &values, outputs).remove(0);
                match **composite {
                    Composite::LinearAlgebra(_) => by_transposing(device, op, &inputs, outputs),
                    Composite::Convolution(convolution) => {
                        vec![Dual { value: value(), tangent: convolution_tangent(convolution, &inputs) }]
                    }
                    Composite::MaxPool(pooling) => {
                        let value = value();
                        let tangent = Winners::new(pooling, &values[0], &value).gather(&inputs[0].tangent_or_zeros());
                        vec![Dual { value, tangent: Some(tangent) }]
                    }
                }
            }
            Op::Call(callee, Callee::Plain | Callee::Checkpoint) => call(device, callee, inputs),
            Op::Loop(repeated) => repeat(device, repeated, &inputs),
            Op::Call(..) | Op::Attention(_) => by_transposing(device, op, &inputs, outputs),
            Op::Reduce(reduce) if reduce.kind != Reduction::Sum => by_transposing(device, op, &inputs, outputs),
            Op::Prefix(prefix) if prefix.kind != Running::Totals(Reduction::Sum) => {
                by_transposing(device, op, &inputs, outputs)
            }
            Op::Fourier(_) => {
                let tangents = Vec::from_iter(inputs.iter().map(Dual::tangent_or_zeros));
                let results = add(device, op, &values, outputs).into_iter().zip(add(device, op, &tangents, outputs));
                results.map(|(value, tangent)| Dual { value, tangent: Some(tangent) }).collect()
            }
            Op::Custom(custom) => no_gradient(&format!("the kernel `{}`", custom.name)),
            Op::Quantize(_) => no_gradient("`quantize`"),
            _ => {
                let value = add(device, op, &values, outputs).remove(0);
                vec![Dual { tangent: tangent(op, &inputs, &value), value }]
            }
        }
    })
}

/// The tangent of the result `y` of `op`, some of whose `inputs` have one.
fn tangent(op: &Op, inputs: &[Dual], y: &Array) -> Option<Array> {
    let again = |inputs: &[Array]| add(y.device(), op, inputs, &[Type::new(DType::F32, y.size())]).remove(0);
    let values = Vec::from_iter(inputs.iter().map(|input| input.value.clone()));
    let varying = inputs.iter().enumerate().filter_map(|(number, input)| Some((number, input.tangent.as_ref()?)));
    match op {
        Op::Bitcast if y.dtype() != values[0].dtype() => no_gradient("`bitcast`"),
        _ if !y.dtype().is_float() || !passes(op, DType::F32, y.dtype()) => None,
        Op::Cast | Op::Bitcast => inputs[0].tangent.clone(),
        Op::Dequantize(_) => no_gradient("a quantized array"),
        Op::Matmul(Matmul { format: Some(_), .. }) if inputs[1..].iter().any(|input| input.tangent.is_some()) => {
            no_gradient("a quantized array")
        }
        Op::Elementwise(prim) => {
            let operands = Vec::from_iter(values.iter().map(wide));
            let varying = varying.filter(|&(number, _)| *prim != Prim::ZeroWhereZero || number == 0);
            varying
                .map(|(number, tangent)| times_slope(*prim, number, &operands, &wide(y), tangent))
                .reduce(|a, b| a + b)
        }
        Op::Matmul(_) => {
            let term = |(number, tangent): (usize, &Array)| {
                let mut factors = values.clone();
                factors[number] = tangent.clone();
                again(&factors)
            };
            varying.map(term).reduce(|a, b| a + b)
        }
        // What is left moves or adds floats, at positions that are integers.
        _ => {
            let linear = |input: &Dual| {
                if input.value.dtype().is_float() { input.tangent_or_zeros() } else { input.value.clone() }
            };
            Some(again(&Vec::from_iter(inputs.iter().map(linear))))
        }
    }
}

/// A convolution is linear in each of its two operands.
fn convolution_tangent(convolution: Convolution, inputs: &[Dual]) -> Option<Array> {
    let by_first = inputs[0].tangent.as_ref().map(|tangent| [tangent, &inputs[1].value]);
    let by_second = inputs[1].tangent.as_ref().map(|tangent| [&inputs[0].value, tangent]);
    by_first.into_iter().chain(by_second).map(|operands| convolve(convolution, operands).flatten()).reduce(|a, b| a + b)
}

/// A pullback is linear in its cotangent, so the pullback of that is the forward derivative.
fn by_transposing(device: &Device, op: &Op, inputs: &[Dual], outputs: &[Type]) -> Vec<Dual> {
    let mut values = Vec::from_iter(inputs.iter().map(|input| input.value.clone()));
    let varying = Vec::from_iter((0..inputs.len()).filter(|&number| inputs[number].tangent.is_some()));
    let (results, pullback) = vjp(Vec::from_iter(varying.iter().map(|&number| wide(&values[number]))), |varied| {
        varying.iter().zip(varied).for_each(|(&number, x)| values[number] = x.astype(values[number].dtype()));
        add(device, op, &values, outputs)
    });
    let ones = Vec::from_iter(results.iter().map(|result| device.ones(result.shape(), DType::F32)));
    let tangents = varying.iter().map(|&number| inputs[number].tangent_or_zeros()).collect();
    let tangents = vjp(ones, |cotangents| pullback.call(cotangents)).1.call(tangents);
    let dual = |(value, tangent): (Array, Array)| Dual { tangent: value.dtype().is_float().then_some(tangent), value };
    results.into_iter().zip(tangents).map(dual).collect()
}

/// The same loop, which also carries and stacks the tangents.
fn repeat(device: &Device, repeated: &Loop, inputs: &[Dual]) -> Vec<Dual> {
    let (_, active) = settle(repeated, &Vec::from_iter(inputs.iter().map(|input| input.tangent.is_some())));
    let active = Vec::from_iter(
        active.iter().zip(repeated.body.result_types()).map(|(&active, ty)| active && ty.dtype.is_float()),
    );
    let (carried, stacked) = active.split_at(repeated.carries);
    // The values, followed by the tangents of those that are active.
    let packed = |duals: &[Dual], active: &[bool]| {
        let tangents = duals.iter().zip(active).filter(|pair| *pair.1).map(|(dual, _)| dual.tangent_or_zeros());
        Vec::from_iter(duals.iter().map(|dual| dual.value.clone()).chain(tangents))
    };
    let unpacked = |arrays: &[Array], active: &[bool]| {
        let mut tangents = arrays[active.len()..].iter().map(Array::flatten);
        let dual = |(value, &active): (&Array, &bool)| Dual {
            value: value.flatten(),
            tangent: active.then(|| tangents.next()).flatten(),
        };
        Vec::from_iter(arrays.iter().zip(active).map(dual))
    };
    let (inits, captures) = inputs.split_at(repeated.carries);
    let repeat = Repeat::new(device, repeated.trips, packed(inits, carried)).made_from(repeated);
    let params = [&[Dual::constant(repeat.step.flatten())], &unpacked(&repeat.carries, carried)[..], captures].concat();
    let results = call(device, &repeated.body, params);
    let (next, rows) = results.split_at(repeated.carries);
    let (lasts, stacks) = repeat.finish(packed(next, carried), packed(rows, stacked));
    [unpacked(&lasts, carried), unpacked(&stacks, stacked)].concat()
}
