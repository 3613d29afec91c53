//! The sums of the values that a scatter adds to each place.
//!
//! Each row of indices is sorted, so that the values for one place are a segment. The rows are then laid end to end,
//! and one kernel sums all their segments. A long row of few places is cut into pieces that are treated as such rows,
//! and their sums are added up. That saves merging the pieces.
//!
//! Indices that come from outside a loop, as those of a sparse matrix do, are sorted once before it.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, Equal, Multiply, Select, Subtract};
use crate::graph::{Op, Reduce, Reduction, Rows, Scatter, Type};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

/// Fewer pieces would save no more dispatches than it takes to add up their sums.
const MIN_PIECES: usize = 4;
/// Each piece is searched for each place, so it has at least this many values for each.
const MIN_VALUES_PER_PLACE: usize = 8;
/// The operations that make a sorted value and are done where it is added: enough to gather, scale and convert it.
const MAX_REPEATED: usize = 4;

/// The distinct rows of a scatter's indices, each in order.
struct SortedIndices {
    /// The values, with the rows that have indices of their own laid end to end.
    rows: Rows,
    /// `[distinct rows, len]`. The last piece of a row that was cut is filled up with an index that is no place.
    sorted: Shaped,
    /// Where each came from in its row.
    order: Shaped,
}

/// All that the sums need to know of the indices.
struct Ranges {
    rows: Rows,
    /// The position of each value in the sorted order.
    order: Shaped,
    /// The starts and ends of the ranges of each level. Each level but the last sums blocks of the one before it. The
    /// last has the ranges that are wanted.
    levels: Vec<[Shaped; 2]>,
}

impl Selector<'_> {
    /// The sum of the `values` for each place of the target.
    pub(super) fn sums_of_places(&mut self, scatter: &Scatter, values: Value, indices: Value) -> Value {
        let limit = scatter.place.limit;
        // Merges before a loop are done only once, but the pieces' sums would be added up at every step.
        let piece = piece_len(scatter).filter(|_| self.out.program.region(indices) == self.out.region);
        let ranges = self.in_region(self.out.program.region(indices), |selector| {
            let (indices, places) = (selector.sorted_indices(scatter, indices, piece), selector.iota(limit));
            let places = selector.broadcast(&places, &[indices.sorted.shape[0], limit]);
            let bounds = [false, true].map(|inclusive| selector.count_before(&indices.sorted, &places, inclusive));
            selector.ranges(&indices, bounds)
        });
        let (sums, Rows { outer, len, inner }) = (self.range_sums(scatter, values, &ranges), ranges.rows);
        let rows = Rows::new(outer, piece.map_or(1, |piece| len.div_ceil(piece)), limit * inner);
        self.reduce(Reduce { kind: Reduction::Sum, rows }, sums.value)
    }

    /// The sorted `indices`, and for each of them the sum of the `values` for its place.
    pub(super) fn sums_of_writers(&mut self, scatter: &Scatter, values: Value, indices: Value) -> [Shaped; 2] {
        let (ranges, places, last) = self.in_region(self.out.program.region(indices), |selector| {
            let indices @ SortedIndices { sorted, rows, .. } = &selector.sorted_indices(scatter, indices, None);
            let [starts, ends] = [false, true].map(|inclusive| selector.count_before(sorted, sorted, inclusive));
            let (own, one) = (selector.iota(sorted.shape[1]), selector.constant(1));
            let last = selector.apply(Subtract, &[&ends, &one]);
            // Only the last writer of each place has a range that is not empty.
            let is_last = selector.apply(Equal, &[&own, &last]);
            let starts = selector.apply(Select, &[&starts, &ends, &is_last]);
            let places = selector.broadcast(&sorted.reshaped(&[rows.len, 1]), &rows.shape());
            let last = selector.end_to_end(indices, &last).reshaped(&[1, rows.len, 1]);
            (selector.ranges(indices, [starts, ends]), places, last)
        });
        let sums = self.range_sums(scatter, values, &ranges);
        [places, self.take_along(&sums, &last, 1)]
    }

    /// For `indices` that are the same in every row: the order that sorts them, where the segment of each place starts
    /// in that order and where the last ends, and the length of the longest.
    pub(super) fn segments(&mut self, scatter @ Scatter { place, .. }: &Scatter, indices: Value) -> [Value; 3] {
        let SortedIndices { sorted, order, .. } = self.sorted_indices(scatter, indices, None);
        let places = self.iota(place.limit + 1);
        let starts = self.count_before(&sorted, &places, false);
        let [firsts, ends] = [0, 1].map(|skip| self.slice(&starts, 0, skip..place.limit + skip));
        let lengths = self.apply(Subtract, &[&ends, &firsts]);
        let longest = self.reduce(Reduce { kind: Reduction::Max, rows: Rows::new(1, place.limit, 1) }, lengths.value);
        [order.value, starts.value, longest]
    }

    fn sorted_indices(&mut self, scatter: &Scatter, indices: Value, piece: Option<usize>) -> SortedIndices {
        let rows @ Rows { outer, len, inner } = Rows::along(&scatter.place.base.shape(), scatter.axis);
        let distinct = if scatter.has_one_row_of_indices() { 1 } else { outer };
        let indices = self.slice(&Shaped::new(indices, &rows.shape()), 0, 0..distinct);
        let mut indices = self.slice(&indices, 2, 0..1).reshaped(&[distinct, len]);
        if let Some(piece) = piece {
            let (padded, no_place) = (len.next_multiple_of(piece), self.constant(u32::MAX as usize).value);
            indices = Shaped::new(self.out.pad_rows(indices.value, len, padded, no_place), &[padded / piece, piece]);
        }
        let [sorted, order] = self.sorted(&indices, 1);
        SortedIndices { rows: Rows::new(outer / distinct, distinct * len, inner), sorted, order }
    }

    /// The `positions` in each row of the `indices`, as positions among them all.
    fn end_to_end(&mut self, SortedIndices { sorted, .. }: &SortedIndices, positions: &Shaped) -> Shaped {
        let (count, flat) = (sorted.shape[0], [positions.shape.iter().product()]);
        if count == 1 {
            return positions.reshaped(&flat);
        }
        let (numbers, len) = (self.iota(count).reshaped(&[count, 1]), self.size(sorted.shape[1]));
        let starts = self.apply(Multiply, &[&numbers, &len]);
        self.apply(Add, &[&starts, positions]).reshaped(&flat)
    }

    /// The ranges between these `bounds` in each row of the `indices`. No range has values for two places.
    fn ranges(&mut self, indices: &SortedIndices, bounds: [Shaped; 2]) -> Ranges {
        let (rows @ Rows { len, .. }, mut levels, mut span) = (indices.rows, Vec::new(), Runs::BLOCK);
        // The indices that fill up a piece come last in it, so those of the values are the first `len` of them all.
        let [sorted, order] = [indices.sorted.clone(), self.end_to_end(indices, &indices.order)]
            .map(|x| self.slice(&x.reshaped(&[self.out.ty(x.value).len]), 0, 0..len));
        while span <= indices.sorted.shape[1] {
            let numbers = self.iota(len / span);
            let [block, values_spanned, last_offset] =
                [Runs::BLOCK, span, span - 1].map(|number| self.constant(number));
            let first = self.apply(Multiply, &[&numbers, &values_spanned]);
            let last = self.apply(Add, &[&first, &last_offset]);
            let [first_place, last_place] = [&first, &last].map(|position| self.take_along(&sorted, position, 0));
            // A block that has values for two places is never read.
            let (is_read, start) =
                (self.apply(Equal, &[&first_place, &last_place]), self.apply(Multiply, &[&numbers, &block]));
            let full = self.apply(Add, &[&start, &block]);
            let end = self.apply(Select, &[&full, &start, &is_read]);
            levels.push([start, end]);
            span *= Runs::BLOCK;
        }
        levels.push(bounds.map(|bound| self.end_to_end(indices, &bound)));
        Ranges { rows, order, levels }
    }

    /// The sums of the `values` in the wanted `ranges`, as `[outer, ranges, inner]`.
    fn range_sums(&mut self, scatter: &Scatter, values: Value, Ranges { rows, order, levels }: &Ranges) -> Shaped {
        let (&Rows { outer, len, inner }, ty) = (rows, self.out.ty(values));
        let kernel = |selector: &mut Self, [starts, ends]: &[Shaped; 2], terms: &[Value]| {
            let (shape, inputs) = ([outer, starts.shape[0], inner], [&[starts.value, ends.value], terms].concat());
            let reads = [Read::Elements { times: outer * inner }; 2]
                .into_iter()
                .chain(terms.iter().map(|_| Read::Elements { times: 1 }));
            let choice = Choice {
                algorithm: Algorithm::RangeSums(*rows),
                contract: Contract { reads: reads.collect(), ..Contract::default() },
            };
            let ty = Type { len: shape.iter().product(), ..ty };
            Shaped::new(selector.out.kernel(Op::Scatter(scatter.clone()), choice, &inputs, ty), &shape)
        };
        // Two kernels read the sorted values, but each value only once. Each gets nodes of its own, or they would be
        // stored.
        let mut below = self.take_along(&Shaped::new(values, &rows.shape()), &order.reshaped(&[1, len, 1]), 1).value;
        let mut terms = vec![self.out.repeated(below, MAX_REPEATED)];
        let (wanted, blocks) = levels.split_last().expect("it has one");
        for bounds in blocks {
            below = kernel(self, bounds, &[below]).value;
            terms.push(below);
        }
        kernel(self, wanted, &terms)
    }
}

/// The length of the pieces that one row of indices is cut into, if it is. All their sums together take no more memory
/// than the indices do.
fn piece_len(scatter: &Scatter) -> Option<usize> {
    let Rows { outer, len, inner } = Rows::along(&scatter.place.base.shape(), scatter.axis);
    let least = scatter.place.limit * (outer * inner).max(MIN_VALUES_PER_PLACE);
    let piece = least.next_power_of_two().max(Runs::SORT_TILE);
    (scatter.has_one_row_of_indices() && len >= MIN_PIECES * piece).then_some(piece)
}
