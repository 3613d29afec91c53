//! The operations that a node can be.

use super::{DType, Function, Layout, Loop, Prim};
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
    /// `x, stand_in?`: `x` itself, with the gradient of the stand-in, or with none.
    Stop,

    /// Operands of the output's length.
    Elementwise(Prim),
    /// `x`, converted to the output's dtype.
    Cast,
    /// `x`, whose bits are read as another dtype of the same size.
    Bitcast,
    /// `x` again, in memory of its own.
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
    Scatter(Indexed),
    /// `x`
    Reduce(Reduce),
    /// `x, weights...`, then `keep` if it is masked, or `sources` and `experts` or `table` if it is routed.
    Product(Product),
    /// A `Product` that the compiler gave to the matvec kernel, with `x` and the weights contiguous.
    Matvec(Product),
    /// A turned `Product` with contiguous weights, giving partial sums of `[parts, m, n]`.
    Vecmat(Product),
    /// `queries, keys, values, length, mask?`
    Attention(Attention),
    /// The parts that an `Attention` with several splits gave.
    MergeAttention(Attention),
    /// `x`: running sums that start again at each run.
    RunningSums(Rows),
    /// `keys`: a pair of u32 for each, its key and its position in the row, with each run of pairs in order.
    SortRuns(Rows),
    /// `pairs`, with each two neighbouring runs merged.
    MergeRuns(Rows),

    /// `x`, giving the inputs of `Dequantize` as parts.
    Quantize(Format),
    /// `arguments...`, giving the function's results as parts. The second function is a `custom_vjp`'s rule.
    Call(Arc<Function>, Option<Arc<Function>>),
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
        matches!(self, Self::Quantize(_) | Self::Call(..) | Self::Custom(_) | Self::Loop(_))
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
}

impl Reduction {
    pub fn prim(self) -> Prim {
        match self {
            Self::Sum => Prim::Add,
            Self::Product => Prim::Multiply,
            Self::Max => Prim::Maximum,
            Self::Min => Prim::Minimum,
        }
    }

    /// The bits of the value that changes nothing, in a register that holds `dtype`.
    pub fn identity(self, dtype: DType) -> u32 {
        match (self, dtype.is_float()) {
            (Self::Sum, _) => 0,
            (Self::Product, true) => 1f32.to_bits(),
            (Self::Product, false) => 1,
            (Self::Max, true) => f32::NEG_INFINITY.to_bits(),
            (Self::Min, true) => f32::INFINITY.to_bits(),
            (Self::Max, false) if dtype == DType::I32 => i32::MIN as u32,
            (Self::Min, false) if dtype == DType::I32 => i32::MAX as u32,
            (Self::Max, false) => 0,
            (Self::Min, false) => u32::MAX,
        }
    }
}

/// A value seen as `[outer, len, inner]`, with the middle axis cut into runs of at most `run`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    pub run: usize,
}

impl Rows {
    /// The longest run that a workgroup can sort or sum.
    pub const TILE: usize = 1024;

    /// Contiguous rows, cut into runs that are a power of two and fit in a tile.
    pub fn tiled(outer: usize, len: usize) -> Self {
        Self { outer, len, inner: 1, run: len.next_power_of_two().min(Self::TILE) }
    }

    pub fn whole(outer: usize, len: usize, inner: usize) -> Self {
        Self { outer, len, inner, run: len }
    }

    pub fn runs(self) -> usize {
        self.len.div_ceil(self.run)
    }

    /// How many runs there are in all: they are numbered as `[outer, runs, inner]`.
    pub fn count(self) -> usize {
        self.outer * self.runs() * self.inner
    }
}

/// Combines each run into one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduce {
    pub kind: Reduction,
    pub rows: Rows,
}

/// `[batch, m, k]` times the transpose of `[batch, n, k]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The weights are the inputs of `Dequantize` in this format.
    pub format: Option<Format>,
    /// The stored weights are `[batch, k, n]`. No view can turn quantized ones.
    pub turned: bool,
    /// Bools say which stored rows count for each row of `x`: `[m, n]`, or `[m, k]` if turned.
    pub masked: bool,
    pub routing: Option<Routing>,
    /// `x` is a cotangent, so its zeros contribute zero even against weights that are infinite or NaN. A tiled product
    /// sees to that only for terms at which all of a tile's rows are zero, which they are if the loss is finite.
    pub skips_zeros: bool,
}

impl Product {
    /// The inputs that are the weights.
    pub fn weights(&self) -> Range<usize> {
        1..2 + self.format.map_or(0, |format| format.spec().parts.len())
    }

    pub fn label(&self, kernel: &str, weights: &str) -> String {
        let Self { batch, m, n, k, .. } = self;
        let kind = if self.masked {
            "sparse "
        } else if self.routing.is_some() {
            "routed "
        } else {
            ""
        };
        format!("{kind}{kernel} {weights} {}x{n}x{k}", batch * m)
    }
}

/// Each of a product's `m` rows names its own row of `x`, which has `sources`, and its own one of `experts` matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    pub sources: usize,
    pub experts: usize,
    /// If set, the rows come sorted into tiles by expert. A row of the table is an expert and then this many rows.
    pub tile_rows: Option<usize>,
}

impl Routing {
    /// The tiles that `rows` rows are dealt into. Some may stay empty.
    pub fn tiles(self, rows: usize) -> usize {
        self.tile_rows.map_or(rows, |height| rows / height + self.experts)
    }
}

/// Softmax attention of `[batch, heads, queries, dim]` over the first `length` of `[batch, kv_heads, keys, dim]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub dim: usize,
    pub value_dim: usize,
    /// The bits of the f32 that multiplies the scores.
    pub scale: u32,
    pub causal: bool,
    /// Whether there is a fifth input, which is added to the scores.
    pub masked: bool,
    /// Above 1, the keys are cut into this many parts, each giving its sums, its largest score and its total weight.
    pub splits: usize,
}
