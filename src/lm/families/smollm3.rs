//! SmolLM3: Llama with some layers that have no positions.

use super::Family;
use crate::lm::layers::{Block, Decoder, GatedMlp, GroupedAttention, Heads, Rotation};
use crate::lm::{Config, Network};
use crate::{Error, Result};
use serde_json::{Value, json};

pub const SMOLLM3: Family = Family {
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6,
            "no_rope_layer_interval": 4, "tie_word_embeddings": true, "eos_token_id": 128_001,
        })
    },
    ..Family::new("smollm3", build)
};

/// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
fn rotates(config: &Config, layer: usize) -> Result<bool> {
    match &config["no_rope_layers"] {
        Value::Null => Ok(!(layer + 1).is_multiple_of(config.size("no_rope_layer_interval")?)),
        list => (list[layer].as_u64().map(|entry| entry != 0).or(list[layer].as_bool()))
            .ok_or_else(|| Error::Invalid(format!("its no_rope_layers has no 0 or 1 for layer {layer}"))),
    }
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    let rotation = Rotation::new(config)?;
    Ok(Box::new(Decoder::new(config, |layer| {
        let rotates = rotates(config, layer)?;
        let has_window = config.layer_is(layer, "sliding_attention", !rotates && config.flag("use_sliding_window")?)?;
        let window = if has_window { config.optional_size("sliding_window")? } else { None };
        let heads = Heads { window, ..Heads::new(config, rotates.then_some(&rotation))? };
        Block::new(config, GroupedAttention::new(config, heads)?, Box::new(GatedMlp::new(config)?))
    })?))
}
