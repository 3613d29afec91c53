//! Text to tokens and back.

mod chat;
mod encoder;
pub(super) mod folder;
pub(super) mod gguf;
mod vocabulary;

pub use chat::Message;

use super::ChatTemplate;
use crate::checkpoint::{self, companion};
use crate::{Error, Result};
use serde_json::{Value, json};
use std::path::Path;
use tokenizers::{DecodeOptions, EncodeOptions, Override};

/// A model's tokenizer, with its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    parts: Parts,
    special: vocabulary::Special,
}

/// What a model's files say about its tokenizer.
#[derive(Default)]
struct Parts {
    /// The tokenizer in the form of `tokenizer.json`, until it has been built.
    json: Value,
    /// An error here concerns only those who chat.
    template: Option<Result<ChatTemplate>>,
    /// The tokens that start and end every document, if the tokenizer does not add them itself.
    first: Option<u32>,
    last: Option<u32>,
    /// Whether a special token's text is encoded like any other text.
    splits_special_tokens: bool,
}

/// An entry of `added_tokens` for `token`, which may leave out how it is matched.
fn added_token(id: u64, token: &Value, is_special: bool) -> Value {
    let flag = |key: &str, default: bool| token[key].as_bool().unwrap_or(default);
    json!({
        "id": id, "content": token["content"], "special": is_special, "normalized": flag("normalized", !is_special),
        "single_word": flag("single_word", false), "lstrip": flag("lstrip", false), "rstrip": flag("rstrip", false),
    })
}

fn invalid(error: impl ToString) -> Error {
    Error::Invalid(error.to_string())
}

fn verbatim() -> DecodeOptions {
    let mut options = DecodeOptions::default();
    options.skip_special_tokens = false;
    options
}

impl Tokenizer {
    /// Loads the tokenizer of the model at `path`: its `tokenizer.json`, or the one inside a GGUF file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_gguf = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
        let folder = super::folder(path);
        if is_gguf || companion(folder, "tokenizer.json")?.is_none() {
            let files = checkpoint::open(path).map_err(|error| match error {
                Error::File { path, cause } if path == folder && path.is_dir() => {
                    Error::file(&path, format!("it has no tokenizer.json, and {cause}"))
                }
                other => other,
            })?;
            if super::gguf::architecture(&files).is_some() {
                return Self::build(gguf::read(&files.metadata).map_err(|cause| Error::file(path, cause))?, path);
            }
        }
        Self::build(folder::read(folder)?, &folder.join("tokenizer.json"))
    }

    fn build(mut parts: Parts, file: &Path) -> Result<Self> {
        if parts.json["model"]["type"] == "WordLevel" {
            return Err(Error::file(file, "a WordLevel tokenizer is not supported, only BPE, Unigram and WordPiece"));
        }
        let special = vocabulary::Special::new(&parts.json).map_err(|error| Error::file(file, error))?;
        let inner = tokenizers::from_str(&parts.json.take().to_string()).map_err(|error| Error::file(file, error))?;
        Ok(Self { inner, parts, special })
    }

    fn ids(&self, text: &str, add_special_tokens: bool, splits_special_tokens: bool) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.encode_special_tokens) = (add_special_tokens, splits_special_tokens);
        (options.padding, options.truncation) = (Override::Off, Override::Off);
        Ok(self.inner.encode(text, &options).wait().map_err(invalid)?[0].ids().to_vec())
    }

    /// The tokens of `text` as it stands, with none added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false, self.parts.splits_special_tokens)
    }

    /// The tokens of `text`, with the special tokens that the model expects around a text.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        self.document(text, self.parts.splits_special_tokens)
    }

    fn document(&self, text: &str, splits_special_tokens: bool) -> Result<Vec<u32>> {
        let Parts { first, last, .. } = self.parts;
        Ok(first.into_iter().chain(self.ids(text, true, splits_special_tokens)?).chain(last).collect())
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, &verbatim()).map_err(invalid)
    }

    /// Decodes the tokens that follow `prompt` as they come.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream(self.inner.decode_stream(prompt.to_vec(), verbatim()))
    }
}

/// Turns tokens into text one at a time, from [`Tokenizer::stream`].
pub struct TextStream(tokenizers::DecodeStream);

impl TextStream {
    /// The text that `id` completes. It is empty while a character is still unfinished.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.0.step(&[id]).map(Option::unwrap_or_default).map_err(invalid)
    }
}
