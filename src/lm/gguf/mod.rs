//! The keys of a GGUF file as the settings of a `config.json`, and its tensors under a folder's names.
//!
//! Settings that only GGUF has start with `gguf.`.

mod architectures;
mod names;

pub use names::in_folder;

use super::settings::{Parsed, require};
use super::tokenizer;
use crate::checkpoint::{Files, TensorType};
use crate::{DType, Source};
use serde_json::{Value, json};

/// The keys of `config.json`, and GGUF's for the same settings.
const KEYS: [(&str, &str); 14] = [
    ("num_hidden_layers", "block_count"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("max_position_embeddings", "context_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("rope_theta", "rope.freq_base"),
    ("sliding_window", "attention.sliding_window"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("gguf.rope_gain", "rope.scaling.attn_factor"),
];

/// The keys of the rope's settings, and GGUF's after `rope.scaling.`.
const ROPE_KEYS: [(&str, &str); 5] = [
    ("original_max_position_embeddings", "original_context_length"),
    ("beta_fast", "yarn_beta_fast"),
    ("beta_slow", "yarn_beta_slow"),
    ("truncate", "yarn_truncate"),
    ("attention_factor", "yarn_attn_factor"),
];

/// The name of the model's architecture, if `files` came from GGUF.
pub fn architecture(files: &Files) -> Option<&str> {
    files.metadata.get("general.architecture")?.as_str()
}

/// A file, whose keys start with the `name` of its architecture.
struct Gguf<'a> {
    name: &'a str,
    files: &'a Files,
    is_header_only: bool,
}

impl Gguf<'_> {
    fn key(&self, key: &str) -> Value {
        self.files.metadata.get(&format!("{}.{key}", self.name)).cloned().unwrap_or_default()
    }

    /// A key for which zero stands for none.
    fn nonzero(&self, key: &str) -> Value {
        Some(self.key(key)).filter(|value| value.as_f64() != Some(0.0)).unwrap_or_default()
    }

    fn has(&self, tensor: &str) -> bool {
        self.files.tensors.contains_key(tensor)
    }

    /// The size of the first axis of a tensor.
    fn rows(&self, tensor: &str) -> Value {
        self.files.tensors.get(tensor).and_then(|tensor| tensor.shape().first().copied()).into()
    }

    /// A short tensor of f32 as a list, or null if there is none of that name.
    fn list(&self, name: &str) -> Parsed<Value> {
        let Some(tensor) = self.files.tensors.get(name) else { return Ok(Value::Null) };
        let (&[len @ ..=1024], TensorType::Dense(DType::F32)) = (tensor.shape(), tensor.dtype()) else {
            return Err(format!("`{name}` is {tensor:?}, not one f32 for each pair of features"));
        };
        let mut numbers = vec![0f32; len];
        tensor.read(0, bytemuck::cast_slice_mut(&mut numbers)).map_err(|error| error.to_string())?;
        Ok(numbers.into_iter().map(|x| if self.is_header_only { 1.0 } else { x }).collect())
    }

    /// Refuses the keys that would change the result, and that the network does not apply.
    fn check_supported(&self, json: &Value) -> Parsed<()> {
        let (zero, zero_or_one) = (&[json!(0)][..], &[json!(0), json!(1)][..]);
        let supported = [
            ("attention.causal", &[json!(true)][..]),
            ("attention.clamp_kqv", zero),
            ("attention.max_alibi_bias", zero),
            ("attention.rope_pattern", &[json["no_rope_layers"].clone()]),
            ("attention.temperature_scale", zero),
            ("attn_logit_softcapping", zero),
            ("final_logit_softcapping", &[json!(0), json["final_logit_softcapping"].clone()]),
            ("rope.dimension_sections", &[json["gguf.rope_sections"].clone()]),
            ("rope.scaling.yarn_ext_factor", &[json!(1)]),
            ("rope.scaling.yarn_log_multiplier", zero),
            ("expert_weights_scale", zero_or_one),
            ("expert_gating_func", zero_or_one),
            ("expert_group_count", zero_or_one),
            ("expert_shared_count", zero),
            ("expert_shared_feed_forward_length", &[json!(0), json["shared_expert_intermediate_size"].clone()]),
        ];
        supported.into_iter().try_for_each(|(key, values)| require(&format!("setting {key} ="), &self.key(key), values))
    }

    /// The features of a head, which are at least 1.
    fn head_dim(&self) -> f64 {
        let [width, heads] = ["embedding_length", "attention.head_count"].map(|key| self.key(key).as_u64());
        let usual = width.zip(heads).and_then(|(width, heads)| width.checked_div(heads));
        self.key("attention.key_length").as_u64().or(usual).unwrap_or(1).max(1) as f64
    }

    /// As llama.cpp reads it, a factor without a type is linear.
    fn rope(&self) -> Parsed<Value> {
        let factor =
            if self.key("rope.scaling.factor").is_null() { "rope.scale_linear" } else { "rope.scaling.factor" };
        let mut rope: Value =
            ROPE_KEYS.iter().map(|&(ours, theirs)| (ours, self.key(&format!("rope.scaling.{theirs}")))).collect();
        rope["rope_type"] = self.key("rope.scaling.type").as_str().unwrap_or("linear").into();
        rope["factor"] = self.nonzero(factor).as_f64().unwrap_or(1.0).into();
        rope["divisors"] = self.list("rope_freqs.weight")?;
        Ok(rope)
    }
}

/// The settings of the model in `files`, whose architecture is called `name`.
///
/// If the file `is_header_only`, the settings that it has in tensors are stand-ins.
pub fn config(name: &str, files: &Files, is_header_only: bool) -> Parsed<Value> {
    let gguf = Gguf { name, files, is_header_only };
    if !gguf.has("token_embd.weight") {
        return Err("it has no token_embd.weight".into());
    }
    let mut json: Value = KEYS.iter().map(|&(ours, theirs)| (ours, gguf.key(theirs))).collect();
    json["model_type"] = name.into();
    json["rope_parameters"] = gguf.rope()?;
    json["vocab_size"] = gguf.rows("token_embd.weight");
    json["tie_word_embeddings"] = (!gguf.has("output.weight")).into();
    json["attention_bias"] = gguf.has("blk.0.attn_output.bias").into();
    json["mlp_bias"] = gguf.has("blk.0.ffn_up.bias").into();
    json["eos_token_id"] = tokenizer::gguf::end_tokens(&files.metadata).into();
    json["gguf.attention_scale"] = gguf.nonzero("attention.scale");
    for (key, value) in architectures::settings(&gguf, &json)?.as_object().into_iter().flatten() {
        json[key] = value.clone();
    }
    gguf.check_supported(&json)?;
    if json["partial_rotary_factor"].is_null() {
        require("setting rope.dimension_count =", &gguf.key("rope.dimension_count"), &[gguf.head_dim().into()])?;
    }
    Ok(json)
}
