//! Causal self-attention, and its cache.

use super::{Linear, RmsNorm};
use crate::random::Key;
use crate::{Array, Attention, DType, INFER, Operand, Rope, module, tree};

/// The keys and values of the tokens so far, each `[batch, kv_heads, capacity, head_dim]`.
///
/// It is a [`Tree`](crate::Tree), so it can pass through a compiled function or a loop, and still be written in place.
#[derive(Clone, Debug)]
pub struct KvCache {
    /// Already rotated.
    pub keys: Array,
    /// In the same order.
    pub values: Array,
}
tree!(KvCache { keys, values });

impl KvCache {
    /// Makes room for `tokens` in all. The capacity grows to a power of two, so the cost for each token is constant.
    pub fn reserve(&mut self, tokens: usize) {
        for array in [&mut self.keys, &mut self.values].into_iter().filter(|array| array.dim(2) < tokens) {
            *array = array.pad(2, 0, tokens.next_power_of_two() - array.dim(2), 0);
        }
    }
}

/// Causal attention with grouped heads, and optionally rotary positions and a norm on each query and key.
#[derive(Clone, Debug)]
pub struct SelfAttention {
    /// From the width to `heads * head_dim`.
    pub q_proj: Linear,
    /// From the width to `kv_heads * head_dim`.
    pub k_proj: Linear,
    /// From the width to `kv_heads * head_dim`.
    pub v_proj: Linear,
    /// From `heads * head_dim` back to the width.
    pub o_proj: Linear,
    /// Applied to each head of the queries, before the rotation.
    pub q_norm: Option<RmsNorm>,
    /// Applied to each head of the keys, before the rotation.
    pub k_norm: Option<RmsNorm>,
    /// Rotates queries and keys by their position.
    pub rope: Option<Rope>,
    /// The features of one head.
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
}
module!(SelfAttention { q_proj, k_proj, v_proj, o_proj, q_norm, k_norm });

impl SelfAttention {
    /// A layer with random weights, no norms and no rotation.
    #[track_caller]
    pub fn new(key: &Key, width: usize, heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let [q, k, v, o] = key.split();
        Self {
            q_proj: Linear::new(&q, width, heads * head_dim),
            k_proj: Linear::new(&k, width, kv_heads * head_dim),
            v_proj: Linear::new(&v, width, kv_heads * head_dim),
            o_proj: Linear::new(&o, heads * head_dim, width),
            q_norm: None,
            k_norm: None,
            rope: None,
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
        }
    }

    /// An empty cache for `batch` sequences, with room for `capacity` tokens.
    pub fn cache(&self, batch: usize, capacity: usize, dtype: DType) -> KvCache {
        let weight = &self.k_proj.weight;
        let empty = weight.arrays()[0]
            .device()
            .zeros([batch, weight.shape()[0] / self.head_dim, capacity, self.head_dim], dtype);
        KvCache { keys: empty.clone(), values: empty }
    }

    /// Maps whole sequences of `[batch, tokens, width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        self.forward_cached(x, &mut self.cache(x.dim(0), x.dim(1), x.dtype()), 0)
    }

    /// Like [`SelfAttention::forward`], for tokens that follow the first `position` in `cache`, and are added to it.
    ///
    /// The cache must have room: see [`KvCache::reserve`].
    #[track_caller]
    pub fn forward_cached(&self, x: &Array, cache: &mut KvCache, position: impl Into<Operand>) -> Array {
        let &[batch, tokens, _] = x.shape() else { panic!("attention: {x:?} is not [batch, tokens, width]") };
        let position = x.device().full([], position, DType::U32);
        let heads = |linear: &Linear| linear.forward(x).reshape([batch, tokens, INFER, self.head_dim]);
        let placed = |heads: Array, norm: &Option<RmsNorm>| {
            let heads = norm.as_ref().map_or(heads.clone(), |norm| norm.forward(&heads)).swap_axes(1, 2);
            self.rope.as_ref().map_or(heads.clone(), |rope| heads.rope(rope, &position))
        };
        let (queries, keys, values) = (heads(&self.q_proj), heads(&self.k_proj), heads(&self.v_proj));
        cache.values.update(2, &position, &values.swap_axes(1, 2));
        // In this order, nothing needs one of the three products before the last is made, so they share a dispatch.
        let queries = placed(queries, &self.q_norm);
        cache.keys.update(2, &position, &placed(keys, &self.k_norm));
        let settings = Attention::new().causal().scale(self.scale).length(&position + tokens);
        let attended = queries.attention(&cache.keys, &cache.values, &settings);
        self.o_proj.forward(&attended.swap_axes(1, 2).reshape([batch, tokens, INFER]))
    }
}
