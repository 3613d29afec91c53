//! Gemma 3: a norm on both sides of each layer, and a sliding window in five layers of six.

use super::Family;
use crate::checkpoint::Files;
use crate::lm::layers::{Decoder, GatedMlp, GroupedAttention, Heads, Rotation, rms_norm};
use crate::lm::weights::add_one;
use crate::lm::{Config, Context, Layer, Network, Weights};
use crate::nn::RmsNorm;
use crate::{Array, DType, Result, module};
use serde_json::{Value, json};

pub const GEMMA3: Family = Family {
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072, "sliding_window": 4096,
            "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": true,
            "eos_token_id": 1,
        })
    },
    weights,
    overflows_f16: true,
    ..Family::new("gemma3_text", build)
};

/// The norms around the two halves of a block.
#[derive(Clone)]
pub struct Norms {
    pub input_layernorm: RmsNorm,
    pub post_attention_layernorm: RmsNorm,
    pub pre_feedforward_layernorm: RmsNorm,
    pub post_feedforward_layernorm: RmsNorm,
}
module!(Norms { input_layernorm, post_attention_layernorm, pre_feedforward_layernorm, post_feedforward_layernorm });

impl Norms {
    pub fn new(config: &Config) -> Result<Self> {
        let norm = rms_norm(config, config.width()?)?;
        Ok(Self {
            input_layernorm: norm.clone(),
            post_attention_layernorm: norm.clone(),
            pre_feedforward_layernorm: norm.clone(),
            post_feedforward_layernorm: norm,
        })
    }
}

/// `after(layer(before(x)))` in f32, where the layer gets `dtype`.
pub fn between(
    before: &RmsNorm,
    after: &RmsNorm,
    x: &Array,
    dtype: DType,
    layer: impl FnOnce(&Array) -> Array,
) -> Array {
    after.forward(&layer(&before.forward(x).astype(dtype)).astype(DType::F32))
}

#[derive(Clone)]
struct Block {
    norms: Norms,
    self_attn: GroupedAttention,
    mlp: GatedMlp,
}
module!(Block { norms as "", self_attn, mlp });

impl Layer for Block {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let (norms, dtype) = (&self.norms, context.dtype());
        let attention = |x: &Array| self.self_attn.forward(x, context);
        let x = x + between(&norms.input_layernorm, &norms.post_attention_layernorm, x, dtype, attention);
        let mlp = |x: &Array| self.mlp.forward(x, context);
        &x + between(&norms.pre_feedforward_layernorm, &norms.post_feedforward_layernorm, &x, dtype, mlp)
    }
}

/// The rotations of the layers with full attention, and of those with a window.
fn rotations(config: &Config) -> Result<[Rotation; 2]> {
    let (by_kind, mut full) = (&config["rope_parameters"], json!({}));
    for settings in [&by_kind["full_attention"], &config["rope_scaling"]].into_iter().filter_map(Value::as_object) {
        settings.iter().for_each(|(key, value)| full[key] = value.clone());
    }
    let sliding = json!({ "rope_scaling": by_kind["sliding_attention"], "rope_theta": config["rope_local_base_freq"] });
    let plain = config.with(&json!({ "rope_parameters": null }));
    Ok([Rotation::new(&plain.with(&json!({ "rope_scaling": full })))?, Rotation::new(&plain.with(&sliding))?])
}

/// The embedding and the output layer, which Gemma 4 has too.
pub fn scaled(config: &Config, decoder: Decoder) -> Result<Decoder> {
    let (embedding_gain, logit_cap) =
        ((config.width()? as f32).sqrt(), config.optional_number("final_logit_softcapping")?);
    Ok(Decoder { embedding_gain, logit_cap, ..decoder })
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    config.require("use_bidirectional_attention", &[json!(false)])?;
    config.require("attn_logit_softcapping", &[])?;
    let config = &config.with(&json!({ "hidden_act": config["hidden_activation"] }));
    let rotations = rotations(config)?;
    let decoder = Decoder::new(config, |layer| {
        let usual = !(layer + 1).is_multiple_of(config.size("sliding_window_pattern")?);
        let is_sliding = config.layer_is(layer, "sliding_attention", usual)?;
        let heads = Heads {
            window: config.optional_size("sliding_window")?.filter(|_| is_sliding),
            scale: config.number("query_pre_attn_scalar")?.sqrt().recip(),
            ..Heads::new(config, Some(&rotations[usize::from(is_sliding)]))?.with_norms(config)?
        };
        let (self_attn, mlp) = (GroupedAttention::new(config, heads)?, GatedMlp::new(config)?);
        Ok(Block { norms: Norms::new(config)?, self_attn, mlp })
    })?;
    Ok(Box::new(scaled(config, decoder)?))
}

/// A norm multiplies by one more than its stored weight. GGUF has added that already.
fn weights(config: &Config, files: Files) -> Result<Weights> {
    let mut weights = config.weights(files)?;
    add_one(&mut weights, |name| !config.is_gguf && name.ends_with("norm.weight"));
    Ok(weights)
}
