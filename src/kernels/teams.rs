//! Lanes that depend on their neighbours, as the states of a recurrent layer do.
//!
//! A team is a run of lanes that fills one workgroup. At each step its threads put their carries in workgroup memory,
//! where the others can read them. A long reduction waits mostly for its loads, so each lane has several threads, its
//! helpers. They do the same work, except that each takes one part of such a reduction.

use super::builder::register;
use super::expression::{apply, narrowed};
use super::index::Index;
use super::{Builder, Value, tuning};
use crate::graph::Reduce;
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
    /// The workgroup array that holds each carry.
    arrays: FxHashMap<Value, String>,
    pub bytes: usize,
}

impl Builder<'_> {
    /// A thread of one of `teams`, and its lane.
    pub(super) fn join_team(&mut self, size: usize, teams: Range<usize>) -> (Team, Index) {
        let first_lane = &self.variable("team", teams) * size as i64;
        let lane = self.variable("member", 0..size) + &first_lane;
        let helpers = tuning::helpers(self.caps.max_threads / size);
        (Team { size, helpers, apart: false, first_lane, arrays: FxHashMap::default(), bytes: 0 }, lane)
    }

    /// Shows the team this thread's element of each carry, which is in the variable beside it.
    pub(super) fn publish(&mut self, carries: &[(Value, &String)]) {
        let Some(mut team) = self.state().team.take() else { return };
        // The others may still be reading those of the last step.
        self.statement("workgroupBarrier();");
        for &(carry, variable) in carries {
            let (array, element) = (self.fresh("team_carry"), register(self.program.ty(carry).dtype));
            self.functions += &format!("var<workgroup> {array}: array<{element}, {}>;\n", team.size);
            self.statement(&format!("if helper == 0u {{ {array}[member] = {variable}; }}"));
            team.arrays.insert(carry, array);
            team.bytes += 4 * team.size;
        }
        self.statement("workgroupBarrier();");
        self.state().team = Some(team);
    }

    /// Element `at` of a carry, if the team is sure to hold it.
    pub(super) fn team_element(&mut self, carry: Value, at: &Index) -> Option<String> {
        let team = self.state().team.as_ref()?;
        let (array, size, member) = (team.arrays.get(&carry)?.clone(), team.size, &team.first_lane * -1 + at);
        let (low, high) = self.bounds(&member);
        (low >= 0 && high < size as i64).then(|| {
            let member = self.render(&member);
            self.name(format!("{array}[{member}]"))
        })
    }

    /// Element `at` of the reduction of `input`.
    pub(super) fn reduced(&mut self, input: Value, Reduce { kind, rows }: &Reduce, at: &Index) -> String {
        let dtype = self.program.ty(input).dtype;
        let form = kind.prim().wgsl(dtype).expect("accumulators are numbers");
        let first = &self.quotient(at, rows.inner) * (rows.len * rows.inner) as i64 + &self.remainder(at, rows.inner);
        let whole = |b: &mut Self, first: &Index, len| {
            let total = b.element(input, first);
            b.fold(total, form, input, (first, rows.inner), 1..len)
        };
        let divides = |team: &&mut Team| team.helpers > 1 && !team.apart && rows.len > tuning::FOLD_UNROLL;
        let Some(team) = self.state().team.as_mut().filter(divides) else { return whole(self, &first, rows.len) };
        let (size, helpers, part) = (team.size, team.helpers, rows.len / team.helpers);
        team.bytes += 4 * size * helpers;

        let set_apart = |b: &mut Self, apart| b.state().team.iter_mut().for_each(|team| team.apart = apart);
        set_apart(self, true);
        let own = &self.variable("helper", 0..helpers) * (part * rows.inner) as i64 + &first;
        let own = whole(self, &own, part);
        set_apart(self, false);

        let parts = self.fresh("parts");
        self.functions += &format!("var<workgroup> {parts}: array<{}, {}>;\n", register(dtype), size * helpers);
        self.statement(&format!("workgroupBarrier(); {parts}[helper * {size}u + member] = {own}; workgroupBarrier();"));
        let mut total = self.name(format!("{parts}[member]"));
        for helper in 1..helpers {
            total = self.name(narrowed(apply(form, &[total, format!("{parts}[{}u + member]", helper * size)]), dtype));
        }
        self.fold(total, form, input, (&first, rows.inner), part * helpers..rows.len)
    }

    /// Combines `total` by `form` with the `terms` of `input` that lie `stride` apart from `first`.
    fn fold(
        &mut self,
        mut total: String,
        form: &str,
        input: Value,
        (first, stride): (&Index, usize),
        terms: Range<usize>,
    ) -> String {
        let dtype = self.program.ty(input).dtype;
        let (block, trips) = (tuning::FOLD_UNROLL, terms.len() / tuning::FOLD_UNROLL);
        // What does not depend on the term is computed with the unrolled ones, and so outside the loop.
        let looped = if trips > 1 { terms.end - trips * block } else { terms.end };
        let elements: Vec<_> =
            (terms.start..looped).map(|k| self.element(input, &(first.clone() + (k * stride) as i64))).collect();
        for element in elements {
            total = self.name(narrowed(apply(form, &[total, element]), dtype));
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
            let total = b.fold(variable.clone(), form, input, (&first, stride), looped..looped + block);
            b.statement(&format!("{variable} = {total}; }}"));
            (b.scope.values, b.scope.expressions) = outside;
        });
        variable
    }
}
