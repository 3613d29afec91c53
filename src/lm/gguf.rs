//! A model's settings from the keys of a GGUF file, read as llama.cpp reads them.

use super::config::{ARCHITECTURES, Architecture, Config};
use super::settings::{Parsed, require};
use super::tokenizer;
use crate::checkpoint::Files;
use serde_json::{Value, json};

/// The keys of `config.json`, and GGUF's for the same settings.
const KEYS: [(&str, &str); 13] = [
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
];

/// The name of the model's architecture, if `files` came from GGUF.
pub fn architecture(files: &Files) -> Option<&str> {
    files.metadata.get("general.architecture")?.as_str()
}

/// Refuses the keys that would change the result, and that the network does not apply.
fn check_supported(name: &str, key: impl Fn(&str) -> Value) -> Parsed<()> {
    let (zero, zero_or_one) = (&[json!(0)][..], &[json!(0), json!(1)][..]);
    let supported = [
        ("attention.causal", &[json!(true)][..]),
        ("attention.clamp_kqv", zero),
        ("attention.max_alibi_bias", zero),
        ("attention.temperature_scale", zero),
        ("attn_logit_softcapping", zero),
        ("final_logit_softcapping", zero),
        ("rope.dimension_sections", &[]),
        ("expert_weights_scale", zero_or_one),
        ("expert_gating_func", zero_or_one),
        ("expert_group_count", zero_or_one),
        ("expert_shared_count", zero),
        ("expert_shared_feed_forward_length", zero),
    ];
    supported
        .into_iter()
        .try_for_each(|(setting, values)| require(&format!("setting {setting} ="), &key(setting), values))?;
    // For Granite alone, this says whether there are rotary positions at all.
    let has_rope = if name == "granitemoe" { key("rope.scaling.finetuned") } else { Value::Null };
    require("setting rope.scaling.finetuned =", &has_rope, &[json!(true)])
}

/// The settings of the model in `files`, whose architecture is called `name`.
pub fn config(name: &str, files: &Files) -> Parsed<Config> {
    let key = |key: &str| files.metadata.get(&format!("{name}.{key}")).cloned().unwrap_or_default();
    // A scale of zero stands for none.
    let scale = |name: &str| Some(key(name)).filter(|scale| !scale.is_null() && scale.as_f64() != Some(0.0));
    let has = |tensor: &str| files.tensors.contains_key(tensor);
    let embedding = files.tensors.get("token_embd.weight").ok_or("it has no token_embd.weight")?;

    let mut json: Value = KEYS.iter().map(|&(ours, theirs)| (ours, key(theirs))).collect();
    json["model_type"] = ARCHITECTURES.iter().find(|known| known.2 == name).map_or(name, |known| known.1).into();
    json["rope_parameters"] = json!({
        "rope_type": Some(key("rope.scaling.type")).filter(|kind| !kind.is_null()).unwrap_or("linear".into()),
        "factor": scale(if key("rope.scaling.factor").is_null() { "rope.scale_linear" } else { "rope.scaling.factor" })
            .unwrap_or(1.into()),
    });
    json["embedding_multiplier"] = scale("embedding_scale").into();
    json["attention_multiplier"] = scale("attention.scale").into();
    json["residual_multiplier"] = scale("residual_scale").into();
    json["logits_scaling"] = scale("logit_scale").into();
    json["vocab_size"] = embedding.shape().first().copied().into();
    json["tie_word_embeddings"] = (!has("output.weight")).into();
    json["attention_bias"] = has("blk.0.attn_output.bias").into();
    json["mlp_bias"] = has("blk.0.ffn_up.bias").into();
    json["norm_topk_prob"] = true.into();
    json["eos_token_id"] = tokenizer::gguf::end_tokens(&files.metadata).into();

    let mut config = Config::parse(json)?;
    check_supported(name, key)?;
    require("setting rope.dimension_count =", &key("rope.dimension_count"), &[config.head_dim.into()])?;
    config.rope_pairs = matches!(config.architecture, Architecture::Llama | Architecture::GraniteMoe);
    let usual = (config.head_dim as f32).sqrt().recip();
    let attention = config.gains.attention.filter(|_| scale("attention.scale").is_some());
    // This multiplies the queries and the keys.
    let length = key("rope.scaling.attn_factor").as_f64().map(|factor| factor as f32);
    config.gains.attention = length.map(|length| attention.unwrap_or(usual) * length * length).or(attention);
    Ok(config)
}
