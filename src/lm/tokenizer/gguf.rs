//! The tokenizer inside a GGUF file, read as llama.cpp reads it.

use super::Parts;
use crate::lm::ChatTemplate;
use crate::lm::settings::{Parsed, require};
use serde_json::{Map, Value, json};

const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
/// How a file that names no pre-tokenizer cuts its text.
const DEFAULT: [&str; 4] = [r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"];

/// GGUF's types for the tokens that are matched whole.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// Tokens that end a text whatever the file's keys say. A file has one key for that, and chat models have several.
const END_TEXTS: &[&str] = &[
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
    // These end a file of code, or the gap in one.
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<|fim_repo|>",
    "<fim-repo>",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
];

fn key<'a>(metadata: &'a Map<String, Value>, name: &str) -> &'a Value {
    metadata.get(&format!("tokenizer.ggml.{name}")).unwrap_or(&Value::Null)
}

fn id(metadata: &Map<String, Value>, role: &str) -> Option<u32> {
    key(metadata, &format!("{role}_token_id")).as_u64()?.try_into().ok()
}

/// The tokens that end a text: those that the keys name, and those that are known by their texts.
pub fn end_tokens(metadata: &Map<String, Value>) -> Vec<u32> {
    let tokens = key(metadata, "tokens").as_array().into_iter().flatten().map(Value::as_str).zip(0..);
    let known = Vec::from_iter(tokens.filter_map(|(text, id)| Some((text.filter(|it| END_TEXTS.contains(it))?, id))));
    let has = |text: &str| known.iter().any(|token| token.0 == text);
    // These two only end a part of a message where the others are there to end it whole.
    let ends_text = |text: &str| match text {
        "<|end|>" => !(has("<|return|>") && has("<|call|>") || has("<|calls|>") && has("<|flush|>")),
        "</s>" => !has("<|tool_response>"),
        _ => true,
    };
    let named =
        ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"].into_iter().filter_map(|role| id(metadata, role));
    let all = named.chain(known.iter().filter(|token| ends_text(token.0)).map(|token| token.1));
    indexmap::IndexSet::<u32>::from_iter(all).into_iter().collect()
}

/// The pre-tokenizers that cut a text before merging. GGUF only has a `name` for them.
fn cuts(name: &str, is_llama3: bool) -> Parsed<Vec<Value>> {
    Ok(match name {
        "gpt-2" => vec![bytes(true)],
        "smollm" | "refact" | "starcoder" => vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)],
        "qwen2" | "deepseek-r1-qwen" => vec![split(QWEN2), bytes(false)],
        "default" | "" => DEFAULT.into_iter().map(split).chain([bytes(false)]).collect(),
        _ if is_llama3 => vec![split(&QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), bytes(false)],
        other => return Err(format!("its pre-tokenizer {other} is not supported")),
    })
}

fn split(pattern: &str) -> Value {
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

fn bytes(use_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex })
}

pub(super) fn read(metadata: &Map<String, Value>) -> Parsed<Parts> {
    let key = |name: &str| key(metadata, name);
    let list = |name: &str| key(name).as_array().ok_or_else(|| format!("it has no tokenizer.ggml.{name}"));
    if key("model") != "gpt2" {
        return Err(format!("its tokenizer is {}, and only byte-level BPE (\"gpt2\") is supported", key("model")));
    }
    require("setting tokenizer.ggml.suppress_tokens =", key("suppress_tokens"), &[json!([])])?;
    let name = key("pre").as_str().unwrap_or_default();
    let is_llama3 = matches!(name, "llama-bpe" | "llama3" | "llama-v3");

    let tokens: Vec<&str> =
        list("tokens")?.iter().map(Value::as_str).collect::<Option<_>>().ok_or("its tokens are not text")?;
    let mut kinds = Vec::from_iter((0..tokens.len()).map(|id| key("token_type")[id].as_u64().unwrap_or(1)));
    for id in end_tokens(metadata).into_iter().map(|id| id as usize) {
        if tokens.get(id).is_some_and(|text| END_TEXTS.contains(text)) {
            kinds[id] = CONTROL;
        }
    }
    let whole = (0..tokens.len()).filter(|&id| [UNKNOWN, CONTROL, USER_DEFINED].contains(&kinds[id]));
    let added = whole.map(|id| {
        super::added_token(id as u64, &json!({ "content": tokens[id], "normalized": false }), kinds[id] == CONTROL)
    });
    let vocabulary: Map<String, Value> =
        tokens.iter().enumerate().map(|(id, &text)| (text.to_owned(), id.into())).collect();
    let json = json!({
        "version": "1.0",
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": cuts(name, is_llama3)? },
        "decoder": bytes(true),
        "model": { "type": "BPE", "vocab": vocabulary, "merges": list("merges")?, "ignore_merges": is_llama3 },
    });

    let known = |role: &str| id(metadata, role).filter(|&id| (id as usize) < tokens.len());
    let added = |role: &str, by_default: bool| {
        let is_added = key(&format!("add_{role}_token")).as_bool().unwrap_or(by_default);
        let missing = || format!("its texts need a {role} token, and its tokenizer.ggml.{role}_token_id names none");
        is_added.then(|| known(role).ok_or_else(missing)).transpose()
    };
    let roles = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"), ("sep", "seperator")];
    let special_tokens = roles
        .into_iter()
        .filter_map(|(ours, role)| Some((format!("{ours}_token"), tokens[known(role)? as usize].to_owned())));
    let template = metadata.get("tokenizer.chat_template").and_then(Value::as_str);
    Ok(Parts {
        json,
        template: template.map(|source| Ok(ChatTemplate::new(source, special_tokens))),
        first: added("bos", is_llama3)?,
        last: added("eos", false)?,
        ..Parts::default()
    })
}
