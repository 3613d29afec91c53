//! Flattens a function and all that it calls into one program, without what its results do not need.

use super::MAX_ELEMENTS;
use super::builder::Builder;
use crate::graph::{Callee, Custom, DType, Function, Layout, Loop, Node, Op, Prim, Reduce, Reduction, Trips, Type};
use crate::program::{Body, Placement, Program, Role, Value};
use crate::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The values of some nodes. One that nothing needs has none.
type Values = Vec<Option<Value>>;

/// Some loops of a function, by their addresses.
pub type Loops = FxHashSet<*const Loop>;

/// A flattened function.
pub struct Inlined {
    pub program: Program,
    /// The loops into whose bodies a loop of a single step was flattened.
    pub with_single_steps: Loops,
}

struct Inliner<'a> {
    out: Builder,
    /// The loop whose body new nodes are in.
    enclosing: Option<*const Loop>,
    replayed: &'a Loops,
    with_single_steps: Loops,
    /// The loop bodies and the checkpoints so far.
    bodies: usize,
    checkpoints: usize,
}

/// The loops that are known to be `replayed` keep their inner loops of a single step.
pub fn inline(function: &Function, roles: &[Role], replayed: &Loops) -> Result<Inlined> {
    let (out, with_single_steps) = Default::default();
    let mut inliner = Inliner { out, enclosing: None, replayed, with_single_steps, bodies: 0, checkpoints: 0 };
    let params = function.nodes.iter().zip(roles).map(|(node, &role)| Some(inliner.out.input(node.ty, role)));
    let params = Values::from_iter(params);
    let results = inliner.call(function, &params, &vec![true; function.results.len()])?;
    inliner.out.program.results = results.into_iter().flatten().collect();
    Ok(Inlined { program: inliner.out.program, with_single_steps: inliner.with_single_steps })
}

impl Inliner<'_> {
    /// Adds the nodes that the `wanted` results of `function` need, and gives those results.
    fn call(&mut self, function: &Function, params: &[Option<Value>], wanted: &[bool]) -> Result<Values> {
        let needs = function.needs(wanted);
        let mut values = vec![None; function.nodes.len()];
        let mut parts: FxHashMap<usize, Values> = FxHashMap::default();
        for (index, Node { op, inputs, ty }) in function.nodes.iter().enumerate().filter(|node| needs.nodes[node.0]) {
            if ty.len > MAX_ELEMENTS {
                return Err(Error::Limit(format!("an array of {ty} has more than {MAX_ELEMENTS} elements")));
            }
            let arguments = Values::from_iter(inputs.iter().map(|&input| values[input]));
            match op {
                _ if ty.len == 0 => values[index] = Some(self.out.unique(Op::Empty, &[], *ty)),
                Op::Input => values[index] = params[index],
                Op::Stop => values[index] = arguments[0],
                Op::Custom(custom) => _ = parts.insert(index, self.custom(custom, &arguments)),
                Op::Call(callee, kind) => {
                    let outer = self.out.checkpoint;
                    if *kind == Callee::Checkpoint {
                        self.checkpoints += 1;
                        self.out.checkpoint = self.checkpoints;
                    }
                    parts.insert(index, self.call(callee, &arguments, &needs.results[&index])?);
                    self.out.checkpoint = outer;
                }
                // A single step is a loop only so as to be one kernel. Inside a loop that is one, it is part of that.
                Op::Loop(repeated) if repeated.trips == Trips::ONCE && self.may_be_in_kernel() => {
                    self.with_single_steps.extend(self.enclosing);
                    let params = [&[Some(self.out.constant(0, DType::U32))], &arguments[..]].concat();
                    parts.insert(index, self.call(&repeated.body, &params, &needs.results[&index])?);
                }
                Op::Loop(repeated) => {
                    _ = parts.insert(index, self.repeat(repeated, &arguments, &needs.results[&index])?)
                }
                Op::Part(part) if arguments[0].is_none() => values[index] = parts[&inputs[0]][*part],
                _ => values[index] = Some(self.operation(op, &Vec::from_iter(arguments.into_iter().flatten()), *ty)),
            }
        }
        Ok(function.results.iter().zip(wanted).map(|(&result, &wanted)| values[result].filter(|_| wanted)).collect())
    }

    fn may_be_in_kernel(&self) -> bool {
        self.enclosing.is_some_and(|enclosing| !self.replayed.contains(&enclosing))
    }

    fn operation(&mut self, op: &Op, inputs: &[Value], ty: Type) -> Value {
        let program = &self.out.program;
        let is_one = |value: Value| program.nodes[program.base(value)].op == Op::Const(1f32.to_bits());
        match op {
            Op::Empty => self.out.unique(Op::Empty, inputs, ty),
            Op::View(layout) => self.out.view(inputs[0], layout.clone()),
            // A gradient starts from a constant 1. The driver cannot drop these, because constants are hidden from it.
            Op::Elementwise(Prim::Multiply) if ty.dtype.is_float() && is_one(inputs[0]) => inputs[1],
            Op::Elementwise(Prim::ZeroWhereZero) if is_one(inputs[1]) => inputs[0],
            // The weights of average pooling are such ones too.
            Op::Copy if is_one(inputs[0]) && ty.dtype.is_float() => inputs[0],
            _ => self.for_one_element(op, inputs, ty).unwrap_or_else(|| self.out.push(op.clone(), inputs, ty)),
        }
    }

    /// Computes an operation only once, if each of its inputs is one number repeated. The gradient of a sum has many
    /// such operations, whose results a loop would otherwise load at every step.
    fn for_one_element(&mut self, op: &Op, inputs: &[Value], ty: Type) -> Option<Value> {
        let number = |&input: &Value| {
            let base = self.out.program.base(input);
            (self.out.ty(base).len == 1 && self.out.ty(input).len > 1).then_some(base)
        };
        let (numbers, one) = (inputs.iter().map(number).collect::<Option<Vec<_>>>()?, Type { len: 1, ..ty });
        let result = match op {
            Op::Elementwise(_) | Op::Cast => self.out.push(op.clone(), &numbers, one),
            Op::Reduce(Reduce { kind: Reduction::Sum, rows }) => {
                let count = self.out.size(rows.len);
                let count = self.out.cast(count, ty.dtype);
                self.out.elementwise(Prim::Multiply, &[numbers[0], count])
            }
            _ => return None,
        };
        Some(self.out.view(result, Layout::strided(&[(ty.len, 0)])))
    }

    /// Adds a user's shader, and right after it all of its outputs, which it binds whether or not they are used.
    fn custom(&mut self, custom: &Arc<Custom>, buffers: &[Option<Value>]) -> Values {
        let buffers = Vec::from_iter(buffers.iter().flatten().copied());
        let whole = self.out.unique(Op::Custom(custom.clone()), &buffers, Type::TUPLE);
        let outputs = buffers.into_iter().zip(&custom.writes).filter(|buffer| *buffer.1).enumerate();
        outputs.map(|(part, (like, _))| Some(self.out.unique(Op::Part(part), &[whole], self.out.ty(like)))).collect()
    }

    /// Adds the part of a loop that its `wanted` outputs need, and gives those outputs.
    fn repeat(&mut self, repeated: &Arc<Loop>, arguments: &[Option<Value>], wanted: &[bool]) -> Result<Values> {
        let types = Vec::from_iter(repeated.body.result_types());
        let wanted = Vec::from_iter(wanted.iter().zip(&types).map(|(&wanted, ty)| wanted && ty.len > 0));
        let kept = Vec::from_iter((0..wanted.len()).filter(|&output| wanted[output]));
        let kept_carries = &kept[..kept.partition_point(|&output| output < repeated.carries)];
        let inits = Vec::from_iter(kept_carries.iter().filter_map(|&carry| arguments[carry]));

        self.bodies += 1;
        let (region, outer) = (self.bodies, std::mem::replace(&mut self.out.region, self.bodies));
        let enclosing = self.enclosing.replace(Arc::as_ptr(repeated));
        let step = self.out.input(Type::new(DType::U32, 1), Role::Step);
        let carries = Vec::from_iter(kept_carries.iter().map(|&carry| self.out.input(types[carry], Role::Carry)));
        let mut params = [&[Some(step)], arguments].concat();
        for (&position, &carry) in kept_carries.iter().zip(&carries) {
            params[1 + position] = Some(carry);
        }
        let mut next = Vec::from_iter(self.call(&repeated.body, &params, &wanted)?.into_iter().flatten());
        let rows = next.split_off(carries.len());
        (self.out.region, self.enclosing) = (outer, enclosing);

        let node = self.out.unique(Op::Loop(repeated.clone()), &inits, Type::TUPLE);
        let (trips, site, placement) = (repeated.trips, repeated.site, Placement::Inside);
        let mut body = Body { region, trips, site, step, inits, carries, next, rows, outputs: Vec::new(), placement };
        let mut outputs = vec![None; wanted.len()];
        for (part, &output) in kept.iter().enumerate() {
            let copies = if output < repeated.carries { 1 } else { body.steps() };
            let value =
                self.out.unique(Op::Part(part), &[node], Type { len: types[output].len * copies, ..types[output] });
            body.outputs.push(value);
            outputs[output] = Some(value);
        }
        self.out.program.bodies.insert(node, body);
        Ok(outputs)
    }
}
