//! What kernels are generated from: one flat list of nodes, with calls inlined, and the jobs that fusion makes of it.

use crate::graph::{Layout, Node, Op, Rows, Trips, Type};
use rustc_hash::FxHashMap;

/// A node of a [`Program`]. A value that is stored has the slot of the same number.
pub type Value = usize;

/// Where a value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Computed,
    /// An input of the plan that is one number, passed as an immediate.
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

/// Nodes in an order that they can run in. A loop's body comes just before the loop.
#[derive(Default)]
pub struct Program {
    pub nodes: Vec<Node>,
    pub roles: Vec<Role>,
    /// The loop body that each node is in, or 0. Inner bodies have greater numbers.
    pub regions: Vec<usize>,
    /// Whether each value has a buffer.
    pub stored: Vec<bool>,
    /// How often each value is used. It is empty until lowering has finished.
    pub uses: Vec<usize>,
    /// The last node that has each value as an input. It is filled in with `uses`.
    last_users: Vec<Option<Value>>,
    pub bodies: FxHashMap<Value, Body>,
    /// The number of each `Checked` node.
    pub checks: FxHashMap<Value, usize>,
    pub results: Vec<Value>,
}

/// A loop, without whatever nothing needs.
pub struct Body {
    pub region: usize,
    pub trips: Trips,
    pub step: Value,
    pub inits: Vec<Value>,
    pub carries: Vec<Value>,
    pub next: Vec<Value>,
    /// What each step adds to the stacks. A replayed loop has none: its stacks are carries.
    pub rows: Vec<Value>,
    /// The last carries, then the stacks.
    pub outputs: Vec<Value>,
    /// The lanes of its one kernel and the most steps for a dispatch, or why it has to be replayed.
    pub lanes: Result<(super::Division, usize), String>,
}

/// The work of one kernel.
pub struct Job {
    pub core: Core,
    /// The values that it stores.
    pub outputs: Vec<Value>,
    /// The elements that it makes of each output.
    pub len: usize,
    /// Other jobs that are done by the same dispatch.
    pub companions: Vec<Job>,
    /// The job that makes a matvec's vector, if the same dispatch does that first.
    pub prologue: Option<Box<Job>>,
}

impl Job {
    pub fn with_companions(&self) -> impl Iterator<Item = &Job> {
        [self].into_iter().chain(&self.companions)
    }

    /// The operations that its kernel is built around, if it has any.
    pub fn anchors(&self) -> impl Iterator<Item = Value> {
        let anchors = if let Core::Anchor { anchor, twin } = self.core { [Some(anchor), twin] } else { [None; 2] };
        anchors.into_iter().flatten()
    }
}

/// What decides how a job's threads are arranged.
pub enum Core {
    Map,
    /// Reductions of the same rows, in order.
    Rows {
        rows: Rows,
        stages: Vec<Value>,
    },
    /// An operation with a kernel of its own. A matvec may have a twin: one of the same shape and vectors.
    Anchor {
        anchor: Value,
        twin: Option<Value>,
    },
}

impl Program {
    pub fn ty(&self, value: Value) -> Type {
        self.nodes[value].ty
    }

    /// Fills in `uses` and `last_users`.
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
        self.nodes[value].op.is_free() || matches!(self.roles[value], Role::Scalar(_) | Role::Step)
    }

    /// The layout of `value`, if it is a view that has no buffer.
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

    /// The buffer that will hold `value` and the byte at which it starts, if it can be loaded 16 bytes at a time.
    pub fn aligned(&self, value: Value) -> Option<(Value, usize)> {
        let (base, start) = match self.view(value) {
            Some((layout, base)) if layout.is_contiguous() => (base, layout.offset * self.ty(value).dtype.size()),
            _ => (value, 0),
        };
        ((self.stored[base] || !self.is_free(base)) && start.is_multiple_of(16)).then_some((base, start))
    }

    /// Whether neighbouring elements of `value` are neighbours in memory.
    pub fn runs_along_last_axis(&self, value: Value) -> bool {
        self.view(value).is_none_or(|(layout, _)| layout.collapsed().axes.last().is_none_or(|axis| axis.1 == 1))
    }
}
