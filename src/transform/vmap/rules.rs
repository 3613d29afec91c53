//! Each operation, for all lanes at once.
//!
//! [`Op::batched`] has the form in which every input has lanes. The rules here avoid repeating an input that the lanes
//! share, go into calls and loops, and take the lanes one after another where there is no other way.

use crate::array::Spec;
use crate::array::repeat::Repeat;
use crate::array::trace::{Traced, Tracer};
use crate::graph::{
    Attention, Callee, Composite, Function, Indexed, Layout, LinearAlgebra, Loop, Matmul, Op, Scatter, Search, Trips,
    Type,
};
use crate::ops::linalg;
use crate::transform::interpret::{add, interpret};
use crate::{Array, Device, INFER};

/// A flat value of the function that is being mapped.
#[derive(Clone)]
pub enum Lanes {
    /// It is the same in every lane.
    Shared(Array),
    /// Those of the lanes, one after another.
    Own(Array),
}

use Lanes::{Own, Shared};

impl Lanes {
    fn array(&self) -> &Array {
        let (Shared(array) | Own(array)) = self;
        array
    }

    fn is_own(&self) -> bool {
        matches!(self, Own(_))
    }

    fn new(array: Array, is_own: bool) -> Self {
        if is_own { Own(array) } else { Shared(array) }
    }
}

pub struct Batcher {
    pub device: Device,
    pub lanes: usize,
}

impl Batcher {
    pub fn call(&self, function: &Function, params: Vec<Lanes>) -> Vec<Lanes> {
        interpret(function, params, |op, inputs, outputs| self.operation(op, &inputs, outputs))
    }

    /// `value` with a copy for each lane. It is a view.
    pub fn spread(&self, value: &Lanes) -> Array {
        match value {
            Own(array) => array.clone(),
            Shared(array) => array.broadcast_to([self.lanes, array.size()]).flatten(),
        }
    }

    /// The elements of `value` in one lane.
    fn len(&self, value: &Lanes) -> usize {
        value.array().size() / if value.is_own() { self.lanes } else { 1 }
    }

    fn for_all_lanes(&self, types: &[Type]) -> Vec<Type> {
        types.iter().map(|ty| Type { len: self.lanes * ty.len, ..*ty }).collect()
    }

    fn operation(&self, op: &Op, inputs: &[Lanes], outputs: &[Type]) -> Vec<Lanes> {
        let given = || Vec::from_iter(inputs.iter().map(|input| input.array().clone()));
        let spread = |inputs: &[Lanes]| Vec::from_iter(inputs.iter().map(|input| self.spread(input)));
        if !inputs.iter().any(Lanes::is_own) {
            return add(&self.device, op, &given(), outputs).into_iter().map(Shared).collect();
        }
        let (lanes, types) = (self.lanes, self.for_all_lanes(outputs));
        let node = |op: Op, inputs: &[Array]| add(&self.device, &op, inputs, &types);
        let in_general = || match op.batched(lanes, self.len(&inputs[0])) {
            Some(batched) => node(batched, &spread(inputs)),
            None => self.lane_by_lane(op, inputs, outputs),
        };
        let results = match (op, inputs) {
            _ if lanes == 0 => types.iter().map(|ty| self.device.zeros([0], ty.dtype)).collect(),
            (Op::Call(callee, Callee::Plain), _) => return self.call(callee, inputs.to_vec()),
            (Op::Loop(repeated), _) => return self.repeat(repeated, inputs),
            (Op::Call(_, Callee::Composite(composite)), _) => match **composite {
                Composite::LinearAlgebra(kind) => self.linear_algebra(kind, inputs),
                Composite::Convolution(one) => vec![self.convolution(one, inputs)],
                Composite::MaxPool(one) => vec![self.max_pool(one, &inputs[0])],
            },
            (Op::Call(callee, kind), _) => self.special_call(callee, kind, inputs),
            (Op::Gather(place), [source, index]) => {
                let (op, inputs) = self.gather(place, source, index);
                node(op, &inputs)
            }
            // An index that the lanes share is sorted only once.
            (&Op::Scatter(Scatter { ref place, axis, combine }), [target, _, Shared(_)]) => {
                let place = place.batched(lanes, self.len(target), false);
                node(Op::Scatter(Scatter { place, axis: axis + 1, combine }), &spread(inputs))
            }
            (&Op::Search(search), _) if self.shares_one_row(search, inputs) => {
                let pairs = inputs
                    .as_chunks()
                    .0
                    .iter()
                    .flat_map(|[sorted, values]| [sorted.array().clone(), self.spread(values)]);
                node(Op::Search(Search { values: lanes * search.values, ..search }), &Vec::from_iter(pairs))
            }
            (Op::Matmul(matmul), _) => match self.product(*matmul, inputs, types[0]) {
                Some(product) => vec![product],
                None => in_general(),
            },
            (&Op::Attention(attention @ Attention { paging: None, .. }), _) => {
                node(Op::Attention(Attention { batch: lanes * attention.batch, ..attention }), &spread(inputs))
            }
            _ => in_general(),
        };
        results.into_iter().map(Own).collect()
    }

    fn shares_one_row(&self, search: Search, inputs: &[Lanes]) -> bool {
        inputs.iter().step_by(2).all(|sorted| !sorted.is_own() && sorted.array().size() == search.len)
    }

    fn gather(&self, place: &Indexed, source: &Lanes, index: &Lanes) -> (Op, [Array; 2]) {
        let (lanes, len, indices) = (self.lanes, self.len(source), self.spread(index));
        let Indexed { stride: width, limit: rows, .. } = *place;
        // The same row of each lane stays one row, which is how the gradient of a scan recognizes its inputs.
        if let (Own(source), Shared(_)) = (source, index)
            && place.base.is_identity(width)
            && rows * width == len
            && !place.varies.contains(&true)
        {
            let by_rows = source.shaped(&[lanes, rows, width]).swap_axes(0, 1);
            let base = Layout::contiguous(&[lanes * width]);
            return (Op::Gather(Indexed::shifted(base, lanes * width, rows)), [by_rows, indices]);
        }
        let place = place.batched(lanes, if source.is_own() { len } else { 0 }, index.is_own());
        (Op::Gather(place), [source.array().clone(), indices])
    }

    /// A product with one matrix that the lanes share, as a single larger product.
    fn product(&self, matmul @ Matmul { m, n, .. }: Matmul, inputs: &[Lanes], ty: Type) -> Option<Array> {
        let (lanes, weights) = (self.lanes, &inputs[matmul.weights()]);
        let node = |matmul, inputs: &[Array]| add(&self.device, &Op::Matmul(matmul), inputs, &[ty]).remove(0);
        if matmul.batch > 1 {
            return None;
        }
        if !weights.iter().any(Lanes::is_own) {
            let mut arrays = Vec::from_iter(inputs.iter().map(|input| self.spread(input)));
            matmul.weights().for_each(|part| arrays[part] = inputs[part].array().clone());
            let mut taller = Matmul { m: lanes * m, ..matmul };
            if let Some(routing) = &mut taller.routing {
                let (source, firsts) = (&mut arrays[matmul.weights().end], self.device.iota(lanes) * routing.sources);
                *source = source.shaped(&[lanes, m]) + firsts.expand_dims(1);
                routing.sources *= lanes;
            }
            return Some(node(taller, &arrays));
        }
        let ([Shared(x), Own(weights)], false) = (inputs, matmul.transposed) else { return None };
        // The lanes should come first in memory, but only the left operand can have its zeros skipped.
        Some(if matmul.skips_zeros {
            node(Matmul { n: lanes * n, ..matmul }, &[x.clone(), weights.clone()])
                .shaped(&[m, lanes, n])
                .swap_axes(0, 1)
                .flatten()
        } else {
            node(Matmul { m: lanes * n, n: m, ..matmul }, &[weights.clone(), x.clone()])
                .shaped(&[lanes, n, m])
                .t()
                .flatten()
        })
    }

    /// The same operation with the lanes as one more batch axis, along which shared inputs broadcast.
    fn linear_algebra(&self, kind: LinearAlgebra, inputs: &[Lanes]) -> Vec<Array> {
        let matrices = inputs.iter().zip(kind.input_shapes()).map(|(input, [rows, columns])| {
            input.array().reshape([if input.is_own() { self.lanes } else { 1 }, INFER, rows, columns])
        });
        linalg::apply(kind, &Vec::from_iter(matrices)).iter().map(Array::flatten).collect()
    }

    /// `function` as a function of parameters of which those that are `own` have lanes. All its results have.
    fn traced(&self, function: &Function, own: impl Iterator<Item = bool>) -> Traced {
        let mut tracer = Tracer::new(&self.device);
        let params = function.nodes[..function.params].iter().zip(own).map(|(param, is_own)| {
            let len = param.ty.len * if is_own { self.lanes } else { 1 };
            Lanes::new(tracer.params([Spec::new(param.ty.dtype, &[len])]).remove(0), is_own)
        });
        let results = self.call(function, params.collect());
        tracer.finish(&Vec::from_iter(results.iter().map(|result| self.spread(result))))
    }

    /// A call that other transforms or the compiler treat in a way of its own, and so must stay one.
    fn special_call(&self, callee: &Function, kind: &Callee, inputs: &[Lanes]) -> Vec<Array> {
        let Callee::WithGradient(rule) = kind else {
            let traced = self.traced(callee, inputs.iter().map(Lanes::is_own));
            let arguments = Vec::from_iter(inputs.iter().map(|input| input.array().clone()));
            let inputs = traced.inputs(&self.device, &arguments);
            return self.device.parts(Op::Call(traced.function, kind.clone()), inputs, &traced.outputs);
        };
        // The rule takes the inputs, the results and their cotangents, which all get lanes, and then its captures.
        let (xs, rest) = inputs.split_at(rule.results.len());
        let (ys, captures) = rest.split_at(callee.results.len());
        let own = std::iter::repeat_n(true, xs.len() + 2 * ys.len()).chain(captures.iter().map(Lanes::is_own));
        let Traced { function, captures: more, .. } = self.traced(rule, own);
        let [xs, ys] = [xs, ys].map(|values| Vec::from_iter(values.iter().map(|value| self.spread(value))));
        let captures = Vec::from_iter(captures.iter().map(|capture| capture.array().clone()).chain(more));
        crate::transform::grad::with_gradient(&xs, &ys, function, &captures)
    }

    fn repeat(&self, repeated: &Loop, inputs: &[Lanes]) -> Vec<Lanes> {
        let (own, own_outputs) = repeated.dependence(&Vec::from_iter(inputs.iter().map(Lanes::is_own)));
        let (inits, captures) = inputs.split_at(repeated.carries);
        let conform =
            |(value, &is_own): (&Lanes, &bool)| if is_own { self.spread(value) } else { value.array().clone() };
        let inits = inits.iter().zip(&own[1..]).map(conform).collect();
        let repeat = Repeat::new(&self.device, repeated.trips, inits).made_from(repeated);
        let carries = repeat.carries.iter().zip(&own[1..]).map(|(carry, &is_own)| Lanes::new(carry.clone(), is_own));
        let params = [Shared(repeat.step.flatten())].into_iter().chain(carries).chain(captures.iter().cloned());
        let results = self.call(&repeated.body, params.collect());
        let mut next = Vec::from_iter(results.iter().zip(&own_outputs).map(conform));
        let rows = next.split_off(repeated.carries);
        let (lasts, stacks) = repeat.finish(next, rows);
        let stacks = stacks.into_iter().zip(&own_outputs[repeated.carries..]).map(|(stack, &is_own)| match is_own {
            true => stack.shaped(&[stack.dim(0), self.lanes, stack.dim(1) / self.lanes]).swap_axes(0, 1).flatten(),
            false => stack.flatten(),
        });
        lasts.into_iter().chain(stacks).zip(&own_outputs).map(|(array, &is_own)| Lanes::new(array, is_own)).collect()
    }

    /// Does `op` in a loop over the lanes.
    fn lane_by_lane(&self, op: &Op, inputs: &[Lanes], outputs: &[Type]) -> Vec<Array> {
        let repeat = Repeat::new(&self.device, Trips::Counted { steps: self.lanes, reverse: false }, Vec::new());
        let rows = inputs.iter().map(|input| match input {
            Own(array) => array.shaped(&[self.lanes, self.len(input)]).take_trusted(&repeat.step, 0),
            Shared(array) => array.clone(),
        });
        let results = add(&self.device, op, &Vec::from_iter(rows), outputs);
        repeat.finish(Vec::new(), results).1.iter().map(Array::flatten).collect()
    }
}
