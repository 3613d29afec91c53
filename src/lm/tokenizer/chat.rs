//! Conversations to tokens, in such a way that nothing in a message can become a special token.
//!
//! The text of a special token in a message is broken by a word that occurs nowhere else. After the prompt has been
//! encoded, each stretch between special tokens that has the word is encoded again without it, as plain text.

use super::{Tokenizer, invalid};
use crate::lm::ChatTemplate;
use crate::{Error, Result};
use serde_json::{Map, Value};

/// One turn of a conversation.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// What else the chat template sees of it, such as `tool_calls` or `tool_call_id`.
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Message {
    /// What `role` says.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), fields: Map::new() }
    }
}

/// `value` with `change` applied to each of its strings and keys.
fn map_strings(value: Value, change: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| map_strings(item, change)).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, item)| (change(&key), map_strings(item, change))).collect()
        }
        other => other,
    }
}

impl Tokenizer {
    /// The model's chat template, if it has one.
    pub fn chat_template(&self) -> Result<Option<&ChatTemplate>> {
        self.parts.template.as_ref().map(|template| template.as_ref().map_err(Error::clone)).transpose()
    }

    /// The tokens that ask the model for the next turn of a conversation.
    ///
    /// The text of a special token in a message stays text. A model without a chat template gets the contents one after
    /// another, with its usual special tokens.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, ChatTemplate::render)
    }

    /// As [`Tokenizer::encode_chat`], with `render` in the place of [`ChatTemplate::render`].
    pub fn encode_chat_with(
        &self,
        messages: &[Message],
        render: impl FnOnce(&ChatTemplate, &[Message]) -> Result<String>,
    ) -> Result<Vec<u32>> {
        self.encode_chat_with_arguments(messages, &Map::new(), render)
    }

    /// As [`Tokenizer::encode_chat_with`], with further `arguments` for the template, such as `tools` or
    /// `enable_thinking`. Special tokens in them stay text too.
    pub fn encode_chat_with_arguments(
        &self,
        messages: &[Message],
        arguments: &Map<String, Value>,
        render: impl FnOnce(&ChatTemplate, &[Message]) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let Some(template) = self.chat_template()? else {
            let text = Vec::from_iter(messages.iter().map(|message| &*message.content)).join("\n");
            return self.document(&text, true);
        };
        let given = serde_json::to_value((messages, arguments)).map_err(invalid)?;
        let text = given.to_string();
        let mut word = "qzjxvw".to_owned();
        while text.contains(&word) {
            word += &format!("{}k", text.len() * word.len() % 9973);
        }
        let broken = map_strings(given, &|text| self.with_special_tokens_broken(text, &word));
        let (messages, arguments): (Vec<Message>, _) = serde_json::from_value(broken).map_err(invalid)?;
        self.check_broken(&messages)?;

        let prompt = render(&template.clone().with_arguments(arguments), &messages)?;
        let mut ids = self.encode(&prompt)?;
        if prompt.contains(&word) {
            ids = self.without(&word, &ids)?;
        }
        // A GGUF file's template may count on the first token being added for it.
        if let Some(first) = self.parts.first.filter(|first| ids.first() != Some(first)) {
            ids.insert(0, first);
        }
        Ok(ids)
    }

    /// `text` with `word` after the first character of each special token.
    fn with_special_tokens_broken(&self, text: &str, word: &str) -> String {
        let starts = self.special.finder.find_overlapping_iter(text).map(|found| found.start());
        let starts = std::collections::BTreeSet::from_iter(starts);
        let mut broken = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            broken.push(character);
            broken += if starts.contains(&at) { word } else { "" };
        }
        broken
    }

    /// A tokenizer that normalizes text before it looks for special tokens may find them under other spellings.
    fn check_broken(&self, messages: &[Message]) -> Result<()> {
        for Message { content, .. } in messages.iter().filter(|_| self.special.are_found_otherwise) {
            if self.ids(content, false, false)? != self.ids(content, false, true)? {
                return Err(invalid("a message has text that this model's tokenizer takes for a special token"));
            }
        }
        Ok(())
    }

    /// `ids` with `word` taken out of the text between their special tokens.
    fn without(&self, word: &str, ids: &[u32]) -> Result<Vec<u32>> {
        let mut mended = Vec::with_capacity(ids.len());
        for stretch in ids.chunk_by(|&a, &b| self.is_special(a) == self.is_special(b)) {
            match self.decode(stretch)? {
                text if text.contains(word) => mended.extend(self.ids(&text.replace(word, ""), false, true)?),
                _ => mended.extend(stretch),
            }
        }
        Ok(mended)
    }
}
