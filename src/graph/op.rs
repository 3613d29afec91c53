//! The operations that a node can be. They say what is computed, and never how.

use super::{Attention, Convolution, DType, Fourier, Function, Layout, LinearAlgebra, Loop, Pooling, Prefix, Prim};
use crate::quant::Format;
use std::ops::Range;
use std::sync::Arc;

/// What a node computes. The comments name its inputs, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A value that the arena holds, or a parameter of a function.
    Input,
    /// One element with these bits, fixed in the shader. Users' numbers are inputs instead.
    Const(u32),
    /// 0, 1, 2, ...
    Iota,
    /// Memory that nothing has written yet.
    Empty,
    /// `x`
    View(Layout),
    /// `x` itself, without a gradient.
    Stop,

    /// Operands of the output's length.
    Elementwise(Prim),
    /// `x`, converted to the output's dtype.
    Cast,
    /// `x`, whose bits are read as another dtype of the same size.
    Bitcast,
    /// `x` again, in memory of its own. Only the compiler and composites ask for that.
    Copy,
    /// `pieces...`. Each row of the output takes this many consecutive elements from each piece.
    Concat(Vec<usize>),
    /// `index`, as a u32 that is safe to use.
    Checked(Check),
    /// `source, index`
    Gather(Indexed),
    /// The arrays of the format, codes first.
    Dequantize(Format),
    /// `sorted, values`: how many elements of its row of `sorted` come before each value. Further such pairs are less
    /// significant words of the same keys.
    Search(Search),

    /// `target, values, index`: the target with the values written in. Values for one place must be equal.
    Update(Indexed),
    /// `target, values, index`: as `Update`, where several values may go to one place.
    Scatter(Scatter),
    /// `x`
    Reduce(Reduce),
    /// `x, factors?`: the running totals of each row, or a recurrence along it.
    Prefix(Prefix),
    /// `keys`, which are u32: the positions of the smallest of each row, in order.
    Sort(Sort),
    /// `group of each row`: a table that deals the rows into tiles.
    GroupRows(Grouping),
    /// `x, weights...`, then `keep` if it is masked, or `source of each row, expert of each row` if it is routed.
    Matmul(Matmul),
    /// `queries, keys, values, length of each sequence, mask?, sinks?, page table?, cotangent?, statistics?`
    Attention(Attention),

    /// `x`, giving the inputs of `Dequantize` as parts.
    Quantize(Format),
    /// `real part, imaginary part?`, giving those of the transform as parts.
    Fourier(Fourier),
    /// `arguments...`, giving the function's results as parts.
    Call(Arc<Function>, Callee),
    /// `buffers...`, giving those that the shader writes as parts.
    Custom(Arc<Custom>),
    /// `carries..., captures...`, giving the last carries and then the stacks as parts.
    Loop(Arc<Loop>),
    /// One output of an operation that has several.
    Part(usize),
}

impl Op {
    /// Whether reading it costs no more than reading a copy would, so that it is never worth keeping.
    pub fn is_free(&self) -> bool {
        matches!(self, Self::Const(_) | Self::Iota | Self::View(_) | Self::Stop)
    }

    pub fn has_parts(&self) -> bool {
        matches!(self, Self::Quantize(_) | Self::Fourier(_) | Self::Call(..) | Self::Custom(_) | Self::Loop(_))
    }

    /// Roughly the instructions for one element, if elements can be computed one at a time wherever they are needed.
    pub fn pointwise_cost(&self) -> Option<usize> {
        match self {
            Self::Const(_) | Self::Iota => Some(0),
            Self::View(_) | Self::Cast | Self::Bitcast | Self::Copy => Some(1),
            Self::Elementwise(prim) => Some(prim.cost()),
            Self::Checked(_) | Self::Gather(_) | Self::Dequantize(_) => Some(6),
            Self::Search(search) => Some(10 * (1 + search.len.ilog2() as usize)),
            Self::Concat(pieces) => Some(6 * pieces.len()),
            _ => None,
        }
    }
}

/// What a called function is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    /// A user's function.
    Plain,
    /// The definition of an operation in plainer ones, which the compiler inlines. Transforms have rules for it.
    Composite(Arc<Composite>),
    /// A function that its gradient computes again. It shares no work with any other call, or that would be stored.
    Checkpoint,
    /// A function whose gradient is this other function, from `custom_vjp`.
    WithGradient(Arc<Function>),
}

/// An operation that has a definition in plainer ones. It is large, so a node only points to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Composite {
    LinearAlgebra(LinearAlgebra),
    Convolution(Convolution),
    MaxPool(Pooling),
}

/// One call of a user's shader.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Custom {
    pub name: String,
    pub source: Arc<str>,
    /// For each buffer, whether it is an output.
    pub writes: Vec<bool>,
    pub workgroups: [usize; 3],
}

/// A test that an index is below `limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub limit: usize,
    /// Whether negative indices count from the end.
    pub wraps: bool,
    /// The error, with `{index}` and `{limit}` to fill in.
    pub message: &'static str,
}

/// Element `i` is at `base(i) + index[i] * stride`, where `index[i] < limit`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Indexed {
    pub base: Layout,
    pub stride: usize,
    pub limit: usize,
    /// For each axis of `base`, whether the index can change along it.
    pub varies: Vec<bool>,
    /// Whether the indices are known to put no two elements at one place, as those of a sort do.
    pub is_distinct: bool,
}

impl Indexed {
    /// Where indices of `index_shape`, broadcast to `shape`, point along `axis` of an array of `source_shape`. That
    /// axis becomes the next `rank` axes of `shape`.
    pub fn along(source_shape: &[usize], index_shape: &[usize], axis: usize, shape: &[usize], rank: usize) -> Self {
        let leading = std::iter::repeat_n(false, shape.len() - index_shape.len());
        let varies = leading.chain(index_shape.iter().map(|&size| size > 1)).collect();
        let mut axes = Layout::contiguous(source_shape).axes;
        let (limit, stride) = axes[axis];
        axes.splice(axis..=axis, vec![(1, 0); rank]);
        let axes = axes.iter().zip(shape).map(|(&(own, stride), &size)| (size, if own == 1 { 0 } else { stride }));
        Self { base: Layout::new(axes.collect()), stride: stride as usize, limit, varies, is_distinct: false }
    }

    /// The places of `base`, all moved by one index.
    pub fn shifted(base: Layout, stride: usize, limit: usize) -> Self {
        Self { varies: vec![false; base.axes.len()], base, stride, limit, is_distinct: false }
    }

    /// Whether two elements may be at one place.
    pub fn can_collide(&self) -> bool {
        !self.is_distinct && self.base.axes.iter().any(|&(size, stride)| size > 1 && stride == 0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub place: Indexed,
    /// Only values that differ in nothing but this axis can go to one place.
    pub axis: usize,
    pub combine: Combine,
}

impl Scatter {
    /// Whether the index changes along no other axis than its own.
    pub fn has_one_row_of_indices(&self) -> bool {
        let mut axes = self.place.base.axes.iter().zip(&self.place.varies).enumerate();
        axes.all(|(number, (axis, varies))| number == self.axis || axis.0 == 1 || !varies)
    }
}

/// What becomes of the values that go to one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// The last replaces what was there.
    Last,
    /// All are added to what was there. They have the dtype in which the target's sums accumulate, and the index does
    /// not change along the axes after the scatter's own.
    Add,
}

/// A binary search of rows of `len` for `values` values each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Search {
    pub len: usize,
    pub values: usize,
    /// Whether equal elements count as coming before.
    pub right: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
    /// Only running totals are of this kind.
    LogSumExp,
}

impl Reduction {
    pub fn prim(self) -> Prim {
        match self {
            Self::Sum => Prim::Add,
            Self::Product => Prim::Multiply,
            Self::Max => Prim::Maximum,
            Self::Min => Prim::Minimum,
            Self::LogSumExp => Prim::LogAddExp,
        }
    }

    /// The bits of the value that changes nothing, in a register that holds `dtype`.
    pub fn identity(self, dtype: DType) -> u32 {
        match (self, dtype.is_float()) {
            (Self::Sum, _) => 0,
            (Self::Product, true) => 1f32.to_bits(),
            (Self::Product, false) => 1,
            (Self::Max, true) | (Self::LogSumExp, _) => f32::NEG_INFINITY.to_bits(),
            (Self::Min, true) => f32::INFINITY.to_bits(),
            (Self::Max, false) if dtype == DType::I32 => i32::MIN as u32,
            (Self::Min, false) if dtype == DType::I32 => i32::MAX as u32,
            (Self::Max, false) => 0,
            (Self::Min, false) => u32::MAX,
        }
    }

    /// Like [`Self::identity`], for padding. Adding -0 changes no float, not even -0.
    pub fn padding(self, dtype: DType) -> u32 {
        if self == Self::Sum && dtype.is_float() { (-0f32).to_bits() } else { self.identity(dtype) }
    }
}

/// A value seen as `[outer, len, inner]`. A row runs along the middle axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Rows {
    pub fn new(outer: usize, len: usize, inner: usize) -> Self {
        Self { outer, len, inner }
    }

    /// The rows along `axis` of an array of `shape`.
    pub fn along(shape: &[usize], axis: usize) -> Self {
        Self::new(shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
    }

    pub fn shape(self) -> [usize; 3] {
        [self.outer, self.len, self.inner]
    }
}

/// Combines each row into one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduce {
    pub kind: Reduction,
    pub rows: Rows,
}

/// Gives `[outer, keep, inner]`. Of equal keys, the earlier comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub rows: Rows,
    pub keep: usize,
}

/// A table whose tiles each have rows of one group, in their order. A line of it is a tile's group and then its
/// `tile_rows` rows, with `u32::MAX` in the places that are left over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grouping {
    pub rows: usize,
    pub groups: usize,
    /// A power of two.
    pub tile_rows: usize,
}

impl Grouping {
    /// The lines of the table. Some tiles may stay empty.
    pub fn tiles(self) -> usize {
        self.rows / self.tile_rows + self.groups
    }
}

/// `[batch, m, k]` times the transpose of `[batch, n, k]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The weights are the inputs of `Dequantize` in this format.
    pub format: Option<Format>,
    /// The stored weights are `[batch, k, n]`. No view can turn quantized ones.
    pub transposed: bool,
    /// Bools say which stored rows count for each row of `x`: `[m, n]`, or `[m, k]` if transposed.
    pub masked: bool,
    pub routing: Option<Routing>,
    /// `x` is a cotangent, so its zeros contribute zero even against weights that are infinite or NaN. A tiled product
    /// sees to that only for terms at which all of a tile's rows are zero, which they are if the loss is finite.
    pub skips_zeros: bool,
}

impl Matmul {
    /// Whether each vector meets every row of weights that are stored by rows, and nothing is skipped.
    pub fn is_plain(&self) -> bool {
        !self.transposed && !self.masked && !self.skips_zeros && self.routing.is_none()
    }

    /// The inputs that are the weights.
    pub fn weights(&self) -> Range<usize> {
        1..2 + self.format.map_or(0, |format| format.spec().parts.len())
    }
}

/// Each of a product's `m` rows names its own row of `x`, which has `sources`, and its own one of `experts` matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    pub sources: usize,
    pub experts: usize,
}
