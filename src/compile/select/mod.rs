//! Chooses algorithms. No other module does.
//!
//! [`select`] rewrites a program so that each node is either elementwise work, or has a [`Choice`] of kernel with its
//! contract. An operation that takes several kernels becomes several nodes. After fusion, [`schedule`] shares out the
//! work of each map, reduction and matvec, which depends on what was fused with it.

mod attention;
mod few;
mod fft;
mod gemm;
mod histogram;
mod loops;
mod map;
mod matmul;
mod matvec;
mod prefix;
mod reduce;
mod scatter;
mod segments;
mod shaped;
mod sort;
mod stationary;
mod update;
mod vecmat;
mod workload;

use super::builder::Builder;
use crate::graph::{Op, Type};
use crate::plan::Target;
use crate::program::{After, Algorithm, Choice, Contract, Group, Matrices, Node, Program, Read, Schedule, Value};

struct Selector<'a> {
    target: &'a Target,
    out: Builder,
}

pub fn select(meaning: Program, target: &Target) -> Program {
    let (mut selector, loop_kernels) = (Selector { target, out: Builder::default() }, loops::kernel_regions(&meaning));
    let Program { nodes, mut bodies, results, .. } = meaning;
    // The new value of each old one.
    let mut values: Vec<Value> = Vec::with_capacity(nodes.len());
    for mut node in nodes {
        node.inputs.iter_mut().for_each(|input| *input = values[*input]);
        (selector.out.region, selector.out.checkpoint) = (node.region, node.checkpoint);
        let value = match (&node.op, loop_kernels.get(&node.region)) {
            (Op::Loop(_), _) => {
                let body = bodies.remove(&values.len()).expect("a loop has a body");
                selector.repeat(node, body, &values)
            }
            (Op::Part(_), _) => selector.part(node),
            (Op::View(layout), _) if layout.is_identity(selector.out.ty(node.inputs[0]).len) => node.inputs[0],
            (_, Some(kernel)) => selector.in_loop_kernel(node, kernel, values.len()),
            (_, None) => selector.operation(node),
        };
        values.push(value);
    }
    selector.out.region = 0;
    let results = results.into_iter().map(|result| selector.out.in_memory(values[result])).collect();
    let mut program = selector.out.program;
    program.results = results;
    program.count_uses();
    program
}

/// How the work of `group` is shared among threads.
pub fn schedule(program: &Program, target: &Target, group: &Group) -> Schedule {
    let all = || Matrices::with_siblings(program, group);
    match group.first_kernel().and_then(|first| program.algorithm(first)) {
        Some(Algorithm::Reduce(runs)) => reduce::schedule(program, target, group, runs),
        Some(Algorithm::Matvec { .. }) => matvec::schedule(program, target, &all()),
        Some(Algorithm::FewMatvec(kernel)) => few::schedule(target, &all(), kernel),
        Some(Algorithm::Stationary(kernel)) => stationary::schedule(target, &all(), kernel),
        Some(Algorithm::BatchMatvec(grouping)) => matvec::schedule_batch(target, &all()[0], grouping),
        Some(Algorithm::Vecmat { parts }) => vecmat::schedule(target, &all(), parts),
        None => map::schedule(program, target, group),
        _ => Schedule::AsChosen,
    }
}

/// The schedule of each of the `groups` of one dispatch. Elementwise work takes the workgroups that reductions need.
pub fn schedules(program: &Program, target: &Target, groups: &[Group]) -> Vec<Schedule> {
    let mut all = Vec::from_iter(groups.iter().map(|group| schedule(program, target, group)));
    let needed = all.iter().find_map(|it| if let Schedule::Reduce(shape) = it { Some(shape.threads) } else { None });
    for schedule in &mut all {
        if let (Schedule::Map { threads }, Some(needed)) = (schedule, needed) {
            *threads = needed;
        }
    }
    all
}

impl Selector<'_> {
    /// Adds nodes to another region, such as the one around the present loop.
    fn in_region<T>(&mut self, region: usize, add: impl FnOnce(&mut Self) -> T) -> T {
        let own = std::mem::replace(&mut self.out.region, region);
        let added = add(self);
        self.out.region = own;
        added
    }

    fn operation(&mut self, mut node: Node) -> Value {
        let (inputs, ty) = (&node.inputs[..], node.ty);
        match &node.op {
            Op::Reduce(reduce) => self.reduce(*reduce, inputs[0]),
            Op::Prefix(prefix) => self.prefix(*prefix, inputs),
            Op::Sort(sort) => self.sort(*sort, inputs[0]),
            Op::GroupRows(grouping) => self.group_rows(*grouping, inputs[0]),
            Op::Scatter(scatter) => self.scatter(scatter, inputs),
            Op::Matmul(matmul) => self.matmul(*matmul, inputs.to_vec(), ty),
            Op::Attention(attention) => self.attention(*attention, inputs, ty),
            Op::Fourier(fourier) => self.fourier(*fourier, inputs),
            Op::Quantize(_) => {
                let reads = [Read::Elements { times: 1 }].into_iter().collect();
                let contract = Contract { reads, after: After::Nothing, ..Contract::default() };
                self.out.kernel(node.op, Choice { algorithm: Algorithm::Quantize, contract }, &node.inputs, Type::TUPLE)
            }
            // What it views may have become a view.
            Op::View(layout) if self.out.program.view(inputs[0]).is_some() => self.out.view(inputs[0], layout.clone()),
            Op::Update(place) => self.update(place, inputs),
            Op::Custom(_) => {
                node.inputs.iter_mut().for_each(|buffer| *buffer = self.out.in_memory(*buffer));
                self.out.append(node)
            }
            _ => self.out.append(node),
        }
    }
}
