//! Reductions over any axes.

use super::operand::fixed;
use crate::graph::{Op, Reduce, Reduction, Rows};
use crate::{Array, DType};
use std::ops::{Range, RangeFull};

/// The position of an extreme is found block by block in a longer row, if one of these lengths divides it.
const LONG_ROW: usize = 1 << 14;
const BLOCKS: Range<usize> = 512..4096;

/// The axes to reduce: `..` for all, one axis, or a list such as `[0, -1]`. Wrap any of these in [`KeepDims`].
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let x = gpu.arange(6).reshape([2, 3]);
/// assert_eq!(x.sum(..).item::<i32>()?, 15);
/// assert_eq!(x.sum(0).to_vec::<i32>()?, [3, 5, 7]);
/// assert_eq!(x.sum(lazuli::KeepDims(-1)).shape(), [2, 1]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Axes {
    /// None for all.
    list: Option<Vec<isize>>,
    keep: bool,
}

/// Leaves the reduced [`Axes`] in the result, with size 1, so that it broadcasts against the input.
#[derive(Clone, Copy, Debug)]
pub struct KeepDims<A>(pub A);

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { list: None, keep: false }
    }
}

impl From<&[isize]> for Axes {
    fn from(axes: &[isize]) -> Self {
        Self { list: Some(axes.to_vec()), keep: false }
    }
}

impl<const N: usize> From<[isize; N]> for Axes {
    fn from(axes: [isize; N]) -> Self {
        axes[..].into()
    }
}

impl From<isize> for Axes {
    fn from(axis: isize) -> Self {
        [axis].into()
    }
}

impl<A: Into<Axes>> From<KeepDims<A>> for Axes {
    fn from(axes: KeepDims<A>) -> Self {
        Self { keep: true, ..axes.0.into() }
    }
}

/// An array as `[outer, len, inner]`, where the middle axis is all the reduced ones, and the shape of the result.
pub(super) struct Folded {
    pub x: Array,
    pub shape: Vec<usize>,
}

impl Folded {
    pub(super) fn len(&self) -> usize {
        self.x.shape()[1]
    }

    /// Reduces `x`, which has the folded shape, to `[outer, 1, inner]` in the dtype that it accumulates in.
    #[track_caller]
    fn reduce(x: &Array, kind: Reduction) -> Array {
        let &[outer, len, inner] = x.shape() else { unreachable!("it is folded") };
        let x = x.astype(x.dtype().accumulator());
        let (device, dtype, shape) = (x.device(), x.dtype(), [outer, 1, inner]);
        match len {
            0 => device.node(Op::Const(kind.identity(dtype)), &[], dtype, &[]).broadcast_to(shape),
            1 => x,
            _ => device.node(Op::Reduce(Reduce { kind, rows: Rows::new(outer, len, inner) }), &[&x], dtype, &shape),
        }
    }

    /// The extreme of each row of `x`, and the least of the `positions` that have it. NaN is the most extreme.
    #[track_caller]
    fn first_extreme(x: &Array, positions: &Array, kind: Reduction) -> [Array; 2] {
        let extreme = Self::reduce(x, kind);
        let positions = (x.equal(&extreme) | x.isnan()).select(positions, fixed(i32::MAX));
        [extreme, Self::reduce(&positions, Reduction::Min)]
    }

    #[track_caller]
    fn mean(x: &Array) -> Array {
        Self::reduce(x, Reduction::Sum) / x.shape()[1]
    }

    #[track_caller]
    fn finish(&self, reduced: &Array, dtype: DType) -> Array {
        reduced.astype(dtype).shaped(&self.shape)
    }
}

impl Array {
    #[track_caller]
    fn fold(&self, operation: &str, axes: impl Into<Axes>) -> Folded {
        let Axes { list, keep } = axes.into();
        let mut is_reduced = vec![list.is_none(); self.ndim()];
        for &axis in list.iter().flatten() {
            let repeated = std::mem::replace(&mut is_reduced[self.axis(operation, axis)], true);
            assert!(!repeated, "{operation}: axis {axis} of {self:?} is given twice");
        }
        // The reduced axes gather at the last of them.
        let end = is_reduced.iter().rposition(|&reduced| reduced).map_or(0, |last| last + 1);
        let (reduced, outer): (Vec<usize>, Vec<usize>) = (0..end).partition(|&axis| is_reduced[axis]);
        let groups = [outer, reduced, (end..self.ndim()).collect()];
        let sizes = groups.each_ref().map(|axes| axes.iter().map(|&axis| self.shape()[axis]).product());
        let shape = self
            .shape()
            .iter()
            .zip(is_reduced)
            .filter_map(|(&size, reduced)| if reduced { keep.then_some(1) } else { Some(size) });
        Folded { x: self.permuted(&groups.concat()).shaped(&sizes), shape: shape.collect() }
    }

    #[track_caller]
    fn total(&self, operation: &str, axes: impl Into<Axes>, kind: Reduction) -> Array {
        let folded = self.fold(operation, axes);
        let dtype = if self.dtype().is_float() { self.dtype() } else { self.dtype().accumulator() };
        folded.finish(&Folded::reduce(&folded.x, kind), dtype)
    }

    #[track_caller]
    pub(super) fn fold_some(&self, operation: &str, axes: impl Into<Axes>) -> Folded {
        let folded = self.fold(operation, axes);
        assert!(folded.len() > 0, "{operation}: a reduced axis of {self:?} is empty");
        folded
    }

    /// The sum over `axes`. Floats accumulate in f32; bools give i32, and u8 gives u32.
    #[track_caller]
    pub fn sum(&self, axes: impl Into<Axes>) -> Array {
        self.total("sum", axes, Reduction::Sum)
    }

    /// The product over `axes`, in the dtypes of [`sum`](Array::sum).
    #[track_caller]
    pub fn prod(&self, axes: impl Into<Axes>) -> Array {
        self.total("prod", axes, Reduction::Product)
    }

    /// The mean over `axes`.
    #[track_caller]
    pub fn mean(&self, axes: impl Into<Axes>) -> Array {
        let folded = self.fold("mean", axes);
        folded.finish(&Folded::mean(&folded.x.astype(DType::F32)), self.dtype().floating())
    }

    /// The variance over `axes`: the squared distances from the mean, summed and divided by `count - ddof`.
    #[track_caller]
    pub fn var(&self, axes: impl Into<Axes>, ddof: usize) -> Array {
        self.variance("var", axes, ddof).astype(self.dtype().floating())
    }

    /// The standard deviation over `axes`: the square root of [`var`](Array::var).
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.array(&[1f32, 5.0], [2]).std(.., 0).item::<f32>()?, 2.0);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn std(&self, axes: impl Into<Axes>, ddof: usize) -> Array {
        self.variance("std", axes, ddof).sqrt().astype(self.dtype().floating())
    }

    /// The variance in f32.
    #[track_caller]
    fn variance(&self, operation: &str, axes: impl Into<Axes>, ddof: usize) -> Array {
        let folded = self.fold(operation, axes);
        let x = folded.x.astype(DType::F32);
        let squares = Folded::reduce(&(&x - Folded::mean(&x)).square(), Reduction::Sum);
        folded.finish(&(squares / folded.len().saturating_sub(ddof)), DType::F32)
    }

    /// The largest element over `axes`, or NaN if there is one.
    #[track_caller]
    pub fn max(&self, axes: impl Into<Axes>) -> Array {
        let folded = self.fold_some("max", axes);
        folded.finish(&Folded::reduce(&folded.x, Reduction::Max), self.dtype())
    }

    /// The smallest element over `axes`, or NaN if there is one.
    #[track_caller]
    pub fn min(&self, axes: impl Into<Axes>) -> Array {
        let folded = self.fold_some("min", axes);
        folded.finish(&Folded::reduce(&folded.x, Reduction::Min), self.dtype())
    }

    /// Whether any element over `axes` is not zero.
    #[track_caller]
    pub fn any(&self, axes: impl Into<Axes>) -> Array {
        self.astype(DType::Bool).total("any", axes, Reduction::Sum).astype(DType::Bool)
    }

    /// Whether no element over `axes` is zero.
    #[track_caller]
    pub fn all(&self, axes: impl Into<Axes>) -> Array {
        self.astype(DType::Bool).total("all", axes, Reduction::Product).astype(DType::Bool)
    }

    #[track_caller]
    fn position_of(&self, operation: &str, axes: impl Into<Axes>, kind: Reduction) -> Array {
        let folded = self.fold_some(operation, axes);
        let (mut x, mut positions) = (folded.x.clone(), self.device().arange(folded.len()).expand_dims(1));
        // A long row takes two dispatches for its extreme and two more for the position. Blocks take one for both.
        let &[outer, len, inner] = folded.x.shape() else { unreachable!("it is folded") };
        let mut lengths = if len > LONG_ROW && inner == 1 { BLOCKS } else { 0..0 };
        if let Some(block) = lengths.find(|&block| len.is_multiple_of(block)) {
            let blocks = [outer * len / block, block, 1];
            let of_blocks =
                Folded::first_extreme(&x.shaped(&blocks), &self.device().arange(block).expand_dims(1), kind);
            [x, positions] = of_blocks.map(|of_blocks| of_blocks.shaped(&[outer, len / block, 1]));
            positions += self.device().arange(len / block).expand_dims(1) * block;
        }
        folded.finish(&Folded::first_extreme(&x, &positions, kind)[1], DType::I32)
    }

    /// The position, as i32, of the first largest element, or of the first NaN. Several axes count as one flat axis.
    #[track_caller]
    pub fn argmax(&self, axes: impl Into<Axes>) -> Array {
        self.position_of("argmax", axes, Reduction::Max)
    }

    /// Like [`argmax`](Array::argmax), for the smallest element.
    #[track_caller]
    pub fn argmin(&self, axes: impl Into<Axes>) -> Array {
        self.position_of("argmin", axes, Reduction::Min)
    }

    /// `log(sum(exp(x)))` over `axes`, without overflow.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Into<Axes>) -> Array {
        let folded = self.fold("logsumexp", axes);
        let x = folded.x.astype(DType::F32);
        let largest = Folded::reduce(&x.stop_gradient(), Reduction::Max);
        let shift = largest.isfinite().select(largest, fixed(0));
        let total = Folded::reduce(&(x - &shift).exp(), Reduction::Sum);
        // The `select` gives a row that is all -∞ a gradient of 0.
        let logarithm = total.equal(fixed(0)).select(fixed(f32::NEG_INFINITY), total.log() + shift);
        folded.finish(&logarithm, self.dtype().floating())
    }
}
