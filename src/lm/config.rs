//! A model's settings, from `config.json` or from GGUF's keys.

use super::gguf;
use crate::checkpoint::{Files, read_json};
use crate::{Error, Result};
use serde_json::{Map, Value, json};
use std::path::Path;

/// More than any model has. They keep a damaged file from taking all memory.
const MAX_LAYERS: usize = 1024;
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    GraniteMoe,
}

/// Each architecture's name in `config.json` and in GGUF.
pub const ARCHITECTURES: [(Architecture, &str, &str); 5] = [
    (Architecture::Llama, "llama", "llama"),
    (Architecture::Qwen2, "qwen2", "qwen2"),
    (Architecture::Qwen3, "qwen3", "qwen3"),
    (Architecture::Qwen3Moe, "qwen3_moe", "qwen3moe"),
    (Architecture::GraniteMoe, "granitemoe", "granitemoe"),
];

#[derive(Clone, Debug)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    pub hidden: usize,
    pub renormalized: bool,
    pub dense_layers: Vec<usize>,
}

/// Granite's four multipliers.
#[derive(Clone, Debug)]
pub struct Gains {
    pub embedding: f32,
    pub attention: Option<f32>,
    pub residual: f32,
    pub logits: f32,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub architecture: Architecture,
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub eps: f32,
    /// Radians for each position, for each pair of features.
    pub frequencies: Vec<f32>,
    /// Whether neighbouring features are paired, as GGUF stores some architectures.
    pub rope_pairs: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub experts: Option<Experts>,
    pub gains: Gains,
    pub tied: bool,
    pub end_tokens: Vec<u32>,
}

type Parsed<T> = Result<T, String>;

/// The value of the first of `keys` that is set.
fn first<'a>(json: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|&key| &json[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

fn size(json: &Value, keys: &[&str], default: Option<usize>) -> Parsed<usize> {
    match first(json, keys) {
        Value::Null => default.ok_or_else(|| format!("it has no {}", keys[0])),
        value => {
            let size = value.as_f64().filter(|size| size.fract() == 0.0 && (1.0..=MAX_SIZE as f64).contains(size));
            size.map(|size| size as usize)
                .ok_or_else(|| format!("its {} is {value}, not a size from 1 to {MAX_SIZE}", keys[0]))
        }
    }
}

fn number(json: &Value, key: &str, default: Option<f64>) -> Parsed<f64> {
    let value = if json[key].is_null() { default } else { json[key].as_f64().filter(|&number| number > 0.0) };
    value.ok_or_else(|| format!("its {key} is {}, not a positive number", json[key]))
}

fn flag(json: &Value, key: &str) -> Parsed<bool> {
    json[key]
        .as_bool()
        .or(json[key].is_null().then_some(false))
        .ok_or_else(|| format!("its {key} is {}, not true or false", json[key]))
}

fn frequencies(json: &Value, head_dim: usize) -> Parsed<Vec<f32>> {
    let rope = first(json, &["rope_parameters", "rope_scaling"]);
    let base = number(rope, "rope_theta", Some(number(json, "rope_theta", Some(10_000.0))?))?;
    let plain = (0..head_dim / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_dim as f64));
    let slowing: Box<dyn Fn(f64) -> f64> = match first(rope, &["rope_type", "type"]).as_str().unwrap_or("default") {
        "default" | "none" => Box::new(|_| 1.0),
        "linear" => Box::new(number(rope, "factor", None).map(|factor| move |_| 1.0 / factor)?),
        "llama3" => {
            let [factor, low, high, context] =
                ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
                    .map(|key| number(rope, key, None));
            let (factor, low, high, context) = (factor?, low?, high?, context?);
            // Pairs that turn seldom within the original context are slowed, and those that turn often are not.
            Box::new(move |frequency| {
                let kept = ((context * frequency / std::f64::consts::TAU - low) / (high - low)).clamp(0.0, 1.0);
                kept + (1.0 - kept) / factor
            })
        }
        other => return Err(format!("the rope type {other} is not supported")),
    };
    Ok(plain.map(|frequency| (frequency * slowing(frequency)) as f32).collect())
}

/// Refuses what would otherwise be ignored.
fn check_supported(json: &Value, context: usize) -> Parsed<()> {
    let is_window = json["use_sliding_window"] != false
        && json["sliding_window"].as_u64().is_some_and(|window| (1..context as u64).contains(&window));
    let has_other_layers = json["layer_types"].as_array().into_iter().flatten().any(|kind| kind != "full_attention");
    if is_window || has_other_layers {
        return Err("a sliding window is not supported".into());
    }
    let rope = first(json, &["rope_parameters", "rope_scaling"]);
    let only = [
        ("hidden_act", &json["hidden_act"], json!("silu")),
        ("partial_rotary_factor", &json["partial_rotary_factor"], json!(1.0)),
        ("partial_rotary_factor", &rope["partial_rotary_factor"], json!(1.0)),
        ("quantization method", &json["quantization_config"]["quant_method"], Value::Null),
    ];
    let differs = |value: &Value, only: &Value| {
        !value.is_null() && value != only && (value.as_f64().is_none() || value.as_f64() != only.as_f64())
    };
    only.iter()
        .find(|(_, value, only)| differs(value, only))
        .map_or(Ok(()), |(key, value, _)| Err(format!("the {key} {value} is not supported")))
}

impl Config {
    /// The settings of the model at `path`, whose tensors are `files`.
    pub fn read(path: &Path, files: &Files) -> Result<Self> {
        if let Some(name) = gguf::architecture(files) {
            let config = gguf::config_json(name, files)
                .and_then(|json| Self::parse(&json))
                .map_err(|cause| Error::file(path, cause))?;
            return Ok(Self {
                rope_pairs: matches!(config.architecture, Architecture::Llama | Architecture::GraniteMoe),
                ..config
            });
        }
        let [config, generation] = ["config.json", "generation_config.json"].map(|name| super::folder(path).join(name));
        let mut json: Map<String, Value> = read_json(&config)?;
        if generation.exists() {
            json.extend(
                read_json::<Map<String, Value>>(&generation)?
                    .remove_entry("eos_token_id")
                    .filter(|ends| !ends.1.is_null()),
            );
        }
        Self::parse(&json.into()).map_err(|cause| Error::file(&config, cause))
    }

    fn parse(json: &Value) -> Parsed<Self> {
        let Some(&(architecture, ..)) = ARCHITECTURES.iter().find(|known| json["model_type"] == known.1) else {
            return Err(format!(
                "the architecture {} is not supported. These are: {}",
                json["model_type"],
                ARCHITECTURES.map(|known| known.1).join(", ")
            ));
        };
        let required = |key| size(json, &[key], None);
        let (layers, width, heads) =
            (required("num_hidden_layers")?, required("hidden_size")?, required("num_attention_heads")?);
        let (kv_heads, head_dim) =
            (size(json, &["num_key_value_heads"], Some(heads))?, size(json, &["head_dim"], Some(width / heads))?);
        if !heads.is_multiple_of(kv_heads)
            || !head_dim.is_multiple_of(2)
            || !(2..=1024).contains(&head_dim)
            || heads * head_dim > MAX_SIZE
        {
            return Err(format!("{heads} heads of size {head_dim} with {kv_heads} key heads are not supported"));
        } else if layers > MAX_LAYERS {
            return Err(format!("it has {layers} layers, and a model may have {MAX_LAYERS}"));
        }
        let context = required("max_position_embeddings")?;
        check_supported(json, context)?;

        let is_granite = architecture == Architecture::GraniteMoe;
        let hidden = size(json, &["intermediate_size", "moe_intermediate_size"], None)?;
        let experts = if is_granite || architecture == Architecture::Qwen3Moe {
            let (count, chosen) =
                (size(json, &["num_experts", "num_local_experts"], None)?, required("num_experts_per_tok")?);
            let (every, listed) = (size(json, &["decoder_sparse_step"], Some(1))?, json["mlp_only_layers"].as_array());
            let is_dense = |layer: &usize| {
                !(layer + 1).is_multiple_of(every) || listed.is_some_and(|listed| listed.contains(&json!(layer)))
            };
            if chosen > count || count > 4096 {
                return Err(format!("choosing {chosen} of {count} experts is not supported"));
            }
            let (hidden, renormalized) =
                (size(json, &["moe_intermediate_size"], Some(hidden))?, is_granite || flag(json, "norm_topk_prob")?);
            Some(Experts { count, chosen, hidden, renormalized, dense_layers: (0..layers).filter(is_dense).collect() })
        } else {
            None
        };
        let gain = |key| if is_granite { number(json, key, Some(1.0)).map(|gain| gain as f32) } else { Ok(1.0) };
        let ends = &json["eos_token_id"];
        Ok(Self {
            vocabulary: required("vocab_size")?,
            eps: number(json, "rms_norm_eps", Some(1e-6))? as f32,
            frequencies: frequencies(json, head_dim)?,
            rope_pairs: false,
            attention_bias: flag(json, "attention_bias")?,
            mlp_bias: flag(json, "mlp_bias")?,
            gains: Gains {
                embedding: gain("embedding_multiplier")?,
                attention: is_granite.then(|| gain("attention_multiplier")).transpose()?,
                residual: gain("residual_multiplier")?,
                logits: 1.0 / gain("logits_scaling")?,
            },
            tied: flag(json, "tie_word_embeddings")?,
            end_tokens: ends
                .as_array()
                .map_or(std::slice::from_ref(ends), Vec::as_slice)
                .iter()
                .filter_map(|id| id.as_u64()?.try_into().ok())
                .collect(),
            architecture,
            layers,
            width,
            hidden,
            heads,
            kv_heads,
            head_dim,
            context,
            experts,
        })
    }
}
