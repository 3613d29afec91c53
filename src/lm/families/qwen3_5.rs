//! Qwen3.5, dense or with experts. Three layers of four mix their tokens by the gated delta rule, a recurrence, and the
//! fourth has attention whose result is gated.

use super::Family;
use crate::checkpoint::Files;
use crate::lm::layers::{
    Activation, Block, Decoder, GatedMlp, GroupedAttention, Heads, Mixture, Rotation, activation, linear, rms_norm,
};
use crate::lm::settings::MAX_SIZE;
use crate::lm::weights::add_one;
use crate::lm::{Config, Context, Layer, Network, Weights};
use crate::nn::{LoraLinear, RmsNorm};
use crate::{Array, DType, Error, INFER, KeepDims, Result, concatenate, module, scan};
use serde_json::{Value, json};

/// What both kinds have by default, and the `key_heads` in which they differ.
fn defaults(key_heads: usize) -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": key_heads, "head_dim": 256,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })
}

pub const DENSE: Family = Family {
    defaults: || defaults(4),
    weights,
    ..Family::new("qwen3_5_text", |config| build(config, |config| Ok(Box::new(GatedMlp::new(config)?))))
};

pub const MIXTURE: Family = Family {
    model_type: "qwen3_5_moe_text",
    defaults: || defaults(2),
    build: |config| build(config, |config| Ok(Box::new(SharedAndRouted::new(config)?))),
    ..DENSE
};

/// Its projection of the queries gives each head's gate after its query.
#[derive(Clone)]
struct GatedAttention {
    plain: GroupedAttention,
}
module!(GatedAttention { plain as "" });

impl GatedAttention {
    fn new(config: &Config, rotation: &Rotation) -> Result<Self> {
        let heads = Heads::new(config, Some(rotation))?.with_norms(config)?;
        let q_proj = linear(config, config.width()?, 2 * heads.count * heads.dim, config.flag("attention_bias")?);
        Ok(Self { plain: GroupedAttention { q_proj, ..GroupedAttention::new(config, heads)? } })
    }
}

impl Layer for GatedAttention {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let GroupedAttention { q_proj, k_proj, v_proj, o_proj, heads } = &self.plain;
        let both = q_proj.forward(x).reshape([x.dim(0), x.dim(1), heads.count, 2, heads.dim]);
        let keys = heads.remember(&k_proj.forward(x), &v_proj.forward(x), context);
        let attended = heads.attend(&both.at(3, 0), &keys, context);
        o_proj.forward(&(&attended * both.at(3, 1).reshape(attended.shape()).sigmoid()).astype(x.dtype()))
    }
}

/// Each value head has a matrix from keys to values. For each token it decays, and is corrected towards the new value.
#[derive(Clone)]
struct DeltaNet {
    in_proj_qkv: LoraLinear,
    /// The gate of the result.
    in_proj_z: LoraLinear,
    /// How far a head corrects its matrix.
    in_proj_b: LoraLinear,
    /// How fast it forgets, with `dt_bias` and `log_rate`.
    in_proj_a: LoraLinear,
    dt_bias: Array,
    log_rate: Array,
    /// `[channels, taps]`: a causal convolution of each channel of the queries, keys and values.
    taps: Array,
    activation: Activation,
    norm: RmsNorm,
    out_proj: LoraLinear,
    key_heads: usize,
    key_dim: usize,
    /// Whether value head `h` has key head `h % key_heads`, as in GGUF, and not `h / (value_heads / key_heads)`.
    heads_alternate: bool,
}
module!(DeltaNet {
    in_proj_qkv, in_proj_z, in_proj_b, in_proj_a, dt_bias, log_rate as "A_log", taps as "conv1d.weight", norm, out_proj,
});

impl DeltaNet {
    fn new(config: &Config) -> Result<Self> {
        let (key_heads, key_dim) = (config.size("linear_num_key_heads")?, config.size("linear_key_head_dim")?);
        let (heads, dim) = (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
        let (width, taps) = (config.width()?, config.size("linear_conv_kernel_dim")?);
        if !heads.is_multiple_of(key_heads)
            || (heads * dim).saturating_mul(key_dim) > MAX_SIZE
            || !(2..=64).contains(&taps)
        {
            let sizes = format!("{heads} value heads of {dim}, {key_heads} key heads of {key_dim} and {taps} taps");
            return Err(Error::Invalid(format!("linear attention with {sizes} is not supported")));
        }
        let (channels, zeros) = (2 * key_heads * key_dim + heads * dim, config.device().zeros([heads], DType::F32));
        Ok(Self {
            in_proj_qkv: linear(config, width, channels, false),
            in_proj_z: linear(config, width, heads * dim, false),
            in_proj_b: linear(config, width, heads, false),
            in_proj_a: linear(config, width, heads, false),
            dt_bias: zeros.clone(),
            log_rate: zeros,
            taps: config.device().zeros([channels, taps], DType::F32),
            activation: activation(config, "hidden_act")?,
            norm: rms_norm(config, dim)?,
            out_proj: linear(config, heads * dim, width, false),
            key_heads,
            key_dim,
            heads_alternate: config.is_gguf,
        })
    }

    /// Its state is the inputs of the last few tokens.
    fn convolve(&self, x: &Array, context: &mut Context) -> Array {
        let (tokens, taps) = (x.dim(1), self.taps.dim(1));
        context.recur(&[taps - 1, x.dim(2)], |earlier| {
            let all = concatenate(&[earlier, x.astype(DType::F32)], 1);
            let term = |tap: usize| all.slice(1, tap..tap + tokens) * self.taps.at(1, tap as isize);
            (all.slice(1, tokens..), (self.activation)(&(1..taps).fold(term(0), |sum, tap| sum + term(tap))))
        })
    }

    /// Queries or keys with a length of 1, as `[batch, tokens, value heads, key_dim]`.
    fn by_value_head(&self, x: &Array) -> Array {
        let x = x.reshape([x.dim(0), x.dim(1), self.key_heads, self.key_dim]);
        let (unit, times) = (&x * (x.square().sum(KeepDims(-1)) + 1e-6).rsqrt(), self.dt_bias.size() / self.key_heads);
        if self.heads_alternate { unit.tile([1, 1, times, 1]) } else { unit.repeat(times, 2) }
    }
}

/// One token's step for matrices of `[batch, heads, value_dim, key_dim]`. No row of one needs any other row.
fn delta_rule(matrix: Array, [query, key, value, decay, rate]: [Array; 5]) -> (Array, Array) {
    let (query, key) = (query.expand_dims(2), key.expand_dims(2));
    let matrix = matrix * decay.expand_dims(2).expand_dims(3);
    let correction = (value - (&matrix * &key).sum(-1)) * rate.expand_dims(2);
    let matrix = matrix + correction.expand_dims(3) * key;
    let result = (&matrix * query).sum(-1);
    (matrix, result)
}

impl Layer for DeltaNet {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let (heads, dim, of_keys) = (self.dt_bias.size(), self.norm.weight.size(), self.key_heads * self.key_dim);
        let layers = [&self.in_proj_qkv, &self.in_proj_z, &self.in_proj_b, &self.in_proj_a];
        let [mixed, gate, rate, forgetting] = layers.map(|layer| layer.forward(x).astype(DType::F32));
        let (parts, by_head) =
            (self.convolve(&mixed, context).split_at([of_keys, 2 * of_keys], -1), [x.dim(0), x.dim(1), heads, dim]);
        let inputs = [
            self.by_value_head(&parts[0]) / (self.key_dim as f32).sqrt(),
            self.by_value_head(&parts[1]),
            parts[2].reshape(by_head),
            (-self.log_rate.astype(DType::F32).exp() * (forgetting + &self.dt_bias).softplus()).exp(),
            rate.sigmoid(),
        ];
        let found = context.recur(&[heads, dim, self.key_dim], |matrix| {
            let (matrix, found) = scan(matrix, inputs.map(|input| input.swap_axes(0, 1)), delta_rule);
            (matrix, found.swap_axes(0, 1))
        });
        let gated = self.norm.forward(&found) * gate.reshape(by_head).silu();
        self.out_proj.forward(&gated.reshape([x.dim(0), x.dim(1), INFER]).astype(x.dtype()))
    }
}

/// Experts, and one more that every token has.
#[derive(Clone)]
struct SharedAndRouted {
    routed: Mixture,
    shared_expert: GatedMlp,
    shared_expert_gate: LoraLinear,
}
module!(SharedAndRouted { routed as "", shared_expert, shared_expert_gate });

impl SharedAndRouted {
    fn new(config: &Config) -> Result<Self> {
        let shared = config.with(&json!({ "intermediate_size": config["shared_expert_intermediate_size"] }));
        let shared_expert_gate = linear(config, config.width()?, 1, false);
        Ok(Self { routed: Mixture::new(config)?, shared_expert: GatedMlp::new(&shared)?, shared_expert_gate })
    }
}

impl Layer for SharedAndRouted {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let gate = self.shared_expert_gate.forward(x).astype(DType::F32).sigmoid();
        self.routed.forward(x, context) + gate * self.shared_expert.forward(x, context)
    }
}

/// A block whose first half is the recurrence, which gives that half another name.
#[derive(Clone)]
struct LinearBlock {
    block: Block,
}
module!(LinearBlock {
    block.input_layernorm as "input_layernorm", block.self_attn as "linear_attn",
    block.post_attention_layernorm as "post_attention_layernorm", block.mlp as "mlp",
});

impl Layer for LinearBlock {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        self.block.forward(x, context)
    }
}

fn build(config: &Config, mlp: fn(&Config) -> Result<Box<dyn Layer>>) -> Result<Box<dyn Network>> {
    config.require("attn_output_gate", &[json!(true)])?;
    let (rotation, interval) = (Rotation::partial(config)?, config.size("full_attention_interval")?);
    let layer = |layer: usize| -> Result<Box<dyn Layer>> {
        Ok(if config.layer_is(layer, "linear_attention", !(layer + 1).is_multiple_of(interval))? {
            Box::new(LinearBlock { block: Block::new(config, DeltaNet::new(config)?, mlp(config)?)? })
        } else {
            Box::new(Block::new(config, GatedAttention::new(config, &rotation)?, mlp(config)?)?)
        })
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    Ok(Box::new(Decoder { layers, ..Decoder::without_layers(config)? }))
}

/// Takes apart the projections that newer GGUF files have one after the other in one tensor.
fn split_projections(config: &Config, files: &mut Files) -> Result<()> {
    let heads = config.size("linear_num_value_heads")?;
    let of_keys = config.size("linear_num_key_heads")? * config.size("linear_key_head_dim")?;
    let joined = [
        (
            "attn_qkv_gate.weight",
            ["attn_qkv", "attn_gate"],
            2 * of_keys + heads * config.size("linear_value_head_dim")?,
        ),
        ("ssm_beta_alpha.weight", ["ssm_beta", "ssm_alpha"], heads),
    ];
    for (name, tensor) in std::mem::take(&mut files.tensors) {
        match joined.iter().find_map(|(end, parts, rows)| Some((name.strip_suffix(end)?, parts, *rows))) {
            Some((layer, parts, rows)) => {
                let names = parts.map(|part| format!("{layer}{part}.weight"));
                files.tensors.extend(names.into_iter().zip(tensor.split_rows(rows)?));
            }
            None => drop(files.tensors.insert(name, tensor)),
        }
    }
    Ok(())
}

/// In transformers' layout, which shows in the shape of the convolutions, most norms multiply by one more than their
/// stored weight. GGUF stores the rate of decay itself.
fn weights(config: &Config, mut files: Files) -> Result<Weights> {
    split_projections(config, &mut files)?;
    let mut weights = config.weights(files)?;
    let is_taps = |name: &str| name.ends_with(".conv1d.weight");
    let is_offset =
        weights.iter().any(|(name, taps)| is_taps(name) && matches!(taps.shape()[..], [_, 1, count] if count > 1));
    add_one(&mut weights, |name| is_offset && name.ends_with("norm.weight") && !name.contains(".linear_attn."));
    for (name, weight) in weights.iter_mut().filter(|(_, weight)| weight.shape().iter().product::<usize>() > 0) {
        match weight.shape()[..] {
            [channels, _, _] if is_taps(name) => *weight = weight.to_dense().reshape([channels, INFER]).into(),
            [_] if config.is_gguf && name.ends_with(".A_log") => *weight = (-weight.to_dense()).log().into(),
            [_] if name.ends_with(".shared_expert_gate.weight") => *weight = weight.to_dense().expand_dims(0).into(),
            _ => {}
        }
    }
    Ok(weights)
}
