//! The keys of a GGUF file, as the JSON files that a Hugging Face folder has.

use super::config::ARCHITECTURES;
use crate::checkpoint::Files;
use serde_json::{Map, Value, json};

const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// GGUF's token types for control tokens, and for others that are matched whole.
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// The name of the model's architecture, if `files` came from GGUF.
pub fn architecture(files: &Files) -> Option<&str> {
    files.metadata.get("general.architecture")?.as_str()
}

/// The settings of a model of the architecture `name`, under the keys that `config.json` gives them.
pub fn config_json(name: &str, files: &Files) -> Result<Value, String> {
    const KEYS: [(&str, &str); 19] = [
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
        ("embedding_multiplier", "embedding_scale"),
        ("attention_multiplier", "attention.scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
        ("rope_type", "rope.scaling.type"),
        ("factor", "rope.scaling.factor"),
    ];
    let key = |key: &str| files.metadata.get(&format!("{name}.{key}")).cloned().unwrap_or_default();
    let mut json: Value = KEYS.iter().map(|&(ours, theirs)| (ours, key(theirs))).collect();
    let has = |tensor: &str| files.tensors.contains_key(tensor);
    let embedding = files.tensors.get("token_embd.weight").ok_or("it has no token_embd.weight")?;
    let ends =
        ["eos", "eot", "eom"].iter().filter_map(|end| files.metadata.get(&format!("tokenizer.ggml.{end}_token_id")));
    json["model_type"] = ARCHITECTURES.iter().find(|known| known.2 == name).map_or(name, |known| known.1).into();
    json["rope_parameters"] = json!({ "rope_type": json["rope_type"], "factor": json["factor"] });
    json["vocab_size"] = embedding.shape().first().copied().into();
    json["tie_word_embeddings"] = (!has("output.weight")).into();
    json["attention_bias"] = has("blk.0.attn_output.bias").into();
    json["mlp_bias"] = has("blk.0.ffn_up.bias").into();
    json["norm_topk_prob"] = true.into();
    json["eos_token_id"] = ends.cloned().collect();
    let head_dim = json["head_dim"]
        .as_f64()
        .or_else(|| Some(json["hidden_size"].as_f64()? / json["num_attention_heads"].as_f64()?));
    json["partial_rotary_factor"] =
        key("rope.dimension_count").as_f64().zip(head_dim).map(|(turned, all)| turned / all).into();
    Ok(json)
}

pub fn tokenizer_json(metadata: &Map<String, Value>) -> Result<Value, String> {
    let key = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null);
    let list = |name: &str| key(name).as_array().ok_or_else(|| format!("it has no tokenizer.ggml.{name}"));
    if key("model") != "gpt2" {
        return Err(format!("its tokenizer is {}, and only byte-level BPE (\"gpt2\") is supported", key("model")));
    }
    let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
    let split = |pattern: &str| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    // GGUF only names the way in which text is cut before merging.
    let name = key("pre").as_str().unwrap_or("gpt-2");
    let is_llama3 = matches!(name, "llama-bpe" | "llama3" | "llama-v3");
    let cuts = match name {
        "gpt-2" => vec![bytes(true)],
        "smollm" | "refact" | "starcoder" => vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)],
        "qwen2" | "deepseek-r1-qwen" => vec![split(QWEN2), bytes(false)],
        _ if is_llama3 => vec![split(&QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), bytes(false)],
        other => return Err(format!("its pre-tokenizer {other} is not supported")),
    };

    let tokens: Vec<&str> =
        list("tokens")?.iter().map(Value::as_str).collect::<Option<_>>().ok_or("its tokens are not text")?;
    let kinds = key("token_type").as_array().into_iter().flatten().map(|kind| kind.as_u64().unwrap_or(1));
    let whole = tokens.iter().zip(kinds).enumerate().filter(|(_, (_, kind))| [CONTROL, USER_DEFINED].contains(kind));
    let added = whole.map(|(id, (text, kind))| {
        json!({ "id": id, "content": text, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": kind == CONTROL })
    });
    let vocabulary: Map<String, Value> =
        tokens.iter().enumerate().map(|(id, &text)| (text.to_owned(), id.into())).collect();
    Ok(json!({
        "version": "1.0",
        "added_tokens": added.collect::<Value>(),
        "normalizer": (name == "qwen2").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": cuts },
        "decoder": bytes(true),
        "model": { "type": "BPE", "vocab": vocabulary, "merges": list("merges")?, "ignore_merges": is_llama3 },
    }))
}
