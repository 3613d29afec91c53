//! A model's settings, from `config.json` or from GGUF's keys.

use super::settings::{MAX_SIZE, Parsed, flag, number, require, size};
use super::{gguf, rope, tokenizer};
use crate::checkpoint::{Files, companion, read_json};
use crate::{Error, Result};
use serde_json::{Map, Value, json};
use std::path::Path;

/// More than any model has. It keeps a damaged file from taking all memory.
const MAX_LAYERS: usize = 1024;
/// The keys of `generation_config.json` that ban or force tokens, whatever the sampling.
const FORCED_TOKENS: [&str; 5] =
    ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_bos_token_id"];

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

/// What transformers takes for a key that `config.json` lacks, where the tensors' shapes do not have to agree with it.
fn defaults(architecture: Architecture) -> Value {
    let mut defaults = match architecture {
        Architecture::Llama | Architecture::GraniteMoe => json!({ "max_position_embeddings": 2048, "eos_token_id": 2 }),
        _ => json!({
            "max_position_embeddings": 32768, "num_key_value_heads": 32,
            "use_sliding_window": false, "sliding_window": 4096,
        }),
    };
    let own: &[(&str, usize)] = match architecture {
        Architecture::Llama => &[],
        Architecture::Qwen2 => &[("max_window_layers", 28)],
        Architecture::Qwen3 => &[("max_window_layers", 28), ("head_dim", 128)],
        Architecture::Qwen3Moe => {
            &[("num_key_value_heads", 4), ("num_experts_per_tok", 8), ("moe_intermediate_size", 768)]
        }
        Architecture::GraniteMoe => &[("num_experts_per_tok", 2)],
    };
    own.iter().for_each(|&(key, value)| defaults[key] = value.into());
    defaults
}

/// Refuses what would otherwise be ignored.
fn check_supported(json: &Value, architecture: Architecture, layers: usize, context: usize) -> Parsed<()> {
    let is_short = json["use_sliding_window"] != false
        && json["sliding_window"].as_f64().is_some_and(|window| (1.0..context as f64).contains(&window));
    let is_dense_qwen = matches!(architecture, Architecture::Qwen2 | Architecture::Qwen3);
    let has_window = match json["layer_types"].as_array() {
        Some(kinds) => kinds.iter().any(|kind| kind != "full_attention") || is_short && !is_dense_qwen,
        None if is_dense_qwen => is_short && json["max_window_layers"].as_u64().is_none_or(|full| full < layers as u64),
        None => is_short,
    };
    if has_window {
        return Err("a sliding window is not supported".into());
    }
    require("hidden_act", &json["hidden_act"], &[json!("silu"), json!("swish")])?;
    require("setting is_causal =", &json["is_causal"], &[json!(true)])?;
    check_quantization(json)
}

/// Refuses weights that another library has quantized, but for FP8. Their tensors mean something else than they seem
/// to.
pub fn check_quantization(json: &Value) -> Parsed<()> {
    let settings = &json["quantization_config"];
    if crate::checkpoint::describes_fp8(settings) {
        return Ok(());
    }
    require("quantization method", &settings["quant_method"], &[])?;
    // MLX writes its settings under both names.
    if json["quantization"].is_null() { require("quantization_config", settings, &[json!({})]) } else { Ok(()) }
}

impl Config {
    /// The settings of the model at `path`, whose tensors are `files`.
    pub fn read(path: &Path, files: &Files) -> Result<Self> {
        if let Some(name) = gguf::architecture(files) {
            return gguf::config(name, files).map_err(|cause| Error::file(path, cause));
        }
        let folder = super::folder(path);
        let file = companion(folder, "config.json")?.unwrap_or_else(|| folder.join("config.json"));
        let mut json: Map<String, Value> = read_json(&file)?;
        if let Some(generation) = companion(folder, "generation_config.json")? {
            let mut settings: Map<String, Value> = read_json(&generation)?;
            for (key, value) in settings.iter().filter(|setting| FORCED_TOKENS.contains(&setting.0.as_str())) {
                require(&format!("setting {key} ="), value, &[json!([])])
                    .map_err(|cause| Error::file(&generation, cause))?;
            }
            json.extend(settings.remove_entry("eos_token_id").filter(|ends| !ends.1.is_null()));
        }
        let mut config = Self::parse(json.into()).map_err(|cause| Error::file(&file, cause))?;
        // Fine-tuning often gives the tokenizer a new end token, and leaves the old one in the configs. A tokenizer
        // that cannot be read is an error only for those who load it.
        let end = tokenizer::folder::end_token(folder).unwrap_or(None);
        config.end_tokens.extend(end.filter(|id| !config.end_tokens.contains(id)));
        Ok(config)
    }

    pub fn parse(mut json: Value) -> Parsed<Self> {
        let Some(&(architecture, ..)) = ARCHITECTURES.iter().find(|known| json["model_type"] == known.1) else {
            return Err(format!(
                "the architecture {} is not supported. These are: {}",
                json["model_type"],
                ARCHITECTURES.map(|known| known.1).join(", ")
            ));
        };
        for (key, value) in defaults(architecture).as_object().into_iter().flatten() {
            if json.get(key).is_none() {
                json[key] = value.clone();
            }
        }
        let json = &json;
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
        check_supported(json, architecture, layers, context)?;

        let is_granite = architecture == Architecture::GraniteMoe;
        let hidden = size(json, &["intermediate_size", "moe_intermediate_size"], None)?;
        let experts = if is_granite || architecture == Architecture::Qwen3Moe {
            let (count, chosen) =
                (size(json, &["num_experts", "num_local_experts"], None)?, required("num_experts_per_tok")?);
            let qwen = if is_granite { &Value::Null } else { json };
            let (every, listed) = (size(qwen, &["decoder_sparse_step"], Some(1))?, qwen["mlp_only_layers"].as_array());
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
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice).iter().filter(|id| !id.is_null());
        let ends = ends.map(|id| {
            id.as_f64()
                .filter(|id| id.fract() == 0.0)
                .map(|id| id as i64)
                .ok_or_else(|| format!("its eos_token_id has {id}, which is no token id"))
        });
        // Some configs say with -1 that there is none.
        let end_tokens = ends.collect::<Parsed<Vec<_>>>()?.into_iter().filter_map(|id| id.try_into().ok()).collect();
        Ok(Self {
            vocabulary: required("vocab_size")?,
            eps: number(json, "rms_norm_eps", Some(1e-6))? as f32,
            frequencies: rope::frequencies(json, head_dim, context)?,
            rope_pairs: false,
            attention_bias: architecture != Architecture::Qwen2 && flag(json, "attention_bias")?,
            mlp_bias: architecture == Architecture::Llama && flag(json, "mlp_bias")?,
            gains: Gains {
                embedding: gain("embedding_multiplier")?,
                attention: is_granite.then(|| gain("attention_multiplier")).transpose()?,
                residual: gain("residual_multiplier")?,
                logits: 1.0 / gain("logits_scaling")?,
            },
            tied: flag(json, "tie_word_embeddings")?,
            end_tokens,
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
