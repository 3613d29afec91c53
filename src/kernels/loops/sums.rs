//! Reductions and products inside a loop kernel, by their definitions.

use super::item::Element;
use crate::graph::{DType, Indexed, Matmul, Op, Prim, Reduce, Reduction, Rows, Scatter};
use crate::ir::routines::Exchange;
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::kernels::Builder;
use crate::kernels::expression::{constant, elementwise};
use crate::kernels::index::Index;
use crate::plan::Caps;
use crate::program::{LoopSchedule, Mapping, Share, Value};
use std::ops::Range;

/// What each element of `value` is the total of.
#[derive(Clone, Copy)]
pub struct Terms {
    value: Value,
    count: usize,
    kind: Reduction,
    dtype: DType,
    /// Whether it may be computed in two places. Each partial sum is then rounded, so that both get the same bits.
    is_repeated: bool,
}

enum Term {
    Plain(Expr),
    /// Two f32 factors, whose product is not rounded before it is added.
    Product(Expr, Expr),
    /// The same, but it is zero if the first is, whatever the second.
    UnlessZero(Expr, Expr),
}

impl Terms {
    fn combine(self, a: Expr, b: Expr) -> Expr {
        elementwise(self.kind.prim(), self.dtype, [a, b])
    }

    fn nothing(self) -> Expr {
        constant(self.kind.padding(self.dtype), self.dtype)
    }

    fn joined(self, total: Option<Expr>, term: Term) -> Expr {
        let multiply_add = |a, b, total| {
            let sum = Expr::call("fma", [a, b, total], Type::F32);
            if self.is_repeated { sum.rounded(DType::F32) } else { sum }
        };
        match (total, term) {
            (None, Term::Plain(x)) => x,
            (None, Term::Product(a, b)) => elementwise(Prim::Multiply, self.dtype, [a, b]),
            (Some(total), Term::Plain(x)) => self.combine(total, x),
            (Some(total), Term::Product(a, b)) => multiply_add(a, b, total),
            (total, Term::UnlessZero(a, b)) => {
                let (total, is_zero) = (
                    total.unwrap_or(constant(0, DType::F32)),
                    Expr::call("magnitude", [a.clone()], Type::U32).equals(0),
                );
                is_zero.select(total.clone(), multiply_add(a, b, total))
            }
        }
    }
}

impl Builder<'_> {
    /// The terms of `value`, if it is a reduction, a product, or a scatter in which each place collects its own.
    pub(super) fn terms(&mut self, value: Value) -> Option<Terms> {
        let node = &self.program.nodes[value];
        let (count, kind) = match &node.op {
            Op::Reduce(reduce) => (reduce.rows.len, reduce.kind),
            Op::Matmul(matmul) => (matmul.k, Reduction::Sum),
            Op::Scatter(Scatter { place, axis, .. }) => (place.base.axes[*axis].0, Reduction::Sum),
            _ => return None,
        };
        let is_repeated = !self.schedule().stages.contains_key(&value);
        Some(Terms { value, count, kind, dtype: node.ty.dtype.accumulator(), is_repeated })
    }

    /// Term `k` of element `at`.
    fn term(&mut self, terms: Terms, at: &Index, k: &Index) -> Term {
        let node = &self.program.nodes[terms.value];
        match &node.op {
            &Op::Reduce(Reduce { kind, rows: Rows { len, inner, .. } }) => {
                let place = &(&self.quotient(at, inner) * len as i64 + k) * inner as i64 + &self.remainder(at, inner);
                match self.contractible(node.inputs[0]).filter(|_| kind == Reduction::Sum) {
                    Some([x, y]) => Term::Product(self.element(x, &place), self.element(y, &place)),
                    None => Term::Plain(self.element(node.inputs[0], &place)),
                }
            }
            Op::Matmul(matmul @ Matmul { m, n, k: depth, .. }) => {
                let (row, column) = (self.quotient(at, *n), self.remainder(at, *n));
                let [term_stride, column_stride] =
                    if matmul.transposed { [*n, 1] } else { [1, *depth] }.map(|stride| stride as i64);
                let place =
                    &self.quotient(&row, *m) * (n * depth) as i64 + &(k * term_stride) + &(&column * column_stride);
                let x = self.element(node.inputs[0], &(&row * *depth as i64 + k));
                let weight = match matmul.format {
                    Some(format) => {
                        self.dequantized(format, &node.inputs[matmul.weights()], &place).rounded(DType::F32)
                    }
                    None => self.element(node.inputs[1], &place),
                };
                if matmul.skips_zeros { Term::UnlessZero(x, weight) } else { Term::Product(x, weight) }
            }
            Op::Scatter(Scatter { place, .. }) => {
                let (position, from) = self.scattered_from(place, terms, at, k);
                let is_here = self.element(node.inputs[2], &from).equals(self.computed(&position));
                Term::Plain(is_here.select(self.element(node.inputs[1], &from), terms.nothing()))
            }
            _ => unreachable!("it has terms"),
        }
    }

    /// The index that names element `at` of a scatter's target, and the position of value `k` of those that can go
    /// there.
    fn scattered_from(&mut self, place: &Indexed, terms: Terms, at: &Index, k: &Index) -> (Index, Index) {
        let (rows, inner) = (self.quotient(at, place.stride), self.remainder(at, place.stride));
        let (outer, position) = (self.quotient(&rows, place.limit), self.remainder(&rows, place.limit));
        (position, &(&outer * terms.count as i64 + k) * place.stride as i64 + &inner)
    }

    /// Like [`Self::part_of_sum`], for a scatter whose further inputs are the segments of its sorted indices.
    fn part_of_segment(&mut self, terms: Terms, at: &Index, member: &Expr, members: usize) -> Option<Expr> {
        let node = &self.program.nodes[terms.value];
        let (Op::Scatter(Scatter { place, .. }), &[_, values, _, order, starts, longest]) =
            (&node.op, &node.inputs[..])
        else {
            return None;
        };
        let (position, _) = self.scattered_from(place, terms, at, &Index::default());
        let [start, end] = [0, 1].map(|next| self.element(starts, &(position.clone() + next)));
        // All threads take as many trips as the longest segment needs, so that they stay together.
        let count = (self.element(longest, &Index::default()) + (members - 1)) / members;
        let (total, counter) = (self.code.variable("total", terms.nothing()), self.code.local("round", Type::U32));
        let body = self.block(|b| {
            let wanted = b.code.snapshot("position", start + &counter * members + member);
            let sorted = b.variable(&wanted.min(terms.count - 1), 0..terms.count);
            let k = b.element(order, &sorted);
            let k = b.variable(&k, 0..terms.count);
            let (_, from) = b.scattered_from(place, terms, at, &k);
            let term = wanted.less(end).select(b.element(values, &from), terms.nothing());
            b.code.assign(&total, terms.combine(total.clone(), term));
        });
        self.code.push(Statement::For {
            counter,
            count,
            most_trips: terms.count.div_ceil(members) as u64,
            unroll: 4,
            body,
        });
        Some(self.code.snapshot("total", total))
    }

    /// Element `at`, given the `total` of its terms.
    fn finished(&mut self, terms: Terms, at: &Index, mut total: Expr) -> Expr {
        let node = &self.program.nodes[terms.value];
        if let Op::Scatter(_) = node.op {
            total = terms.combine(self.element(node.inputs[0], at).convert(total.ty()), total);
        }
        let narrowed =
            if node.ty.dtype == DType::Bool { total.convert(Type::BOOL) } else { total.rounded(node.ty.dtype) };
        self.code.name(narrowed)
    }

    /// Element `at`, by one thread.
    pub(super) fn sum_alone(&mut self, terms: Terms, at: &Index) -> Expr {
        let total = self.part_of_sum(terms, at, &0.into(), 1);
        self.finished(terms, at, total)
    }

    /// Computes and keeps `value`, where `members` threads share each element.
    pub(super) fn sum_together(&mut self, value: Value, share: Share, members: usize) {
        let (terms, threads, thread) =
            (self.terms(value).expect("it is a sum"), self.schedule().threads, self.item().thread.clone());
        if Mapping::new(share.len, threads) == Mapping::Replicated {
            let mut totals = Vec::new();
            self.for_own(share, &mut |b, element| {
                let mut own = None;
                b.in_step(|b| own = Some(b.part_of_sum(terms, &element.at, &thread, threads)));
                totals.push(b.across_item(own.expect("it was computed"), &|a, b| terms.combine(a, b)));
            });
            let mut totals = totals.into_iter();
            return self
                .keep(value, &mut |b, element| b.finished(terms, &element.at, totals.next().expect("each has one")));
        }
        // Neighbouring threads take neighbouring elements, and each leaves its part in the scratch memory.
        let parts = share.len * members;
        self.in_step(|b| {
            let (place, is_writer) = b.in_turn(&thread, threads, 0, parts);
            let (local, member) = (b.remainder(&place, share.len), b.quotient(&place, share.len));
            let (at, member) = (b.global(share, &local), b.computed(&member));
            let part = b.part_of_sum(terms, &at, &member, members);
            b.store_local(0..parts, &Element { local: place, at, is_writer }, &part);
        });
        self.keep(value, &mut |b, element| {
            let places = (0..members).map(|member| element.local.clone() + (member * share.len) as i64);
            let parts = Vec::from_iter(places.map(|place| b.load_local(0..parts, &place, Type::of(terms.dtype))));
            let total = parts.into_iter().reduce(|total, part| b.code.name(terms.combine(total, part)));
            b.finished(terms, &element.at, total.expect("there are members"))
        });
    }

    /// Gives each thread of the item the total of all their `own` values.
    fn across_item(&mut self, own: Expr, combine: &dyn Fn(Expr, Expr) -> Expr) -> Expr {
        let (&LoopSchedule { threads, workgroup, .. }, member) = (self.schedule(), self.item().thread.clone());
        let lanes =
            self.caps.subgroup_size().filter(|&lanes| (lanes..=Caps::MAX_SUBGROUP_THREADS).contains(&workgroup));
        let thread = Expr::builtin(Builtin::Thread);
        let exchange = Exchange { threads: workgroup, members: threads, spacing: 1, thread, member, lanes };
        let mut total = own.clone();
        self.in_step(|b| {
            if exchange.words(own.ty()) > 0 {
                b.touch(0..LoopSchedule::scratch_words(threads, 1), true);
            }
            total = exchange.total(&mut b.code, own, combine, 0, false);
        });
        total
    }

    /// Whether any of the item's elements of a bool value like `condition` is true.
    pub(super) fn any(&mut self, condition: Value, element: &dyn Fn(&mut Self, &Index) -> Expr) -> Expr {
        let (share, threads) = (self.schedule().stages[&condition].share, self.schedule().threads);
        let found = self.code.variable("found", 0.into());
        self.in_step(|b| {
            b.for_own(share, &mut |b, own| {
                let is_true = element(b, &own.at).convert(Type::U32);
                b.code.assign(&found, &found | is_true);
            });
        });
        let own = self.code.snapshot("found", found);
        let is_shared = threads > 1 && Mapping::new(share.len, threads) != Mapping::Replicated;
        (if is_shared { self.across_item(own, &|a, b| a | b) } else { own }).differs_from(0)
    }

    /// The total of the terms of element `at` that `member` takes, when `members` take them in turns.
    fn part_of_sum(&mut self, terms: Terms, at: &Index, member: &Expr, members: usize) -> Expr {
        if let Some(total) = self.part_of_segment(terms, at, member, members) {
            return total;
        }
        let (first, rounds) = (self.variable(member, 0..members), terms.count / members);
        let total = self.fold(None, terms, at, &first, members, 0..rounds);
        if terms.count.is_multiple_of(members) {
            return total.expect("there is a term");
        }
        let (last, exists) = self.in_turn(member, members, rounds, terms.count);
        let with_last = terms.joined(total.clone(), self.term(terms, at, &last));
        self.code.name(exists.expect("the round is not full").select(with_last, total.unwrap_or(terms.nothing())))
    }

    /// Combines `total` with the terms that are `spacing` apart, in these `rounds` from `first` on.
    fn fold(
        &mut self,
        mut total: Option<Expr>,
        terms: Terms,
        at: &Index,
        first: &Index,
        spacing: usize,
        rounds: Range<usize>,
    ) -> Option<Expr> {
        let block = self.profile.loop_fold_unroll.max(Mapping::MAX_ROUNDS);
        // What does not depend on the term is computed with the unrolled ones, and so outside the loop.
        let trips = if rounds.len() > 2 * block { (rounds.len() - 1) / block } else { 0 };
        let looped = rounds.end - trips * block;
        let unrolled =
            (rounds.start..looped).map(|round| self.term(terms, at, &(first.clone() + (round * spacing) as i64)));
        for term in Vec::from_iter(unrolled) {
            total = Some(match terms.joined(total, term) {
                name if name.operands().is_empty() => name,
                joined => self.code.name(joined),
            });
        }
        if trips == 0 {
            return total;
        }
        let variable = self.code.variable("total", total?);
        self.count_to(trips, |b, trip| {
            let first = &b.variable(trip, 0..trips) * (block * spacing) as i64 + first;
            let before = b.code.snapshot("total", variable.clone());
            let total = b.fold(Some(before), terms, at, &first, spacing, looped..looped + block);
            b.code.assign(&variable, total.expect("it had one"));
        });
        Some(self.code.snapshot("total", variable))
    }
}
