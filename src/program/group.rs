//! The nodes that one kernel computes.

use super::{Program, Runs, Value};
use crate::graph::{Matmul, Op};
use crate::quant::Format;

/// The work of one kernel: its outputs, and all that they need which has no buffer.
pub struct Group {
    pub core: Core,
    /// The values that it stores.
    pub outputs: Vec<Value>,
    /// The elements that it makes of each output.
    pub len: usize,
    /// The values that reductions store as they read them. They are as long as the input.
    pub passing: Vec<Value>,
    /// What reductions store for each row, if their outputs are as long as the input.
    pub row_outputs: Vec<Value>,
    /// Other groups that are done by the same dispatch.
    pub siblings: Vec<Group>,
    /// The norms that the same dispatch works out first: that of a matvec's vector, or those of attention's queries and
    /// new keys.
    pub prologues: Vec<Group>,
    /// The other results of its anchor that it reads.
    pub partners: Option<Partners>,
}

/// Elements in twos that each need the other, as those that RoPE rotates together do.
#[derive(Clone, Copy)]
pub struct Partners {
    /// The view that has each element in the place of its partner.
    pub view: Value,
    /// How far apart they are. They lie in runs of twice that.
    pub gap: usize,
}

/// What decides how a group's threads are arranged.
pub enum Core {
    Map,
    /// Reductions of the same runs, in order.
    Reductions {
        runs: Runs,
        stages: Vec<Value>,
    },
    /// A node with a kernel of its own, and perhaps a second that is paired with it.
    Anchor {
        anchor: Value,
        paired: Option<Value>,
    },
}

impl Group {
    pub fn with_siblings(&self) -> impl Iterator<Item = &Group> + Clone {
        [self].into_iter().chain(&self.siblings)
    }

    /// All the values that its dispatch stores.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        let all = self.with_siblings().chain(&self.prologues);
        all.flat_map(|group| group.outputs.iter().chain(&group.passing).chain(&group.row_outputs).copied())
    }

    /// The nodes that its kernel is built around, if it has any.
    pub fn anchors(&self) -> impl Iterator<Item = Value> + use<> {
        let anchors = if let Core::Anchor { anchor, paired } = self.core { [Some(anchor), paired] } else { [None; 2] };
        anchors.into_iter().flatten()
    }

    /// Its reductions in order, or its anchor.
    pub fn stages(&self) -> &[Value] {
        match &self.core {
            Core::Map => &[],
            Core::Reductions { stages, .. } => stages,
            Core::Anchor { anchor, .. } => std::slice::from_ref(anchor),
        }
    }

    /// The node whose algorithm is that of its kernel, unless it is only elementwise work.
    pub fn first_kernel(&self) -> Option<Value> {
        self.stages().first().copied()
    }
}

/// The products of one group: by one matrix, or by a pair of the same shape.
pub struct Matrices<'a> {
    pub group: &'a Group,
    pub matmul: Matmul,
    pub vectors: Value,
    /// The arrays of each matrix.
    pub weights: Vec<&'a [Value]>,
    /// The inputs after the weights: the mask, or the routing.
    pub extras: &'a [Value],
    /// The bits of one weight.
    pub bits: usize,
}

impl<'a> Matrices<'a> {
    pub fn of(program: &'a Program, group: &'a Group) -> Self {
        let nodes = Vec::from_iter(group.anchors().map(|anchor| &program.nodes[anchor]));
        let (Op::Matmul(matmul), inputs) = (&nodes[0].op, &nodes[0].inputs) else { unreachable!("it is a product") };
        Self {
            group,
            matmul: *matmul,
            vectors: inputs[0],
            weights: nodes.iter().map(|node| &node.inputs[matmul.weights()]).collect(),
            extras: &inputs[matmul.weights().end..],
            bits: matmul.format.map_or(8 * program.ty(inputs[1]).dtype.size(), Format::bits),
        }
    }

    /// The columns of all its results.
    pub fn columns(&self) -> usize {
        self.matmul.n * self.weights.len()
    }

    /// The name of a dispatch of `kernel` that does these products, and that makes `columns` in all.
    pub fn label(&self, program: &Program, kernel: &str, columns: usize) -> String {
        let Matmul { batch, m, k, format, masked, routing, .. } = self.matmul;
        let kind = if masked { "sparse " } else { routing.map_or("", |_| "routed ") };
        let weights = format.map_or(program.ty(self.weights[0][0]).dtype.to_string(), |format| format.to_string());
        format!("{kind}{kernel} {weights} {}x{columns}x{k}", batch * m)
    }

    /// Those of `group` and of each of its siblings.
    pub fn with_siblings(program: &'a Program, group: &'a Group) -> Vec<Self> {
        group.with_siblings().map(|group| Self::of(program, group)).collect()
    }
}
