//! Telling what a model is for, without loading it.

use super::{embedder, pretrained};
use crate::Result;
use std::path::Path;

/// What a model does, and so which type loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    /// It continues texts: a [`Model`](super::Model).
    Language,
    /// It turns texts into vectors: an [`Embedder`](super::Embedder).
    Embedding,
    /// It turns speech into text: a `speech::Whisper`.
    Speech,
}

impl ModelKind {
    /// The kind of the model at `path`, by the `model_type` in its `config.json`, which is all that is read.
    ///
    /// A GGUF file, or any model that is of neither other kind, counts as a language model. Whether its architecture is
    /// supported shows when it is loaded.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let (path, folder) = (path.as_ref(), pretrained::folder(path.as_ref())?);
        if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")) {
            return Ok(Self::Language);
        }
        pretrained::parse_optional(folder, "config.json", |json| {
            Ok(Self::of_model_type(json["model_type"].as_str().unwrap_or_default()))
        })
    }

    /// The kind of the models whose `config.json` has this `model_type`.
    pub fn of_model_type(model_type: &str) -> Self {
        match model_type {
            "whisper" => Self::Speech,
            _ if embedder::ARCHITECTURES.contains(&model_type) => Self::Embedding,
            _ => Self::Language,
        }
    }
}
