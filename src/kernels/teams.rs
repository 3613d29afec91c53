//! Lanes that depend on their neighbours, as the states of a recurrent layer do.
//!
//! A team is a run of lanes that fills one workgroup. At each step its threads put their carries in workgroup memory,
//! where the others can read them. A long reduction waits mostly for its loads, so each lane has several threads, its
//! helpers. They do the same work, except that each takes one part of such a reduction.
//!
//! All of this is in one workgroup array, because Metal allows only 31: first a word for each thread, through which
//! every reduction passes in turn, and then the carries.

use super::builder::register;
use super::expression::{elementwise, from_word};
use super::index::Index;
use super::{Builder, Value, tuning};
use crate::graph::{DType, Prim, Reduce};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The largest workgroup that every adapter has.
pub const MAX_TEAM: usize = 256;

/// What the builder knows of the thread's team.
pub struct Team {
    size: usize,
    pub helpers: usize,
    /// Whether the helpers are now in different parts of a reduction.
    apart: bool,
    first_lane: Index,
    /// Where each carry starts in the workgroup array.
    offsets: FxHashMap<Value, usize>,
    /// The length of that array.
    pub words: usize,
}

/// The register `x` as a word of the workgroup array.
fn to_word(x: &str, dtype: DType) -> String {
    if dtype == DType::Bool { format!("u32({x})") } else { format!("bitcast<u32>({x})") }
}

impl Builder<'_> {
    /// A thread of one of `teams`, and its lane.
    pub(super) fn join_team(&mut self, size: usize, teams: Range<usize>) -> (Team, Index) {
        let first_lane = &self.variable("team", teams) * size as i64;
        let lane = self.variable("member", 0..size) + &first_lane;
        let helpers = tuning::helpers(self.caps.max_threads / size);
        (Team { size, helpers, apart: false, first_lane, offsets: FxHashMap::default(), words: size * helpers }, lane)
    }

    /// Shows the team this thread's element of each carry, which is in the variable beside it.
    pub(super) fn publish(&mut self, carries: &[(Value, &String)]) {
        let Some(mut team) = self.state().team.take() else { return };
        // The others may still be reading those of the last step.
        self.statement("workgroupBarrier();");
        for &(carry, variable) in carries {
            let (offset, word) = (team.words, to_word(variable, self.program.ty(carry).dtype));
            self.statement(&format!("if helper == 0u {{ team_memory[{offset}u + member] = {word}; }}"));
            team.offsets.insert(carry, offset);
            team.words += team.size;
        }
        self.statement("workgroupBarrier();");
        self.state().team = Some(team);
    }

    /// Element `at` of a carry, if the team is sure to hold it.
    pub(super) fn team_element(&mut self, carry: Value, at: &Index) -> Option<String> {
        let team = self.state().team.as_ref()?;
        let (offset, size, member) = (*team.offsets.get(&carry)?, team.size, &team.first_lane * -1 + at);
        let (low, high) = self.bounds(&member);
        (low >= 0 && high < size as i64).then(|| {
            let word = format!("team_memory[{offset}u + {}]", self.render(&member));
            self.name(from_word(&word, self.program.ty(carry).dtype))
        })
    }

    /// Element `at` of the reduction of `input`.
    ///
    /// A long one is cut into a part for each helper. The cuts are the same where the helpers are already apart, and
    /// one thread does all the parts, so that the result has the same bits in both places.
    pub(super) fn reduced(&mut self, input: Value, Reduce { kind, rows }: &Reduce, at: &Index) -> String {
        let (dtype, prim, stride) = (self.program.ty(input).dtype, kind.prim(), rows.inner);
        let first = &self.quotient(at, stride) * (rows.len * stride) as i64 + &self.remainder(at, stride);
        let whole = |b: &mut Self, first: &Index, len| {
            let total = b.element(input, first);
            b.fold(total, prim, input, (first, stride), 1..len)
        };
        let divides = |team: &&Team| team.helpers > 1 && rows.len > tuning::FOLD_UNROLL;
        let Some(&Team { size, helpers, apart, .. }) = self.state().team.as_ref().filter(divides) else {
            return whole(self, &first, rows.len);
        };
        let part = rows.len / helpers;
        let mut parts = Vec::new();
        if apart {
            for helper in 0..helpers {
                parts.push(whole(self, &(first.clone() + (helper * part * stride) as i64), part));
            }
        } else {
            let set_apart = |b: &mut Self, apart| b.state().team.iter_mut().for_each(|team| team.apart = apart);
            set_apart(self, true);
            let own = &self.variable("helper", 0..helpers) * (part * stride) as i64 + &first;
            let own = to_word(&whole(self, &own, part), dtype);
            set_apart(self, false);

            self.statement("workgroupBarrier();");
            self.statement(&format!("team_memory[helper * {size}u + member] = {own};"));
            self.statement("workgroupBarrier();");
            for helper in 0..helpers {
                // The next reduction overwrites these words, so their names are not shared with equal expressions.
                let (name, word) = (self.fresh("part"), format!("team_memory[{}u + member]", helper * size));
                self.statement(&format!("let {name} = {};", from_word(&word, dtype)));
                parts.push(name);
            }
        }
        let total = parts.into_iter().reduce(|total, part| self.name(elementwise(prim, dtype, &[total, part])));
        self.fold(total.expect("there are helpers"), prim, input, (&first, stride), part * helpers..rows.len)
    }

    /// Combines `total` by `prim` with the `terms` of `input` that lie `stride` apart from `first`.
    fn fold(
        &mut self,
        mut total: String,
        prim: Prim,
        input: Value,
        (first, stride): (&Index, usize),
        terms: Range<usize>,
    ) -> String {
        let dtype = self.program.ty(input).dtype;
        let (block, trips) = (tuning::FOLD_UNROLL, terms.len() / tuning::FOLD_UNROLL);
        // What does not depend on the term is computed with the unrolled ones, and so outside the loop.
        let looped = if trips > 1 { terms.end - trips * block } else { terms.end };
        let positions = (terms.start..looped).map(|k| first.clone() + (k * stride) as i64);
        if let Some(factors) = self.contractible(input).filter(|_| prim == Prim::Add) {
            for [a, b] in Vec::from_iter(positions.map(|at| factors.map(|factor| self.element(factor, &at)))) {
                self.cost += 2;
                total = self.name(format!("opaque(fma({a}, {b}, {total}))"));
            }
        } else {
            for element in Vec::from_iter(positions.map(|at| self.element(input, &at))) {
                total = self.name(elementwise(prim, dtype, &[total, element]));
            }
        }
        if looped == terms.end {
            return total;
        }
        let (variable, trip) = (self.fresh("total"), self.fresh("trip"));
        self.statement(&format!("var {variable}: {} = {total};", register(dtype)));
        self.repeated(trips, |b| {
            let outside = (b.scope.values.clone(), b.scope.expressions.clone());
            b.statement(&format!("for (var {trip} = 0u; {trip} < {trips}u; {trip}++) {{"));
            let first = &b.variable(&trip, 0..trips) * (block * stride) as i64 + first;
            let total = b.fold(variable.clone(), prim, input, (&first, stride), looped..looped + block);
            b.statement(&format!("{variable} = {total}; }}"));
            (b.scope.values, b.scope.expressions) = outside;
        });
        variable
    }
}
