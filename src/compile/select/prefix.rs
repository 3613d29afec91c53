//! Running sums.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, And, Equal, Less, Maximum, Minimum, Multiply, Or, Select, ShiftRight, Subtract};
use crate::graph::{Op, Rows};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

impl Selector<'_> {
    pub(super) fn prefix_sum(&mut self, rows @ Rows { outer, len, inner }: Rows, input: Value) -> Value {
        let along_last = self.move_axis(&Shaped::new(input, &rows.shape()), 1, 2);
        let sums = self.running_sums(&along_last.reshaped(&[outer * inner, len]));
        self.move_axis(&sums.reshaped(&along_last.shape), 2, 1).value
    }

    /// Sums each run of the rows of the matrix `x` by itself, then the runs' totals, and adds the two.
    fn running_sums(&mut self, x: &Shaped) -> Shaped {
        let (len, ty, runs) = (x.shape[1], self.out.ty(x.value), Runs::tiled(x.shape[0], x.shape[1]));
        let reads = [Read::Elements { times: 1 }].into_iter().collect();
        let contract = Contract { reads, workgroup_bytes: 2 * Runs::TILE, ..Contract::default() };
        let choice = Choice { algorithm: Algorithm::SumRuns(runs), contract };
        let local = Shaped::new(self.out.kernel(Op::PrefixSum(runs.rows), choice, &[x.value], ty), &x.shape);
        if runs.per_row() == 1 {
            return local;
        }
        let [zero, one, bits] = [0, 1, runs.run.ilog2() as usize].map(|number| self.constant(number));
        let (numbers, positions) = (self.iota(runs.per_row()), self.iota(len));
        let totals = self.totals_of_runs(&local, runs, &numbers);
        let ends = self.running_sums(&totals);
        let run = self.apply(ShiftRight, &[&positions, &bits]);
        let at_least_one = self.apply(Maximum, &[&run, &one]);
        let previous = self.apply(Subtract, &[&at_least_one, &one]);
        let start = self.take_along(&ends, &previous, 1);
        let (is_first, later) = (self.apply(Equal, &[&run, &zero]), self.apply(Add, &[&start, &local]));
        let sum = self.apply(Select, &[&local, &later, &is_first]);
        if !ty.dtype.is_float() {
            return sum;
        }
        // The sum at a run's end was rounded differently, and is where the next run starts. So an element that has
        // reached its run's total takes that sum, and one that has not may not pass it. In exact arithmetic this
        // changes nothing.
        let (end, total) = (self.take_along(&ends, &run, 1), self.totals_of_runs(&local, runs, &run));
        let has_reached = self.apply(Equal, &[&local, &total]);
        let (is_short, is_past) = (self.apply(Less, &[&local, &total]), self.apply(Less, &[&end, &sum]));
        let overshoots = self.apply(And, &[&is_short, &is_past]);
        let takes_end = self.apply(Or, &[&has_reached, &overshoots]);
        self.apply(Select, &[&end, &sum, &takes_end])
    }

    /// The last of the `local` sums of each of the runs with these `numbers`.
    fn totals_of_runs(&mut self, local: &Shaped, runs: Runs, numbers: &Shaped) -> Shaped {
        let (run, last_in_run, last) =
            (self.constant(runs.run), self.constant(runs.run - 1), self.size(runs.rows.len - 1));
        let starts = self.apply(Multiply, &[numbers, &run]);
        let ends = self.apply(Add, &[&starts, &last_in_run]);
        let ends = self.apply(Minimum, &[&ends, &last]);
        self.take_along(local, &ends, 1)
    }
}
