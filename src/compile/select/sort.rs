//! Sorting, and dealing rows into tiles by sorting them.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{
    Add, And, Equal, Less, LessEqual, Minimum, Multiply, Not, Select, ShiftRight, SortKey, Subtract,
};
use crate::graph::{DType, Grouping, Op, Reduction, Rows, Sort, Type};
use crate::program::{After, Algorithm, Choice, Contract, Read, Runs, Value};

/// A row is sorted whole unless it is at least this many times as long as what is kept of it.
const MIN_RATIO: usize = 16;
/// The longest row whose ranks are counted.
const LONGEST_RANKED: usize = 1024;
/// The longest run of which a few of many take the smallest.
const LONGEST_SEARCHED: usize = 1024;

impl Selector<'_> {
    pub(super) fn sort(&mut self, Sort { rows, keep }: Sort, keys: Value) -> Value {
        self.smallest(&Shaped::new(keys, &rows.shape()), keep).value
    }

    /// The positions of the `keep` smallest of `keys` along the middle one of their three axes, in order.
    ///
    /// If a row is cut into runs, those lie in the `keep` runs whose own smallest are smallest. So for a few of many,
    /// one pass finds each run's smallest, and only two short rows are sorted.
    fn smallest(&mut self, keys: &Shaped, keep: usize) -> Shaped {
        let rows @ Rows { outer, len, inner } = Rows::along(&keys.shape, 1);
        let is_one_quick_sort = len <= LONGEST_RANKED && outer * len * inner < self.target.profile.map_many_elements;
        if len < MIN_RATIO * keep || is_one_quick_sort {
            let order = self.order(keys, 1);
            return self.slice(&order, 1, 0..keep);
        }
        let runs = Runs { rows, run: (len / keep).isqrt().next_power_of_two().min(LONGEST_SEARCHED) };
        let minima = self.reduce_runs(Reduction::Min, runs, keys.value);
        let chosen = self.smallest(&Shaped::new(minima, &[outer, runs.per_row(), inner]), keep);
        // In their own order, so that the earlier of two equal keys stays first.
        let [chosen, _] = self.sorted(&chosen, 1);

        let [run, bits, mask, largest] =
            [runs.run, runs.run.ilog2() as usize, runs.run - 1, u32::MAX as usize].map(|number| self.constant(number));
        let last = self.size(len - 1);
        // The position in the row of each of these candidates.
        let position = |selector: &mut Self, candidates: &Shaped| {
            let (number, within) =
                (selector.apply(ShiftRight, &[candidates, &bits]), selector.apply(And, &[candidates, &mask]));
            let its_run = selector.take_along(&chosen, &number, 1);
            let start = selector.apply(Multiply, &[&its_run, &run]);
            selector.apply(Add, &[&start, &within])
        };
        let all = self.iota(keep * runs.run).reshaped(&[1, keep * runs.run, 1]);
        let positions = position(self, &all);
        let (inside, exists) = (self.apply(Minimum, &[&positions, &last]), self.apply(LessEqual, &[&positions, &last]));
        let candidates = self.computed_at(keys, &inside);
        let candidates = self.apply(Select, &[&candidates, &largest, &exists]);
        let best = self.smallest(&candidates, keep);
        position(self, &best)
    }

    /// `x` at these `positions` of its middle axis. Keys are computed again from what they were made of, so that they
    /// need not all be stored.
    fn computed_at(&mut self, x: &Shaped, positions: &Shaped) -> Shaped {
        let node = self.out.program.nodes[x.value].clone();
        let (Op::Elementwise(Not | SortKey), &[input]) = (&node.op, &node.inputs[..]) else {
            return self.take_along(x, positions, 1);
        };
        let taken = self.computed_at(&Shaped::new(input, &x.shape), positions);
        let ty = Type { len: self.out.ty(taken.value).len, ..node.ty };
        Shaped { value: self.out.push(node.op, &[taken.value], ty), ..taken }
    }

    /// The u32 `keys` in order along `axis`, and where each came from.
    pub(super) fn sorted(&mut self, keys: &Shaped, axis: usize) -> [Shaped; 2] {
        let rows = self.move_axis(keys, axis, keys.shape.len() - 1);
        let pairs = Shaped::new(self.sorted_rows(&rows, false), &[self.out.ty(keys.value).len, 2]);
        [0, 1].map(|word| {
            let words = self.slice(&pairs, 1, word..word + 1);
            self.move_axis(&words.reshaped(&rows.shape), keys.shape.len() - 1, axis)
        })
    }

    /// Only where each came from. What is made of that can be fused with the sort.
    fn order(&mut self, keys: &Shaped, axis: usize) -> Shaped {
        let rows = self.move_axis(keys, axis, keys.shape.len() - 1);
        let positions = Shaped::new(self.sorted_rows(&rows, true), &rows.shape);
        self.move_axis(&positions, keys.shape.len() - 1, axis)
    }

    /// The sorted pairs of key and position along the last axis, or `only_positions`. Runs are sorted in tiles, and
    /// then merged.
    fn sorted_rows(&mut self, keys: &Shaped, only_positions: bool) -> Value {
        let (len, count) = (keys.shape[keys.shape.len() - 1], self.out.ty(keys.value).len);
        let mut runs = Runs::tiled(count / len, len, Runs::SORT_TILE);
        let comparisons = runs.count() * runs.run * runs.run.max(128);
        let by_ranks = len <= LONGEST_RANKED && comparisons <= self.target.profile.ranked_pairs;
        let op = Op::Sort(Sort { rows: runs.rows, keep: len });
        let mut step = |algorithm, read, input, only_positions: bool| {
            let (reads, workgroup_bytes) = ([read].into_iter().collect(), 8 * Runs::SORT_TILE);
            let after = if only_positions { After::Elementwise } else { After::Nothing };
            let contract = Contract { reads, workgroup_bytes, after, ..Contract::default() };
            let ty = Type::new(DType::U32, if only_positions { count } else { 2 * count });
            self.out.kernel(op.clone(), Choice { algorithm, contract }, &[input], ty)
        };
        let drops_keys = |sorted: usize| only_positions && sorted >= len;

        let only_positions = drops_keys(runs.run);
        let first = Algorithm::SortRuns { runs, by_ranks, only_positions };
        let mut sorted = step(first, Read::Elements { times: 1 }, keys.value, only_positions);
        while runs.run < len {
            let only_positions = drops_keys(2 * runs.run);
            sorted = step(Algorithm::MergeRuns { runs, only_positions }, Read::Memory, sorted, only_positions);
            runs.run *= 2;
        }
        sorted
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
