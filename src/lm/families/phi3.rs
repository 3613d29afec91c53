//! Phi-3 and Phi-4: Llama with its projections joined, and with LongRoPE.

use super::Family;
use crate::lm::layers::{Activation, Block, Decoder, Heads, Rotation, activation, linear, rope_settings};
use crate::lm::settings::first;
use crate::lm::{Config, Context, Layer, Network};
use crate::nn::LoraLinear;
use crate::{Array, Result, module};
use serde_json::json;

pub const PHI3: Family = Family {
    defaults: || {
        json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "eos_token_id": 32_000,
        })
    },
    ..Family::new("phi3", build)
};

#[derive(Clone)]
struct Attention {
    qkv_proj: LoraLinear,
    o_proj: LoraLinear,
    heads: Heads,
}
module!(Attention { qkv_proj, o_proj });

impl Layer for Attention {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        self.o_proj.forward(&self.heads.attend_fused(&self.qkv_proj.forward(x), context))
    }
}

#[derive(Clone)]
struct Mlp {
    gate_up_proj: LoraLinear,
    down_proj: LoraLinear,
    activation: Activation,
}
module!(Mlp { gate_up_proj, down_proj });

impl Layer for Mlp {
    fn forward(&self, x: &Array, _: &mut Context) -> Array {
        let halves = self.gate_up_proj.forward(x).split(2, -1);
        self.down_proj.forward(&((self.activation)(&halves[0]) * &halves[1]))
    }
}

/// Early Phi-3 models call LongRoPE `yarn`.
fn rotation(config: &Config) -> Result<Rotation> {
    let mut rope = rope_settings(config.json()).clone();
    if first(&rope, &["rope_type", "type"]) == "yarn" {
        rope["rope_type"] = "longrope".into();
    }
    Rotation::partial(&config.with(&json!({ "rope_scaling": rope })))
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    let (width, hidden, rotation) = (config.width()?, config.size("intermediate_size")?, rotation(config)?);
    Ok(Box::new(Decoder::new(config, |_| {
        let heads = Heads { window: config.optional_size("sliding_window")?, ..Heads::new(config, Some(&rotation))? };
        let attention = Attention {
            qkv_proj: linear(config, width, (heads.count + 2 * heads.kv_count) * heads.dim, false),
            o_proj: linear(config, heads.count * heads.dim, width, false),
            heads,
        };
        let mlp = Mlp {
            gate_up_proj: linear(config, width, 2 * hidden, false),
            down_proj: linear(config, hidden, width, false),
            activation: activation(config, "hidden_act")?,
        };
        Block::new(config, attention, Box::new(mlp))
    })?))
}
