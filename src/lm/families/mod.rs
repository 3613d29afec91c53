//! The families of models, a file for each, and what a new one provides.

mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod relu;
mod smollm3;

use super::settings::Parsed;
use super::{Config, Network, Weights};
use crate::Result;
use crate::checkpoint::Files;
use serde_json::Value;

/// How to load the models of one `model_type`. Give your own to [`LoadOptions`](super::LoadOptions).
///
/// Start from [`Family::new`], and fill in the rest with `..`.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    /// As in `config.json`.
    pub model_type: &'static str,
    /// Makes a network of the right shape, whose parameters are still to be loaded.
    ///
    /// It must refuse any setting that it would have to ignore.
    pub build: fn(&Config) -> Result<Box<dyn Network>>,
    /// An object with what transformers takes for each key that `config.json` lacks.
    pub defaults: fn() -> Value,
    /// Other names of settings, each before the name that the layers read.
    pub aliases: &'static [(&'static str, &'static str)],
    /// Turns a checkpoint's tensors into the network's parameters. The usual way is [`Config::weights`].
    pub weights: fn(&Config, Files) -> Result<Weights>,
    /// Whether its activations pass the range of f16, so that they are bf16 even if the weights are f16.
    pub overflows_f16: bool,
}

impl Family {
    /// A family whose settings have no defaults, and whose tensors have the names of its parameters.
    pub const fn new(model_type: &'static str, build: fn(&Config) -> Result<Box<dyn Network>>) -> Self {
        Self {
            model_type,
            build,
            defaults: || Value::Null,
            aliases: &[("num_local_experts", "num_experts")],
            weights: Config::weights,
            overflows_f16: false,
        }
    }
}

const BUILT_IN: [Family; 17] = [
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_5::DENSE,
    qwen3_5::MIXTURE,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    phi3::PHI3,
    gpt_oss::GPT_OSS,
    smollm3::SMOLLM3,
    granite::DENSE,
    granite::MIXTURE,
    gpt2::GPT2,
    relu::POWERINFER,
];

/// The family of `model_type`, looking among the user's `own` first.
pub(super) fn find(model_type: &Value, own: &[Family]) -> Parsed<Family> {
    let all = || own.iter().chain(&BUILT_IN);
    all().find(|family| *model_type == family.model_type).copied().ok_or_else(|| {
        let known = Vec::from_iter(all().map(|family| family.model_type)).join(", ");
        format!("the architecture {model_type} is not supported. These are: {known}")
    })
}
