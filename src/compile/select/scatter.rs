//! Writing at positions of which some may be the same.
//!
//! Atomics would add in a different order on each run. Instead the positions are sorted, so that the values for one
//! place are a [segment](super::segments). Each place then sums its own segment, or every writer of one place works out
//! the same final value, and they all write that. Only a [histogram](super::histogram), whose sums are exact, needs no
//! sort.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Add, Subtract};
use crate::graph::{Combine, Op, Scatter, Type};
use crate::program::Value;

/// With more places than this for each value, a pass over them all costs more than writing in place.
const MAX_PLACES_PER_VALUE: usize = 2;

impl Selector<'_> {
    pub(super) fn scatter(
        &mut self,
        scatter @ &Scatter { ref place, axis, combine }: &Scatter,
        inputs: &[Value],
    ) -> Value {
        let (&[target, values, indices], len) = (inputs, place.base.axes[axis].0) else { unreachable!("it has three") };
        let (ty, added) = (self.out.ty(target), self.out.ty(values));
        let add_to = |selector: &mut Self, old: Value, sums: Value| {
            let old = selector.out.cast(old, added.dtype);
            let totals = selector.out.elementwise(Add, &[old, sums]);
            selector.out.cast(totals, ty.dtype)
        };
        if combine == Combine::Add && len > 1 && place.limit <= MAX_PLACES_PER_VALUE * len {
            let sums = self.histogram(scatter, values, indices).map(|sums| sums.value);
            let sums = sums.unwrap_or_else(|| self.sums_of_places(scatter, values, indices));
            return add_to(self, target, sums);
        }
        let [indices, mut values] = match combine {
            _ if len == 1 => [indices, values],
            Combine::Last => self.last_writers(scatter, values, indices).map(|x| x.value),
            Combine::Add => self.sums_of_writers(scatter, values, indices).map(|x| x.value),
        };
        if combine == Combine::Add {
            let old = self.out.push(Op::Gather(place.clone()), &[target, indices], Type { len: added.len, ..ty });
            values = add_to(self, old, values);
        }
        let target = self.out.in_memory(target);
        self.out.push(Op::Update(place.clone()), &[target, values, indices], ty)
    }

    /// The sorted `indices`, and for each of them the last of the `values` for its place.
    fn last_writers(
        &mut self,
        &Scatter { ref place, axis, .. }: &Scatter,
        values: Value,
        indices: Value,
    ) -> [Shaped; 2] {
        let shape = place.base.shape();
        let shared = (0..shape.len()).filter(|&other| other != axis && !place.varies[other]);
        let indices = shared.fold(Shaped::new(indices, &shape), |indices, other| self.slice(&indices, other, 0..1));
        let [sorted, order] = self.sorted(&indices, axis);

        let (rows, one) = (self.move_axis(&sorted, axis, shape.len() - 1), self.constant(1));
        let counts = self.count_before(&rows, &rows, true);
        let last = self.apply(Subtract, &[&counts, &one]);
        let last = self.move_axis(&last, shape.len() - 1, axis);
        let writer = self.take_along(&order, &last, axis);
        [self.broadcast(&sorted, &shape), self.take_along(&Shaped::new(values, &shape), &writer, axis)]
    }
}
