//! A model's settings, from `config.json` or from GGUF's keys.

use super::families::{self, Family};
use super::settings::{self, require};
use super::{gguf, tokenizer};
use crate::checkpoint::{Files, companion, read_json};
use crate::random::Key;
use crate::{Device, Error, Result};
use serde_json::{Map, Value, json};
use std::path::{Path, PathBuf};

/// More than any model has. It keeps a damaged file from taking all memory.
const MAX_LAYERS: usize = 1024;
/// The keys of `generation_config.json` that ban or force tokens, whatever the sampling.
const FORCED_TOKENS: [&str; 5] =
    ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_bos_token_id"];

/// The settings from which a [`Family`] builds its network, under the names that transformers gives them.
///
/// Indexing gives a setting as JSON, which is null if it is absent. The methods give an error that names the key if it
/// has the wrong kind of value.
#[derive(Clone, Debug)]
pub struct Config {
    json: Value,
    device: Device,
    /// The model, and the file that has its settings.
    pub(super) path: PathBuf,
    pub(super) file: PathBuf,
    pub(super) family: Family,
    pub(super) is_gguf: bool,
    /// Whether the model is loaded with an adapter.
    pub(super) has_adapter: bool,
}

impl std::ops::Index<&str> for Config {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.json[key]
    }
}

impl Config {
    /// The device that the network is for.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A key for the parameters of new layers. They are never computed, since the model's weights replace them.
    pub fn key(&self) -> Key {
        Key::new(&self.device, 0)
    }

    /// A whole number from 1 to 2²⁴.
    pub fn size(&self, key: &str) -> Result<usize> {
        settings::size(&self.json, &[key], None).map_err(Error::Invalid)
    }

    /// Like [`Config::size`], for a setting that may be absent, or 0 for none.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        (!self[key].is_null() && self[key] != 0).then(|| self.size(key)).transpose()
    }

    /// A positive number.
    pub fn number(&self, key: &str) -> Result<f32> {
        settings::number(&self.json, key, None).map(|number| number as f32).map_err(Error::Invalid)
    }

    /// Like [`Config::number`], for a setting that may be absent.
    pub fn optional_number(&self, key: &str) -> Result<Option<f32>> {
        (!self[key].is_null()).then(|| self.number(key)).transpose()
    }

    /// True or false. An absent setting is false.
    pub fn flag(&self, key: &str) -> Result<bool> {
        settings::flag(&self.json, key).map_err(Error::Invalid)
    }

    /// Refuses a setting unless it is absent or has one of the values that are `supported`.
    pub fn require(&self, key: &str, supported: &[Value]) -> Result<()> {
        require(&format!("setting {key} ="), &self[key], supported).map_err(Error::Invalid)
    }

    /// These settings with those of the object `changes` in their place, as for one layer that differs.
    pub fn with(&self, changes: &Value) -> Self {
        let mut changed = self.clone();
        changes.as_object().into_iter().flatten().for_each(|(key, value)| changed.json[key] = value.clone());
        changed
    }

    /// `num_hidden_layers`.
    pub fn layers(&self) -> Result<usize> {
        match self.size("num_hidden_layers")? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => Err(Error::Invalid(format!("it has {layers} layers, and a model may have {MAX_LAYERS}"))),
        }
    }

    /// `hidden_size`.
    pub fn width(&self) -> Result<usize> {
        self.size("hidden_size")
    }

    /// Whether `layer_types` makes `layer` of the `kind` and not `full_attention`. Without that list, `usual` says.
    pub fn layer_is(&self, layer: usize, kind: &str, usual: bool) -> Result<bool> {
        match &self["layer_types"] {
            Value::Null => Ok(usual),
            kinds if kinds[layer] == kind => Ok(true),
            kinds if kinds[layer] == "full_attention" => Ok(false),
            kinds => Err(Error::Invalid(format!("the type {} of layer {layer} is not supported", kinds[layer]))),
        }
    }

    pub(super) fn json(&self) -> &Value {
        &self.json
    }

    /// Other settings, such as an adapter's, to be read in the same way.
    pub(super) fn of(&self, json: Value) -> Self {
        Self { json, ..self.clone() }
    }

    /// The settings of the model at `path`. Without its `files`, it must have a `config.json`.
    pub(super) fn read(
        device: &Device,
        path: &Path,
        files: Option<&Files>,
        is_header_only: bool,
        own: &[Family],
    ) -> Result<Self> {
        let in_gguf = files.and_then(|files| Some(gguf::config(gguf::architecture(files)?, files, is_header_only)));
        let is_gguf = in_gguf.is_some();
        let (mut json, file) = match in_gguf {
            Some(json) => (json.map_err(|cause| Error::file(path, cause))?, path.to_owned()),
            None => read_folder(super::folder(path))?,
        };
        let family = families::find(&json["model_type"], own).map_err(|cause| Error::file(&file, cause))?;
        for (alias, key) in family.aliases {
            if let Some(value) = json.get(alias).filter(|value| !value.is_null() && json[key].is_null()).cloned() {
                json[key] = value;
            }
        }
        for (key, value) in (family.defaults)().as_object().into_iter().flatten() {
            if json.get(key).is_none() {
                json[key] = value.clone();
            }
        }
        Ok(Self { json, device: device.clone(), path: path.to_owned(), file, family, is_gguf, has_adapter: false })
    }

    /// The tokens that end a text.
    pub(super) fn end_tokens(&self) -> Result<Vec<u32>> {
        let ends = &self["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice).iter().filter(|id| !id.is_null());
        let ends = ends.map(|id| {
            let whole = id.as_f64().filter(|id| id.fract() == 0.0).map(|id| id as i64);
            whole.ok_or_else(|| Error::Invalid(format!("its eos_token_id has {id}, which is no token id")))
        });
        // Some configs say with -1 that there is none.
        let mut ends = Vec::from_iter(ends.collect::<Result<Vec<_>>>()?.into_iter().flat_map(u32::try_from));
        // Fine-tuning often gives the tokenizer a new end token, and leaves the old one in the configs. A tokenizer
        // that cannot be read is an error only for those who load it.
        let folder = self.file.parent().filter(|_| !self.is_gguf);
        let own = folder.and_then(|folder| tokenizer::folder::end_token(folder).unwrap_or(None));
        ends.extend(own.filter(|id| !ends.contains(id)));
        Ok(ends)
    }
}

/// The settings of the language model in a folder, and the file that has most of them.
fn read_folder(folder: &Path) -> Result<(Value, PathBuf)> {
    let file = companion(folder, "config.json")?.unwrap_or_else(|| folder.join("config.json"));
    let mut json = text_settings(read_json::<Map<String, Value>>(&file)?.into());
    if let Some(generation) = companion(folder, "generation_config.json")? {
        let settings = Value::from(read_json::<Map<String, Value>>(&generation)?);
        for key in FORCED_TOKENS {
            require(&format!("setting {key} ="), &settings[key], &[json!([])])
                .map_err(|cause| Error::file(&generation, cause))?;
        }
        if !settings["eos_token_id"].is_null() {
            json["eos_token_id"] = settings["eos_token_id"].clone();
        }
    }
    Ok((json, file))
}

/// Of a model that also sees or hears, the settings of the part that reads and writes text.
fn text_settings(whole: Value) -> Value {
    let mut text = whole["text_config"].clone();
    if !text.is_object() {
        return whole;
    }
    for key in ["eos_token_id", "tie_word_embeddings", "quantization", "quantization_config"] {
        if !whole[key].is_null() {
            text[key] = whole[key].clone();
        }
    }
    if let (Value::Null, Some(name)) = (&text["model_type"], whole["model_type"].as_str()) {
        text["model_type"] = format!("{name}_text").into();
    }
    text
}

/// Refuses weights that another library has quantized, but for FP8. Their tensors mean something else than they seem
/// to.
pub fn check_quantization(json: &Value) -> settings::Parsed<()> {
    let settings = &json["quantization_config"];
    if crate::checkpoint::describes_fp8(settings) {
        return Ok(());
    }
    require("quantization method", &settings["quant_method"], &[])?;
    // MLX writes its settings under both names.
    if json["quantization"].is_null() { require("quantization_config", settings, &[json!({})]) } else { Ok(()) }
}
