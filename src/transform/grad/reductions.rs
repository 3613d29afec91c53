//! The gradients of reductions and running totals.

use super::elementwise::{times_slope, unless_zero, wide};
use super::tape::{Entry, Pass};
use crate::graph::{DType, Factors, Prefix, Reduce, Reduction, Running};
use crate::ops::cumulative::along_rows;
use crate::ops::operand::fixed;
use crate::{Array, KeepDims};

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
            // Dividing the product by each factor would fail at a zero, so the others are multiplied.
            Reduction::Product => self.add(input, || {
                let (x, g) = (wide(self.tape.value(input)).shaped(&whole), g.shaped(&reduced));
                let [before, after] = [false, true].map(|reverse| {
                    let prefix = Prefix { kind: Running::Totals(Reduction::Product), rows: *rows, reverse };
                    along_rows(prefix, &[&previous(prefix, &x, 1.0)])
                });
                unless_zero(&g * before * after, &g)
            }),
        }
    }

    /// Each result `y[t]` goes into the next, so its whole cotangent is its own plus the next one's times a slope. That
    /// is a recurrence in the other direction.
    pub(super) fn prefix(&mut self, prefix @ Prefix { kind, rows, reverse }: Prefix, entry: &Entry, g: &Array) {
        let [x, y, g] = [self.tape.value(entry.inputs[0]), &entry.value, g].map(|array| array.shaped(&rows.shape()));
        let backwards = Prefix { reverse: !reverse, ..prefix };
        let next = |array: &Array| previous(backwards, array, 0.0);
        let carried_back = |form: Factors, slopes: &Array| {
            along_rows(Prefix { kind: Running::Recurrence(form), ..backwards }, &[&g, slopes])
        };
        match kind {
            Running::Totals(Reduction::Sum) => self.add(entry.inputs[0], || along_rows(backwards, &[&g])),
            Running::Totals(Reduction::LogSumExp) => self.add(entry.inputs[0], || {
                let whole = carried_back(Factors::Logarithms, &log_share(&y, &next(&y)));
                unless_zero(&whole * log_share(&x, &y).exp(), &whole)
            }),
            Running::Totals(reduction) => self.add(entry.inputs[0], || {
                let (prim, start) = (reduction.prim(), f32::from_bits(reduction.identity(DType::F32)));
                let slopes =
                    times_slope(prim, 0, &[y.clone(), next(&x)], &next(&y), &g.device().ones(g.shape(), DType::F32));
                let whole = carried_back(Factors::Plain, &slopes);
                times_slope(prim, 1, &[previous(prefix, &y, start), x], &y, &whole)
            }),
            Running::Recurrence(form) => {
                let factors = self.tape.value(entry.inputs[1]).shaped(&rows.shape());
                let (whole, before) = (carried_back(form, &next(&factors)), previous(prefix, &y, 0.0));
                self.add(entry.inputs[1], || {
                    let slope = match form {
                        Factors::Plain => before,
                        Factors::Logarithms => unless_zero(&before * factors.exp(), &before),
                    };
                    unless_zero(&whole * slope, &whole)
                });
                self.add(entry.inputs[0], || whole);
            }
        }
    }
}

/// For each element of `x`, the one that `prefix` takes before it, or `start`.
fn previous(Prefix { rows, reverse, .. }: Prefix, x: &Array, start: f32) -> Array {
    match reverse {
        false => x.slice(1, ..rows.len - 1).pad(1, 1, 0, fixed(start)),
        true => x.slice(1, 1..).pad(1, 0, 1, fixed(start)),
    }
}

/// The logarithm of a part's share in a total, given the logarithms of both. An infinite part is all of its total.
fn log_share(part: &Array, total: &Array) -> Array {
    (part.equal(total) & !part.isfinite()).select(fixed(0), part - total)
}
