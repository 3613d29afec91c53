//! Llama, and the many models that have its shape.

use super::{Family, relu};
use crate::lm::layers::{Block, Decoder, GatedMlp, GroupedAttention, Heads, Rotation};
use crate::lm::{Config, Layer, Network};
use crate::{Error, Result};
use serde_json::json;

pub const LLAMA: Family = Family {
    defaults: || json!({ "max_position_embeddings": 2048, "eos_token_id": 2 }),
    weights: relu::weights,
    ..Family::new("llama", build)
};

fn build(config: &Config) -> Result<Box<dyn Network>> {
    refuse_window(config)?;
    let rotation = Rotation::new(config)?;
    Ok(Box::new(Decoder::new(config, |_| {
        let mlp: Box<dyn Layer> = if relu::is_sparse(config) {
            Box::new(relu::ReluMlp::new(config)?)
        } else {
            Box::new(GatedMlp::new(config)?)
        };
        Block::new(config, GroupedAttention::new(config, Heads::new(config, Some(&rotation))?)?, mlp)
    })?))
}

/// For a family without a window. Given one, transformers applies it to its cache and not to its mask.
pub fn refuse_window(config: &Config) -> Result<()> {
    let context = config.size("max_position_embeddings")?;
    let is_short = config["use_sliding_window"] != false
        && config["sliding_window"].as_f64().is_some_and(|window| (1.0..context as f64).contains(&window));
    let mut kinds = config["layer_types"].as_array().into_iter().flatten();
    if is_short || kinds.any(|kind| kind != "full_attention") {
        return Err(Error::Invalid(format!("a sliding window is not supported in {}", config["model_type"])));
    }
    Ok(())
}
