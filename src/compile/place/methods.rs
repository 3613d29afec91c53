//! Chooses how the threads of an item share one operation.

use super::items::Cut;
use crate::graph::{Combine, Op, Prefix, Scatter};
use crate::program::{LoopSchedule, Mapping, Method, Node, Program, Role, Value};

pub fn choose(program: &Program, cut: &Cut, value: Value, threads: usize) -> Method {
    let (Node { op, inputs, role, ty, .. }, share) = (&program.nodes[value], cut.share(value));
    let members = |terms: usize| match Mapping::new(share.len, threads) {
        Mapping::Replicated if Mapping::new(terms, threads) == Mapping::Replicated => 1,
        Mapping::Replicated => threads,
        _ => (threads / share.len).min(terms / 4).clamp(1, LoopSchedule::MAX_MEMBERS),
    };
    let sums = |terms: usize| Method::Sums { members: members(terms) };
    match op {
        Op::Input if *role == Role::Carry => Method::Carry { staging: None },
        Op::Part(part) if *part < program.bodies[&program.nodes[value].inputs[0]].carries.len() => {
            Method::Carry { staging: None }
        }
        Op::Part(_) => Method::Stack,
        Op::Reduce(reduce) => sums(reduce.rows.len),
        Op::Matmul(matmul) => sums(matmul.k),
        Op::Prefix(Prefix { rows, .. }) => {
            Method::Prefix { members: 1 << (threads * rows.len / share.len).min(rows.len / 4).clamp(1, 256).ilog2() }
        }
        Op::Update(place) => Method::Update { values: cut.share_of_values(value, place) },
        Op::Scatter(scatter) if threads > 1 && cut.is_outside(inputs[2]) && is_worth_sorting(scatter) => {
            Method::SortedSums { members: members(longest_segment(scatter)) }
        }
        // Each place can look through all the values for its own, or one thread can go through them in order. That
        // takes about ten times as long for each, and would round a narrow sum at every term.
        Op::Scatter(Scatter { place, axis, combine }) => {
            let (in_order, by_place) = (10 * (share.len / place.limit).div_ceil(threads) * threads, share.len);
            match *combine == Combine::Add && (ty.dtype.size() < 4 || threads > 1 && by_place < in_order) {
                true => sums(place.base.axes[*axis].0),
                false => Method::Scatter { values: cut.share_of_values(value, place) },
            }
        }
        _ => Method::Elements,
    }
}

/// Whether `scatter` gains from sorted indices, if they are the same at every step.
fn is_worth_sorting(scatter @ Scatter { place, axis, combine }: &Scatter) -> bool {
    *combine == Combine::Add
        && scatter.has_one_row_of_indices()
        && 2 * longest_segment(scatter) < place.base.axes[*axis].0
}

/// A guess at the most values that go to one place.
pub fn longest_segment(Scatter { place, axis, .. }: &Scatter) -> usize {
    8 + 4 * place.base.axes[*axis].0 / place.limit
}
