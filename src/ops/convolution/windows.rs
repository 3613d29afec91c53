//! Sliding windows as views of a padded array, and short folds over their taps.
//!
//! These views overlap, which the gradient of a view does not allow for. Use them only under a rule of their own.

use crate::graph::{Indexed, Layout, Op, Reduction, Window};
use crate::ops::operand::{common_shape, fixed};
use crate::{Array, DType};

/// The most operations that an unrolled fold may take, so that it stays one kernel.
const MAX_UNROLLED: usize = 100;

/// Where an axis goes in a padded one of `len`: element `i` is at `start + i * step`, or is dropped if that is outside.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub start: isize,
    pub step: usize,
    pub len: usize,
}

impl Placement {
    /// At the start of an axis of `len`.
    pub(super) fn leading(len: usize) -> Self {
        Self { start: 0, step: 1, len }
    }

    /// An input with all the padding that `window` reads. What it does not reach is kept, which saves a copy.
    pub(super) fn under(window: Window) -> Self {
        Self { start: window.before as isize, step: 1, len: window.extent().max(window.before + window.input) }
    }
}

/// `x` with each axis moved as `placements` says, and `fill` in the gaps. Those after the last placement stay.
pub(super) fn padded(x: &Array, placements: &[Placement], fill: f64) -> Array {
    let shape = Vec::from_iter(placements.iter().map(|axis| axis.len).chain(x.shape()[placements.len()..].to_vec()));
    let (device, mut kept, mut place) = (x.device(), x.clone(), Layout::contiguous(&shape));
    for (axis, &Placement { start, step, len }) in placements.iter().enumerate() {
        let count_below = |limit: isize| ((limit - start).max(0) as usize).div_ceil(step).min(x.shape()[axis]);
        let (range, stride) = (count_below(0)..count_below(len as isize), place.axes[axis].1);
        place.offset += (start + (range.start * step) as isize).max(0) as usize * stride as usize;
        place.axes[axis] = (range.len(), stride * step as isize);
        kept = kept.slice(axis as isize, range);
    }
    let background = device.full(&shape, fixed(fill), x.dtype());
    if kept.size() == 0 {
        return background;
    }
    if placements.iter().all(|placement| placement.step == 1) {
        return placements.iter().enumerate().fold(kept, |x, (axis, &Placement { start, len, .. })| {
            let before = start.max(0) as usize;
            x.pad(axis as isize, before, len - before - x.shape()[axis], fixed(fill))
        });
    }
    let index = device.zeros(kept.shape(), DType::U32);
    let place = Indexed::shifted(place, 1, 1);
    device.node(Op::Update(place), &[&background, &kept, &index], x.dtype(), &shape)
}

/// A view of `[batch, height, width, ...]` as `[batch, rows, columns, taps down, taps across, ...]`. The array holds
/// its own padding, so `before` and `input` are not used.
pub(super) fn patches(x: &Array, windows: [Window; 2]) -> Array {
    let mut layout = x.layout();
    let strides = [layout.axes[1].1, layout.axes[2].1];
    let positions = [0, 1].map(|axis| (windows[axis].output, strides[axis] * windows[axis].stride as isize));
    let taps = [0, 1].map(|axis| (windows[axis].taps, strides[axis] * windows[axis].dilation as isize));
    layout.axes.splice(1..3, [positions, taps].concat());
    x.view(layout)
}

/// Combines the `term` of each tap. The `operands` broadcast to one shape, whose `rank` axes from the fourth on are the
/// taps. A tap costs about `operations`.
///
/// As many of the inner axes as fit are unrolled into elementwise work, in which each tap is at a fixed distance from
/// the first, and so needs no division to find it. The outer ones are a reduction.
pub(super) fn fold_taps<const N: usize>(
    operands: [Array; N],
    rank: usize,
    kind: Reduction,
    operations: usize,
    term: impl Fn([Array; N]) -> Array,
) -> Array {
    let shape = common_shape("convolution", &operands.each_ref().map(Array::shape));
    let operands = operands.map(|operand| operand.broadcast_to(&shape));
    let taps_from = |axis: usize| shape[axis..3 + rank].iter().product::<usize>();
    let first = (3..3 + rank).find(|&axis| taps_from(axis) * operations <= MAX_UNROLLED).unwrap_or(3 + rank);

    let places = Layout::contiguous(&shape[first..3 + rank]).axes;
    let at_tap = |operand: &Array, tap: isize| {
        places.iter().fold(operand.clone(), |x, &(size, place)| x.at(first as isize, tap / place % size as isize))
    };
    let combine = |a: Array, b: Array| a.device().node(Op::Elementwise(kind.prim()), &[&a, &b], a.dtype(), a.shape());
    let terms = (0..taps_from(first) as isize).map(|tap| term(operands.each_ref().map(|operand| at_tap(operand, tap))));
    let unrolled = terms.reduce(combine).expect("a window has a tap");

    let outer = Vec::from_iter(3..first as isize);
    match kind {
        _ if outer.is_empty() => unrolled,
        Reduction::Sum => unrolled.sum(&outer[..]),
        Reduction::Product => unrolled.prod(&outer[..]),
        Reduction::Max => unrolled.max(&outer[..]),
        Reduction::Min => unrolled.min(&outer[..]),
        Reduction::LogSumExp => unrolled.logsumexp(&outer[..]),
    }
}

/// The way back along one axis, from the windows to the positions that they cover.
///
/// With a stride, a position meets only the taps of its own *phase*, which is its remainder by the stride. Each phase
/// is then a correlation with a stride of 1, and `phases` consecutive positions share a window of it.
#[derive(Clone, Copy)]
pub(super) struct Transposed {
    pub phases: usize,
    /// How to pad the array that has an element for each of the original windows.
    pub placement: Placement,
    /// The windows of that padded array, with as many taps as the first phase has. Their order is reversed.
    pub window: Window,
    /// The positions in the first of these windows that are only padding.
    pub skipped: usize,
}

impl Transposed {
    pub(super) fn of(Window { input, taps, stride, dilation, before, .. }: Window) -> Self {
        // Dilated taps do not take turns among the phases, so zeros go between the elements instead.
        let (phases, step) = if dilation == 1 { (stride, 1) } else { (1, stride) };
        let (first, taps) = (before / phases, taps.div_ceil(phases));
        let window = Window { output: (before + input).div_ceil(phases) - first, taps, dilation, ..Window::SINGLE };
        let start = ((taps - 1) * dilation) as isize - first as isize;
        Self { phases, placement: Placement { start, step, len: window.extent() }, window, skipped: before % phases }
    }
}
