//! Text to tokens and back, and chat templates.

use super::gguf;
use crate::checkpoint::{self, read_json, read_text};
use crate::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};
use serde_json::{Map, Value};
use std::path::Path;
use tokenizers::{DecodeOptions, EncodeOptions, Override};

/// A model's tokenizer, with its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<String>,
    /// The texts of the tokens that begin and end a sequence, which templates use.
    markers: [String; 2],
    /// A token that starts every text, if the tokenizer does not add it itself.
    first: Option<u32>,
}

/// One turn of a conversation.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// What `role` says.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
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
        if is_gguf || !folder.join("tokenizer.json").exists() {
            let files = checkpoint::open(path).map_err(|error| match error {
                Error::File { path, cause } if path == folder && path.is_dir() => {
                    Error::file(&path, format!("it has no tokenizer.json, and {cause}"))
                }
                other => other,
            })?;
            if gguf::architecture(&files).is_some() {
                return Self::from_gguf(&files.metadata).map_err(|cause| Error::file(path, cause));
            }
        }
        Self::from_folder(folder)
    }

    fn from_gguf(metadata: &Map<String, Value>) -> Result<Self, String> {
        let inner =
            tokenizers::from_str(&gguf::tokenizer_json(metadata)?.to_string()).map_err(|error| error.to_string())?;
        let id = |marker: &str| metadata.get(&format!("tokenizer.ggml.{marker}_token_id"))?.as_u64()?.try_into().ok();
        Ok(Self {
            template: metadata.get("tokenizer.chat_template").and_then(Value::as_str).map(str::to_owned),
            markers: ["bos", "eos"].map(|marker| id(marker).and_then(|id| inner.id_to_token(id)).unwrap_or_default()),
            first: id("bos").filter(|_| metadata.get("tokenizer.ggml.add_bos_token") == Some(&Value::Bool(true))),
            inner,
        })
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let [file, config, template] =
            ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"].map(|name| folder.join(name));
        let inner =
            tokenizers::from_str(&read_json::<Value>(&file)?.to_string()).map_err(|error| Error::file(&file, error))?;
        let config: Value = if config.exists() { read_json(&config)? } else { Value::Null };
        let template = if template.exists() {
            Some(read_text(&template)?.replace("\r\n", "\n"))
        } else {
            let named =
                config["chat_template"].as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
            named.map_or(&config["chat_template"], |one| &one["template"]).as_str().map(str::to_owned)
        };
        let marker = |key| config[key].get("content").unwrap_or(&config[key]).as_str().unwrap_or_default().to_owned();
        Ok(Self { inner, template, markers: ["bos_token", "eos_token"].map(marker), first: None })
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.padding, options.truncation) =
            (add_special_tokens, Override::Off, Override::Off);
        Ok(self.inner.encode(text, &options).wait().map_err(invalid)?[0].ids().to_vec())
    }

    /// The tokens of `text` as it stands, with none added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    /// The tokens of `text`, with the special tokens that the model expects around a text.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.first.into_iter().chain(self.ids(text, true)?).collect())
    }

    /// The tokens that ask the model for the next turn of a conversation.
    ///
    /// A model without a chat template gets the contents one after another, with its usual special tokens.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return self
                .encode_document(&messages.iter().map(|message| &*message.content).collect::<Vec<_>>().join("\n"));
        };
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |text: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, text))
        });
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(&format, &jiff::Zoned::now()).unwrap_or_default()
        });
        let [bos_token, eos_token] = self.markers.clone();
        let text = jinja.render_str(
            template,
            context!(messages => Serde(messages), add_generation_prompt => true, bos_token, eos_token),
        );
        self.encode(&text.map_err(|error| invalid(format!("the chat template failed: {error}")))?)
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
