//! Scaled dot-product attention.

use super::operand::fixed;
use crate::graph::{self, Op, Paging};
use crate::{Array, DType, Operand};

/// The most features in a head: one query must fit in workgroup memory.
const MAX_DIM: usize = 1024;

/// The settings of [`Array::attention`].
#[derive(Clone, Debug, Default)]
pub struct Attention {
    scale: Option<f32>,
    causal: bool,
    window: Option<usize>,
    soft_cap: Option<f32>,
    length: Option<Operand>,
    mask: Option<Array>,
    sinks: Option<Array>,
    pages: Option<(Array, usize)>,
}

impl Attention {
    /// Every query sees every key, and scores are scaled by `1 / sqrt(features)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the scores by `scale` instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Each query sees only the keys up to its own, the last query being that of the last key.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Makes it causal, and lets each query see only the last `keys` up to its own. Earlier keys are never read.
    #[track_caller]
    pub fn window(self, keys: usize) -> Self {
        assert!(keys > 0, "attention: a window must have at least one key");
        Self { causal: true, window: Some(keys), ..self }
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`, before any mask is added.
    #[track_caller]
    pub fn soft_cap(self, cap: f32) -> Self {
        assert!(cap > 0.0 && cap.is_normal(), "attention: the soft cap is {cap}, not a positive number");
        Self { soft_cap: Some(cap), ..self }
    }

    /// Gives the softmax of each query one more score, whose value is zero. `sinks` broadcasts to `[batch, heads]`.
    pub fn sinks(self, sinks: &Array) -> Self {
        Self { sinks: Some(sinks.clone()), ..self }
    }

    /// Says that all sequences keep their keys and values in pages of one `[1, kv_heads, places, features]`.
    ///
    /// `table` is integers of `[batch, pages]`. Key `j` of sequence `b` is at the place
    /// `table[b, j / page_size] * page_size + j % page_size`. Sequences may share pages.
    pub fn pages(self, table: &Array, page_size: usize) -> Self {
        Self { pages: Some((table.clone(), page_size)), ..self }
    }

    /// Only the first `length` keys and values exist, as in a cache with room to grow. The rest are never read.
    ///
    /// It is one number, or integers of `[batch]` with a length for each sequence.
    pub fn length(self, length: impl Into<Operand>) -> Self {
        Self { length: Some(length.into()), ..self }
    }

    /// Adds floats to the scores, or hides the keys where bools are false. It broadcasts to
    /// `[batch, heads, queries, keys]`.
    pub fn mask(self, mask: &Array) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// The length of each of the `queries`' sequences, which have at most `keys`.
    #[track_caller]
    fn lengths(&self, queries: &Array, keys: usize) -> Array {
        const MESSAGE: &str = "attention: the length is {index}, and must be below {limit}";
        let (length, batch) = (self.length.clone().unwrap_or(keys.into()), queries.dim(0));
        match length.array().filter(|lengths| lengths.size() != 1) {
            Some(lengths) => {
                assert!(lengths.shape() == [batch], "attention: the lengths {lengths:?} do not fit {queries:?}");
                lengths.checked(keys + 1, false, MESSAGE)
            }
            None => length.position("attention", queries, keys + 1, MESSAGE).broadcast_to([batch]),
        }
    }

    /// How `keys` are divided into pages, and the checked table, if there is one.
    #[track_caller]
    fn page_table(&self, queries: &Array, keys: &Array) -> Option<(Paging, Array)> {
        let (table, page_size) = self.pages.as_ref()?;
        let is_table = table.ndim() == 2 && table.dim(0) == queries.dim(0) && table.dim(1) > 0;
        assert!(
            is_table && keys.dim(2).is_multiple_of(*page_size),
            "attention: the table {table:?} of pages of {page_size} does not fit {queries:?} and the keys {keys:?}"
        );
        let pages = keys.dim(2) / page_size;
        let table = table.checked(pages, false, "attention: the table names page {index}, and there are {limit}");
        Some((Paging { pages: pages as u32, page_size: *page_size as u32 }, table))
    }
}

impl Array {
    /// `softmax(scale * queries @ keys.t() + mask) @ values`, without storing the scores.
    ///
    /// The queries are `[batch, heads, queries, features]`, and keys and values `[batch, kv_heads, keys, features]`.
    /// Query head `h` uses key head `h / (heads / kv_heads)`. A head has at most 1,024 features.
    ///
    /// Scores and sums are f32. If queries, keys and values are all half types, the weights may be rounded to f16.
    ///
    /// A hidden key has no effect, even if it or its value is NaN. A query that sees no key gives zeros.
    ///
    /// ```
    /// # use lazuli::{Attention, DType};
    /// # let gpu = lazuli::Device::new()?;
    /// let (q, cache) = (gpu.ones([1, 8, 1, 64], DType::F32), gpu.ones([1, 2, 256, 64], DType::F32));
    /// let out = q.attention(&cache, &cache, &Attention::new().causal().length(10));
    /// assert_eq!(out.shape(), [1, 8, 1, 64]);
    /// # out.eval()?;
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn attention(&self, keys: &Array, values: &Array, settings: &Attention) -> Array {
        let (&[batch, heads, queries, dim], &[_, kv_heads, stored, _], &[_, _, _, value_dim]) =
            (self.shape(), keys.shape(), values.shape())
        else {
            panic!("attention: {self:?}, {keys:?} and {values:?} must each have four axes")
        };
        let fits = keys.shape() == [if settings.pages.is_some() { 1 } else { batch }, kv_heads, stored, dim]
            && values.shape()[..3] == keys.shape()[..3]
            && heads.is_multiple_of(kv_heads);
        assert!(fits, "attention: the queries {self:?} do not fit the keys {keys:?} and values {values:?}");
        assert!(
            stored * dim > 0 && dim.max(value_dim) <= MAX_DIM,
            "attention: needs keys, of 1 to {MAX_DIM} features, not {keys:?} and {values:?}"
        );
        assert!(
            [self, keys, values].iter().all(|x| x.dtype().is_float()),
            "attention: {self:?}, {keys:?} and {values:?} must be floats"
        );

        let (paging, table) = settings.page_table(self, keys).unzip();
        let most_keys = paging.zip(table.as_ref()).map_or(stored, |(it, table)| table.dim(1) * it.page_size as usize);
        let mask = settings.mask.as_ref().map(|mask| {
            let scores = if mask.dtype() == DType::Bool {
                mask.select(fixed(0.0), fixed(f32::NEG_INFINITY))
            } else {
                mask.astype(DType::F32)
            };
            scores.broadcast_to([batch, heads, queries, most_keys])
        });
        let sinks = settings.sinks.as_ref().map(|sinks| sinks.astype(DType::F32).broadcast_to([batch, heads]));
        let op = Op::Attention(graph::Attention {
            batch,
            heads,
            kv_heads,
            queries,
            keys: most_keys,
            dim,
            value_dim,
            scale: settings.scale.unwrap_or((dim as f32).sqrt().recip()).to_bits(),
            soft_cap: settings.soft_cap.map(f32::to_bits),
            causal: settings.causal,
            window: settings.window.filter(|&window| window < most_keys).map(|window| window as u32),
            masked: mask.is_some(),
            has_sinks: sinks.is_some(),
            paging,
            result: graph::AttentionResult::Output,
        });
        let lengths = settings.lengths(self, most_keys);
        let optional = [&mask, &sinks, &table].into_iter().flatten();
        let inputs = Vec::from_iter([self, keys, values, &lengths].into_iter().chain(optional));
        self.device().node(op, &inputs, self.dtype(), &[batch, heads, queries, value_dim])
    }
}
