//! Running totals.
//!
//! No workgroup may wait for another, so a few long rows take three dispatches: the total of each run, the running
//! totals of those, and then those within each run, which start from the runs before. The input is read twice. A
//! recurrence takes a fourth, for the product of each run's factors.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::{Op, Prefix, Rows, Running, Type};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

/// The least and the most that one thread takes of a column, unless that is all of it.
const COLUMN_RUNS: [usize; 2] = [32, 4096];
/// The elements of a column that a thread loads before it stores any.
const COLUMN_ITEMS: usize = 8;
/// The consecutive elements that a thread takes of a small array, and of a large one.
const ROW_ITEMS: [usize; 2] = [4, 8];
/// The most tiles that a workgroup takes one after another, and how many take less time than two more dispatches.
const MAX_TILES: usize = 32;
const FEW_TILES: usize = 4;

impl Selector<'_> {
    pub(super) fn prefix(&mut self, prefix @ Prefix { rows, .. }: Prefix, inputs: &[Value]) -> Value {
        let Rows { outer, len, inner } = rows;
        if inner == 1 || outer * len * inner >= self.target.profile.map_many_elements {
            return self.running_totals(prefix, inputs);
        }
        // With few columns, one thread for each would leave the GPU idle. Reading across them costs little here.
        let along_last = |&input: &Value| self.move_axis(&Shaped::new(input, &rows.shape()), 1, 2).value;
        let inputs = Vec::from_iter(inputs.iter().map(along_last));
        let totals = self.running_totals(Prefix { rows: Rows::new(outer * inner, len, 1), ..prefix }, &inputs);
        self.move_axis(&Shaped::new(totals, &[outer, inner, len]), 2, 1).value
    }

    /// The runs of contiguous rows, and the items of a thread.
    fn runs_of_rows(&self, Prefix { kind, rows: Rows { outer, len, .. }, .. }: Prefix) -> (Runs, usize) {
        let profile = &self.target.profile;
        // The pairs of a recurrence take twice the workgroup memory.
        let items = ROW_ITEMS[usize::from(outer * len >= profile.map_many_elements && kind.inputs() == 1)];
        // Cutting a row costs two more dispatches and a further pass, so it is done only to occupy the GPU.
        let tile = items * Runs::PREFIX_THREADS;
        let is_whole = len <= tile * if outer >= profile.cores { MAX_TILES } else { FEW_TILES };
        (Runs::tiled(outer, len, if is_whole { MAX_TILES * tile } else { tile }), items)
    }

    fn runs_of_columns(&self, rows @ Rows { outer, len, inner }: Rows) -> Runs {
        // Cutting a column costs a further pass, so it is done only to occupy the GPU.
        let (threads, [least, most]) = (self.target.profile.resident_threads(), COLUMN_RUNS);
        let fills_gpu = outer * inner >= self.target.profile.busy_threads();
        Runs {
            rows,
            run: if fills_gpu { most } else { (outer * len * inner / threads).next_power_of_two().clamp(least, most) },
        }
    }

    fn running_totals(&mut self, prefix @ Prefix { kind, rows, .. }: Prefix, inputs: &[Value]) -> Value {
        let (runs, items) =
            if rows.inner == 1 { self.runs_of_rows(prefix) } else { (self.runs_of_columns(rows), COLUMN_ITEMS) };
        let kernel = |selector: &mut Self, kind: Running, inputs: &[Value], only_last: bool| {
            let read = |number| if number < kind.inputs() { Read::Elements { times: 1 } } else { Read::Memory };
            // A tile with its padding, and the totals of its threads.
            let workgroup_bytes = 4 * kind.inputs() * (items + 2) * Runs::PREFIX_THREADS;
            let contract =
                Contract { reads: (0..inputs.len()).map(read).collect(), workgroup_bytes, ..Contract::default() };
            let choice = Choice { algorithm: Algorithm::Prefix { runs, items, only_last }, contract };
            let ty = selector.out.ty(inputs[0]);
            let ty = Type { len: if only_last { runs.count() } else { ty.len }, ..ty };
            selector.out.kernel(Op::Prefix(Prefix { kind, ..prefix }), choice, inputs, ty)
        };
        if runs.per_row() == 1 {
            return kernel(self, kind, inputs, false);
        }
        let first_pass = Vec::from_iter(inputs.iter().map(|&input| self.out.repeated(input, 1)));
        let mut of_runs = vec![kernel(self, kind, &first_pass, true)];
        if let Running::Recurrence(factors) = kind {
            of_runs.push(kernel(self, Running::Totals(factors.reduction()), &first_pass[1..], true));
        }
        let ends = self.prefix(Prefix { kind, rows: Rows { len: runs.per_row(), ..rows }, reverse: false }, &of_runs);
        kernel(self, kind, &[inputs, &[of_runs[0], ends]].concat(), false)
    }
}
