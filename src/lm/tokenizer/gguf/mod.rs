//! The tokenizer inside a GGUF file, read as llama.cpp reads it.

mod byte_level;
mod sentencepiece;

use super::Parts;
use crate::lm::ChatTemplate;
use crate::lm::settings::{Parsed, require};
use serde_json::{Map, Value, json};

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
    let usual = ["unknown", "bos", "eos"].into_iter().zip(0..).find(|usual| usual.0 == role).map(|usual| usual.1);
    let usual = usual.filter(|_| key(metadata, "model") == "llama");
    key(metadata, &format!("{role}_token_id")).as_u64().or(usual)?.try_into().ok()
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

/// The tokens of a file, and its other keys.
struct Vocabulary<'a> {
    metadata: &'a Map<String, Value>,
    tokens: Vec<&'a str>,
}

/// What differs between the kinds of tokenizer.
struct Pipeline {
    /// In the form of `tokenizer.json`, without the tokens.
    json: Value,
    /// Whether a text starts with the `bos` token.
    adds_first: bool,
}

fn texts<'a>(metadata: &'a Map<String, Value>, name: &str) -> Parsed<Vec<&'a str>> {
    let list = key(metadata, name).as_array().ok_or_else(|| format!("it has no tokenizer.ggml.{name}"))?;
    list.iter().map(Value::as_str).collect::<Option<_>>().ok_or_else(|| format!("its {name} are not text"))
}

fn split(pattern: &str) -> Value {
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

impl<'a> Vocabulary<'a> {
    fn key(&self, name: &str) -> &'a Value {
        key(self.metadata, name)
    }

    /// The token that has this `role`, if there is one.
    fn id(&self, role: &str) -> Option<u32> {
        id(self.metadata, role).filter(|&id| (id as usize) < self.tokens.len())
    }

    /// Each is stored as its two tokens with a space between. The first token may itself start with a space.
    fn merges(&self) -> Parsed<Vec<[&'a str; 2]>> {
        let halves = |merge: &'a str| {
            let (at, _) = merge.match_indices(' ').find(|space| space.0 > 0)?;
            Some([&merge[..at], &merge[at + 1..]])
        };
        let merges = texts(self.metadata, "merges")?.into_iter().filter(|merge| !merge.starts_with("#version: "));
        merges.map(|merge| halves(merge).ok_or_else(|| format!("its merge {merge:?} is not two tokens"))).collect()
    }

    /// The entries of `added_tokens`, for the tokens that are matched whole.
    fn added_tokens(&self) -> Value {
        let (tokens, kinds) = (&self.tokens, self.key("token_type"));
        let mut kinds = Vec::from_iter((0..tokens.len()).map(|id| kinds[id].as_u64().unwrap_or(1)));
        for id in end_tokens(self.metadata).into_iter().map(|id| id as usize) {
            if tokens.get(id).is_some_and(|text| END_TEXTS.contains(text)) {
                kinds[id] = CONTROL;
            }
        }
        // Phi-3's special tokens swallow the white space after them, and only the model's name tells that.
        let name = self.metadata.get("general.name").and_then(Value::as_str).unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let whole = (0..tokens.len()).filter(|&id| [UNKNOWN, CONTROL, USER_DEFINED].contains(&kinds[id]));
        let entries = whole.map(|id| {
            let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&tokens[id]);
            let token = json!({ "content": tokens[id], "normalized": false, "rstrip": rstrip });
            super::added_token(id as u64, &token, kinds[id] == CONTROL)
        });
        entries.collect()
    }
}

pub(super) fn read(metadata: &Map<String, Value>) -> Parsed<Parts> {
    let pipeline = match key(metadata, "model") {
        kind if kind == "gpt2" => byte_level::pipeline,
        kind if kind == "llama" => sentencepiece::pipeline,
        kind if kind == "gemma4" => sentencepiece::gemma4_pipeline,
        kind => return Err(format!(r#"its tokenizer is {kind}, and only "gpt2", "llama" and "gemma4" are supported"#)),
    };
    require("setting tokenizer.ggml.suppress_tokens =", key(metadata, "suppress_tokens"), &[json!([])])?;
    let vocabulary = Vocabulary { metadata, tokens: texts(metadata, "tokens")? };
    let Pipeline { mut json, adds_first } = pipeline(&vocabulary)?;
    json["version"] = "1.0".into();
    json["added_tokens"] = vocabulary.added_tokens();
    json["model"]["vocab"] = vocabulary.tokens.iter().copied().zip(0u32..).collect();

    let added = |role: &str, is_added: bool| {
        let missing = || format!("its texts need a {role} token, and its tokenizer.ggml.{role}_token_id names none");
        is_added.then(|| vocabulary.id(role).ok_or_else(missing)).transpose()
    };
    let roles = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"), ("sep", "seperator")];
    let special_tokens = roles.into_iter().filter_map(|(ours, role)| {
        Some((format!("{ours}_token"), vocabulary.tokens[vocabulary.id(role)? as usize].to_owned()))
    });
    let template = metadata.get("tokenizer.chat_template").and_then(Value::as_str);
    Ok(Parts {
        json,
        template: template.map(|source| Ok(ChatTemplate::new(source, special_tokens))),
        first: added("bos", adds_first)?,
        last: added("eos", vocabulary.key("add_eos_token") == true)?,
        ..Parts::default()
    })
}
