//! Sorting, and dealing rows into tiles by sorting them.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, Equal, Less, Minimum, Multiply, Select, ShiftRight, Subtract};
use crate::graph::{DType, Grouping, Op, Sort, Type};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

impl Selector<'_> {
    pub(super) fn sort(&mut self, Sort { rows, keep }: Sort, keys: Value) -> Value {
        let [_, order] = self.sorted(&Shaped::new(keys, &rows.shape()), 1);
        self.slice(&order, 1, 0..keep).value
    }

    /// The u32 `keys` in order along `axis`, and where each came from. Runs are sorted in tiles, and then merged.
    pub(super) fn sorted(&mut self, keys: &Shaped, axis: usize) -> [Shaped; 2] {
        let (last, len, count) = (keys.shape.len() - 1, keys.shape[axis], self.out.ty(keys.value).len);
        let (rows, mut runs) = (self.move_axis(keys, axis, last), Runs::tiled(count / len, len));
        let op = Op::Sort(Sort { rows: runs.rows, keep: len });
        let mut step = |algorithm, read, workgroup_bytes, input| {
            let contract = Contract { reads: [read].into_iter().collect(), workgroup_bytes, ..Contract::default() };
            self.out.kernel(op.clone(), Choice { algorithm, contract }, &[input], Type::new(DType::U32, 2 * count))
        };
        let by_ranks = runs.count() * runs.run * runs.run.max(128) <= self.target.profile.ranked_pairs;
        let mut pairs =
            step(Algorithm::SortRuns { runs, by_ranks }, Read::Elements { times: 1 }, 8 * Runs::TILE, rows.value);
        while runs.run < len {
            pairs = step(Algorithm::MergeRuns(runs), Read::Memory, 0, pairs);
            runs.run *= 2;
        }
        [0, 1].map(|word| {
            let words = self.slice(&Shaped::new(pairs, &[count, 2]), 1, word..word + 1);
            self.move_axis(&words.reshaped(&rows.shape), last, axis)
        })
    }

    pub(super) fn group_rows(
        &mut self,
        grouping @ Grouping { rows, groups, tile_rows }: Grouping,
        of_row: Value,
    ) -> Value {
        let ([sorted, order], numbers) = (self.sorted(&Shaped::new(of_row, &[rows]), 0), self.iota(groups + 1));
        let [zero, one, height, bits, none] =
            [0, 1, tile_rows, tile_rows.ilog2() as usize, u32::MAX as usize].map(|number| self.constant(number));
        let starts = self.count_before(&sorted, &numbers, false);
        // This leaves each group enough tiles, and at most one empty one, with no dispatch for a running sum.
        let whole_tiles = self.apply(ShiftRight, &[&starts, &bits]);
        let first_tiles = self.apply(Add, &[&whole_tiles, &numbers]);
        let [ends, end_tiles] = [&starts, &first_tiles].map(|x| self.slice(x, 0, 1..groups + 1));

        let (tile, place) = (self.iota(grouping.tiles()), self.iota(1 + tile_rows));
        let group = self.count_before(&end_tiles, &tile, true);
        let [start, end, first_tile] = [&starts, &ends, &first_tiles].map(|x| self.take_along(x, &group, 0));
        let [tile, group, start, end, first_tile] =
            [tile, group, start, end, first_tile].map(|x| x.reshaped(&[grouping.tiles(), 1]));
        let earlier_tiles = self.apply(Subtract, &[&tile, &first_tile]);
        let earlier_rows = self.apply(Multiply, &[&earlier_tiles, &height]);
        let first = self.apply(Add, &[&start, &earlier_rows]);
        let next = self.apply(Add, &[&first, &place]);
        let (position, last) = (self.apply(Subtract, &[&next, &one]), self.size(rows - 1));
        let (is_used, inside) = (self.apply(Less, &[&position, &end]), self.apply(Minimum, &[&position, &last]));
        let row = self.take_along(&order.reshaped(&[1, rows]), &inside, 1);
        let (row, is_heading) = (self.apply(Select, &[&row, &none, &is_used]), self.apply(Equal, &[&place, &zero]));
        self.apply(Select, &[&group, &row, &is_heading]).value
    }
}
