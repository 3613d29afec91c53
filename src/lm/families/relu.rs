//! Llama with a ReLU, most of whose neurons are zero for any one token, and PowerInfer's models, which predict them.

use super::Family;
use super::llama::LLAMA;
use crate::checkpoint::Files;
use crate::lm::layers::{Decoder, GatedMlp, GroupedAttention, Heads, Rotation, rms_norm};
use crate::lm::{Config, Context, Layer, Network, Weights};
use crate::nn::{LoraLinear, RmsNorm, SparseFeedForward};
use crate::{Array, DType, Result, Sparsity, Weight, module};
use serde_json::json;

/// A sparse product reads its rows again for each token. With more tokens, a dense one reads less.
const MAX_SPARSE_TOKENS: usize = 4;

pub fn is_sparse(config: &Config) -> bool {
    config["hidden_act"] == "relu" && config["mlp_bias"] != true
}

/// Whether the down projection can be stored with a row for each neuron, as skipping them needs. A matrix that is
/// already quantized cannot be transposed without changing it, and an adapter expects the usual one.
fn is_down_transposed(config: &Config) -> bool {
    let may_be_quantized =
        config.is_gguf || !config["quantization"].is_null() || !config["quantization_config"].is_null();
    is_sparse(config) && !may_be_quantized && !config.has_adapter
}

/// `down(relu(gate(x)) * up(x))`, which for a few tokens skips the neurons whose gate is shut. That is exact.
#[derive(Clone)]
pub struct ReluMlp {
    gate_proj: LoraLinear,
    up_proj: LoraLinear,
    down_proj: Option<LoraLinear>,
    /// `[neurons, width]`, in the place of `down_proj`.
    down_by_neuron: Option<Weight>,
}
module!(ReluMlp { gate_proj, up_proj, down_proj, down_by_neuron as "down_by_neuron.weight" });

impl ReluMlp {
    pub fn new(config: &Config) -> Result<Self> {
        let (GatedMlp { gate_proj, up_proj, down_proj, .. }, is_transposed) =
            (GatedMlp::new(config)?, is_down_transposed(config));
        let down_by_neuron = is_transposed.then(|| down_proj.base.weight.t());
        Ok(Self { gate_proj, up_proj, down_proj: Some(down_proj).filter(|_| !is_transposed), down_by_neuron })
    }
}

impl Layer for ReluMlp {
    fn forward(&self, x: &Array, _: &mut Context) -> Array {
        let gate = self.gate_proj.forward(x);
        let is_few = x.size() <= MAX_SPARSE_TOKENS * x.dim(-1) && self.up_proj.lora.is_none();
        let sparsity = is_few.then(|| Sparsity::new(gate.clone()).threshold(f32::MIN_POSITIVE));
        let up = sparsity
            .as_ref()
            .map_or_else(|| self.up_proj.forward(x), |it| x.sparse_matmul(&self.up_proj.base.weight, it));
        let hidden = gate.relu() * up;
        match (&self.down_by_neuron, &sparsity) {
            (Some(down), Some(sparsity)) => hidden.sparse_matmul_down(down, sparsity),
            (Some(down), None) => hidden.matmul(down),
            (None, _) => self.down_proj.as_ref().expect("it has one or the other").forward(&hidden),
        }
    }
}

pub fn weights(config: &Config, files: Files) -> Result<Weights> {
    let arrange = |(name, weight): (String, Weight)| match name.strip_suffix(".mlp.down_proj.weight") {
        Some(layer) if is_down_transposed(config) && weight.shape().len() == 2 => {
            (format!("{layer}.mlp.down_by_neuron.weight"), weight.to_dense().t().into())
        }
        _ => (name, weight),
    };
    Ok(config.weights(files)?.into_iter().map(arrange).collect())
}

pub const POWERINFER: Family = Family { defaults: LLAMA.defaults, ..Family::new("powerinfer", build) };

#[derive(Clone)]
struct PredictedBlock {
    input_layernorm: RmsNorm,
    self_attn: GroupedAttention,
    post_attention_layernorm: RmsNorm,
    mlp: SparseFeedForward,
    /// Whether the up projection has a ReLU too, as in Bamboo.
    has_two_relus: bool,
}
module!(PredictedBlock { input_layernorm, self_attn, post_attention_layernorm, mlp });

impl Layer for PredictedBlock {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let (mlp, dtype) = (&self.mlp, context.dtype());
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x).astype(dtype), context);
        // The predictor sees the residual stream before the norm.
        let sparsity = Sparsity::new(mlp.scores(&x.astype(dtype)).astype(DType::F32)).threshold(mlp.threshold);
        let normal = self.post_attention_layernorm.forward(&x).astype(dtype);
        let gate = normal.sparse_matmul(mlp.gate.as_ref().expect("it is gated"), &sparsity);
        let up = normal.sparse_matmul(&mlp.up, &sparsity);
        let hidden = gate.relu() * if self.has_two_relus { up.relu() } else { up };
        x + hidden.sparse_matmul_down(&mlp.down, &sparsity)
    }
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    let (width, neurons, rotation) = (config.width()?, config.size("intermediate_size")?, Rotation::new(config)?);
    Ok(Box::new(Decoder::new(config, |layer| {
        let rank =
            config.with(&json!({ "predictor's rank": config["predictor_ranks"][layer] })).size("predictor's rank")?;
        let threshold = config["sparse_threshold"].as_f64().unwrap_or(0.0) as f32;
        Ok(PredictedBlock {
            input_layernorm: rms_norm(config, width)?,
            self_attn: GroupedAttention::new(config, Heads::new(config, Some(&rotation))?)?,
            post_attention_layernorm: rms_norm(config, width)?,
            mlp: SparseFeedForward { threshold, ..SparseFeedForward::new(&config.key(), width, neurons, rank) },
            has_two_relus: config.flag("has_two_relus")?,
        })
    })?))
}
