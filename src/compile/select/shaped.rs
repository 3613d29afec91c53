//! Values with shapes, for the algorithms that are mostly made of plain operations.

use super::Selector;
use crate::graph::{DType, Indexed, Layout, Op, Prim, Search, Type};
use crate::program::Value;

#[derive(Clone)]
pub struct Shaped {
    pub value: Value,
    pub shape: Vec<usize>,
}

impl Shaped {
    pub fn new(value: Value, shape: &[usize]) -> Self {
        Self { value, shape: shape.to_vec() }
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self::new(self.value, shape)
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The shape that those of `operands` broadcast to.
fn common_shape(operands: &[&Shaped]) -> Vec<usize> {
    let mut common = vec![1; operands.iter().map(|operand| operand.shape.len()).max().unwrap_or(0)];
    for operand in operands {
        common.iter_mut().rev().zip(operand.shape.iter().rev()).for_each(|(common, &size)| *common = size.max(*common));
    }
    common
}

impl Selector<'_> {
    /// The u32 values below `len`.
    pub(super) fn iota(&mut self, len: usize) -> Shaped {
        Shaped::new(self.out.push(Op::Iota, &[], Type::new(DType::U32, len)), &[len])
    }

    /// A u32 that is written into the shader.
    pub(super) fn constant(&mut self, number: usize) -> Shaped {
        Shaped::new(self.out.constant(number as u32, DType::U32), &[])
    }

    /// A u32 that is passed at dispatch.
    pub(super) fn size(&mut self, size: usize) -> Shaped {
        Shaped::new(self.out.size(size), &[])
    }

    /// The view of `x` whose layout `change` makes from that of its shape.
    fn viewed(&mut self, x: &Shaped, change: impl FnOnce(&mut Layout)) -> Shaped {
        let mut layout = Layout::contiguous(&x.shape);
        change(&mut layout);
        Shaped { shape: layout.shape(), value: self.out.view(x.value, layout) }
    }

    pub(super) fn broadcast(&mut self, x: &Shaped, shape: &[usize]) -> Shaped {
        self.viewed(x, |layout| *layout = layout.broadcast(shape))
    }

    pub(super) fn move_axis(&mut self, x: &Shaped, from: usize, to: usize) -> Shaped {
        self.viewed(x, |layout| {
            let moved = layout.axes.remove(from);
            layout.axes.insert(to, moved);
        })
    }

    pub(super) fn slice(&mut self, x: &Shaped, axis: usize, range: std::ops::Range<usize>) -> Shaped {
        self.viewed(x, |layout| {
            layout.offset = range.start * layout.axes[axis].1 as usize;
            layout.axes[axis].0 = range.len();
        })
    }

    /// `prim` of `operands`, which broadcast. `Select` takes the condition last.
    pub(super) fn apply(&mut self, prim: Prim, operands: &[&Shaped]) -> Shaped {
        let shape = common_shape(operands);
        let operands = Vec::from_iter(operands.iter().map(|operand| self.broadcast(operand, &shape).value));
        Shaped { value: self.out.elementwise(prim, &operands), shape }
    }

    /// As `take_along_axis`, for u32 `indices` that are in range.
    pub(super) fn take_along(&mut self, x: &Shaped, indices: &Shaped, axis: usize) -> Shaped {
        let mut others = x.clone();
        others.shape[axis] = 1;
        let shape = common_shape(&[&others, indices]);
        let (place, spread) =
            (Indexed::along(&x.shape, &indices.shape, axis, &shape, 1), self.broadcast(indices, &shape));
        let ty = Type { len: spread.len(), ..self.out.ty(x.value) };
        Shaped { value: self.out.push(Op::Gather(place), &[x.value, spread.value], ty), shape }
    }

    /// How many elements of its row of `sorted` are below each of `values`, or at most that if it is `inclusive`. Rows
    /// lie along the last axis.
    pub(super) fn count_before(&mut self, sorted: &Shaped, values: &Shaped, inclusive: bool) -> Shaped {
        let len = sorted.shape[sorted.shape.len() - 1];
        let search = Search { len, values: values.len() / (sorted.len() / len), right: inclusive };
        let counts =
            self.out.push(Op::Search(search), &[sorted.value, values.value], Type::new(DType::I32, values.len()));
        Shaped::new(self.out.cast(counts, DType::U32), &values.shape)
    }
}
