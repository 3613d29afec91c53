//! Byte-level BPE, which GGUF calls `gpt2`. The file has only a name for the way in which a text is cut before merging.

use super::{Pipeline, Vocabulary, split};
use crate::lm::settings::Parsed;
use serde_json::{Value, json};

// These are the patterns that the models were trained with, where llama.cpp has approximations. The `tokenizers` crate
// knows them by their exact text, and has fast code for them.
const CL100K: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
/// How a file that names no pre-tokenizer cuts its text.
const DEFAULT: [&str; 4] = [r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"];

/// These take a word that is a token as it is, and start a text with a token unless the file says otherwise.
const LIKE_LLAMA3: [&str; 6] = ["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "tekken"];

fn with_single_digits(pattern: &str) -> String {
    pattern.replace(r"\p{N}{1,3}", r"\p{N}")
}

fn bytes(use_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex })
}

fn pre_tokenizers(name: &str) -> Parsed<Vec<Value>> {
    let by = |pattern: &str| vec![split(pattern), bytes(false)];
    Ok(match name {
        "gpt-2" | "phi-2" | "granite-docling" => vec![bytes(true)],
        "smollm" | "refact" | "starcoder" => vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)],
        "qwen2" | "deepseek-r1-qwen" => by(&with_single_digits(CL100K)),
        "qwen35" => by(QWEN35),
        "gpt-4o" | "llama4" => by(O200K),
        "tekken" => by(&with_single_digits(O200K).replace(CONTRACTION, "")),
        "dbrx" | "smaug-bpe" => by(CL100K),
        "default" | "" => DEFAULT.into_iter().map(split).chain([bytes(false)]).collect(),
        _ if LIKE_LLAMA3.contains(&name) => by(CL100K),
        other => return Err(format!("its pre-tokenizer {other} is not supported")),
    })
}

pub fn pipeline(vocabulary: &Vocabulary) -> Parsed<Pipeline> {
    let name = vocabulary.key("pre").as_str().unwrap_or_default();
    let is_like_llama3 = LIKE_LLAMA3.contains(&name);
    let json = json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": pre_tokenizers(name)? },
        "decoder": bytes(true),
        "model": { "type": "BPE", "merges": vocabulary.merges()?, "ignore_merges": is_like_llama3 },
    });
    Ok(Pipeline { json, adds_first: vocabulary.key("add_bos_token").as_bool().unwrap_or(is_like_llama3) })
}
