//! Granite, dense or with experts: Llama with four multipliers.

use super::Family;
use super::llama::{LLAMA, refuse_window};
use crate::Result;
use crate::lm::layers::{Block, Decoder, GatedMlp, GroupedAttention, Heads, Mixture, Rotation};
use crate::lm::{Config, Layer, Network};
use serde_json::json;

pub const DENSE: Family = Family {
    defaults: LLAMA.defaults,
    ..Family::new("granite", |config| build(config, |config| Ok(Box::new(GatedMlp::new(config)?))))
};

pub const MIXTURE: Family = Family {
    defaults: || json!({ "max_position_embeddings": 2048, "eos_token_id": 2, "num_experts_per_tok": 2 }),
    ..Family::new("granitemoe", |config| build(config, |config| Ok(Box::new(Mixture::new(config)?))))
};

fn build(config: &Config, mlp: fn(&Config) -> Result<Box<dyn Layer>>) -> Result<Box<dyn Network>> {
    refuse_window(config)?;
    let rotation = Rotation::new(config)?;
    let gain = |key| config.optional_number(key).map(|gain| gain.unwrap_or(1.0));
    let decoder = Decoder::new(config, |_| {
        let mut heads = Heads::new(config, Some(&rotation))?;
        if !config.is_gguf {
            heads.scale = gain("attention_multiplier")?;
        }
        let block = Block::new(config, GroupedAttention::new(config, heads)?, mlp(config)?)?;
        Ok(Block { residual_gain: gain("residual_multiplier")?, ..block })
    })?;
    let (embedding_gain, logit_gain) = (gain("embedding_multiplier")?, gain("logits_scaling")?.recip());
    Ok(Box::new(Decoder { embedding_gain, logit_gain, ..decoder }))
}
