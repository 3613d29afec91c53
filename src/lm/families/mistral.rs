//! Mistral, which is Llama with a sliding window, and Mixtral, which adds experts.

use super::Family;
use crate::Result;
use crate::lm::layers::{Block, Decoder, GatedMlp, GroupedAttention, Heads, Mixture, Rotation};
use crate::lm::{Config, Layer, Network};
use serde_json::json;

pub const MISTRAL: Family = Family {
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096, "eos_token_id": 2,
        })
    },
    ..Family::new("mistral", |config| build(config, |config| Ok(Box::new(GatedMlp::new(config)?))))
};

pub const MIXTRAL: Family = Family {
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 2,
        })
    },
    // transformers gives every layer of Mixtral the window, whatever its type.
    ..Family::new("mixtral", |config| {
        build(&config.with(&json!({ "layer_types": null })), |config| Ok(Box::new(Mixture::new(config)?)))
    })
};

fn build(config: &Config, mlp: fn(&Config) -> Result<Box<dyn Layer>>) -> Result<Box<dyn Network>> {
    let (rotation, window) = (Rotation::new(config)?, config.optional_size("sliding_window")?);
    Ok(Box::new(Decoder::new(config, |layer| {
        let window = if config.layer_is(layer, "sliding_attention", true)? { window } else { None };
        let heads = Heads { window, ..Heads::new(config, Some(&rotation))? };
        Block::new(config, GroupedAttention::new(config, heads)?, mlp(config)?)
    })?))
}
