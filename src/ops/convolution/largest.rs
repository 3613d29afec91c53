//! Max pooling, and the moves between an input and its windows that make up its derivatives.

use super::windows::{Placement, Transposed, fold_taps, padded, patches};
use crate::graph::{Composite, Pooling, Reduction, Window};
use crate::ops::composite::composite;
use crate::ops::operand::fixed;
use crate::{Array, DType};

/// A position that no element has.
const NOWHERE: u32 = u32::MAX;

/// The largest element of each window of `x`, which has any shape of the right size.
#[track_caller]
pub(crate) fn max_pool(pooling: Pooling, x: &Array) -> Array {
    if x.size() == 0 {
        return x.shaped(&pooling.output_shape());
    }
    composite(Composite::MaxPool(pooling), &[x.shaped(&pooling.input_shape())], |inputs| {
        let patches = patches(&with_lowest_around(&inputs[0], pooling.windows), pooling.windows);
        vec![fold_taps([patches], 2, Reduction::Max, 1, |[tap]| tap)]
    })
    .remove(0)
}

/// `[batch, height, width, channels]` with `fill` around its spatial axes.
fn surrounded(x: &Array, [height, width]: [Placement; 2], fill: f64) -> Array {
    padded(x, &[Placement::leading(x.dim(0)), height, width], fill)
}

fn with_lowest_around(x: &Array, windows: [Window; 2]) -> Array {
    let lowest = match x.dtype() {
        dtype if dtype.is_float() => f64::NEG_INFINITY,
        DType::I32 => i32::MIN.into(),
        _ => 0.0,
    };
    surrounded(x, windows.map(Placement::under), lowest)
}

/// The number of each position of a padded input, as `[1, height, width, 1]`.
fn positions(beside: &Array, windows: [Window; 2]) -> Array {
    let [height, width] = windows.map(|window| Placement::under(window).len);
    beside.device().iota(height * width).shaped(&[1, height, width, 1])
}

/// For each window, the first of the [`positions`] that holds its largest element.
pub(crate) struct Winners {
    pooling: Pooling,
    positions: Array,
}

impl Winners {
    /// Those of `x`, whose pooled result is `largest`.
    pub(crate) fn new(pooling @ Pooling { windows, .. }: Pooling, x: &Array, largest: &Array) -> Self {
        let x = with_lowest_around(&x.stop_gradient().shaped(&pooling.input_shape()), windows);
        let largest = largest.stop_gradient().shaped(&pooling.output_shape()).expand_dims(3).expand_dims(3);
        let operands = [patches(&x, windows), largest, patches(&positions(&x, windows), windows)];
        let positions = fold_taps(operands, 2, Reduction::Min, 5, |[tap, largest, position]| {
            (tap.equal(largest) | tap.isnan()).select(position, fixed(NOWHERE))
        });
        Self { pooling, positions }
    }

    /// For each window, the element of `x` at its winner.
    pub(crate) fn gather(&self, x: &Array) -> Array {
        let flat = |x: &Array| x.shaped(&[x.dim(0), x.dim(1) * x.dim(2), x.dim(3)]);
        let x = surrounded(&x.shaped(&self.pooling.input_shape()), self.pooling.windows.map(Placement::under), 0.0);
        flat(&x).take_along_trusted(&flat(&self.positions), 1).flatten()
    }

    /// The transpose of [`Self::gather`]: each position sums the `values` of those windows over it that it has won.
    pub(crate) fn spread(&self, values: &Array) -> Array {
        let (windows, axes) = (self.pooling.windows, self.pooling.windows.map(Transposed::of));
        let covering = |x: &Array, fill: f64| {
            let x = surrounded(&x.shaped(&self.pooling.output_shape()), axes.map(|axis| axis.placement), fill);
            let shared = patches(&x, axes.map(|axis| axis.window));
            (1..).zip(axes).zip(windows).fold(shared, |x, ((number, axis), window)| {
                x.repeat(axis.phases, number).slice(number, axis.skipped..axis.skipped + window.input)
            })
        };
        let own = (1..).zip(windows).fold(positions(values, windows), |positions, (number, window)| {
            positions.slice(number, window.before..window.before + window.input)
        });
        let operands =
            [covering(values, 0.0), covering(&self.positions, NOWHERE.into()), own.expand_dims(3).expand_dims(3)];
        fold_taps(operands, 2, Reduction::Sum, 3, |[value, winner, own]| winner.equal(own).select(value, fixed(0)))
            .flatten()
    }
}
