//! Writing at positions of which some may be the same.
//!
//! Atomics would add in a different order on each run. Instead the positions are sorted, every writer of one position
//! works out the same final value, and they all write that.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, And, Equal, LessEqual, Maximum, Select, Subtract};
use crate::graph::{Combine, Op, Reduce, Reduction, Rows, Scatter, Type};
use crate::program::Value;

impl Selector<'_> {
    pub(super) fn scatter(&mut self, &Scatter { ref place, axis, combine }: &Scatter, inputs: &[Value]) -> Value {
        let (target, shape) = (inputs[0], place.base.shape());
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

    /// For `indices` that are the same in every row: the order that sorts them, where the segment of each place starts in
    /// that order and where the last ends, and the length of the longest.
    pub(super) fn segments(&mut self, Scatter { place, axis, .. }: &Scatter, indices: Value) -> [Value; 3] {
        let (shape, places) = (place.base.shape(), self.iota(place.limit + 1));
        let others = (0..shape.len()).filter(|other| other != axis);
        let row = others.fold(Shaped::new(indices, &shape), |row, other| self.slice(&row, other, 0..1));
        let [sorted, order] = self.sorted(&row.reshaped(&[shape[*axis]]), 0);
        let starts = self.count_before(&sorted, &places, false);
        let [firsts, ends] = [0, 1].map(|skip| self.slice(&starts, 0, skip..place.limit + skip));
        let lengths = self.apply(Subtract, &[&ends, &firsts]);
        let longest = self.reduce(Reduce { kind: Reduction::Max, rows: Rows::new(1, place.limit, 1) }, lengths.value);
        [order.value, starts.value, longest]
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
