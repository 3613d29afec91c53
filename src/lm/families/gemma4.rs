//! Gemma 4: Gemma 3 with wider heads where attention is full. The small models share keys among layers and give each
//! layer an embedding of its own, and a large one has experts beside its MLP.

use super::Family;
use super::gemma3::{self, Norms, between};
use crate::checkpoint::Files;
use crate::lm::layers::{Activation, Decoder, GatedMlp, Heads, Mixture, Rotation, activation, linear, rms_norm};
use crate::lm::{Config, Context, Keys, Layer, Network, Weights};
use crate::nn::{Embedding, LoraLinear, RmsNorm};
use crate::{Array, DType, Error, INFER, Result, module};
use serde_json::json;

pub const GEMMA4: Family = Family {
    defaults: || {
        json!({
            "vocab_size": 262_144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072,
            "sliding_window": 512, "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
            "tie_word_embeddings": true, "eos_token_id": 1,
            "rope_parameters": {
                "sliding_attention": { "rope_theta": 1e4 },
                "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
            },
        })
    },
    aliases: &[("top_k_experts", "num_experts_per_tok"), ("expert_intermediate_size", "moe_intermediate_size")],
    weights,
    overflows_f16: true,
    ..Family::new("gemma4_text", build)
};

#[derive(Clone)]
struct Attention {
    q_proj: LoraLinear,
    /// Without it, the layer uses the keys and values of the last of its kind that has them.
    k_proj: Option<LoraLinear>,
    /// Without it, the values are the keys before their norm.
    v_proj: Option<LoraLinear>,
    o_proj: LoraLinear,
    heads: Heads,
    eps: f32,
}
module!(Attention { q_proj, k_proj, v_proj, o_proj, heads as "" });

impl Attention {
    fn new(config: &Config, rotation: &Rotation, is_sliding: bool, has_keys: bool) -> Result<Self> {
        let (width, has_bias) = (config.width()?, config.flag("attention_bias")?);
        let usual = Heads::new(config, Some(rotation))?.with_norms(config)?;
        let window = Some(config.size("sliding_window")?).filter(|_| is_sliding);
        let heads = Heads { window, scale: 1.0, k_norm: usual.k_norm.clone().filter(|_| has_keys), ..usual };
        let k_proj = has_keys.then(|| linear(config, width, heads.kv_count * heads.dim, has_bias));
        let has_values = is_sliding || !config.flag("attention_k_eq_v")?;
        Ok(Self {
            q_proj: linear(config, width, heads.count * heads.dim, has_bias),
            v_proj: k_proj.clone().filter(|_| has_values),
            k_proj,
            o_proj: linear(config, heads.count * heads.dim, width, has_bias),
            eps: rms_norm(config, 1)?.eps,
            heads,
        })
    }

    fn forward(&self, x: &Array, shared: &mut Option<Keys>, context: &mut Context) -> Array {
        let queries = self.q_proj.forward(x);
        if let Some(keys) = self.k_proj.as_ref().map(|k_proj| k_proj.forward(x)) {
            let values = self.v_proj.as_ref().map_or(keys.clone(), |v_proj| v_proj.forward(x));
            *shared = Some(self.heads.remember(&keys, &self.heads.split(&values).rms_norm(None, self.eps), context));
        }
        self.o_proj.forward(&self.heads.attend(&queries, shared.as_ref().expect("`build` has checked"), context))
    }
}

#[derive(Clone)]
struct Experts {
    mixture: Mixture,
    /// The router's own norm has this weight, over the root of the width.
    router_scale: Array,
    per_expert_scale: Array,
    pre_feedforward_layernorm_2: RmsNorm,
    post_feedforward_layernorm_1: RmsNorm,
    post_feedforward_layernorm_2: RmsNorm,
}
module!(Experts {
    mixture.gate as "router.proj", mixture.switch_mlp as "switch_mlp", router_scale as "router.scale",
    per_expert_scale as "router.per_expert_scale",
    pre_feedforward_layernorm_2, post_feedforward_layernorm_1, post_feedforward_layernorm_2,
});

impl Experts {
    fn new(config: &Config) -> Result<Self> {
        let norm = rms_norm(config, config.width()?)?;
        Ok(Self {
            mixture: Mixture::new(config)?,
            router_scale: norm.weight.clone(),
            per_expert_scale: config.device().ones([config.size("num_experts")?], DType::F32),
            pre_feedforward_layernorm_2: norm.clone(),
            post_feedforward_layernorm_1: norm.clone(),
            post_feedforward_layernorm_2: norm,
        })
    }

    /// The experts' result for the residual stream `x`, together with that of the MLP.
    fn forward(&self, x: &Array, of_mlp: &Array, dtype: DType) -> Array {
        let (before, after) = (&self.pre_feedforward_layernorm_2, &self.post_feedforward_layernorm_2);
        let routed = x.rms_norm(Some(&self.router_scale), before.eps) / (x.dim(-1) as f32).sqrt();
        let (weights, experts) = self.mixture.route(&routed.astype(dtype));
        let weights = weights * self.per_expert_scale.take(&experts, 0);
        self.post_feedforward_layernorm_1.forward(&of_mlp.astype(DType::F32))
            + between(before, after, x, dtype, |x| self.mixture.mix(x, &weights, &experts))
    }
}

/// What adds a layer's own embedding to the residual stream.
#[derive(Clone)]
struct LayerInput {
    per_layer_input_gate: LoraLinear,
    per_layer_projection: LoraLinear,
    post_per_layer_input_norm: RmsNorm,
    activation: Activation,
}
module!(LayerInput { per_layer_input_gate, per_layer_projection, post_per_layer_input_norm });

impl LayerInput {
    fn new(config: &Config, features: usize) -> Result<Self> {
        Ok(Self {
            per_layer_input_gate: linear(config, config.width()?, features, false),
            per_layer_projection: linear(config, features, config.width()?, false),
            post_per_layer_input_norm: rms_norm(config, config.width()?)?,
            activation: activation(config, "hidden_act")?,
        })
    }

    fn forward(&self, x: &Array, input: &Array, dtype: DType) -> Array {
        let gated = (self.activation)(&self.per_layer_input_gate.forward(&x.astype(dtype))) * input;
        self.post_per_layer_input_norm
            .forward(&self.per_layer_projection.forward(&gated.astype(dtype)).astype(DType::F32))
    }
}

#[derive(Clone)]
struct Block {
    norms: Norms,
    self_attn: Attention,
    mlp: GatedMlp,
    experts: Option<Experts>,
    input: Option<LayerInput>,
    layer_scalar: Array,
}
module!(Block { norms as "", self_attn, mlp, experts as "", input as "", layer_scalar });

impl Block {
    /// `shared` has the last keys of a layer with full attention, and of one with a window.
    fn forward(&self, x: &Array, input: Option<Array>, shared: &mut [Option<Keys>; 2], context: &mut Context) -> Array {
        let (norms, dtype) = (&self.norms, context.dtype());
        let shared = &mut shared[usize::from(self.self_attn.heads.window.is_some())];
        let attention = |x: &Array| self.self_attn.forward(x, shared, context);
        let mut x = x + between(&norms.input_layernorm, &norms.post_attention_layernorm, x, dtype, attention);
        x += between(&norms.pre_feedforward_layernorm, &norms.post_feedforward_layernorm, &x, dtype, |normal| {
            let of_mlp = self.mlp.forward(normal, context);
            self.experts.as_ref().map_or(of_mlp.clone(), |experts| experts.forward(&x, &of_mlp, dtype))
        });
        if let Some((layer, input)) = self.input.as_ref().zip(input) {
            x += layer.forward(&x, &input, dtype);
        }
        x * &self.layer_scalar
    }
}

/// The embeddings of all the layers.
#[derive(Clone)]
struct LayerEmbeddings {
    embed_tokens_per_layer: Embedding,
    per_layer_model_projection: LoraLinear,
    per_layer_projection_norm: RmsNorm,
}
module!(LayerEmbeddings { embed_tokens_per_layer, per_layer_model_projection, per_layer_projection_norm });

impl LayerEmbeddings {
    fn new(config: &Config, features: usize) -> Result<Self> {
        let (vocabulary, all) = (config.size("vocab_size_per_layer_input")?, config.layers()? * features);
        Ok(Self {
            embed_tokens_per_layer: Embedding::new(&config.key(), vocabulary, all),
            per_layer_model_projection: linear(config, config.width()?, all, false),
            per_layer_projection_norm: rms_norm(config, features)?,
        })
    }

    /// `[batch, tokens, layers, features]`, given the tokens and their usual embeddings.
    fn forward(&self, tokens: &Array, x: &Array, dtype: DType) -> Array {
        let features = self.per_layer_projection_norm.weight.size();
        let shape = [x.dim(0), x.dim(1), INFER, features];
        let own = self.embed_tokens_per_layer.forward(tokens, DType::F32).reshape(shape) * (features as f32).sqrt();
        let projected = self.per_layer_model_projection.forward(&x.astype(dtype)).astype(DType::F32).reshape(shape);
        (self.per_layer_projection_norm.forward(&(projected / (x.dim(-1) as f32).sqrt())) + own) * 0.5f32.sqrt()
    }
}

#[derive(Clone)]
struct Gemma4 {
    ends: Decoder,
    layers: Vec<Block>,
    embeddings: Option<LayerEmbeddings>,
}
module!(Gemma4 { ends as "", layers as "model.layers", embeddings as "model" });

impl Network for Gemma4 {
    fn hidden(&self, tokens: &Array, context: &mut Context) -> Array {
        let (mut x, mut shared) = (self.ends.embed(tokens), [None, None]);
        let inputs = self.embeddings.as_ref().map(|embeddings| embeddings.forward(tokens, &x, context.dtype()));
        for (layer, block) in (0..).zip(&self.layers) {
            context.record(&x);
            x = block.forward(&x, inputs.as_ref().map(|inputs| inputs.at(2, layer)), &mut shared, context);
        }
        self.ends.norm.forward(&x)
    }

    fn logits(&self, hidden: &Array) -> Array {
        self.ends.logits(hidden)
    }
}

/// The first layer that has no keys of its own.
fn first_sharing(config: &Config) -> Result<usize> {
    Ok(config.layers()?.saturating_sub(config.optional_size("num_kv_shared_layers")?.unwrap_or(0)))
}

/// The settings of one layer.
fn of_layer(config: &Config, layer: usize, is_sliding: bool) -> Result<Config> {
    let kind = if is_sliding { "sliding_attention" } else { "full_attention" };
    let mut changes =
        json!({ "hidden_act": config["hidden_activation"], "rope_scaling": config["rope_parameters"][kind] });
    if layer >= first_sharing(config)? && config.flag("use_double_wide_mlp")? {
        changes["intermediate_size"] = (2 * config.size("intermediate_size")?).into();
    }
    if let Some(all) = config["per_layer_config"].as_object() {
        let own = all.iter().find(|(number, _)| number.parse() == Ok(layer));
        return Ok(own.into_iter().fold(config.with(&changes), |config, (_, own)| config.with(own)));
    }
    if !is_sliding {
        changes["head_dim"] = config["global_head_dim"].clone();
        if config.flag("attention_k_eq_v")? && !config["num_global_key_value_heads"].is_null() {
            changes["num_key_value_heads"] = config["num_global_key_value_heads"].clone();
        }
    }
    Ok(config.with(&changes))
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    config.require("use_bidirectional_attention", &[json!("vision")])?;
    let (count, features) = (config.layers()?, config.optional_size("hidden_size_per_layer_input")?);
    // The rotation and the size of a head of the last layer with keys, for each kind.
    let mut kinds: [Option<(Rotation, usize)>; 2] = [None, None];
    let block = |layer: usize| {
        // transformers gives the last layer no window, whatever the config says. llama.cpp has no such rule.
        let may_slide = layer + 1 < count || config.is_gguf;
        let is_sliding = config.layer_is(layer, "sliding_attention", layer % 6 != 5)? && may_slide;
        let (own, has_keys) = (&of_layer(config, layer, is_sliding)?, layer < first_sharing(config)?);
        let (heads, kind) = (Heads::new(own, None)?, &mut kinds[usize::from(is_sliding)]);
        if has_keys && kind.as_ref().is_none_or(|(_, dim)| *dim != heads.dim) {
            *kind = Some((Rotation::new(own)?, heads.dim));
        }
        let Some((rotation, _)) = kind.as_ref().filter(|(_, dim)| *dim == heads.dim) else {
            return Err(Error::Invalid(format!("layer {layer} shares keys, and no layer of its kind has any")));
        };
        Ok(Block {
            norms: Norms::new(own)?,
            self_attn: Attention::new(own, rotation, is_sliding, has_keys)?,
            mlp: GatedMlp::new(own)?,
            experts: own.flag("enable_moe_block")?.then(|| Experts::new(own)).transpose()?,
            input: features.map(|features| LayerInput::new(own, features)).transpose()?,
            layer_scalar: config.device().ones([1], DType::F32),
        })
    };
    Ok(Box::new(Gemma4 {
        layers: (0..count).map(block).collect::<Result<_>>()?,
        ends: gemma3::scaled(config, Decoder::without_layers(config)?)?,
        embeddings: features.map(|features| LayerEmbeddings::new(config, features)).transpose()?,
    }))
}

/// Checkpoints have projections of keys and values even for the layers that share those of others.
fn weights(config: &Config, files: Files) -> Result<Weights> {
    let mut weights = config.weights(files)?;
    for layer in first_sharing(config)?..config.layers()? {
        let unused = ["k_proj", "v_proj", "k_norm"].map(|name| format!("model.layers.{layer}.self_attn.{name}."));
        weights.retain(|name, _| !unused.iter().any(|prefix| name.starts_with(prefix)));
    }
    Ok(weights)
}
