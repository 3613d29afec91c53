//! Views. None copies anything: the kernel that uses a view reads the original.

use crate::Array;
use crate::array::count;
use crate::graph::{Layout, Op};
use std::ops::{Bound, Range, RangeBounds};

/// Stands for the one size in a [`reshape`](Array::reshape) that follows from the others, as -1 does in NumPy.
pub const INFER: usize = usize::MAX;

impl Array {
    pub(crate) fn layout(&self) -> Layout {
        Layout::contiguous(self.shape())
    }

    #[track_caller]
    pub(crate) fn view(&self, layout: Layout) -> Array {
        let shape = layout.shape();
        if count(&shape) == self.size() && layout.is_identity(self.size()) {
            return self.shaped(&shape);
        }
        self.device().node(Op::View(layout), &[self], self.dtype(), &shape)
    }

    /// This array's shape with `axis` replaced by `sizes`.
    pub(crate) fn shape_with(&self, axis: usize, sizes: &[usize]) -> Vec<usize> {
        [&self.shape()[..axis], sizes, &self.shape()[axis + 1..]].concat()
    }

    /// The same elements in the same row-major order, under another shape. One size may be [`INFER`].
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(12).reshape([lazuli::INFER, 4]).shape(), [3, 4]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Array {
        let mut sizes = shape.as_ref().to_vec();
        if let Some(unknown) = sizes.iter().position(|&size| size == INFER) {
            sizes[unknown] = 1;
            assert!(!sizes.contains(&INFER), "reshape: only one size can be inferred");
            sizes[unknown] = self.size().checked_div(count(&sizes)).unwrap_or(1);
        }
        assert!(count(&sizes) == self.size(), "reshape: {self:?} does not fit the shape {sizes:?}");
        self.shaped(&sizes)
    }

    /// All the elements along one axis.
    pub fn flatten(&self) -> Array {
        self.shaped(&[self.size()])
    }

    /// Adds an axis of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn expand_dims(&self, axis: isize) -> Array {
        let at = if axis < 0 { self.ndim() as isize + 1 + axis } else { axis };
        assert!((0..=self.ndim() as isize).contains(&at), "expand_dims: {self:?} cannot get an axis {axis}");
        let (before, after) = self.shape().split_at(at as usize);
        self.shaped(&[before, &[1], after].concat())
    }

    /// Removes an axis of size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Array {
        let number = self.axis("squeeze", axis);
        assert!(self.shape()[number] == 1, "squeeze: axis {axis} of {self:?} is not of size 1");
        self.shaped(&self.shape_with(number, &[]))
    }

    /// Repeats the array along new leading axes and along axes of size 1.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Array {
        let shape = shape.as_ref();
        if shape == self.shape() {
            return self.clone();
        }
        let fits = shape.len() >= self.ndim()
            && self.shape().iter().rev().zip(shape.iter().rev()).all(|(own, size)| own == size || *own == 1);
        assert!(fits, "broadcast_to: {self:?} does not broadcast to {shape:?}");
        self.view(self.layout().broadcast(shape))
    }

    #[track_caller]
    pub(crate) fn permuted(&self, order: &[usize]) -> Array {
        self.view(self.layout().permuted(order))
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this array.
    #[doc(alias = "permute")]
    #[track_caller]
    pub fn transpose(&self, axes: impl AsRef<[isize]>) -> Array {
        let axes = axes.as_ref();
        let order: Vec<usize> =
            axes.iter().map(|&axis| if axis < 0 { axis + self.ndim() as isize } else { axis } as usize).collect();
        let is_order = order.len() == self.ndim() && (0..self.ndim()).all(|axis| order.contains(&axis));
        assert!(is_order, "transpose: {axes:?} is not an order of the axes of {self:?}");
        self.permuted(&order)
    }

    /// Exchanges two axes.
    #[track_caller]
    pub fn swap_axes(&self, a: isize, b: isize) -> Array {
        let mut order = Vec::from_iter(0..self.ndim());
        order.swap(self.axis("swap_axes", a), self.axis("swap_axes", b));
        self.permuted(&order)
    }

    /// Moves one axis, and keeps the order of the others.
    #[track_caller]
    pub fn move_axis(&self, from: isize, to: isize) -> Array {
        let mut order = Vec::from_iter(0..self.ndim());
        let moved = order.remove(self.axis("move_axis", from));
        order.insert(self.axis("move_axis", to), moved);
        self.permuted(&order)
    }

    /// Transposes each matrix, by exchanging the last two axes.
    #[track_caller]
    pub fn t(&self) -> Array {
        self.swap_axes(-1, -2)
    }

    #[track_caller]
    fn range(&self, axis: usize, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.shape()[axis],
        };
        assert!(start <= end && end <= self.shape()[axis], "slice: {start}..{end} is outside axis {axis} of {self:?}");
        start..end
    }

    /// The part of `axis` in `range`.
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>) -> Array {
        self.slice_step(axis, range, 1)
    }

    /// Every `step`-th element of `range` along `axis`. A negative step starts at the range's last element.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(10).slice_step(0, 2..9, -3).to_vec::<i32>()?, [8, 5, 2]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn slice_step(&self, axis: isize, range: impl RangeBounds<usize>, step: isize) -> Array {
        assert!(step != 0, "slice: the step is 0");
        let axis = self.axis("slice", axis);
        let (range, mut layout) = (self.range(axis, range), self.layout());
        let (size, stride) = (range.len().div_ceil(step.unsigned_abs()), layout.axes[axis].1);
        layout.offset = if step > 0 { range.start } else { range.end.saturating_sub(1) } * stride as usize;
        layout.axes[axis] = (size, if size > 1 { stride * step } else { 0 });
        self.view(layout)
    }

    /// Reverses an axis.
    #[track_caller]
    pub fn flip(&self, axis: isize) -> Array {
        self.slice_step(axis, .., -1)
    }

    /// Position `index` of `axis`, without that axis. A negative index counts from the end.
    #[track_caller]
    pub fn at(&self, axis: isize, index: isize) -> Array {
        let size = self.shape()[self.axis("at", axis)] as isize;
        assert!((-size..size).contains(&index), "at: {index} is outside axis {axis} of {self:?}");
        let index = index.rem_euclid(size) as usize;
        self.slice(axis, index..=index).squeeze(axis)
    }

    /// The elements at `i` along `first` and `i + offset` along `second`. Those two axes go, and `i` is a new last one.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.arange(9).reshape([3, 3]);
    /// assert_eq!(x.diagonal(0, 0, 1).to_vec::<i32>()?, [0, 4, 8]);
    /// assert_eq!(x.diagonal(-1, 0, 1).to_vec::<i32>()?, [3, 7]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn diagonal(&self, offset: isize, first: isize, second: isize) -> Array {
        let pair = [self.axis("diagonal", first), self.axis("diagonal", second)];
        assert!(pair[0] != pair[1], "diagonal: {first} and {second} are the same axis of {self:?}");
        let matrices = self.permuted(&Vec::from_iter((0..self.ndim()).filter(|axis| !pair.contains(axis)).chain(pair)));
        let [rows, columns] = pair.map(|axis| self.shape()[axis]);
        let (row, column) = if offset < 0 { (offset.unsigned_abs(), 0) } else { (0, offset.unsigned_abs()) };
        let len = rows.saturating_sub(row).min(columns.saturating_sub(column));
        let (flat, step) =
            (matrices.shaped(&[&matrices.shape()[..self.ndim() - 2], &[rows * columns]].concat()), columns + 1);
        if len == 0 {
            return flat.slice(-1, ..0);
        }
        let start = row * columns + column;
        flat.slice_step(-1, start..=start + (len - 1) * step, step as isize)
    }

    /// Cuts `axis` into `parts` of equal size.
    #[track_caller]
    pub fn split(&self, parts: usize, axis: isize) -> Vec<Array> {
        let size = self.shape()[self.axis("split", axis)];
        assert!(parts > 0 && size.is_multiple_of(parts), "split: axis {axis} of {self:?} does not divide into {parts}");
        self.split_at(Vec::from_iter((1..parts).map(|part| part * (size / parts))), axis)
    }

    /// Cuts `axis` before each of `positions`.
    #[track_caller]
    pub fn split_at(&self, positions: impl AsRef<[usize]>, axis: isize) -> Vec<Array> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for &end in positions.as_ref().iter().chain(&[self.dim(axis)]) {
            parts.push(self.slice(axis, start..end));
            start = end;
        }
        parts
    }

    /// Repeats each element `times` times along `axis`.
    #[track_caller]
    pub fn repeat(&self, times: usize, axis: isize) -> Array {
        let axis = self.axis("repeat", axis);
        let mut layout = self.layout();
        layout.axes.insert(axis + 1, (times, 0));
        self.view(layout).shaped(&self.shape_with(axis, &[self.shape()[axis] * times]))
    }
}
