//! What single tokens are: their bytes, and whether they are special.

use super::Tokenizer;
use aho_corasick::AhoCorasick;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// The tokens that mark the structure of a prompt, and the others that were added to the vocabulary.
pub struct Special {
    ids: BTreeSet<u32>,
    /// The text of each added token, special or not.
    added: BTreeMap<u32, String>,
    /// Finds the texts of the special ones.
    pub finder: AhoCorasick,
    /// Whether one of them may be found in a text that has been broken after its first character, or does not have it.
    pub are_found_otherwise: bool,
    /// Whether the other tokens spell each byte as one printable character, as GPT-2's do.
    is_byte_level: bool,
}

impl Special {
    /// Those of a `tokenizer.json`.
    pub fn new(json: &Value) -> Result<Self, aho_corasick::BuildError> {
        let all = || json["added_tokens"].as_array().into_iter().flatten();
        let entry = |token: &Value| Some((token["id"].as_u64()? as u32, token["content"].as_str()?.to_owned()));
        let special = || all().filter(|token| token["special"] == true);
        let (ids, texts): (_, Vec<_>) = special().filter_map(entry).filter(|(_, text)| !text.is_empty()).unzip();
        let is_normalized = !json["normalizer"].is_null() && special().any(|token| token["normalized"] == true);
        Ok(Self {
            are_found_otherwise: is_normalized || texts.iter().any(|text| text.chars().count() == 1),
            finder: AhoCorasick::new(texts)?,
            added: all().filter_map(entry).collect(),
            is_byte_level: json["decoder"].to_string().contains("ByteLevel"),
            ids,
        })
    }
}

/// The byte that a character of a byte-level token stands for. Those that are not printable come after 255, in order.
fn byte_of(character: char) -> Option<u8> {
    let mut unprintable = (0..=32).chain(127..=160).chain([173]);
    u8::try_from(character).ok().or_else(|| unprintable.nth(character as usize - 256))
}

impl Tokenizer {
    /// Whether the token `id` marks the structure of a prompt, as an end token does.
    pub fn is_special(&self, id: u32) -> bool {
        self.special.ids.contains(&id)
    }

    /// The bytes that the token `id` adds to a text, which need not be whole characters. An unknown token has none.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        if let Some(text) = self.special.added.get(&id) {
            return text.clone().into_bytes();
        }
        let spelling = self.inner.id_to_token(id).unwrap_or_default();
        let digits = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            _ if self.special.is_byte_level => spelling.chars().filter_map(byte_of).collect(),
            Some(byte) => vec![byte],
            None => spelling.replace('▁', " ").into_bytes(),
        }
    }
}
