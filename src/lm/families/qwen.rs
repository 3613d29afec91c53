//! Qwen2, with a bias on its queries, keys and values, and Qwen3, with a norm on the first two.

use super::Family;
use crate::Result;
use crate::lm::layers::{Block, Decoder, GatedMlp, GroupedAttention, Heads, Mixture, Rotation};
use crate::lm::{Config, Layer, Network};
use serde_json::json;

pub const QWEN2: Family = Family {
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096,
            "max_window_layers": 28,
        })
    },
    ..Family::new("qwen2", qwen2)
};

pub const QWEN3: Family = Family {
    defaults: || {
        let mut defaults = (QWEN2.defaults)();
        defaults["head_dim"] = 128.into();
        defaults
    },
    ..Family::new("qwen3", qwen3)
};

pub const QWEN3_MOE: Family = Family {
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "num_key_value_heads": 4, "sliding_window": 4096,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        })
    },
    ..Family::new("qwen3_moe", qwen3_moe)
};

/// The heads of a layer that may have a window, if `is_windowed`.
fn heads(config: &Config, rotation: &Rotation, is_windowed: bool) -> Result<Heads> {
    let has_window = is_windowed && config.flag("use_sliding_window")?;
    let window = if has_window { config.optional_size("sliding_window")? } else { None };
    Ok(Heads { window, ..Heads::new(config, Some(rotation))? })
}

/// In a dense model, only the layers from `max_window_layers` on.
fn is_windowed(config: &Config, layer: usize) -> Result<bool> {
    config.layer_is(layer, "sliding_attention", layer >= config.optional_size("max_window_layers")?.unwrap_or(0))
}

fn qwen2(config: &Config) -> Result<Box<dyn Network>> {
    let (rotation, biased) = (Rotation::new(config)?, config.with(&json!({ "attention_bias": true })));
    Ok(Box::new(Decoder::new(config, |layer| {
        let mut attention = GroupedAttention::new(&biased, heads(config, &rotation, is_windowed(config, layer)?)?)?;
        attention.o_proj.base.bias = None;
        Block::new(config, attention, Box::new(GatedMlp::new(config)?))
    })?))
}

fn qwen3(config: &Config) -> Result<Box<dyn Network>> {
    let rotation = Rotation::new(config)?;
    Ok(Box::new(Decoder::new(config, |layer| {
        let heads = heads(config, &rotation, is_windowed(config, layer)?)?.with_norms(config)?;
        Block::new(config, GroupedAttention::new(config, heads)?, Box::new(GatedMlp::new(config)?))
    })?))
}

fn qwen3_moe(config: &Config) -> Result<Box<dyn Network>> {
    let (rotation, every) = (Rotation::new(config)?, config.optional_size("decoder_sparse_step")?.unwrap_or(1));
    Ok(Box::new(Decoder::new(config, |layer| {
        let is_listed = config["mlp_only_layers"].as_array().is_some_and(|dense| dense.contains(&json!(layer)));
        let mlp: Box<dyn Layer> = if is_listed || !(layer + 1).is_multiple_of(every) {
            Box::new(GatedMlp::new(config)?)
        } else {
            Box::new(Mixture { renormalized: config.flag("norm_topk_prob")?, ..Mixture::new(config)? })
        };
        let heads = heads(config, &rotation, config.layer_is(layer, "sliding_attention", true)?)?;
        Block::new(config, GroupedAttention::new(config, heads.with_norms(config)?)?, mlp)
    })?))
}
