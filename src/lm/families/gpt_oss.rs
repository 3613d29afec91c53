//! gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamped gate.

use super::Family;
use crate::checkpoint::{Files, Tensor, TensorType};
use crate::lm::layers::{Block, Decoder, GroupedAttention, Heads, Mixture, Rotation, rope_settings};
use crate::lm::{Config, Context, Layer, Network, Weights};
use crate::nn::SwitchLinear;
use crate::quant::Format;
use crate::{Array, DType, Error, Quantized, Result, Weight, module};
use serde_json::json;

pub const GPT_OSS: Family = Family {
    defaults: || {
        json!({
            "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5, "rope_theta": 150_000, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
            "swiglu_limit": 7, "attention_bias": true,
        })
    },
    weights,
    overflows_f16: true,
    ..Family::new("gpt_oss", build)
};

#[derive(Clone)]
struct Experts {
    mixture: Mixture,
    /// Each is `[experts, outputs]`.
    gate_bias: Array,
    up_bias: Array,
    down_bias: Array,
    steepness: f32,
    limit: f32,
}
module!(Experts {
    mixture.gate as "router", mixture.switch_mlp as "switch_mlp", gate_bias as "switch_mlp.gate_proj.bias",
    up_bias as "switch_mlp.up_proj.bias", down_bias as "switch_mlp.down_proj.bias",
});

impl Experts {
    fn new(config: &Config) -> Result<Self> {
        let plain = Mixture::new(config)?;
        let bias = |layer: &SwitchLinear| config.device().zeros(&layer.weight.shape()[..2], DType::F32);
        Ok(Self {
            gate_bias: bias(&plain.switch_mlp.gate_proj),
            up_bias: bias(&plain.switch_mlp.up_proj),
            down_bias: bias(&plain.switch_mlp.down_proj),
            mixture: Mixture { gate: plain.gate.with_bias(), ..plain },
            steepness: config.number("swiglu_alpha")?,
            limit: config.number("swiglu_limit")?,
        })
    }
}

impl Layer for Experts {
    fn forward(&self, x: &Array, _: &mut Context) -> Array {
        let ((weights, experts), layers, each) = (self.mixture.route(x), &self.mixture.switch_mlp, x.expand_dims(-2));
        let biased = |layer: &SwitchLinear, bias: &Array, x: &Array| {
            layer.forward(x, &experts).astype(DType::F32) + bias.take(&experts, 0)
        };
        let gate = biased(&layers.gate_proj, &self.gate_bias, &each).minimum(self.limit);
        let up = biased(&layers.up_proj, &self.up_bias, &each).clip(-self.limit, self.limit);
        let hidden = ((up + 1) * &gate * (&gate * self.steepness).sigmoid()).astype(x.dtype());
        (biased(&layers.down_proj, &self.down_bias, &hidden) * weights.expand_dims(-1)).sum(-2)
    }
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    let usual =
        json!({ "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 });
    let rope = Some(rope_settings(config.json())).filter(|rope| !rope.is_null()).unwrap_or(&usual);
    let rotation = Rotation::new(&config.with(&json!({ "rope_scaling": rope })))?;
    Ok(Box::new(Decoder::new(config, |layer| {
        let is_sliding = config.layer_is(layer, "sliding_attention", layer % 2 == 0)?;
        let plain = Heads::new(config, Some(&rotation))?;
        let heads = Heads {
            window: config.optional_size("sliding_window")?.filter(|_| is_sliding),
            sinks: Some(config.device().zeros([plain.count], DType::F32)),
            ..plain
        };
        Block::new(config, GroupedAttention::new(config, heads)?, Box::new(Experts::new(config)?))
    })?))
}

/// Turns `NAME_blocks` and `NAME_scales` into a weight `NAME.weight` in mxfp4, which has the same bytes.
fn join_blocks(files: &mut Files) -> Result<()> {
    for name in Vec::from_iter(files.tensors.keys().filter_map(|name| Some(name.strip_suffix("_blocks")?.to_owned()))) {
        let [blocks, scales] = ["blocks", "scales"].map(|part| files.tensors.shift_remove(&format!("{name}_{part}")));
        let blocks = blocks.filter(|blocks| *blocks.dtype() == TensorType::Dense(DType::U8));
        let (Some(&[experts, rows, groups, 16]), Some(scales)) = (blocks.as_ref().map(Tensor::shape), scales) else {
            return Err(Error::Invalid(format!("`{name}_blocks` and its scales are not mxfp4")));
        };
        let codes = blocks.map(|blocks| Tensor::new(blocks, [experts, rows, 4 * groups], DType::U32));
        files.insert(&format!("{name}.weight"), Some(Format::Mxfp4), codes.into_iter().chain([scales]).collect())?;
    }
    Ok(())
}

/// Of each expert, the rows from `first` on.
fn every_other_row(weight: &Weight, first: usize) -> Result<Weight> {
    let half = |array: &Array| array.slice_step(1, first.min(array.dim(1)).., 2);
    match weight.format() {
        Some(format) => {
            Quantized::from_arrays(format, weight.arrays().into_iter().map(half).collect()).map(Weight::from)
        }
        None => Ok(half(&weight.to_dense()).into()),
    }
}

/// In transformers' layout, the rows of an expert's gate and up projections alternate, and dense ones are transposed.
fn weights(config: &Config, mut files: Files) -> Result<Weights> {
    let renamed = |name: String| {
        let name =
            name.replace(".experts.gate_up_proj", ".switch_mlp.alternating_proj").replace("_proj_bias", "_proj.bias");
        if name.ends_with("_proj") { name.replace(".experts.", ".switch_mlp.") + ".transposed" } else { name }
    };
    files.tensors = files.tensors.into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
    join_blocks(&mut files)?;
    let is_packed = config["quantization_config"]["quant_method"] == "mxfp4";
    let config = if is_packed { &config.with(&json!({ "quantization_config": null })) } else { config };
    let mut weights = Weights::new();
    for (name, weight) in config.weights(files)? {
        let (name, weight) = match name.strip_suffix(".transposed").filter(|_| weight.shape().len() == 3) {
            Some(module) => (format!("{module}.weight"), weight.to_dense().t().into()),
            None => (name, weight),
        };
        if name.contains(".alternating_proj.") && weight.shape().len() > 1 {
            for (first, role) in [".gate_proj.", ".up_proj."].into_iter().enumerate() {
                weights.insert(name.replace(".alternating_proj.", role), every_other_row(&weight, first)?);
            }
        } else {
            weights.insert(name, weight);
        }
    }
    Ok(weights)
}
