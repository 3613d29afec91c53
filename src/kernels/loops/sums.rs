//! Reductions and products inside a loop kernel, by their definitions.
//!
//! A long one waits mostly for its loads, so a coupled lane has several threads. They do the same work, except that
//! each takes one part of such a sum.

use super::lanes::Coupling;
use crate::graph::{DType, Matmul, Prim, Reduce};
use crate::ir::{Expr, Statement, Type};
use crate::kernels::Builder;
use crate::kernels::expression::{elementwise, multiply_add};
use crate::kernels::index::Index;
use crate::program::Value;
use std::ops::Range;

enum Term {
    Plain(Expr),
    /// Two f32 factors, whose product is not rounded before it is added.
    Product(Expr, Expr),
}

/// Some terms, which `prim` makes one value of `dtype`.
#[derive(Clone, Copy)]
struct Terms<'a> {
    prim: Prim,
    dtype: DType,
    at: &'a dyn Fn(&mut Builder, &Index) -> Term,
}

impl Terms<'_> {
    fn combine(self, a: Expr, b: Expr) -> Expr {
        elementwise(self.prim, self.dtype, [a, b])
    }

    fn joined(self, total: Option<Expr>, term: Term) -> Expr {
        match (total, term) {
            (None, Term::Plain(x)) => x,
            (None, Term::Product(a, b)) => elementwise(Prim::Multiply, self.dtype, [a, b]),
            (Some(total), Term::Plain(x)) => self.combine(total, x),
            (Some(total), Term::Product(a, b)) => multiply_add(a, b, total),
        }
    }
}

impl Builder<'_> {
    /// Element `at` of the reduction of `input`.
    pub(super) fn reduced(&mut self, input: Value, Reduce { kind, rows }: &Reduce, at: &Index) -> Expr {
        let first = &self.quotient(at, rows.inner) * (rows.len * rows.inner) as i64 + &self.remainder(at, rows.inner);
        let (prim, dtype) = (kind.prim(), self.program.ty(input).dtype);
        let factors = self.contractible(input).filter(|_| prim == Prim::Add);
        let at = &|b: &mut Builder, k: &Index| {
            let at = k * rows.inner as i64 + &first;
            match factors {
                Some([x, y]) => Term::Product(b.element(x, &at), b.element(y, &at)),
                None => Term::Plain(b.element(input, &at)),
            }
        };
        self.total(Terms { prim, dtype, at }, rows.len)
    }

    /// Element `at` of the product `value`, as a dot product.
    pub(super) fn multiplied(&mut self, value: Value, matmul: &Matmul, at: &Index) -> Expr {
        let (&Matmul { m, n, k, format, transposed, skips_zeros, .. }, inputs) =
            (matmul, &self.program.nodes[value].inputs);
        let (row, column) = (self.quotient(at, n), self.remainder(at, n));
        let matrix = &self.quotient(&row, m) * (n * k) as i64;
        let [term_stride, column_stride] = if transposed { [n, 1] } else { [1, k] }.map(|stride| stride as i64);
        let at = &|b: &mut Builder, term: &Index| {
            let (x, place) = (
                b.element(inputs[0], &(&row * k as i64 + term)),
                term * term_stride + &(&column * column_stride) + &matrix,
            );
            let weight = match format {
                Some(format) => b.dequantized(format, &inputs[matmul.weights()], &place).rounded(DType::F32),
                None => b.element(inputs[1], &place),
            };
            let weight =
                if skips_zeros { elementwise(Prim::ZeroWhereZero, DType::F32, [weight, x.clone()]) } else { weight };
            Term::Product(x, weight)
        };
        let sum = self.total(Terms { prim: Prim::Add, dtype: DType::F32, at }, k);
        match self.program.ty(value).dtype {
            DType::F32 => sum,
            half => self.code.name(sum.rounded(half)),
        }
    }

    /// The total of `len` terms.
    ///
    /// Many are cut into a part for each thread of the lane. The cuts are the same where those are already apart, and
    /// one thread does all the parts, so that the result has the same bits in both places.
    fn total(&mut self, terms: Terms, len: usize) -> Expr {
        let is_long = len > self.profile.loop_fold_unroll;
        let sharing = self.state().coupling.as_ref().filter(|coupling| is_long && coupling.exchange.members > 1);
        let Some(&Coupling { ref exchange, totals, are_apart, .. }) = sharing else {
            return self.fold(None, terms, &Index::default(), 0..len);
        };
        let (exchange, combine) = (exchange.clone(), |a, b| terms.combine(a, b));
        let part = len / exchange.members;
        let total = if are_apart {
            let parts = Vec::from_iter(
                (0..exchange.members).map(|member| self.fold(None, terms, &(member * part).into(), 0..part)),
            );
            parts.into_iter().reduce(|total, part| self.code.name(combine(total, part))).expect("a lane has threads")
        } else {
            let set_apart =
                |b: &mut Self, are_apart| b.state().coupling.iter_mut().for_each(|it| it.are_apart = are_apart);
            let first = &self.variable(&exchange.member, 0..exchange.members) * part as i64;
            set_apart(self, true);
            let own = self.fold(None, terms, &first, 0..part);
            set_apart(self, false);
            // The others may still be reading the totals of the last sum.
            self.code.push(Statement::Barrier);
            exchange.total(&mut self.code, own, &combine, totals, false)
        };
        self.fold(Some(total), terms, &Index::default(), part * exchange.members..len)
    }

    /// Combines `total` with the terms that are this `range` past `first`, one after another.
    fn fold(&mut self, mut total: Option<Expr>, terms: Terms, first: &Index, range: Range<usize>) -> Expr {
        let block = self.profile.loop_fold_unroll;
        // What does not depend on the term is computed with the unrolled ones, and so outside the loop.
        let trips = range.len().saturating_sub(usize::from(total.is_none())) / block;
        let looped = if trips > 1 { range.end - trips * block } else { range.end };
        for term in Vec::from_iter((range.start..looped).map(|k| (terms.at)(self, &(first.clone() + k as i64)))) {
            total = Some(match terms.joined(total, term) {
                name if name.operands().is_empty() => name,
                joined => self.code.name(joined),
            });
        }
        let total = total.expect("there is a term");
        if looped == range.end {
            return total;
        }
        let (variable, counter) = (self.code.variable("total", total), self.code.local("trip", Type::U32));
        let body = self.block(|b| {
            let first = &b.variable(&counter, 0..trips) * block as i64 + first;
            let before = b.code.snapshot("total", variable.clone());
            let total = b.fold(Some(before), terms, &first, looped..looped + block);
            b.code.assign(&variable, total);
        });
        self.code.push(Statement::For { counter, count: trips.into(), most_trips: trips as u64, unroll: 1, body });
        variable
    }
}
