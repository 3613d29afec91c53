//! Flattens a function and all that it calls into one program, merging equal nodes and stacked views.

use crate::graph::{Custom, Function, Layout, Node, Op, Prim, Type};
use crate::kernels::{Program, Role, Value};
use crate::plan::{Blame, Caps, Cause};
use crate::{Error, Result};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// Kernels count elements in u32, with room to round up to a workgroup.
pub const MAX_ELEMENTS: usize = 1 << 31;

pub struct Lowering<'a> {
    pub caps: &'a Caps,
    pub program: Program,
    pub blame: Blame,
    /// What could make each value wrong.
    pub(super) causes: Vec<Cause>,
    pub(super) region: usize,
    pub(super) regions: usize,
    /// The steps of the loops around the current region.
    pub(super) counters: Vec<(Value, Range<usize>)>,
    /// The size of the largest value so far that could get a buffer.
    pub(super) largest_bytes: u64,
    seen: FxHashMap<(usize, Node), Value>,
}

pub fn lower<'a>(function: &Function, roles: &[Role], caps: &'a Caps) -> Result<Lowering<'a>> {
    let (program, blame, causes, counters, largest_bytes, seen) = Default::default();
    let mut lowering = Lowering { caps, program, blame, causes, region: 0, regions: 1, counters, largest_bytes, seen };
    let strayed = "a kernel reached element {index}, outside its part of an array";
    let guard = if caps.guarded { lowering.blame.check(strayed.into()) } else { Cause::default() };
    let params = function.nodes.iter().zip(roles).map(|(node, &role)| Some(lowering.input(node.ty, role)));
    let params: Vec<_> = params.collect();
    for result in lowering.inline(function, &params, &vec![true; function.results.len()])?.into_iter().flatten() {
        let result = lowering.in_memory(result);
        lowering.program.results.push(result);
        let cause = lowering.blame.either(guard, lowering.causes[result]);
        lowering.blame.outputs.push(cause);
    }
    lowering.program.count_uses();
    Ok(lowering)
}

impl Lowering<'_> {
    /// Adds a node that no other is merged with.
    pub(super) fn unique(&mut self, op: Op, inputs: Vec<Value>, ty: Type) -> Value {
        let value = self.program.nodes.len();
        let mut cause = self.cause(&inputs);
        if let Op::Checked(check) = op {
            self.program.checks.insert(value, self.blame.checks.len());
            let own = self.blame.check(check.message.replace("{limit}", &check.limit.to_string()));
            cause = self.blame.either(cause, own);
        }
        self.largest_bytes = self.largest_bytes.max(if op.is_free() { 0 } else { ty.bytes() });
        self.causes.push(cause);
        self.program.nodes.push(Node { op, inputs: inputs.into(), ty });
        self.program.roles.push(Role::Computed);
        self.program.regions.push(self.region);
        self.program.stored.push(false);
        value
    }

    /// What could make any of `values` wrong.
    pub(super) fn cause(&mut self, values: &[Value]) -> Cause {
        values.iter().fold(Cause::default(), |cause, &value| self.blame.either(cause, self.causes[value]))
    }

    pub(super) fn input(&mut self, ty: Type, role: Role) -> Value {
        let value = self.unique(Op::Input, Vec::new(), ty);
        self.program.roles[value] = role;
        if let Role::Buffer(input) = role {
            self.causes[value] = self.blame.input(input);
        }
        value
    }

    pub(super) fn push(&mut self, op: Op, inputs: Vec<Value>, ty: Type) -> Value {
        let key = (self.region, Node { op, inputs: inputs.into(), ty });
        if let Some(&value) = self.seen.get(&key) {
            return value;
        }
        let value = self.unique(key.1.op.clone(), key.1.inputs.to_vec(), ty);
        self.seen.insert(key, value);
        value
    }

    pub(super) fn view(&mut self, mut value: Value, mut layout: Layout) -> Value {
        while let Some((inner, base)) = self.program.view(value)
            && let Some(both) = layout.through(inner).or_else(|| layout.collapsed().through(inner))
        {
            (layout, value) = (both, base);
        }
        let ty = self.program.ty(value);
        if layout.is_identity(ty.len) {
            return value;
        }
        let len = layout.len();
        self.push(Op::View(layout.collapsed()), vec![value], Type { len, ..ty })
    }

    /// `value`, as something that can have a buffer. Each use of a constant gets its own, to update in place.
    pub(super) fn in_memory(&mut self, value: Value) -> Value {
        if self.program.is_free(value) { self.unique(Op::Copy, vec![value], self.program.ty(value)) } else { value }
    }

    /// Adds the nodes that the `wanted` results of `function` need, and gives those results.
    pub(super) fn inline(
        &mut self,
        function: &Function,
        params: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let needs = function.needs(wanted);
        let mut values = vec![None; function.nodes.len()];
        let mut parts: FxHashMap<usize, Vec<Option<Value>>> = FxHashMap::default();
        for (index, Node { op, inputs, ty }) in function.nodes.iter().enumerate().filter(|node| needs.nodes[node.0]) {
            if ty.len > MAX_ELEMENTS {
                return Err(Error::Limit(format!("an array of {ty} has more than {MAX_ELEMENTS} elements")));
            }
            let arguments: Vec<Option<Value>> = inputs.iter().map(|&input| values[input]).collect();
            values[index] = match op {
                _ if ty.len == 0 => Some(self.unique(Op::Empty, Vec::new(), *ty)),
                Op::Input => params[index],
                Op::Stop => arguments[0],
                Op::Custom(custom) => {
                    parts.insert(index, self.custom(custom, &arguments));
                    None
                }
                Op::Call(callee, _) => {
                    parts.insert(index, self.inline(callee, &arguments, &needs.results[&index])?);
                    None
                }
                Op::Loop(repeated) => {
                    parts.insert(index, self.repeat(repeated, &arguments, &needs.results[&index])?);
                    None
                }
                Op::Part(part) if arguments[0].is_none() => parts[&inputs[0]][*part],
                _ => Some(self.operation(op, arguments.into_iter().flatten().collect(), *ty)),
            };
        }
        Ok(function.results.iter().zip(wanted).map(|(&result, &wanted)| values[result].filter(|_| wanted)).collect())
    }

    /// Adds a user's shader, and right after it all of its outputs, which it binds whether or not they are used.
    fn custom(&mut self, custom: &Arc<Custom>, buffers: &[Option<Value>]) -> Vec<Option<Value>> {
        let buffers = Vec::from_iter(buffers.iter().flatten().map(|&buffer| self.in_memory(buffer)));
        let whole = self.unique(Op::Custom(custom.clone()), buffers.clone(), Type::TUPLE);
        let outputs = buffers.into_iter().zip(&custom.writes).filter(|buffer| *buffer.1).enumerate();
        outputs.map(|(part, (like, _))| Some(self.unique(Op::Part(part), vec![whole], self.program.ty(like)))).collect()
    }

    /// Whether `value`, which is floats, is the constant 1 everywhere.
    fn is_one(&self, value: Value) -> bool {
        self.program.nodes[self.program.base(value)].op == Op::Const(1f32.to_bits())
    }

    fn operation(&mut self, op: &Op, mut inputs: Vec<Value>, ty: Type) -> Value {
        match op {
            Op::Empty => self.unique(Op::Empty, inputs, ty),
            Op::View(layout) => self.view(inputs[0], layout.clone()),
            // A gradient starts from a constant 1. The driver cannot drop these, because constants are hidden from it.
            Op::Elementwise(Prim::Multiply) if ty.dtype.is_float() && self.is_one(inputs[0]) => inputs[1],
            Op::Elementwise(Prim::ZeroWhereZero) if self.is_one(inputs[1]) => inputs[0],
            Op::Reduce(reduce) => self.reduce(*reduce, inputs[0]),
            Op::Product(product) => self.product(*product, inputs, ty),
            Op::Attention(attention) => self.attention(*attention, inputs, ty),
            Op::Scatter(_) => {
                inputs[0] = self.in_memory(inputs[0]);
                self.push(op.clone(), inputs, ty)
            }
            _ => self.push(op.clone(), inputs, ty),
        }
    }
}
