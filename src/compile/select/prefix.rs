//! Running totals.
//!
//! No workgroup may wait for another, so a few long rows take three dispatches: the total of each run, the running
//! totals of those, and then those within each run, which start from the runs before. The input is read twice.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::{Op, Reduce, Reduction, Rows, Type};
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

    /// The runs of contiguous rows, and the items of a thread.
    fn runs_of_rows(&self, Rows { outer, len, .. }: Rows) -> (Runs, usize) {
        let profile = &self.target.profile;
        let items = ROW_ITEMS[usize::from(outer * len >= profile.map_many_elements)];
        // Cutting a row costs two more dispatches and a further pass, so it is done only to occupy the GPU.
        let tile = items * Runs::PREFIX_THREADS;
        let is_whole = len <= tile * if outer >= profile.cores { MAX_TILES } else { FEW_TILES };
        (Runs::tiled(outer, len, if is_whole { MAX_TILES * tile } else { tile }), items)
    }

    fn runs_of_columns(&self, rows @ Rows { outer, len, inner }: Rows) -> Runs {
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
        let (runs, items) =
            if inner == 1 { self.runs_of_rows(rows) } else { (self.runs_of_columns(rows), COLUMN_ITEMS) };
        let kernel = |selector: &mut Self, inputs: &[Value], only_last: bool| {
            let reads = [Read::Elements { times: 1 }, Read::Memory, Read::Memory][..inputs.len()].into();
            // A tile with its padding, and the totals of its threads.
            let workgroup_bytes = 4 * (items + 2) * Runs::PREFIX_THREADS;
            let contract = Contract { reads, workgroup_bytes, ..Contract::default() };
            let choice = Choice { algorithm: Algorithm::Prefix { runs, items, only_last }, contract };
            let shape = [outer, if only_last { runs.per_row() } else { len }, inner];
            let ty = Type { len: shape.iter().product(), ..ty };
            Shaped::new(selector.out.kernel(Op::Prefix(Reduce { kind, rows }), choice, inputs, ty), &shape)
        };
        if runs.per_row() == 1 {
            return kernel(self, &[x.value], false);
        }
        let first_pass = self.out.repeated(x.value);
        let totals = kernel(self, &[first_pass], true);
        let ends = self.prefix(Reduce { kind, rows: Rows::along(&totals.shape, 1) }, totals.value);
        kernel(self, &[x.value, totals.value, ends], false)
    }
}
