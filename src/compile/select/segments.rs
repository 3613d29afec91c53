//! The sums of the values that a scatter adds to each place.
//!
//! Each row of indices is sorted, so that the values for one place are a segment. The rows are then laid end to end,
//! and one kernel sums all their segments. A long row of few places is cut into pieces that are treated as such rows,
//! and their sums are added up. That saves merging the pieces.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, Equal, Multiply, Select, Subtract};
use crate::graph::{Op, Reduce, Reduction, Rows, Scatter, Type};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

/// Fewer pieces would save no more dispatches than it takes to add up their sums.
const MIN_PIECES: usize = 4;

/// The distinct rows of a scatter's indices, each in order.
struct SortedIndices<'a> {
    scatter: &'a Scatter,
    /// The values, with the rows that have indices of their own laid end to end.
    rows: Rows,
    /// `[distinct rows, len]`. The last piece of a row that was cut is filled up with an index that is no place.
    sorted: Shaped,
    /// Where each came from in its row.
    order: Shaped,
}

impl Selector<'_> {
    /// The sum of the `values` for each place of the target.
    pub(super) fn sums_of_places(&mut self, scatter: &Scatter, values: Value, indices: Value) -> Value {
        let (limit, piece) = (scatter.place.limit, self.piece_len(scatter));
        let (indices, places) = (self.sorted_indices(scatter, indices, piece), self.iota(limit));
        let places = self.broadcast(&places, &[indices.sorted.shape[0], limit]);
        let bounds = [false, true].map(|inclusive| self.count_before(&indices.sorted, &places, inclusive));
        let (sums, Rows { outer, inner, .. }) = (self.segment_sums(&indices, values, bounds).value, indices.rows);
        let rows = Rows::new(outer, if piece.is_some() { indices.sorted.shape[0] } else { 1 }, limit * inner);
        self.reduce(Reduce { kind: Reduction::Sum, rows }, sums)
    }

    /// The length of the pieces that one row of indices is cut into, if it is. All their sums together take no more
    /// memory than the indices do.
    fn piece_len(&self, scatter: &Scatter) -> Option<usize> {
        let Rows { outer, len, inner } = Rows::along(&scatter.place.base.shape(), scatter.axis);
        let piece = (outer * scatter.place.limit * inner).next_power_of_two().max(Runs::SORT_TILE);
        (scatter.has_one_row_of_indices() && len >= MIN_PIECES * piece).then_some(piece)
    }

    /// The sorted `indices`, and for each of them the sum of the `values` for its place.
    pub(super) fn sums_of_writers(&mut self, scatter: &Scatter, values: Value, indices: Value) -> [Shaped; 2] {
        let indices @ SortedIndices { sorted, rows, .. } = &self.sorted_indices(scatter, indices, None);
        let [starts, ends] = [false, true].map(|inclusive| self.count_before(sorted, sorted, inclusive));
        let (own, one) = (self.iota(sorted.shape[1]), self.constant(1));
        let last = self.apply(Subtract, &[&ends, &one]);
        // Only the last writer of each place has a range that is not empty.
        let is_last = self.apply(Equal, &[&own, &last]);
        let starts = self.apply(Select, &[&starts, &ends, &is_last]);
        let (sums, last) = (self.segment_sums(indices, values, [starts, ends]), self.end_to_end(indices, &last));
        let places = self.broadcast(&sorted.reshaped(&[rows.len, 1]), &rows.shape());
        [places, self.take_along(&sums, &last.reshaped(&[1, rows.len, 1]), 1)]
    }

    /// For `indices` that are the same in every row: the order that sorts them, where the segment of each place starts
    /// in that order and where the last ends, and the length of the longest.
    pub(super) fn segments(&mut self, scatter @ Scatter { place, .. }: &Scatter, indices: Value) -> [Value; 3] {
        let (SortedIndices { sorted, order, .. }, places) =
            (self.sorted_indices(scatter, indices, None), self.iota(place.limit + 1));
        let starts = self.count_before(&sorted, &places, false);
        let [firsts, ends] = [0, 1].map(|skip| self.slice(&starts, 0, skip..place.limit + skip));
        let lengths = self.apply(Subtract, &[&ends, &firsts]);
        let longest = self.reduce(Reduce { kind: Reduction::Max, rows: Rows::new(1, place.limit, 1) }, lengths.value);
        [order.value, starts.value, longest]
    }

    fn sorted_indices<'a>(&mut self, scatter: &'a Scatter, indices: Value, piece: Option<usize>) -> SortedIndices<'a> {
        let rows @ Rows { outer, len, inner } = Rows::along(&scatter.place.base.shape(), scatter.axis);
        let distinct = if scatter.has_one_row_of_indices() { 1 } else { outer };
        let indices = self.slice(&Shaped::new(indices, &rows.shape()), 0, 0..distinct);
        let mut indices = self.slice(&indices, 2, 0..1).reshaped(&[distinct, len]);
        if let Some(piece) = piece {
            let (padded, no_place) = (len.next_multiple_of(piece), self.constant(u32::MAX as usize).value);
            indices = Shaped::new(self.out.pad_rows(indices.value, len, padded, no_place), &[padded / piece, piece]);
        }
        let [sorted, order] = self.sorted(&indices, 1);
        SortedIndices { scatter, rows: Rows::new(outer / distinct, distinct * len, inner), sorted, order }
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

    /// The sums of the `values` between these `bounds` in each row of the sorted `indices`, laid end to end. No range
    /// has values for two places.
    fn segment_sums(&mut self, indices: &SortedIndices, values: Value, bounds: [Shaped; 2]) -> Shaped {
        let (rows @ Rows { outer, len, inner }, ty) = (indices.rows, self.out.ty(values));
        let range_sums = |selector: &mut Self, [starts, ends]: &[Shaped; 2], levels: &[Value]| {
            let (shape, inputs) = ([outer, starts.shape[0], inner], [&[starts.value, ends.value], levels].concat());
            let reads = [Read::Elements { times: outer * inner }; 2]
                .into_iter()
                .chain(levels.iter().map(|_| Read::Elements { times: 1 }));
            let choice = Choice {
                algorithm: Algorithm::RangeSums(rows),
                contract: Contract { reads: reads.collect(), ..Contract::default() },
            };
            let ty = Type { len: shape.iter().product(), ..ty };
            Shaped::new(selector.out.kernel(Op::Scatter(indices.scatter.clone()), choice, &inputs, ty), &shape)
        };
        // The indices that fill up a piece come last in it, so those of the values are the first `len` of them all.
        let [sorted, order] = [indices.sorted.clone(), self.end_to_end(indices, &indices.order)]
            .map(|x| self.slice(&x.reshaped(&[self.out.ty(x.value).len]), 0, 0..len));
        // Two kernels read the sorted values. Each gets a node of its own, or they would be stored.
        let gathered = self.take_along(&Shaped::new(values, &rows.shape()), &order.reshaped(&[1, len, 1]), 1).value;
        let mut levels = vec![self.out.repeated(gathered)];
        let (mut below, mut span) = (gathered, Runs::BLOCK);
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
            below = range_sums(self, &[start, end], &[below]).value;
            levels.push(below);
            span *= Runs::BLOCK;
        }
        let bounds = bounds.map(|bound| self.end_to_end(indices, &bound));
        range_sums(self, &bounds, &levels)
    }
}
