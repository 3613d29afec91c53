//! A `tokenizer.json` from the vocabulary in a GGUF file.

use serde_json::{Map, Value, json};

const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// GGUF's token types for control tokens, and for others that are matched whole.
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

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
