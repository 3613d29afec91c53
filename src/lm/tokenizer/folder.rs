//! The tokenizer of a Hugging Face folder, read as transformers reads its several files.

use super::encoder::apply_class_settings;
use super::{Parts, added_token};
use crate::checkpoint::{companion, read_json, read_text};
use crate::lm::ChatTemplate;
use crate::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

/// How far token ids may run past the number of tokens. Tables are as long as the greatest id.
const MAX_UNUSED_IDS: u64 = 1 << 20;

fn optional<T: DeserializeOwned + Default>(folder: &Path, name: &str) -> Result<T> {
    companion(folder, name)?.map_or(Ok(T::default()), |file| read_json(&file))
}

/// The special tokens that a class of tokenizer has unless its files say otherwise.
fn class_defaults(class: &str) -> &'static [(&'static str, &'static str)] {
    const END: &str = "<|endoftext|>";
    match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        "Qwen2Tokenizer" => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
        "LlamaTokenizer" => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        _ => &[],
    }
}

/// `tokenizer_config.json`, with the special tokens of `special_tokens_map.json` and of the tokenizer's class.
fn settings(folder: &Path) -> Result<Value> {
    let mut settings: Map<String, Value> = optional(folder, "tokenizer_config.json")?;
    // A config that lists its added tokens is newer than the map.
    let is_newer = settings.contains_key("added_tokens_decoder");
    for (key, token) in optional::<Map<String, Value>>(folder, "special_tokens_map.json")? {
        if !is_newer || !settings.contains_key(&key) {
            settings.insert(key, token);
        }
    }
    if !settings.contains_key("tokenizer_class") {
        let config: Value = optional(folder, "config.json")?;
        let class = match config["model_type"].as_str().unwrap_or_default() {
            name if name.starts_with("qwen") => Some("Qwen2Tokenizer"),
            "bert" => Some(config["tokenizer_class"].as_str().unwrap_or("BertTokenizer")),
            "xlm-roberta" => Some(config["tokenizer_class"].as_str().unwrap_or("XLMRobertaTokenizer")),
            _ => None,
        };
        settings.extend(class.map(|class| ("tokenizer_class".into(), class.into())));
    }
    for &(key, text) in class_defaults(settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default()) {
        settings.entry(key).or_insert(text.into());
    }
    Ok(settings.into())
}

/// A token is given as its text, or as an object that also says how to match it.
fn text_of(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The special tokens that have names, such as `bos_token`.
fn named_tokens(settings: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let usual = settings.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
    let own = ["extra_special_tokens", "model_specific_special_tokens"]
        .into_iter()
        .filter_map(|key| settings[key].as_object());
    usual.chain(own.flatten()).filter(|(_, token)| text_of(token).is_some())
}

/// Each text in the `model` of `tokenizer.json`, with its id. Unigram's are a list.
fn vocabulary(json: &Value) -> impl Iterator<Item = (&str, u64)> {
    let vocabulary = &json["model"]["vocab"];
    let mapped = vocabulary.as_object().into_iter().flatten().filter_map(|(text, id)| Some((&**text, id.as_u64()?)));
    mapped.chain(
        vocabulary.as_array().into_iter().flatten().zip(0..).filter_map(|(token, id)| Some((token[0].as_str()?, id))),
    )
}

/// The tokens that are matched whole: those of `tokenizer.json`, and after them those that only the other files have.
fn added_tokens(folder: &Path, settings: &Value, json: &Value) -> Result<Vec<Value>> {
    let mut numbered: Vec<(u64, Value)> = match settings["added_tokens_decoder"].as_object() {
        Some(tokens) => tokens.iter().filter_map(|(id, token)| Some((id.parse().ok()?, token.clone()))).collect(),
        None => {
            let tokens: BTreeMap<String, u64> = optional(folder, "added_tokens.json")?;
            tokens.into_iter().map(|(text, id)| (id, text.into())).collect()
        }
    };
    numbered.sort_by_key(|token| token.0);
    let listed =
        ["additional_special_tokens", "extra_special_tokens"].into_iter().filter_map(|key| settings[key].as_array());
    let special = Vec::from_iter(named_tokens(settings).map(|named| named.1).chain(listed.flatten()));
    let special_texts = std::collections::HashSet::<&str>::from_iter(special.iter().filter_map(|token| text_of(token)));

    let mut added = json["added_tokens"].as_array().cloned().unwrap_or_default();
    let own = json["added_tokens"].as_array().into_iter().flatten().map(|token| text_of(token).unwrap_or_default());
    let mut places: HashMap<&str, usize> = own.zip(0..).collect();
    let ids = added.iter().filter_map(|token| token["id"].as_u64()).chain(vocabulary(json).map(|token| token.1));
    let mut next = ids.max().map_or(0, |last| last.saturating_add(1));
    let mut known: Option<HashMap<&str, u64>> = None;
    for token in numbered.iter().map(|token| &token.1).chain(special) {
        let Some(text) = text_of(token).filter(|text| !text.is_empty()) else { continue };
        if places.contains_key(text) {
            continue;
        }
        let id = known.get_or_insert_with(|| vocabulary(json).collect()).get(text).copied().unwrap_or(next);
        next = next.max(id.saturating_add(1));
        let token = if token.is_object() { token } else { &json!({ "content": text }) };
        places.insert(text, added.len());
        added.push(added_token(id, token, special_texts.contains(text) || token["special"] == true));
    }
    // Where both describe a token, the config decides how it is matched.
    for (_, token) in numbered.iter().filter(|token| token.1.is_object()) {
        let Some(own) = text_of(token).and_then(|text| added[*places.get(text)?].as_object_mut()) else { continue };
        own.extend(
            token
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(_, flag)| flag.is_boolean())
                .map(|(key, flag)| (key.clone(), flag.clone())),
        );
    }
    Ok(added)
}

/// `tokenizer.json`, with the tokens that the other files add.
fn tokenizer_json(folder: &Path, settings: &Value) -> Result<Value> {
    let file = companion(folder, "tokenizer.json")?.unwrap_or_else(|| folder.join("tokenizer.json"));
    let mut json = Value::from(read_json::<Map<String, Value>>(&file)?);
    let added = added_tokens(folder, settings, &json)?;
    let ids = Vec::from_iter(
        vocabulary(&json).map(|token| token.1).chain(added.iter().filter_map(|token| token["id"].as_u64())),
    );
    if let Some(id) = ids.iter().find(|&&id| id >= ids.len() as u64 + MAX_UNUSED_IDS) {
        return Err(Error::file(&file, format!("it has a token with the id {id}, and only {} tokens", ids.len())));
    }
    json["added_tokens"] = added.into();
    let is_gpt2 = settings["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("GPT2Tokenizer"));
    if is_gpt2 && json["pre_tokenizer"]["type"] == "ByteLevel" && settings["add_prefix_space"].is_boolean() {
        json["pre_tokenizer"]["add_prefix_space"] = settings["add_prefix_space"].clone();
    }
    apply_class_settings(&mut json, settings);
    Ok(json)
}

/// The source of the chat template. A model may have several, of which one is called `default`.
fn template(folder: &Path, settings: &Value) -> Result<Option<Result<String>>> {
    let named = companion(folder, "additional_chat_templates/default.jinja")?;
    if let Some(file) = named.or(companion(folder, "chat_template.jinja")?) {
        return Ok(Some(Ok(read_text(&file)?)));
    }
    let source = match &settings["chat_template"] {
        Value::Null => return Ok(None),
        Value::Array(all) => all.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
        Value::Object(all) => all.get("default"),
        one => Some(one),
    };
    let missing =
        || Error::file(&folder.join("tokenizer_config.json"), "none of its chat templates is called `default`");
    Ok(Some(source.and_then(Value::as_str).map(str::to_owned).ok_or_else(missing)))
}

pub(super) fn read(folder: &Path) -> Result<Parts> {
    let settings = settings(folder)?;
    let special_tokens =
        named_tokens(&settings).filter_map(|(name, token)| Some((name.clone(), text_of(token)?.to_owned())));
    Ok(Parts {
        json: tokenizer_json(folder, &settings)?,
        template: template(folder, &settings)?.map(|source| Ok(ChatTemplate::new(&source?, special_tokens))),
        splits_special_tokens: settings["split_special_tokens"] == true,
        ..Parts::default()
    })
}

/// The id of the tokenizer's `eos_token`, if the folder has a tokenizer that names one.
pub fn end_token(folder: &Path) -> Result<Option<u32>> {
    /// The small part of `tokenizer.json` in which it nearly always is.
    #[derive(serde::Deserialize)]
    struct Added {
        #[serde(default)]
        added_tokens: Value,
    }
    let Some(file) = companion(folder, "tokenizer.json")? else { return Ok(None) };
    let settings = settings(folder)?;
    let Some(text) = text_of(&settings["eos_token"]) else { return Ok(None) };
    let find = |added: &Value| added.as_array()?.iter().find(|token| token["content"] == text)?["id"].as_u64();
    let id = match find(&read_json::<Added>(&file)?.added_tokens) {
        None => find(&tokenizer_json(folder, &settings)?["added_tokens"]),
        found => found,
    };
    Ok(id.and_then(|id| id.try_into().ok()))
}
