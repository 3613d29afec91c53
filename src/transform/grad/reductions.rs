//! The gradients of reductions and running totals.

use super::tape::{Entry, Pass, Slot};
use crate::graph::{Reduce, Reduction};
use crate::ops::elementwise::apply;
use crate::ops::operand::fixed;
use crate::{Array, KeepDims, associative_scan};

impl Pass<'_> {
    pub(super) fn reduce(&mut self, Reduce { kind, rows }: &Reduce, entry: &Entry, g: &Array) {
        let (input, whole, reduced) =
            (entry.inputs[0], [rows.outer, rows.len, rows.inner], [rows.outer, 1, rows.inner]);
        match kind {
            Reduction::Sum => self.add(input, || g.shaped(&reduced).broadcast_to(whole)),
            // Equal extremes share it.
            Reduction::Max | Reduction::Min => {
                let x = self.tape.value(input).shaped(&whole);
                let is_it = x.equal(entry.value.shaped(&reduced)) | x.isnan();
                self.add(input, || is_it.select(g.shaped(&reduced) / is_it.sum(KeepDims(1)), fixed(0)));
            }
            Reduction::LogSumExp => unreachable!("`logsumexp` is made of other reductions"),
            // Dividing the product by each factor would fail at a zero.
            Reduction::Product => self.through(&[input], g, |x| product_by_halves(x[0].shaped(&whole))),
        }
    }

    pub(super) fn prefix(&mut self, &Reduce { kind, rows }: &Reduce, input: Slot, g: &Array) {
        if kind == Reduction::Sum {
            return self.add(input, || g.shaped(&rows.shape()).flip(1).cumsum(1).flip(1));
        }
        // The closed forms divide by factors that may be zero, or subtract infinities.
        self.through(&[input], g, |x| {
            let combine =
                |earlier: Array, later: Array| apply("grad", kind.prim(), g.device(), &[earlier.into(), later.into()]);
            associative_scan(x[0].shaped(&rows.shape()).swap_axes(0, 1), combine).swap_axes(0, 1)
        });
    }
}

fn product_by_halves(mut x: Array) -> Array {
    while x.dim(1) > 1 {
        let half = x.dim(1).div_ceil(2);
        x = x.slice(1, ..half) * x.slice(1, half..).pad(1, 0, 2 * half - x.dim(1), fixed(1));
    }
    x
}
