//! Writing at positions of which some may be the same.
//!
//! Atomics would add in a different order on each run. Instead the positions are sorted, so that the values for one
//! place are a segment. Each place then sums its own segment, or every writer of one place works out the same final
//! value, and they all write that. Only a [histogram](super::histogram), whose sums are exact, needs no sort.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, And, Equal, LessEqual, Maximum, Multiply, Select, Subtract};
use crate::graph::{Combine, Op, Reduce, Reduction, Rows, Scatter, Type};
use crate::program::{Algorithm, Choice, Contract, Read, Runs, Value};

/// With more places than this for each value, a pass over them all costs more than writing in place.
const MAX_PLACES_PER_VALUE: usize = 2;

impl Selector<'_> {
    pub(super) fn scatter(
        &mut self,
        scatter @ &Scatter { ref place, axis, combine }: &Scatter,
        inputs: &[Value],
    ) -> Value {
        let (target, shape) = (inputs[0], place.base.shape());
        let adds_rows = combine == Combine::Add && scatter.has_one_row_of_indices();
        if adds_rows && shape[axis] > 1 && place.limit <= MAX_PLACES_PER_VALUE * shape[axis] {
            let sums = self.histogram(scatter, inputs[1], inputs[2]).unwrap_or_else(|| {
                let ([sorted, order], places) = (self.sorted_row(scatter, inputs[2]), self.iota(place.limit));
                let bounds = [false, true].map(|inclusive| self.count_before(&sorted, &places, inclusive));
                self.segment_sums(scatter, inputs[1], [&sorted, &order], &bounds)
            });
            let old = self.out.cast(target, self.out.ty(sums.value).dtype);
            let totals = self.out.elementwise(Add, &[old, sums.value]);
            return self.out.cast(totals, self.out.ty(target).dtype);
        }
        let [mut values, mut indices] = [inputs[1], inputs[2]].map(|value| Shaped::new(value, &shape));
        if shape[axis] > 1 {
            for other in (0..shape.len()).filter(|&other| other != axis && !place.varies[other]) {
                indices = self.slice(&indices, other, 0..1);
            }
            let order;
            [indices, order] = self.sorted(&indices, axis);
            let last = self.last_of_equals(&indices, axis);
            values = match combine {
                Combine::Last => {
                    let writer = self.take_along(&order, &last, axis);
                    self.take_along(&values, &writer, axis)
                }
                Combine::Add if adds_rows => {
                    let [sorted, order, last] = [&indices, &order, &last].map(|x| x.reshaped(&[shape[axis]]));
                    let [starts, ends] = [false, true].map(|inclusive| self.count_before(&sorted, &sorted, inclusive));
                    // Only the last writer of each place has a range that is not empty.
                    let own = self.iota(shape[axis]);
                    let is_last = self.apply(Equal, &[&own, &last]);
                    let starts = self.apply(Select, &[&starts, &ends, &is_last]);
                    let sums = self.segment_sums(scatter, inputs[1], [&sorted, &order], &[starts, ends]);
                    self.take_along(&sums, &last.reshaped(&[1, shape[axis], 1]), 1)
                }
                Combine::Add => {
                    let sorted = self.take_along(&values, &order, axis);
                    let sums = self.running_sums_of_equals(sorted, &indices, axis);
                    self.take_along(&sums, &last, axis)
                }
            };
        }
        let (indices, ty, mut values) = (self.broadcast(&indices, &shape).value, self.out.ty(target), values.value);
        if combine == Combine::Add {
            let added = self.out.ty(values);
            let old = self.out.push(Op::Gather(place.clone()), &[target, indices], Type { len: added.len, ..ty });
            let old = self.out.cast(old, added.dtype);
            let totals = self.out.elementwise(Add, &[old, values]);
            values = self.out.cast(totals, ty.dtype);
        }
        let target = self.out.in_memory(target);
        self.out.push(Op::Update(place.clone()), &[target, values, indices], ty)
    }

    /// For `indices` that are the same in every row: the order that sorts them, where the segment of each place starts
    /// in that order and where the last ends, and the length of the longest.
    pub(super) fn segments(&mut self, scatter @ Scatter { place, .. }: &Scatter, indices: Value) -> [Value; 3] {
        let ([sorted, order], places) = (self.sorted_row(scatter, indices), self.iota(place.limit + 1));
        let starts = self.count_before(&sorted, &places, false);
        let [firsts, ends] = [0, 1].map(|skip| self.slice(&starts, 0, skip..place.limit + skip));
        let lengths = self.apply(Subtract, &[&ends, &firsts]);
        let longest = self.reduce(Reduce { kind: Reduction::Max, rows: Rows::new(1, place.limit, 1) }, lengths.value);
        [order.value, starts.value, longest]
    }

    /// One row of `indices` in order, and where each came from.
    fn sorted_row(&mut self, Scatter { place, axis, .. }: &Scatter, indices: Value) -> [Shaped; 2] {
        let shape = place.base.shape();
        let others = (0..shape.len()).filter(|other| other != axis);
        let row = others.fold(Shaped::new(indices, &shape), |row, other| self.slice(&row, other, 0..1));
        self.sorted(&row.reshaped(&[shape[*axis]]), 0)
    }

    /// The sums of the `values` between these `bounds` in the sorted order, as `[outer, ranges, inner]`. No range has
    /// values for two places.
    fn segment_sums(
        &mut self,
        scatter: &Scatter,
        values: Value,
        [sorted, order]: [&Shaped; 2],
        bounds: &[Shaped; 2],
    ) -> Shaped {
        let rows @ Rows { outer, len, inner } = Rows::along(&scatter.place.base.shape(), scatter.axis);
        let ty = self.out.ty(values);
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
            Shaped::new(selector.out.kernel(Op::Scatter(scatter.clone()), choice, &inputs, ty), &shape)
        };
        // Two kernels read the sorted values. Each gets a node of its own, or they would be stored.
        let gathered = self.take_along(&Shaped::new(values, &rows.shape()), &order.reshaped(&[1, len, 1]), 1).value;
        let mut levels = vec![self.out.repeated(gathered)];
        let (mut below, mut span) = (gathered, Runs::BLOCK);
        while span <= len {
            let numbers = self.iota(len / span);
            let [block, values_spanned, last_offset] =
                [Runs::BLOCK, span, span - 1].map(|number| self.constant(number));
            let first = self.apply(Multiply, &[&numbers, &values_spanned]);
            let last = self.apply(Add, &[&first, &last_offset]);
            let [first_place, last_place] = [&first, &last].map(|position| self.take_along(sorted, position, 0));
            // A block that has values for two places is never read.
            let (is_read, start) =
                (self.apply(Equal, &[&first_place, &last_place]), self.apply(Multiply, &[&numbers, &block]));
            let full = self.apply(Add, &[&start, &block]);
            let end = self.apply(Select, &[&full, &start, &is_read]);
            below = range_sums(self, &[start, end], &[below]).value;
            levels.push(below);
            span *= Runs::BLOCK;
        }
        range_sums(self, bounds, &levels)
    }

    /// For each of the sorted `indices`, the position along `axis` of the last that is equal to it.
    fn last_of_equals(&mut self, indices: &Shaped, axis: usize) -> Shaped {
        let last_axis = indices.shape.len() - 1;
        let (rows, one) = (self.move_axis(indices, axis, last_axis), self.constant(1));
        let counts = self.count_before(&rows, &rows, true);
        let last = self.apply(Subtract, &[&counts, &one]);
        self.move_axis(&last, last_axis, axis)
    }

    /// After the pass with distance d, each value is the sum of up to 2d values of its position, ending with its own.
    fn running_sums_of_equals(&mut self, mut sums: Shaped, indices: &Shaped, axis: usize) -> Shaped {
        let (count, mut along) = (indices.shape[axis], vec![1; indices.shape.len()]);
        along[axis] = count;
        let positions = self.iota(count).reshaped(&along);
        for distance in (0..).map(|bit| 1usize << bit).take_while(|&distance| distance < count) {
            let distance = self.size(distance);
            let far_enough = self.apply(Maximum, &[&positions, &distance]);
            let earlier = self.apply(Subtract, &[&far_enough, &distance]);
            let (exists, their_indices) =
                (self.apply(LessEqual, &[&distance, &positions]), self.take_along(indices, &earlier, axis));
            let is_equal = self.apply(Equal, &[&their_indices, indices]);
            let (is_same, theirs) = (self.apply(And, &[&exists, &is_equal]), self.take_along(&sums, &earlier, axis));
            let both = self.apply(Add, &[&theirs, &sums]);
            sums = self.apply(Select, &[&both, &sums, &is_same]);
        }
        sums
    }
}
