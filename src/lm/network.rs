//! The decoder that all the architectures share. They differ only in its settings.

use super::config::{Architecture, Config, Gains};
use crate::nn::{Embedding, KvCache, Linear, RmsNorm, SelfAttention, SwiGlu, SwitchGlu, top_k_router};
use crate::random::Key;
use crate::{Array, DType, Device, Rope, module};

/// Either kind of feed-forward block.
#[derive(Clone)]
struct FeedForward {
    dense: Option<SwiGlu>,
    router: Option<Linear>,
    experts: Option<SwitchGlu>,
    chosen: usize,
    renormalized: bool,
}

impl FeedForward {
    fn new(key: &Key, config: &Config, layer: usize) -> Self {
        let Some(experts) = config.experts.as_ref().filter(|experts| !experts.dense_layers.contains(&layer)) else {
            let SwiGlu { gate_proj, up_proj, down_proj } = SwiGlu::new(key, config.width, config.hidden);
            let [gate_proj, up_proj, down_proj] =
                [gate_proj, up_proj, down_proj].map(|linear| biased(linear, config.mlp_bias));
            return Self {
                dense: Some(SwiGlu { gate_proj, up_proj, down_proj }),
                router: None,
                experts: None,
                chosen: 0,
                renormalized: false,
            };
        };
        Self {
            dense: None,
            router: Some(Linear::new(key, config.width, experts.count)),
            experts: Some(SwitchGlu::new(key, config.width, experts.hidden, experts.count)),
            chosen: experts.chosen,
            renormalized: experts.renormalized,
        }
    }

    fn forward(&self, x: &Array) -> Array {
        let (Some(router), Some(experts)) = (&self.router, &self.experts) else {
            return self.dense.as_ref().expect("a block has one kind or the other").forward(x);
        };
        let (weights, chosen) = top_k_router(&router.forward(x).astype(DType::F32), self.chosen, self.renormalized);
        (experts.forward(x, &chosen) * weights.expand_dims(-1)).sum(-2)
    }
}

#[derive(Clone)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}
module!(Block {
    input_layernorm, self_attn, post_attention_layernorm,
    mlp.dense as "mlp", mlp.router as "mlp.gate", mlp.experts as "mlp.switch_mlp",
});

fn biased(linear: Linear, has_bias: bool) -> Linear {
    if has_bias { linear.with_bias() } else { linear }
}

#[derive(Clone)]
pub struct Network {
    embedding: Embedding,
    layers: Vec<Block>,
    pub norm: RmsNorm,
    lm_head: Option<Linear>,
    gains: Gains,
}
module!(Network { embedding as "model.embed_tokens", layers as "model.layers", norm as "model.norm", lm_head });

impl Network {
    /// A network of the right shape, whose parameters are still to be loaded.
    pub fn new(device: &Device, config: &Config, rope: Rope) -> Self {
        let &Config { architecture, width, heads, kv_heads, head_dim, vocabulary, attention_bias, .. } = config;
        let (key, norm) = (&Key::new(device, 0), |width| RmsNorm::new(device, width, config.eps));
        let block = |layer| {
            let plain = SelfAttention::new(key, width, heads, kv_heads, head_dim);
            let head_norm =
                matches!(architecture, Architecture::Qwen3 | Architecture::Qwen3Moe).then(|| norm(head_dim));
            let input_bias = attention_bias || architecture == Architecture::Qwen2;
            let self_attn = SelfAttention {
                q_proj: biased(plain.q_proj, input_bias),
                k_proj: biased(plain.k_proj, input_bias),
                v_proj: biased(plain.v_proj, input_bias),
                o_proj: biased(plain.o_proj, attention_bias),
                q_norm: head_norm.clone(),
                k_norm: head_norm,
                rope: Some(rope.clone()),
                scale: config.gains.attention.unwrap_or(plain.scale),
                head_dim,
            };
            Block {
                input_layernorm: norm(width),
                self_attn,
                post_attention_layernorm: norm(width),
                mlp: FeedForward::new(key, config, layer),
            }
        };
        Self {
            embedding: Embedding::new(key, vocabulary, width),
            layers: (0..config.layers).map(block).collect(),
            norm: norm(width),
            lm_head: (!config.tied).then(|| Linear::new(key, width, vocabulary)),
            gains: config.gains.clone(),
        }
    }

    pub fn caches(&self, capacity: usize, dtype: DType) -> Vec<KvCache> {
        self.layers.iter().map(|block| block.self_attn.cache(1, capacity, dtype)).collect()
    }

    /// The last hidden state of each of `tokens`, of which the first is number `position` of the sequence.
    ///
    /// The residual stream is f32, and what goes into products has the dtype of the caches.
    pub fn hidden(&self, tokens: &Array, position: &Array, caches: &mut [KvCache]) -> Array {
        let dtype = caches[0].keys.dtype();
        let mut x = self.embedding.forward(&tokens.expand_dims(0), DType::F32) * self.gains.embedding;
        for (block, cache) in self.layers.iter().zip(caches) {
            let attended =
                block.self_attn.forward_cached(&block.input_layernorm.forward(&x).astype(dtype), cache, position);
            x += attended.astype(DType::F32) * self.gains.residual;
            x += block.mlp.forward(&block.post_attention_layernorm.forward(&x).astype(dtype)).astype(DType::F32)
                * self.gains.residual;
        }
        x.squeeze(0)
    }

    /// In f32, because half types are too coarse to tell likely tokens apart.
    pub fn logits(&self, hidden: &Array) -> Array {
        let x = self.norm.forward(hidden);
        self.lm_head.as_ref().map_or_else(|| self.embedding.logits(&x), |head| head.forward(&x)) * self.gains.logits
    }
}
