//! Adds nodes to a program, merging equal ones and stacked views.

use crate::graph::{DType, Inputs, Layout, Op, Prim, Type};
use crate::program::{Choice, Node, Program, Role, Value};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Builder {
    pub program: Program,
    /// The loop body that new nodes are in.
    pub region: usize,
    pub checkpoint: usize,
    /// The size of the largest value so far that could get a buffer.
    pub largest_bytes: u64,
    seen: FxHashMap<Node, Value>,
}

impl Builder {
    pub fn ty(&self, value: Value) -> Type {
        self.program.ty(value)
    }

    fn node(&self, op: Op, inputs: &[Value], ty: Type) -> Node {
        let Self { region, checkpoint, .. } = *self;
        Node { op, choice: None, inputs: Inputs::from_slice(inputs), ty, role: Role::Computed, region, checkpoint }
    }

    /// Adds `node` as it is.
    pub fn append(&mut self, node: Node) -> Value {
        self.largest_bytes = self.largest_bytes.max(if node.op.is_free() { 0 } else { node.ty.bytes() });
        self.program.nodes.push(node);
        self.program.stored.push(false);
        self.program.nodes.len() - 1
    }

    fn merged(&mut self, node: Node) -> Value {
        if let Some(&value) = self.seen.get(&node) {
            return value;
        }
        self.seen.insert(node.clone(), self.program.nodes.len());
        self.append(node)
    }

    /// Adds a node, unless an equal one has been pushed.
    pub fn push(&mut self, op: Op, inputs: &[Value], ty: Type) -> Value {
        self.merged(self.node(op, inputs, ty))
    }

    /// Adds a node that no other is merged with.
    pub fn unique(&mut self, op: Op, inputs: &[Value], ty: Type) -> Value {
        self.append(self.node(op, inputs, ty))
    }

    /// Adds a node that has a kernel of its own.
    pub fn kernel(&mut self, op: Op, choice: Choice, inputs: &[Value], ty: Type) -> Value {
        self.merged(Node { choice: Some(choice.into()), ..self.node(op, inputs, ty) })
    }

    pub fn input(&mut self, ty: Type, role: Role) -> Value {
        self.append(Node { role, ..self.node(Op::Input, &[], ty) })
    }

    pub fn view(&mut self, mut value: Value, mut layout: Layout) -> Value {
        while let Some((inner, base)) = self.program.view(value)
            && let Some(both) = layout.through(inner).or_else(|| layout.collapsed().through(inner))
        {
            (layout, value) = (both, base);
        }
        let ty = self.ty(value);
        if layout.is_identity(ty.len) {
            return value;
        }
        self.push(Op::View(layout.collapsed()), &[value], Type { len: layout.len(), ..ty })
    }

    /// `value`, as something that can have a buffer. Each use of a constant gets its own, to update in place.
    pub fn in_memory(&mut self, value: Value) -> Value {
        if self.program.is_free(value) { self.unique(Op::Copy, &[value], self.ty(value)) } else { value }
    }

    /// `value`, as something that can be loaded 16 bytes at a time.
    pub fn contiguous(&mut self, value: Value) -> Value {
        if self.program.aligned(value).is_some() { value } else { self.push(Op::Copy, &[value], self.ty(value)) }
    }

    /// `value`, whose rows have `len` elements, with the one element `filler` after each up to `padded`.
    pub fn pad_rows(&mut self, value: Value, len: usize, padded: usize, filler: Value) -> Value {
        if padded == len {
            return value;
        }
        let ty = self.ty(value);
        let padding = self.view(filler, Layout::strided(&[(ty.len / len * (padded - len), 0)]));
        self.push(Op::Concat(vec![len, padded - len]), &[value, padding], Type { len: ty.len / len * padded, ..ty })
    }

    /// `value`, for a second kernel that reads it. Its last operations, up to `depth` of them, become nodes of their own
    /// if each is cheaply made from one array. So fusion computes them in both kernels, and does not store them.
    pub fn repeated(&mut self, value: Value, depth: usize) -> Value {
        let mut node = self.program.nodes[value].clone();
        let is_long = |input: Value| self.ty(self.program.base(input)).len >= node.ty.len;
        let mut arrays = Vec::from_iter((0..node.inputs.len()).filter(|&number| is_long(node.inputs[number])));
        let is_cheap = match node.op {
            // A sum might be contracted with a product in only one of the two places.
            Op::Elementwise(Prim::Add | Prim::Subtract) => false,
            Op::Elementwise(_) | Op::Cast => arrays.len() <= 1,
            Op::Gather(_) => {
                // Its indices stay shared, so that they are checked once.
                arrays.retain(|&number| number == 0);
                true
            }
            _ => false,
        };
        if depth == 0 || !is_cheap || node.region != self.region {
            return value;
        }
        arrays.into_iter().for_each(|number| node.inputs[number] = self.repeated(node.inputs[number], depth - 1));
        self.append(node)
    }

    pub fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let ty = self.ty(value);
        if ty.dtype == dtype { value } else { self.push(Op::Cast, &[value], Type { dtype, ..ty }) }
    }

    /// One element with these `bits`, written into the shader.
    pub fn constant(&mut self, bits: u32, dtype: DType) -> Value {
        self.push(Op::Const(bits), &[], Type::new(dtype, 1))
    }

    /// One u32 that is passed at dispatch.
    pub fn size(&mut self, size: usize) -> Value {
        self.merged(Node { role: Role::Size, ..self.node(Op::Const(size as u32), &[], Type::new(DType::U32, 1)) })
    }

    /// `prim` of `operands` of one length.
    pub fn elementwise(&mut self, prim: Prim, operands: &[Value]) -> Value {
        let ty = self.ty(operands[0]);
        self.push(Op::Elementwise(prim), operands, Type { dtype: prim.result(ty.dtype), ..ty })
    }

    /// `value` where `keep` is true, and zero elsewhere.
    pub fn or_zero(&mut self, value: Value, keep: Value) -> Value {
        let zero = self.constant(0, self.ty(value).dtype);
        let zeros = self.view(zero, Layout::strided(&[(self.ty(value).len, 0)]));
        self.elementwise(Prim::Select, &[value, zeros, keep])
    }
}
