//! Tracing: running a Rust function once on arrays without values, to get its graph.

use crate::array::{Data, ESCAPED, Spec, count};
use crate::graph::{Callee, Function, Id, Inputs, Op, Trace, Type};
use crate::{Array, Device};
use indexmap::IndexMap;
use std::sync::Arc;

/// An open trace. Dropping it, as a panic does, closes it; its nodes go with their handles.
pub struct Tracer {
    device: Device,
    trace: Trace,
    params: Vec<Array>,
    /// Whether the function may not run, as a branch may not. It then keeps even the work that depends on none of its
    /// parameters.
    pub may_not_run: bool,
}

/// A traced function, and the arrays from outside that it uses.
pub struct Traced<F = Arc<Function>> {
    pub function: F,
    /// Flat.
    pub captures: Vec<Array>,
    pub outputs: Vec<Spec>,
}

impl Tracer {
    pub fn new(device: &Device) -> Self {
        let trace = device.arena().open_trace();
        Self { device: device.clone(), trace, params: Vec::new(), may_not_run: false }
    }

    /// Adds a parameter for each of `specs`.
    pub fn params(&mut self, specs: impl IntoIterator<Item = Spec>) -> Vec<Array> {
        let param = |spec: Spec| {
            let ty = Type::new(spec.dtype, count(&spec.shape));
            let id = self.device.arena().parameter(ty, self.trace);
            Array::adopt(&self.device, id, spec.dtype, &spec.shape)
        };
        let params: Vec<Array> = specs.into_iter().map(param).collect();
        self.params.extend(params.iter().cloned());
        params
    }

    #[track_caller]
    pub fn finish<F: From<Function>>(self, results: &[Array]) -> Traced<F> {
        let device = &self.device;
        let (params, ids) = (device.ids(&self.params), device.ids(results));
        let extracted = device.arena().function(self.trace, &params, &ids, self.may_not_run);
        let Ok((function, captures)) = extracted else { panic!("{ESCAPED}") };
        let types = function.nodes[params.len()..].iter().map(|node| node.ty);
        let captures =
            captures.into_iter().zip(types).map(|(id, ty)| Array::adopt(device, id, ty.dtype, &[ty.len])).collect();
        Traced { function: function.into(), captures, outputs: results.iter().map(Spec::of).collect() }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.device.arena().close_trace(self.trace);
    }
}

impl<F> Traced<F> {
    /// The inputs of a node that runs the function on `arguments`.
    #[track_caller]
    pub fn inputs(&self, device: &Device, arguments: &[Array]) -> Inputs<Id> {
        device.ids(arguments.iter().chain(&self.captures))
    }

    /// Turns the function into something else, such as a loop around it.
    pub fn map<G>(self, change: impl FnOnce(F) -> G) -> Traced<G> {
        Traced { function: change(self.function), captures: self.captures, outputs: self.outputs }
    }
}

impl Traced<Function> {
    /// Captures equal numbers only once, since every call handles each capture. Which are equal becomes part of the
    /// function, so this suits only one that is not traced again with other numbers.
    pub fn with_numbers_merged(self) -> Traced {
        let arguments = self.function.params - self.captures.len();
        let (mut places, mut distinct) = (Vec::from_iter(0..arguments), IndexMap::new());
        for capture in self.captures {
            let key = match capture.device().arena().data(capture.id()) {
                Some(&Data::Scalar(bits)) => (None, Some((capture.dtype(), bits))),
                _ => (Some(capture.id()), None),
            };
            places.push(arguments + distinct.insert_full(key, capture).0);
        }
        let function = self.function.with_params_merged(&places).into();
        Traced { function, captures: distinct.into_values().collect(), outputs: self.outputs }
    }
}

impl Traced {
    /// Calls the function, as one node.
    #[track_caller]
    pub fn call(&self, device: &Device, arguments: &[Array]) -> Vec<Array> {
        device.parts(Op::Call(self.function.clone(), Callee::Plain), self.inputs(device, arguments), &self.outputs)
    }
}
