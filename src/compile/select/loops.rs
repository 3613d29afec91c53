//! Prepares loops for the way in which they were placed.

use super::Selector;
use crate::graph::{Indexed, Layout, Matmul, Op, Type};
use crate::program::{Body, Mapping, Method, Node, Placement, Program, Role, Value};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::rc::Rc;

pub struct LoopKernel {
    /// The region of its outermost body, and the one around that.
    region: usize,
    outside: usize,
    /// The values whose neighbouring elements are computed by neighbouring threads.
    spread: FxHashSet<Value>,
    /// The scatters whose indices are to be sorted.
    sorted: FxHashSet<Value>,
}

/// The loop kernel of each region that is in one.
pub fn kernel_regions(program: &Program) -> FxHashMap<usize, Rc<LoopKernel>> {
    let (mut kernels, mut outermost_first) = (FxHashMap::default(), Vec::from_iter(&program.bodies));
    outermost_first.sort_by_key(|&(&node, _)| Reverse(node));
    for (&node, body) in outermost_first {
        let outside = program.region(node);
        let kernel = match &body.placement {
            Placement::Kernel(schedule) => {
                let is_spread = |value: &Value| {
                    schedule.threads > 1
                        && schedule
                            .stages
                            .get(value)
                            .is_none_or(|stage| Mapping::new(stage.share.len, schedule.threads) != Mapping::Replicated)
                };
                let sorted =
                    schedule.stages.iter().filter(|(_, stage)| matches!(stage.method, Method::SortedSums { .. }));
                Rc::new(LoopKernel {
                    sorted: sorted.map(|(&value, _)| value).collect(),
                    region: body.region,
                    outside,
                    spread: (body.step..node).filter(is_spread).collect(),
                })
            }
            Placement::Inside => Rc::clone(&kernels[&outside]),
            Placement::Replay { .. } => continue,
        };
        kernels.insert(body.region, kernel);
    }
    kernels
}

impl Selector<'_> {
    /// A loop kernel computes every node by its definition, so there is only its fixed inputs to prepare.
    ///
    /// Neighbouring threads take neighbouring results of a product, which was the value `old`. A shared matrix that has
    /// a row for each of those, as a linear layer's has, gets transposed once before the loop, so that they load
    /// neighbouring words.
    pub(super) fn in_loop_kernel(&mut self, mut node: Node, kernel: &LoopKernel, old: Value) -> Value {
        if let Op::Matmul(Matmul { batch: 1, m, n, k, format: None, transposed: false, .. }) = node.op
            && let (operand, rows) = if n > 1 { (1, n) } else { (0, m) }
            && kernel.spread.contains(&old)
            && self.out.program.region(node.inputs[operand]) < kernel.region
            && self.out.program.runs_along_last_axis(node.inputs[operand])
            && rows.min(k) > 1
        {
            node.inputs[operand] = self.in_region(kernel.outside, |Self { out, .. }| {
                let by_terms = out.view(node.inputs[operand], Layout::strided(&[(k, 1), (rows, k)]));
                let stored = out.contiguous(by_terms);
                out.view(stored, Layout::strided(&[(rows, 1), (k, rows)]))
            });
        }
        if let Op::Scatter(scatter) = &node.op
            && kernel.sorted.contains(&old)
        {
            let segments = self.in_region(kernel.outside, |selector| selector.segments(scatter, node.inputs[2]));
            node.inputs.extend(segments);
        }
        self.out.append(node)
    }

    /// Adds the loop `node`, given its old `body` and the new value of each old one.
    pub(super) fn repeat(&mut self, mut node: Node, mut body: Body, values: &[Value]) -> Value {
        body.renumber(values);
        if !matches!(body.placement, Placement::Inside) {
            body.inits.iter_mut().for_each(|init| *init = self.out.in_memory(*init));
        }
        if matches!(body.placement, Placement::Replay { .. }) {
            self.carry_stacks(&mut body);
            self.in_region(body.region, |Self { out, .. }| {
                body.next.iter_mut().for_each(|next| *next = out.in_memory(*next))
            });
        }
        node.inputs = body.inits[..].into();
        let value = self.out.append(node);
        self.out.program.bodies.insert(value, body);
        value
    }

    /// Adds one output of a node that has several.
    pub(super) fn part(&mut self, node: Node) -> Value {
        let (whole, part) = (node.inputs[0], self.out.append(node));
        if let Some(body) = self.out.program.bodies.get_mut(&whole) {
            body.outputs.push(part);
        }
        part
    }

    /// Makes each stack a carry that a step updates in place, so that the kernel which makes a row also stores it.
    fn carry_stacks(&mut self, body: &mut Body) {
        for row in std::mem::take(&mut body.rows) {
            let (Type { dtype, len }, steps) = (self.out.ty(row), body.steps());
            let ty = Type::new(dtype, len * steps);
            body.inits.push(self.out.unique(Op::Empty, &[], ty));
            self.in_region(body.region, |Self { out, .. }| {
                let (stack, step) = (out.input(ty, Role::Carry), out.view(body.step, Layout::strided(&[(len, 0)])));
                let place = Indexed::shifted(Layout::contiguous(&[len]), len, steps);
                body.next.push(out.unique(Op::Update(place), &[stack, row, step], ty));
                body.carries.push(stack);
            });
        }
    }
}
