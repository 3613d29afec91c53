//! The gradients of operations that only move elements.

use super::tape::{Pass, Slot};
use crate::graph::{Combine, Indexed, Layout, Op, Rows, Scatter};
use crate::ops::operand::fixed;
use crate::{Array, DType, INFER, KeepDims};
use std::cmp::Reverse;

impl Pass<'_> {
    /// Sums what the view repeated, undoes its flips and its order of axes, and puts zeros where it skipped.
    pub(super) fn view(&mut self, layout: &Layout, input: Slot, g: &Array) {
        let Layout { mut offset, mut axes, .. } = layout.clone();
        let mut g = g.shaped(&layout.shape()).sum(KeepDims(&numbers(&axes, |axis| axis.1 == 0)[..]));
        for (number, (size, stride)) in (0..).zip(&mut axes) {
            *size = g.dim(number);
            if *stride < 0 {
                *stride = -*stride;
                offset -= (*size - 1) * *stride as usize;
                g = g.flip(number);
            }
        }
        let mut order = Vec::from_iter(0..axes.len());
        order.sort_by_key(|&axis| Reverse(axes[axis].1));
        let axes = Vec::from_iter(order.iter().map(|&axis| axes[axis]).filter(|axis| axis.0 > 1));
        let len = self.tape.value(input).size();
        self.add(input, || spread(&g.permuted(&order), 1, &axes, offset, len));
    }

    pub(super) fn concat(&mut self, widths: &[usize], pieces: &[Slot], g: &Array) {
        let (rows, mut start) = (g.reshape([INFER, widths.iter().sum()]), 0);
        for (&piece, width) in pieces.iter().zip(widths) {
            self.add(piece, || rows.slice(1, start..start + width));
            start += width;
        }
    }

    pub(super) fn gather(&mut self, place: &Indexed, inputs: &[Slot], g: &Array) {
        let (source, index) = (inputs[0], self.tape.value(inputs[1]));
        match one_of_each_row(place, self.tape.value(source).size()).filter(|_| !self.has_cotangent(source)) {
            // Unlike a write into zeros, this fuses with what follows, as in the gradient of a cross-entropy.
            Some(Rows { outer, len, inner }) => self.add(source, || {
                let [index, g] = [index, g].map(|array| array.shaped(&[outer, 1, inner]));
                g.device().iota(len).shaped(&[len, 1]).equal(index).select(g, fixed(0))
            }),
            None => self.update(source, |sum| add_at(&sum, place, index, g)),
        }
    }

    /// Goes back through `op`, which is an update or a scatter that writes at `place`.
    pub(super) fn write(&mut self, op: &Op, place: &Indexed, inputs: &[Slot], g: &Array) {
        let (device, index) = (g.device(), self.tape.value(inputs[2]));
        if matches!(op, Op::Scatter(Scatter { combine: Combine::Add, .. })) {
            self.add(inputs[1], || gather(g, place, index));
            return self.add(inputs[0], || g.clone());
        }
        self.add(inputs[1], || {
            let gathered = gather(g, place, index);
            if !place.can_collide() {
                return gathered;
            }
            // The same operation on the writers' numbers shows whose value stayed in each place.
            let (writers, unclaimed) = (device.iota(index.size()), device.node(Op::Empty, &[], DType::U32, g.shape()));
            let claims = device.node(op.clone(), &[&unclaimed, &writers, index], DType::U32, g.shape());
            gather(&claims, place, index).equal(writers).select(gathered, fixed(0))
        });
        self.add(inputs[0], || updated(g, place, index, &device.zeros(index.shape(), DType::F32)));
    }
}

/// The rows of a source of `len` elements, if a gather takes one element of each, in order.
fn one_of_each_row(&Indexed { ref base, stride, limit, .. }: &Indexed, len: usize) -> Option<Rows> {
    let rows = Rows::new(len.checked_div(limit * stride)?, limit, stride);
    let firsts = Layout::strided(&[(rows.outer, limit * stride), (stride, 1)]);
    (base.len() * limit == len && base.collapsed() == firsts.collapsed()).then_some(rows)
}

fn numbers<T>(axes: &[T], chosen: impl Fn(&T) -> bool) -> Vec<isize> {
    (0..).zip(axes).filter(|(_, axis)| chosen(axis)).map(|(number, _)| number).collect()
}

/// `[rows, len]`, with the elements of each row of `x` placed from `offset` on by `axes`, whose strides fall.
///
/// Each axis is padded by itself, so an element stays in its row, as a loop kernel needs.
fn spread(x: &Array, rows: usize, axes: &[(usize, isize)], offset: usize, len: usize) -> Array {
    let (before, placed) = match *axes {
        [] => (offset, x.shaped(&[rows, 1])),
        [(size, stride), ..] => {
            let stride = stride as usize;
            let inner = spread(x, rows * size, &axes[1..], offset % stride, stride);
            (offset / stride * stride, inner.shaped(&[rows, size * stride]))
        }
    };
    let kept = placed.dim(1).min(len - before);
    placed.slice(1, ..kept).pad(1, before, len - before - kept, fixed(0))
}

fn gather(source: &Array, place: &Indexed, index: &Array) -> Array {
    source.device().node(Op::Gather(place.clone()), &[source, index], source.dtype(), index.shape())
}

fn updated(target: &Array, place: &Indexed, index: &Array, values: &Array) -> Array {
    target.device().node(Op::Update(place.clone()), &[target, values, index], target.dtype(), target.shape())
}

/// `sum`, with each of `values` added where a gather would read it.
fn add_at(sum: &Array, place: &Indexed, index: &Array, values: &Array) -> Array {
    let (shape, mut place) = (place.base.shape(), place.clone());
    let axes = Vec::from_iter(place.base.axes.iter().zip(&place.varies).map(|(axis, &varies)| (axis.1, varies)));
    let values = values.shaped(&shape).sum(KeepDims(&numbers(&axes, |axis| *axis == (0, false))[..]));
    let index = numbers(&axes, |axis| !axis.1).iter().fold(index.shaped(&shape), |index, &axis| index.slice(axis, ..1));
    place.base.axes.iter_mut().zip(values.shape()).for_each(|(axis, &size)| axis.0 = size);
    if !place.can_collide() {
        let index = index.broadcast_to(values.shape());
        return updated(sum, &place, &index, &(gather(sum, &place, &index) + values));
    }

    // Only the axes along which the index varies, and those between them, need sorting. Each of the leading rows has
    // places of its own, so it is sorted by itself.
    let axes = values.shape().iter().zip(axes).map(|(&size, (stride, varies))| (size, stride as usize, varies));
    let axes = Vec::from_iter(axes.filter(|axis| axis.0 > 1));
    let (mut middle, mut span, mut inner) = (&axes[..], sum.size(), 1);
    while let &[ref rest @ .., (size, stride, false)] = middle
        && stride == inner
        && size * stride <= place.stride
    {
        (middle, inner) = (rest, size * stride);
    }
    let outer_and_middle = middle;
    while let &[(size, stride, _), ref rest @ ..] = middle
        && size * stride == span
        && stride >= place.limit * place.stride
    {
        (middle, span) = (rest, stride);
    }
    let base = Layout::strided(&Vec::from_iter(middle.iter().map(|&(size, stride, _)| (size, stride / inner))));
    let own_sizes = outer_and_middle.iter().map(|&(size, _, varies)| if varies { size } else { 1 });
    let (outer, count, index) = (sum.size() / span, base.len(), index.shaped(&Vec::from_iter(own_sizes)));
    // Without a slice, which would get an offset of its own, gathers at the same indices share one sort.
    let starts = match base.reach() {
        (0, 0) => sum.device().zeros(base.shape(), DType::U32),
        _ => sum.device().iota(span / inner).view(base),
    };
    let mut positions = starts + index * fixed(place.stride / inner);
    // If the index varies along any of the leading axes, every row gets positions of its own.
    if positions.size() > count {
        positions = positions.broadcast_to(Vec::from_iter(outer_and_middle.iter().map(|axis| axis.0)));
    }
    let (positions, values) = (positions.reshape([INFER, count, 1]), values.shaped(&[outer, count, inner]));
    sum.shaped(&[outer, span / inner, inner]).scattered(&positions, &values, 1, Combine::Add)
}
