//! The three operations of a [`Convolution`], as products of views. None stores its patches.

use super::windows::{Placement, Transposed, fold_taps, padded, patches};
use crate::graph::{Composite, Convolution, Factor, Op, Reduction, Window};
use crate::ops::composite::composite;
use crate::ops::elementwise::unless_zero;
use crate::ops::operand::{common_dtype, fixed};
use crate::{Array, DType, INFER, concatenate};

/// The tiled product loads this many terms at once, if they are evenly spaced.
const CHUNK: usize = 8;
/// A group with at most this many pairs of channels would leave a tile almost empty, so it is summed directly.
const MAX_DIRECT_PAIRS: usize = 16;

/// The result of `convolution`, with its five axes. The `operands` are floats, of any shape that has the right size.
#[track_caller]
pub(crate) fn convolve(convolution: Convolution, operands: [&Array; 2]) -> Array {
    let [a, b] = [0, 1].map(|number| operands[number].shaped(&convolution.shape(convolution.operands()[number])));
    let (shape, dtype) = (convolution.shape(convolution.result), common_dtype("conv", &[(&a).into(), (&b).into()]));
    if a.size() == 0 || b.size() == 0 || shape.contains(&0) {
        return a.device().zeros(shape, dtype);
    }
    composite(Composite::Convolution(convolution), &[a, b], |operands| {
        let cotangent = convolution.operands().iter().position(|&factor| Some(factor) == convolution.cotangent);
        let method = Method::new(convolution, dtype, cotangent);
        let definition = match convolution.result {
            Factor::Input => transposed,
            Factor::Weights => weights_gradient,
            Factor::Output => forward,
        };
        let result =
            definition(method, convolution.windows, &method.stored(&operands[0]), &method.stored(&operands[1]));
        vec![result.astype(dtype)]
    })
    .remove(0)
}

/// How the two operands are multiplied.
#[derive(Clone, Copy)]
struct Method {
    /// Whether terms are summed by elementwise work or a reduction, and not by a matrix product.
    is_direct: bool,
    dtype: DType,
    /// The number of the operand that is a cotangent.
    cotangent: Option<usize>,
}

impl Method {
    fn new(convolution: Convolution, dtype: DType, cotangent: Option<usize>) -> Self {
        Self { is_direct: convolution.inputs * convolution.outputs <= MAX_DIRECT_PAIRS, dtype, cotangent }
    }

    /// An operand, before it is viewed. A cast of the patches could be stored, if two kernels came to share it.
    fn stored(self, operand: &Array) -> Array {
        if self.is_direct { operand.astype(DType::F32) } else { operand.clone() }
    }

    /// `channels`, or the next multiple of a chunk if wide loads are worth the zeros. Matrix units make those cheap.
    fn padded_channels(self, channels: usize) -> usize {
        let (whole, most) = (channels.next_multiple_of(CHUNK), if self.dtype == DType::F32 { 3 } else { 6 });
        if !self.is_direct && 2 * whole <= most * channels { whole } else { channels }
    }

    /// The elementwise product. A second operand that is the constant 1, as in average pooling, costs nothing.
    fn terms(self, operands: [Array; 2]) -> Array {
        let [a, b] = &operands;
        match self.cotangent {
            None => b * a,
            Some(0) => unless_zero(&(b * a), a),
            Some(_) => unless_zero(&(b * a), b),
        }
    }

    /// `[groups, m, k]` times the transpose of `[groups, n, k]`. Only a left operand can have its zeros skipped.
    fn product(self, a: &Array, b: &Array) -> Array {
        match self.cotangent {
            Some(1) => b.product("conv", &a.into(), None, true).t(),
            cotangent => a.product("conv", &b.into(), None, cotangent.is_some()),
        }
    }

    /// Multiplies `[batch, rows, columns, taps down, taps across, groups, inputs]` by the weights
    /// `[groups, outputs, taps down, taps across, inputs]`, giving `[batch, rows, columns, groups, outputs]`.
    fn correlate(self, patches: &Array, weights: &Array) -> Array {
        let (&[batch, rows, columns, ..], &[groups, outputs, ..]) = (patches.shape(), weights.shape()) else {
            unreachable!("both have more axes")
        };
        let shape = [batch, rows, columns, groups, outputs];
        if weights.size() == 0 {
            return patches.device().zeros(shape, patches.dtype());
        }
        if self.is_direct {
            // Neighbouring threads have neighbouring channels, so their weights should be neighbours too.
            let operands = [patches.swap_axes(5, 6).expand_dims(-1), in_order(&weights.permuted(&[2, 3, 4, 0, 1]))];
            let operations = 2 + usize::from(self.cotangent.is_some());
            return fold_taps(operands, 3, Reduction::Sum, operations, |operands| self.terms(operands));
        }
        let terms = weights.size() / (groups * outputs);
        let left = patches.move_axis(5, 0).shaped(&[groups, batch * rows * columns, terms]);
        self.product(&left, &weights.shaped(&[groups, outputs, terms])).swap_axes(0, 1).shaped(&shape)
    }
}

/// A view of weights, copied so that its elements lie in its own order. Every workgroup reads them, so that pays.
fn in_order(weights: &Array) -> Array {
    weights.device().node(Op::Copy, &[weights], weights.dtype(), weights.shape())
}

/// `x`, whose last axis has been filled up to `channels` with zeros.
fn with_channels(x: &Array, channels: usize) -> Array {
    x.pad(-1, 0, channels - x.dim(-1), fixed(0))
}

/// `[batch, height, width, groups, channels]`, with zeros around its two spatial axes and after its channels.
fn zero_padded(x: &Array, [height, width]: [Placement; 2], channels: usize) -> Array {
    let [batch, groups, channels] = [x.dim(0), x.dim(3), channels].map(Placement::leading);
    padded(x, &[batch, height, width, groups, channels], 0.0)
}

fn forward(method: Method, windows: [Window; 2], input: &Array, weights: &Array) -> Array {
    let channels = method.padded_channels(input.dim(-1));
    let input = zero_padded(input, windows.map(Placement::under), channels);
    method.correlate(&patches(&input, windows), &with_channels(weights, channels))
}

/// A correlation for each phase of the stride, with the results interleaved. So no term is wasted on inserted zeros.
fn transposed(method: Method, windows: [Window; 2], output: &Array, weights: &Array) -> Array {
    let (axes @ [down, across], channels) = (windows.map(Transposed::of), method.padded_channels(output.dim(-1)));
    let patches = patches(&zero_padded(output, axes.map(|axis| axis.placement), channels), axes.map(|it| it.window));
    let (&[batch, rows, columns, ..], &[groups, .., inputs]) = (patches.shape(), weights.shape()) else {
        unreachable!("both have more axes")
    };
    // It takes the weights as `[groups, results, taps down, taps across, outputs]`.
    let correlate = |weights: Array| {
        let own = patches.slice(3, patches.dim(3) - weights.dim(2)..).slice(4, patches.dim(4) - weights.dim(3)..);
        let weights = with_channels(&weights.flip(2).flip(3), channels);
        let weights = if method.is_direct { weights } else { in_order(&weights) };
        method.correlate(&own, &weights).astype(method.dtype)
    };

    let phases = down.phases * across.phases;
    let by_phase = if windows[0].taps.is_multiple_of(down.phases) && windows[1].taps.is_multiple_of(across.phases) {
        // The phases have equally many taps, so they are the columns of one product.
        let (outputs, taps) = (weights.dim(1), axes.map(|axis| axis.window.taps));
        let split = weights.shaped(&[groups, outputs, taps[0], down.phases, taps[1], across.phases, inputs]);
        let all = split.permuted(&[0, 3, 5, 6, 2, 4, 1]).shaped(&[groups, phases * inputs, taps[0], taps[1], outputs]);
        correlate(all).shaped(&[batch, rows, columns, groups, phases, inputs]).swap_axes(3, 4)
    } else {
        let of_phase = |x: &Array, axis: isize, phase: usize, phases: usize| {
            x.slice_step(axis, phase.min(x.dim(axis)).., phases as isize)
        };
        let results = (0..phases).map(|phase| {
            let own = of_phase(weights, 2, phase / across.phases, down.phases);
            correlate(of_phase(&own, 3, phase % across.phases, across.phases).swap_axes(1, 4))
        });
        concatenate(&Vec::from_iter(results), 3)
    };
    by_phase
        .shaped(&[batch, rows, columns, down.phases, across.phases, groups * inputs])
        .swap_axes(2, 3)
        .shaped(&[batch, rows * down.phases, columns * across.phases, groups, inputs])
        .slice(1, down.skipped..down.skipped + windows[0].input)
        .slice(2, across.skipped..across.skipped + windows[1].input)
}

/// A sum over the batch and all positions, which may be taken in any order of those three axes.
fn weights_gradient(method: Method, windows: [Window; 2], output: &Array, input: &Array) -> Array {
    let (&[batch, rows, columns, groups, outputs], inputs) = (output.shape(), input.dim(-1)) else {
        unreachable!("it has five axes")
    };
    let patches = patches(&zero_padded(input, windows.map(Placement::under), inputs), windows);
    let sizes = [batch, rows, columns];
    if method.is_direct {
        // One axis is summed first, so that the inner loop has no division. The longest leaves the fewest sums.
        let longest = (0..3).max_by_key(|&axis| sizes[axis]).expect("there are three") as isize;
        let operands = [output.shaped(&[batch, rows, columns, 1, 1, groups, outputs, 1]), patches.expand_dims(6)];
        let shape = [batch, rows, columns, windows[0].taps, windows[1].taps, groups, outputs, inputs];
        let terms = method.terms(operands.map(|operand| operand.broadcast_to(shape).move_axis(longest, 2)));
        return terms.sum(2).sum([0, 1]).permuted(&[2, 3, 0, 1, 4]);
    }
    // If the innermost is whole chunks, the tiled product locates each chunk once, and not each of its terms.
    let innermost = (0..3).rfind(|&axis| sizes[axis].is_multiple_of(CHUNK)).unwrap_or(2) as isize;
    let terms = batch * rows * columns;
    let left = output.move_axis(innermost, 2).permuted(&[3, 4, 0, 1, 2]).shaped(&[groups, outputs, terms]);
    let right = patches.move_axis(innermost, 2).permuted(&[5, 3, 4, 6, 0, 1, 2]).reshape([groups, INFER, terms]);
    method.product(&left, &right).shaped(&[groups, outputs, windows[0].taps, windows[1].taps, inputs])
}
