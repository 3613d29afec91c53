//! What each architecture of GGUF adds to the common settings.

use super::Gguf;
use crate::lm::settings::{Parsed, require};
use serde_json::{Value, json};

/// The settings that differ from the `common` ones. An architecture that is not known here keeps its name and those.
pub fn settings(gguf: &Gguf, common: &Value) -> Parsed<Value> {
    Ok(match gguf.name {
        "llama" | "bamboo" if gguf.has("blk.0.ffn_down_t.weight") => powerinfer(gguf),
        "llama" => {
            let [has_experts, has_window] =
                ["expert_count", "attention.sliding_window"].map(|key| !gguf.nonzero(key).is_null());
            let family = if has_experts {
                "mixtral"
            } else if has_window {
                "mistral"
            } else {
                "llama"
            };
            json!({ "model_type": family, "gguf.rope_pairs": true })
        }
        "smollm3" => json!({ "no_rope_layers": gguf.key("attention.rope_pattern"), "gguf.rope_pairs": true }),
        "granite" | "granitemoe" => granite(gguf)?,
        "qwen3moe" => json!({ "model_type": "qwen3_moe", "norm_topk_prob": true }),
        "qwen35" | "qwen35moe" => qwen3_5(gguf),
        "phi3" => phi3(gguf, common)?,
        "gemma3" => gemma3(gguf, common),
        "gemma4" => gemma4(gguf, common)?,
        "gpt-oss" => {
            let mut rope = common["rope_parameters"].clone();
            rope["truncate"] = (rope["truncate"] == true).into();
            json!({ "model_type": "gpt_oss", "rope_parameters": rope })
        }
        "gpt2" => json!({
            "layer_norm_epsilon": gguf.key("attention.layer_norm_epsilon"),
            // The converter writes four times the width, whatever the model has.
            "intermediate_size": gguf.rows("blk.0.ffn_up.weight"),
        }),
        _ => json!({}),
    })
}

/// The numbers of the layers. A count that is too large is refused later.
fn layers(gguf: &Gguf) -> std::ops::Range<usize> {
    0..gguf.key("block_count").as_u64().unwrap_or(0).min(4096) as usize
}

/// `layer_types` from a list of flags that say which layers are of `kind`, or null if `flags` is no list.
fn layer_types(flags: &Value, kind: &str) -> Value {
    let name = |flag: &Value| if *flag == true || *flag == 1 { kind } else { "full_attention" };
    flags.as_array().map(|flags| Vec::from_iter(flags.iter().map(name))).into()
}

/// The share of a head's features that are rotated.
fn rotated_share(gguf: &Gguf) -> f64 {
    // Half a feature more keeps rounding from taking one away.
    let share = |rotated: f64| ((rotated + 0.5) / gguf.head_dim()).min(1.0);
    gguf.key("rope.dimension_count").as_f64().map_or(1.0, share)
}

fn powerinfer(gguf: &Gguf) -> Value {
    json!({
        "model_type": "powerinfer", "gguf.rope_pairs": true, "has_two_relus": gguf.name == "bamboo",
        "predictor_ranks": Vec::from_iter(layers(gguf).map(|layer| gguf.rows(&format!("blk.{layer}.fc1.weight")))),
        "sparse_threshold": gguf.files.metadata.get("powerinfer.sparse_threshold"),
    })
}

fn granite(gguf: &Gguf) -> Parsed<Value> {
    // For Granite alone, this says whether there are rotary positions at all.
    require("setting rope.scaling.finetuned =", &gguf.key("rope.scaling.finetuned"), &[json!(true)])?;
    Ok(json!({
        "model_type": if gguf.nonzero("expert_count").is_null() { "granite" } else { "granitemoe" },
        "embedding_multiplier": gguf.nonzero("embedding_scale"), "residual_multiplier": gguf.nonzero("residual_scale"),
        "logits_scaling": gguf.nonzero("logit_scale"), "gguf.rope_pairs": true,
    }))
}

fn qwen3_5(gguf: &Gguf) -> Value {
    let number = |key: &str| gguf.key(key).as_u64().unwrap_or(0);
    json!({
        "model_type": if gguf.name == "qwen35" { "qwen3_5_text" } else { "qwen3_5_moe_text" },
        // The last blocks may guess further tokens.
        "num_hidden_layers": number("block_count").saturating_sub(number("nextn_predict_layers")),
        "layer_types": layer_types(&gguf.key("attention.recurrent_layers"), "linear_attention"),
        "full_attention_interval": gguf.key("full_attention_interval").as_u64().unwrap_or(4),
        "linear_conv_kernel_dim": gguf.key("ssm.conv_kernel"), "linear_key_head_dim": gguf.key("ssm.state_size"),
        "linear_num_key_heads": gguf.key("ssm.group_count"), "linear_num_value_heads": gguf.key("ssm.time_step_rank"),
        "linear_value_head_dim": number("ssm.inner_size").checked_div(number("ssm.time_step_rank")),
        "shared_expert_intermediate_size": gguf.key("expert_shared_feed_forward_length"),
        "attention_bias": gguf.files.tensors.keys().any(|name| name.ends_with(".attn_output.bias")),
        "partial_rotary_factor": rotated_share(gguf),
        // The sections are for the axes of images. In text they all have the same position.
        "gguf.rope_sections": gguf.key("rope.dimension_sections"),
    })
}

fn phi3(gguf: &Gguf, common: &Value) -> Parsed<Value> {
    let mut rope = common["rope_parameters"].clone();
    if gguf.has("rope_factors_long.weight") {
        // The gain is in `rope.scaling.attn_factor`.
        rope = json!({
            "rope_type": "longrope", "attention_factor": 1, "long_factor": gguf.list("rope_factors_long.weight")?,
            "short_factor": gguf.list("rope_factors_short.weight")?,
        });
    }
    Ok(json!({
        "rope_parameters": rope, "partial_rotary_factor": rotated_share(gguf),
        "original_max_position_embeddings": gguf.key("rope.scaling.original_context_length"),
    }))
}

fn gemma3(gguf: &Gguf, common: &Value) -> Value {
    let pattern = gguf.key("attention.sliding_window_pattern");
    let has_window = !gguf.nonzero("attention.sliding_window").is_null();
    // GGUF has no key for the scale of the scores. llama.cpp knows the one model that differs by its 62 layers.
    let [width, heads] = ["embedding_length", "attention.head_count"].map(|key| gguf.key(key).as_u64().unwrap_or(1));
    let scalar = if layers(gguf).end == 62 { (width / heads.max(1)) as f64 } else { gguf.head_dim() };
    json!({
        "model_type": "gemma3_text", "query_pre_attn_scalar": scalar,
        "layer_types": layer_types(&pattern, "sliding_attention"),
        "sliding_window_pattern": if has_window { pattern.as_u64().unwrap_or(6) } else { 1 },
        "rope_parameters": { "full_attention": common["rope_parameters"] },
        "rope_local_base_freq": gguf.key("rope.freq_base_swa"),
        "final_logit_softcapping": gguf.nonzero("final_logit_softcapping"),
    })
}

fn gemma4(gguf: &Gguf, common: &Value) -> Parsed<Value> {
    let kinds = layer_types(&gguf.key("attention.sliding_window_pattern"), "sliding_attention");
    let sliding_dim = gguf.key("attention.key_length_swa");
    require(
        "setting rope.dimension_count_swa =",
        &gguf.key("rope.dimension_count_swa"),
        std::slice::from_ref(&sliding_dim),
    )?;
    let of_layer = |layer: usize| {
        let own = |key: &str| Some(gguf.key(key)).map(|value| value.get(layer).cloned().unwrap_or(value));
        let head_dim = if kinds[layer] == "sliding_attention" { &sliding_dim } else { &common["head_dim"] };
        let settings = json!({
            "head_dim": head_dim, "num_key_value_heads": own("attention.head_count_kv"),
            "intermediate_size": own("feed_forward_length"),
            "attention_k_eq_v": !gguf.has(&format!("blk.{layer}.attn_v.weight")),
            "enable_moe_block": gguf.has(&format!("blk.{layer}.ffn_gate_inp.weight")),
        });
        (layer.to_string(), settings)
    };
    Ok(json!({
        "model_type": "gemma4_text", "per_layer_config": Value::from_iter(layers(gguf).map(of_layer)),
        "layer_types": kinds, "num_kv_shared_layers": gguf.key("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": gguf.key("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": gguf.rows("per_layer_token_embd.weight"),
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": { "rope_theta": gguf.key("rope.freq_base_swa").as_f64().unwrap_or(1e4) },
        },
        "final_logit_softcapping": gguf.nonzero("final_logit_softcapping"),
    }))
}
