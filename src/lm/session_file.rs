//! A session in a safetensors file.
//!
//! Version 1 has the u32 tensor `tokens`, and a tensor `KIND.N` of `[1, heads, places, features]` for the Nth array of
//! each kind of state. That has the places from the first page that is still needed to the last token that has state.
//! The header's texts say what they are for.

use super::state::{Exported, Kind, Layout};
use super::{Model, Session};
use crate::checkpoint::{self, Checkpoint, Files, SaveOptions};
use crate::{Array, DType, Error, Result, Weight};
use serde_json::Value;
use std::path::Path;

const VERSION_KEY: &str = "lazuli_session";
const VERSION: &str = "1";

fn name(kind: Kind, number: usize) -> String {
    format!("{}.{number}", ["full", "window", "recurrent"][kind as usize])
}

/// How many places of its pages of `kind` a state for `len` tokens fills.
fn filled(layout: &Layout, kind: Kind, len: usize) -> usize {
    if kind == Kind::Recurrent { 1 } else { len - layout.needed_pages(kind, len).start * kind.page_size() }
}

impl Model {
    /// A checksum of all its weights, worked out on the GPU when it is first needed.
    fn weights_checksum(&self) -> Result<String> {
        if let Some(known) = self.fingerprint().get() {
            return Ok(known.to_string());
        }
        let (parameters, mut total) = (self.parameters(), 0u32);
        for array in parameters.values().flat_map(Weight::arrays) {
            let words = if array.dtype().is_float() {
                array.astype(DType::F32).bitcast(DType::U32)
            } else {
                array.astype(DType::U32)
            };
            let columns = self.device().arange(array.shape().last().copied().unwrap_or(1)).astype(DType::U32);
            let mixed = (words + columns) * 0x9e37_79b1_u32;
            total = total.wrapping_mul(31).wrapping_add((&mixed ^ (&mixed >> 15u32)).sum(..).item::<u32>()?);
        }
        Ok(self.fingerprint().get_or_init(|| total).to_string())
    }

    /// All else that the state depends on.
    fn settings_text(&self) -> String {
        let mut adapters = Vec::new();
        self.network().visit_adaptable("", &mut |_, layer| adapters.extend(layer.lora.as_ref().map(|lora| lora.scale)));
        let mut settings = serde_json::json!([self.dtype().to_string(), adapters, self.config().json()]);
        settings.sort_all_objects();
        settings.to_string()
    }

    /// Opens a session that [`Session::save`] has stored, in the pool of [`Model::session`].
    ///
    /// It is an error if the model had other weights. If only its settings or its dtype differ, the session has its
    /// tokens, and the next call reads them again.
    pub fn load_session(&self, path: impl AsRef<Path>) -> Result<Session> {
        let (path, mut session) = (path.as_ref(), self.session());
        let file = checkpoint::load(self.device(), path)?;
        let (texts, refused) = (&file.files().metadata, |cause: &str| Err(Error::file(path, cause)));
        match texts.get(VERSION_KEY) {
            Some(version) if version == VERSION => {}
            Some(version) => return refused(&format!("it is a session of version {version}, from a newer lazuli")),
            None => return refused("it is not a saved session"),
        }
        if texts.get("weights") != Some(&self.weights_checksum()?.into()) {
            return refused("the session was saved by a model with other weights");
        }
        let tokens = file.array("tokens")?;
        if tokens.dtype() != DType::U32 || tokens.size() > self.context_length() {
            return refused(&format!(
                "its tokens are {tokens:?}, and the model's context holds {}",
                self.context_length()
            ));
        } else if tokens.size() > 0 {
            session.extend(&tokens.to_vec::<u32>()?, 0).map_err(super::load::about(path))?;
        }
        if texts.get("settings") == Some(&self.settings_text().into()) && session.unread() > 0 {
            let layout = session.pool().layout();
            let state = read_state(&file, &layout, session.len()).map_err(super::load::about(path))?;
            session.pool().import(session.id, state)?;
        }
        Ok(session)
    }
}

fn read_state(file: &Checkpoint, layout: &Layout, tokens: usize) -> Result<Exported> {
    let text = |key: &str| file.files().metadata.get(key).and_then(Value::as_str);
    let len = text("computed").and_then(|len| len.parse().ok()).filter(|&len| len <= tokens);
    let len = len.ok_or_else(|| Error::Invalid("it does not say how many of its tokens have state".into()))?;
    let of_kind = |kind: Kind| -> Result<Vec<Array>> {
        let (filled, places) = (filled(layout, kind, len), layout.needed_pages(kind, len).len() * kind.page_size());
        let arrays = layout.arrays.iter().filter(|stored| stored.kind == kind).enumerate().map(|(number, stored)| {
            let (array, shape) = (file.array(&name(kind, number))?, [1, stored.heads, filled, stored.features]);
            if array.shape() != shape || array.dtype() != stored.dtype {
                return Err(Error::Invalid(format!(
                    "`{}` is {array:?}, not {}{shape:?}",
                    name(kind, number),
                    stored.dtype
                )));
            }
            // A file that cannot be read must fail here, and not the arrays that all sessions share.
            let padded = array.pad(2, 0, places - filled, 0);
            padded.eval().map(|()| padded)
        });
        arrays.collect()
    };
    let arrays = Kind::ALL.into_iter().filter(|_| len > 0).map(of_kind).collect::<Result<_>>()?;
    Ok(Exported { len, is_long: text("is_long") == Some("true"), arrays })
}

impl Session {
    /// Stores its tokens and its state in one file, for [`Model::load_session`]. A save that fails leaves any old file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (model, layout) = (self.model(), self.pool().layout());
        let Exported { len, is_long, arrays } = self.pool().export(self.id)?;
        let mut weights = vec![("tokens".to_owned(), model.device().array(self.tokens(), [self.len()]).into())];
        for (kind, arrays) in Kind::ALL.into_iter().zip(arrays) {
            // The rest of the last page may have another session's tokens.
            let own = arrays.iter().map(|array| array.slice(2, ..filled(&layout, kind, len)).into());
            weights.extend((0..).map(|number| name(kind, number)).zip(own));
        }
        let mut files = Files::from_weights(weights)?;
        let texts = [
            (VERSION_KEY, VERSION.to_owned()),
            ("weights", model.weights_checksum()?),
            ("settings", model.settings_text()),
            ("computed", len.to_string()),
            ("is_long", is_long.to_string()),
        ];
        files.metadata.extend(texts.map(|(key, text)| (key.to_owned(), text.into())));
        checkpoint::save_file(path, &files, &SaveOptions::default())
    }
}
