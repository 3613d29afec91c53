//! The feed-forward half of a block.

use super::linear;
use crate::lm::{Config, Context, Layer};
use crate::nn::{Linear, LoraLinear, SwitchGlu, top_k_router};
use crate::{Array, DType, Error, Result, module};

/// Up to so many outputs of experts take less time to read in every workgroup than to add in a dispatch of their own.
const FEW_EXPERTS: usize = 8;

/// A function of each element.
pub type Activation = fn(&Array) -> Array;

/// The activation that the setting `key` names. If it is absent, that is SiLU.
pub fn activation(config: &Config, key: &str) -> Result<Activation> {
    match config[key].as_str().or(config[key].is_null().then_some("silu")) {
        Some("silu" | "swish") => Ok(Array::silu),
        Some("gelu") => Ok(Array::gelu),
        Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Array::gelu_tanh),
        Some("relu") => Ok(Array::relu),
        _ => Err(Error::Invalid(format!("the {key} {} is not supported", config[key]))),
    }
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct GatedMlp {
    /// From the width to the hidden size.
    pub gate_proj: LoraLinear,
    /// From the width to the hidden size.
    pub up_proj: LoraLinear,
    /// From the hidden size back to the width.
    pub down_proj: LoraLinear,
    /// Applied to the gate.
    pub activation: Activation,
}
module!(GatedMlp { gate_proj, up_proj, down_proj });

impl GatedMlp {
    /// A layer with the config's `intermediate_size`, `hidden_act` and `mlp_bias`.
    pub fn new(config: &Config) -> Result<Self> {
        let (width, hidden, has_bias) = (config.width()?, config.size("intermediate_size")?, config.flag("mlp_bias")?);
        Ok(Self {
            gate_proj: linear(config, width, hidden, has_bias),
            up_proj: linear(config, width, hidden, has_bias),
            down_proj: linear(config, hidden, width, has_bias),
            activation: activation(config, "hidden_act")?,
        })
    }
}

impl Layer for GatedMlp {
    fn forward(&self, x: &Array, _: &mut Context) -> Array {
        self.down_proj.forward(&((self.activation)(&self.gate_proj.forward(x)) * self.up_proj.forward(x)))
    }
}

/// A mixture of gated experts, of which a router chooses a few for each token.
#[derive(Clone, Debug)]
pub struct Mixture {
    /// The router: from the width to a logit for each expert.
    pub gate: Linear,
    /// The experts.
    pub switch_mlp: SwitchGlu,
    /// Applied to each expert's gate.
    pub activation: Activation,
    /// How many experts a token has.
    pub chosen: usize,
    /// Whether the weights of a token's experts add up to 1.
    pub renormalized: bool,
}
module!(Mixture { gate, switch_mlp });

impl Mixture {
    /// `num_experts` experts of `moe_intermediate_size` or else `intermediate_size`, with renormalized weights.
    pub fn new(config: &Config) -> Result<Self> {
        let (width, count, chosen) =
            (config.width()?, config.size("num_experts")?, config.size("num_experts_per_tok")?);
        if chosen > count || count > 4096 {
            return Err(Error::Invalid(format!("choosing {chosen} of {count} experts is not supported")));
        }
        let hidden =
            config.optional_size("moe_intermediate_size")?.map_or_else(|| config.size("intermediate_size"), Ok);
        Ok(Self {
            gate: Linear::new(&config.key(), width, count),
            switch_mlp: SwitchGlu::new(&config.key(), width, hidden?, count),
            activation: activation(config, "hidden_act")?,
            chosen,
            renormalized: true,
        })
    }

    /// The f32 weights and the numbers of each token's experts, both `[..., chosen]`.
    #[track_caller]
    pub fn route(&self, x: &Array) -> (Array, Array) {
        top_k_router(&self.gate.forward(x).astype(DType::F32), self.chosen, self.renormalized)
    }

    /// The sum of what a token's `experts` make of `x`, with these `weights`.
    #[track_caller]
    pub fn mix(&self, x: &Array, weights: &Array, experts: &Array) -> Array {
        weighted_sum(&self.switch_mlp.forward_with(x, experts, self.activation), weights)
    }
}

/// The sum of `outputs`, `[..., experts, width]`, with these `weights`, `[..., experts]`.
#[track_caller]
fn weighted_sum(outputs: &Array, weights: &Array) -> Array {
    let weighted = outputs * weights.expand_dims(-1);
    if weights.size() > weights.dim(-1) || !(1..=FEW_EXPERTS).contains(&weights.size()) {
        return weighted.sum(-2);
    }
    // One token's terms are added by elementwise work, which the next matvec does with its norm. Each of its workgroups
    // then reads them all, so they stay as narrow as the outputs.
    let narrow = weighted.astype(outputs.dtype());
    let term = |expert: usize| narrow.at(-2, expert as isize).astype(weighted.dtype());
    (1..weights.size()).fold(term(0), |sum, expert| sum + term(expert))
}

impl Layer for Mixture {
    fn forward(&self, x: &Array, _: &mut Context) -> Array {
        let (weights, experts) = self.route(x);
        self.mix(x, &weights, &experts)
    }
}
