//! What the compiler's stages hand to each other, as plain data: one flat list of nodes with all calls inlined, the
//! algorithms that were chosen for them, and the groups of them that each become a kernel.

mod choice;
mod fft;
mod group;
mod loops;
mod phases;
mod schedule;

pub use choice::{
    After, Algorithm, AttentionMethod, AttentionShape, Before, Beside, Choice, Contract, FewVectors, FragmentTile,
    HistogramShape, Read, Runs, Stationary, Tile,
};
pub use fft::{FftMethod, FftPass, FftSink, FftSource};
pub use group::{Core, Group, Matrices, Partners};
pub use loops::{Body, LoopSchedule, Mapping, Method, Placement, Share, Stage};
pub use schedule::{
    BatchShape, FewShape, ReduceShape, Schedule, StagedShape, StationaryShape, StencilShape, VecmatShape,
    can_sum_apart, chunk_values, run_chunks, run_values, staged_pitch,
};

use crate::graph::{Inputs, Layout, Op, Shift, Type};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A node of a [`Program`]. A value that is stored has the slot of the same number.
pub type Value = usize;

/// Where a value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Computed,
    /// A constant that follows from a size. It is passed at dispatch, so that another size needs no other shader.
    Size,
    /// An input of the plan that is one number, passed at dispatch.
    Scalar(usize),
    /// An input of the plan that is on the GPU.
    Buffer(usize),
    /// An input of the plan that has to be uploaded.
    Host(usize),
    /// The step of a loop.
    Step,
    /// A carry of a loop, as one step finds it.
    Carry,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// What it computes. If that takes several kernels, each of their nodes has the same operation.
    pub op: Op,
    /// How, if it needs a kernel of its own. Selection fills this in.
    pub choice: Option<Rc<Choice>>,
    pub inputs: Inputs<Value>,
    pub ty: Type,
    pub role: Role,
    /// The loop body that it is in, or 0. Inner bodies have greater numbers.
    pub region: usize,
    /// The checkpoint that it is in, or 0. Nodes of different ones are never merged.
    pub checkpoint: usize,
}

/// Nodes in an order that they can run in. A loop's body comes just before the loop.
#[derive(Default)]
pub struct Program {
    pub nodes: Vec<Node>,
    pub bodies: FxHashMap<Value, Body>,
    pub results: Vec<Value>,
    /// Whether each value has a buffer. Fusion fills this in.
    pub stored: Vec<bool>,
    /// The number of each `Checked` node.
    pub checks: FxHashMap<Value, usize>,
    /// How often each value is used, and the last node that uses it. Both are empty until [`Program::count_uses`].
    pub uses: Vec<usize>,
    last_users: Vec<Option<Value>>,
}

/// Where the elements of a value lie, if they are consecutive from a multiple of 16 bytes on.
#[derive(Clone, Copy)]
pub struct Aligned {
    pub base: Value,
    pub start_byte: usize,
    pub shift: Option<Shift>,
}

impl Program {
    pub fn ty(&self, value: Value) -> Type {
        self.nodes[value].ty
    }

    pub fn region(&self, value: Value) -> usize {
        self.nodes[value].region
    }

    pub fn algorithm(&self, value: Value) -> Option<Algorithm> {
        Some(self.nodes[value].choice.as_ref()?.algorithm)
    }

    pub fn contract(&self, value: Value) -> Option<&Contract> {
        Some(&self.nodes[value].choice.as_ref()?.contract)
    }

    pub fn count_uses(&mut self) {
        self.uses = vec![0; self.nodes.len()];
        let by_loops = self.bodies.values().flat_map(|body| body.next.iter().chain(&body.rows));
        let by_nodes = self.nodes.iter().flat_map(|node| &node.inputs);
        by_nodes.chain(by_loops).chain(&self.results).for_each(|&value| self.uses[value] += 1);
        self.last_users = vec![None; self.nodes.len()];
        for (user, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| self.last_users[input] = Some(user));
        }
    }

    /// The node that uses `value`, if nothing else does.
    pub fn only_user(&self, value: Value) -> Option<&Node> {
        let user = (*self.last_users.get(value)?).filter(|_| self.uses[value] == 1)?;
        Some(&self.nodes[user])
    }

    /// Whether `value` needs neither a kernel nor a buffer.
    pub fn is_free(&self, value: Value) -> bool {
        let node = &self.nodes[value];
        node.op.is_free() || matches!(node.role, Role::Scalar(_) | Role::Step)
    }

    /// The layout of `value` and what it views, if it is a view that has no buffer.
    pub fn view(&self, value: Value) -> Option<(&Layout, Value)> {
        match &self.nodes[value] {
            Node { op: Op::View(layout), inputs, .. } if !self.stored[value] => Some((layout, inputs[0])),
            _ => None,
        }
    }

    /// What `value` is a view of, however indirectly.
    pub fn base(&self, mut value: Value) -> Value {
        while let Some((_, inner)) = self.view(value) {
            value = inner;
        }
        value
    }

    /// Where `value` will be in memory, if it can be loaded 16 bytes at a time.
    pub fn aligned(&self, value: Value) -> Option<Aligned> {
        let size = self.ty(value).dtype.size();
        let (base, start_byte, shift) = match self.view(value) {
            Some((layout, base)) if layout.is_contiguous() => (base, layout.offset * size, layout.shift),
            _ => (value, 0, None),
        };
        let step_bytes = shift.map_or(0, |shift| shift.step as usize * size);
        let is_aligned = start_byte.is_multiple_of(16) && step_bytes.is_multiple_of(16);
        (is_aligned && (self.stored[base] || !self.is_free(base))).then_some(Aligned { base, start_byte, shift })
    }

    /// Whether neighbouring elements of `value` are neighbours in memory.
    pub fn runs_along_last_axis(&self, value: Value) -> bool {
        self.view(value).is_none_or(|(layout, _)| layout.collapsed().axes.last().is_none_or(|axis| axis.1 == 1))
    }
}
