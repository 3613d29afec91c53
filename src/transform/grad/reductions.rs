//! The gradients of reductions and running totals.

use super::elementwise::{log_odds, times_slope};
use super::tape::{Entry, Pass};
use crate::graph::{DType, Factors, Prefix, Reduce, Reduction, Running};
use crate::ops::cumulative::along_rows;
use crate::ops::elementwise::unless_zero;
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
            // Dividing the product by each factor would fail at a zero, and running products of sorted factors would
            // overflow where the whole product does not.
            Reduction::Product => self.through(&[input], g, |x| product_by_halves(x[0].shaped(&whole))),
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
                // Both slopes of a step come from one difference, so they add up to 1 however the totals were rounded.
                let whole = carried_back(Factors::Logarithms, &log_odds(&y, &next(&x)).log_sigmoid());
                unless_zero(&(&whole * log_odds(&x, &previous(prefix, &y, f32::NEG_INFINITY)).sigmoid()), &whole)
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
                        Factors::Plain => before.clone(),
                        Factors::Logarithms => &before * factors.exp(),
                    };
                    unless_zero(&unless_zero(&(&whole * slope), &before), &whole)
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

fn product_by_halves(mut x: Array) -> Array {
    while x.dim(1) > 1 {
        let half = x.dim(1).div_ceil(2);
        x = x.slice(1, ..half) * x.slice(1, half..).pad(1, 0, 2 * half - x.dim(1), fixed(1));
    }
    x
}
