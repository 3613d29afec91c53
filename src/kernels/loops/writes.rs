//! The stages that write an item's memory at positions other than a thread's own: updates, scatters and running sums.

use super::item::Element;
use crate::graph::{self, Combine, Op, Prim, Rows, Running, Scatter};
use crate::ir::routines::Prefix;
use crate::ir::{Builtin, Expr, Type};
use crate::kernels::Builder;
use crate::kernels::expression::elementwise;
use crate::kernels::index::Index;
use crate::kernels::running::{empty_state, join_states};
use crate::program::{LoopSchedule, Share, Value};
use std::ops::Range;

impl Builder<'_> {
    /// The item's share of `value`, and the words of its memory that hold that.
    fn place_of(&mut self, value: Value) -> (Share, Range<usize>) {
        let stage = self.schedule().stages[&value];
        let start = stage.memory.expect("it is written in memory");
        (stage.share, start..start + stage.share.len)
    }

    /// Computes the update or scatter `value`, of whose values the item has `values`.
    pub(super) fn write_into(&mut self, value: Value, values: Share) {
        let (node, (share, words)) = (&self.program.nodes[value], self.place_of(value));
        if self.schedule().stages.get(&node.inputs[0]).is_none_or(|target| target.memory != Some(words.start)) {
            self.keep(value, &mut |b, element| b.element(node.inputs[0], &element.at));
            self.item().registers.remove(&value);
        }
        let (Op::Update(place) | Op::Scatter(Scatter { place, .. })) = &node.op else { unreachable!("it writes") };
        let write = |b: &mut Self, from: &Index, is_writer: Option<Expr>| {
            let (mut x, at) = (b.element(node.inputs[1], from), b.indexed(place, node.inputs[2], from));
            let local = b.local(share, &at);
            b.provided(is_writer, |b| {
                if let Op::Scatter(Scatter { combine: Combine::Add, .. }) = node.op {
                    x = elementwise(Prim::Add, node.ty.dtype, [b.load_local(words.clone(), &local, x.ty()), x]);
                }
                b.store_local(words.clone(), &Element { local, at, is_writer: None }, &x);
            });
        };
        self.in_step(|b| match node.op {
            Op::Scatter(Scatter { axis, .. }) => {
                let (count, inner) = (place.base.axes[axis].0, place.stride);
                b.for_own(values.of_runs(count, inner), &mut |b, column| {
                    let first = b.first_of_row(Rows::new(1, count, inner), &column.at);
                    b.count_to(count, |b, number| {
                        let from = &b.variable(number, 0..count) * inner as i64 + &first;
                        write(b, &from, column.is_writer);
                    });
                });
            }
            _ => b.for_own(values, &mut |b, element| write(b, &element.at, element.is_writer)),
        });
    }

    /// The position of the first element of `row`.
    fn first_of_row(&mut self, Rows { len, inner, .. }: Rows, row: &Index) -> Index {
        &self.quotient(row, inner) * (len * inner) as i64 + &self.remainder(row, inner)
    }

    /// Computes the running sums `value`. Each of a row's `members` takes a run of it, and then adds the runs before.
    pub(super) fn running_sums(&mut self, value: Value, members: usize) {
        let (node, (share, words)) = (&self.program.nodes[value], self.place_of(value));
        let (&Op::Prefix(graph::Prefix { kind, rows, reverse }), dtype) = (&node.op, node.ty.dtype) else {
            unreachable!("it is a running sum")
        };
        // An odd length keeps the threads in different banks of the memory.
        let (all_rows, run) =
            (share.of_runs(rows.len, rows.inner), if members > 1 { rows.len.div_ceil(members) | 1 } else { rows.len });
        let (add, nothing) = (|a, b| join_states(kind, dtype, a, b), empty_state(kind, dtype));
        // Calls `each` on the elements of one run of `row`.
        let along = |b: &mut Self, row: &Element, member: &Expr, each: &mut dyn FnMut(&mut Self, Element, Expr)| {
            let first = b.first_of_row(rows, &row.at);
            b.count_to(run, |b, number| {
                let wanted = b.code.snapshot("position", number + member * run);
                let (position, exists) = (b.variable(&wanted.min(rows.len - 1), 0..rows.len), wanted.less(rows.len));
                let position = if reverse { &position * -1 + (rows.len as i64 - 1) } else { position };
                let at = &position * rows.inner as i64 + &first;
                let is_writer = Some(row.is_writer.iter().fold(exists.clone(), |a, b| a & b));
                let local = b.local(share, &at);
                each(b, Element { local, at, is_writer }, exists);
            });
        };
        let sum_run = |b: &mut Self, row: &Element, member: &Expr, start: Expr| {
            let total = b.code.variable("total", start);
            along(b, row, member, &mut |b, element, exists| {
                let x = exists.select(b.state_at(&node.inputs, &element.at), &nothing);
                b.code.assign(&total, add(total.clone(), x));
                b.store_local(words.clone(), &element, &total.part(0));
            });
            b.code.snapshot("total", total)
        };
        if members == 1 {
            return self
                .in_step(|b| b.for_own(all_rows, &mut |b, row| drop(sum_run(b, &row, &0.into(), nothing.clone()))));
        }
        let (threads, thread) = (self.schedule().threads, self.item().thread.clone());
        let (local, is_writer) = self.in_turn(&(&thread / members), threads / members, 0, all_rows.len);
        let (row, member) = (Element { at: self.global(all_rows, &local), local, is_writer }, &thread % members);
        self.in_step(|b| {
            let total = sum_run(b, &row, &member, nothing.clone());
            b.touch(0..LoopSchedule::scratch_words(threads, kind.inputs()), true);
            let (sizes, own) = ([b.schedule().workgroup, members], Expr::builtin(Builtin::Thread));
            let before = Prefix::across(&mut b.code, sizes, &own, &total, &nothing, &add, 0);
            let after_earlier = |own: Expr| {
                let earlier = [Some(&before.in_block), before.before_block.as_ref()].into_iter().flatten();
                earlier.fold(own, |sum, earlier| add(earlier.clone(), sum))
            };
            match kind {
                Running::Totals(_) => along(b, &row, &member, &mut |b, element, _| {
                    let own = b.load_local(words.clone(), &element.local, Type::of(dtype));
                    b.store_local(words.clone(), &element, &after_earlier(own));
                }),
                // Only half of each state was stored, so the run is computed again.
                Running::Recurrence(_) => drop(sum_run(b, &row, &member, after_earlier(nothing.clone()))),
            }
        });
    }
}
