//! Running totals.
//!
//! No workgroup may wait for another, so a long row takes three dispatches: the total of each run, the running totals
//! of those, and then those within each run, which start from the runs before. The input is read twice.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{And, Equal, Less, Maximum, Or, Select, ShiftRight, Subtract};
use crate::graph::{Op, Reduce, Reduction, Rows, Type};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

/// The least and the most that one thread takes of a column, unless that is all of it.
const COLUMN_RUNS: [usize; 2] = [32, 4096];

impl Selector<'_> {
    pub(super) fn prefix(&mut self, Reduce { kind, rows }: Reduce, input: Value) -> Value {
        let (Rows { outer, len, inner }, x) = (rows, Shaped::new(input, &rows.shape()));
        if inner == 1 || outer * len * inner >= self.target.profile.map_many_elements {
            return self.running_totals(kind, &x).value;
        }
        // With few columns, one thread for each would leave the GPU idle. Reading across them costs little here.
        let along_last = self.move_axis(&x, 1, 2);
        let totals = self.running_totals(kind, &along_last.reshaped(&[outer * inner, len, 1]));
        self.move_axis(&totals.reshaped(&along_last.shape), 2, 1).value
    }

    fn runs_of(&self, rows @ Rows { outer, len, inner }: Rows) -> Runs {
        if inner == 1 {
            return Runs::tiled(outer, len);
        }
        // Cutting a column costs a further pass, so it is done only to occupy the GPU.
        let (threads, [least, most]) = (self.target.profile.resident_threads(), COLUMN_RUNS);
        let fills_gpu = outer * inner >= threads / 8;
        Runs {
            rows,
            run: if fills_gpu { most } else { (outer * len * inner / threads).next_power_of_two().clamp(least, most) },
        }
    }

    /// Along the middle one of the three axes of `x`.
    fn running_totals(&mut self, kind: Reduction, x: &Shaped) -> Shaped {
        let (rows @ Rows { outer, len, inner }, ty) = (Rows::along(&x.shape, 1), self.out.ty(x.value));
        let runs = self.runs_of(rows);
        let within_runs = |selector: &mut Self, only_last: bool| {
            let reads = [Read::Elements { times: 1 }].into_iter().collect();
            let contract = Contract { reads, workgroup_bytes: 2 * Runs::TILE, ..Contract::default() };
            let choice = Choice { algorithm: Algorithm::Prefix { runs, only_last }, contract };
            let shape = [outer, if only_last { runs.per_row() } else { len }, inner];
            let ty = Type { len: shape.iter().product(), ..ty };
            let input = if only_last { selector.out.repeated(x.value) } else { x.value };
            Shaped::new(selector.out.kernel(Op::Prefix(Reduce { kind, rows }), choice, &[input], ty), &shape)
        };
        if runs.per_row() == 1 {
            return within_runs(self, false);
        }
        let totals = within_runs(self, true);
        let ends = self.prefix(Reduce { kind, rows: Rows::along(&totals.shape, 1) }, totals.value);
        let ends = Shaped::new(ends, &totals.shape);
        let local = within_runs(self, false);

        let [zero, one, bits] = [0, 1, runs.run.ilog2() as usize].map(|number| self.constant(number));
        let positions = self.iota(len).reshaped(&[1, len, 1]);
        let positions = self.broadcast(&positions, &x.shape);
        let run = self.apply(ShiftRight, &[&positions, &bits]);
        let at_least_one = self.apply(Maximum, &[&run, &one]);
        let previous = self.apply(Subtract, &[&at_least_one, &one]);
        let start = self.take_along(&ends, &previous, 1);
        let (is_first, later) = (self.apply(Equal, &[&run, &zero]), self.apply(kind.prim(), &[&start, &local]));
        let sum = self.apply(Select, &[&local, &later, &is_first]);
        if !ty.dtype.is_float() || kind != Reduction::Sum {
            return sum;
        }
        // The sum at a run's end was rounded differently, and is where the next run starts. So an element that has
        // reached its run's total takes that sum, and one that has not may not pass it. In exact arithmetic this
        // changes nothing.
        let (end, total) = (self.take_along(&ends, &run, 1), self.take_along(&totals, &run, 1));
        let has_reached = self.apply(Equal, &[&local, &total]);
        let (is_short, is_past) = (self.apply(Less, &[&local, &total]), self.apply(Less, &[&end, &sum]));
        let overshoots = self.apply(And, &[&is_short, &is_past]);
        let takes_end = self.apply(Or, &[&has_reached, &overshoots]);
        self.apply(Select, &[&end, &sum, &takes_end])
    }
}
