//! Scaled dot-product attention.

use super::operand::fixed;
use crate::graph::{self, Op};
use crate::{Array, DType, INFER, Operand};

/// The most features in a head: one query must fit in workgroup memory.
const MAX_DIM: usize = 1024;

/// The settings of [`Array::attention`].
#[derive(Clone, Debug, Default)]
pub struct Attention {
    scale: Option<f32>,
    causal: bool,
    length: Option<Operand>,
    mask: Option<Array>,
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

    /// Only the first `length` keys and values exist, as in a cache with room to grow. The rest are never read.
    pub fn length(self, length: impl Into<Operand>) -> Self {
        Self { length: Some(length.into()), ..self }
    }

    /// Adds floats to the scores, or hides the keys where bools are false. It broadcasts to
    /// `[batch, heads, queries, keys]`.
    pub fn mask(self, mask: &Array) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }
}

impl Array {
    /// `softmax(scale * queries @ keys.t() + mask) @ values`, in f32 and without storing the scores.
    ///
    /// The queries are `[batch, heads, queries, features]`, and keys and values `[batch, kv_heads, keys, features]`.
    /// Query head `h` uses key head `h / (heads / kv_heads)`. A head has at most 1,024 features.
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
        let fits = keys.shape() == [batch, kv_heads, stored, dim]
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

        let length = settings.length.clone().unwrap_or(stored.into());
        let length = length.position(
            "attention",
            self,
            stored + 1,
            "attention: the length is {index}, and must be below {limit}",
        );
        let mut inputs = vec![self.clone(), keys.clone(), values.clone(), length];
        if let Some(mask) = &settings.mask {
            let scores = if mask.dtype() == DType::Bool {
                mask.select(fixed(0.0), fixed(f32::NEG_INFINITY))
            } else {
                mask.astype(DType::F32)
            };
            inputs.push(scores.broadcast_to([batch, heads, queries, stored]));
        }
        let (scale, causal) = (settings.scale.unwrap_or((dim as f32).sqrt().recip()).to_bits(), settings.causal);
        let op = Op::Attention(graph::Attention {
            batch,
            heads,
            kv_heads,
            queries,
            keys: stored,
            dim,
            value_dim,
            scale,
            causal,
            masked: settings.mask.is_some(),
        });
        self.device().node(op, &inputs.iter().collect::<Vec<_>>(), self.dtype(), &[batch, heads, queries, value_dim])
    }
}

/// The operation `attention` in plainer ones, given its flat inputs. It stores the scores.
pub(crate) fn attention_by_definition(attention: &graph::Attention, inputs: &[Array]) -> Array {
    let graph::Attention { batch, heads, kv_heads, queries, keys, scale, causal, .. } = *attention;
    let (device, length, group) = (inputs[0].device(), &inputs[3], heads / kv_heads);
    let (key, query) = (device.iota(keys), device.iota(queries).expand_dims(1));
    let q = inputs[0].astype(DType::F32).reshape([batch, kv_heads, group * queries, INFER]);
    // The unused part of a cache may hold anything.
    let [k, v] = [&inputs[1], &inputs[2]].map(|cache| {
        let cache = cache.astype(DType::F32).reshape([batch, kv_heads, keys, INFER]);
        key.less(length).expand_dims(1).select(cache, fixed(0))
    });
    let scores = (q.matmul(k.t()) * f32::from_bits(scale)).shaped(&[batch, heads, queries, keys]);
    let is_seen = if causal { (key + queries).less_equal(query + length) } else { key.less(length) };
    let (scores, is_seen) = match inputs.get(4).map(|mask| mask.shaped(scores.shape())) {
        Some(mask) => (scores + &mask, is_seen & mask.not_equal(fixed(f32::NEG_INFINITY))),
        None => (scores, is_seen),
    };
    // The second `select` keeps whatever a hidden key's value holds out of the scores' cotangent.
    let weights = is_seen.select(is_seen.select(scores, fixed(f32::NEG_INFINITY)).softmax(-1), fixed(0));
    weights.shaped(&[batch, kv_heads, group * queries, keys]).matmul(v)
}
