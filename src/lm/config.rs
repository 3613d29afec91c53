//! A model's `config.json`.

use crate::checkpoint::read_json;
use crate::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use std::num::NonZeroU32;
use std::path::Path;

#[derive(Clone, Debug)]
pub struct Config {
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub eps: f32,
    pub rope_base: f64,
    pub tied: bool,
    pub end_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Keys {
    num_hidden_layers: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    vocab_size: NonZeroU32,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json: Value = read_json(&path)?;
        let rope = json.get("rope_parameters").filter(|rope| !rope.is_null()).unwrap_or(&json["rope_scaling"]);
        let supported = [
            ("model_type", &json["model_type"], Value::from("llama")),
            ("hidden_act", &json["hidden_act"], "silu".into()),
            ("attention_bias", &json["attention_bias"], false.into()),
            ("mlp_bias", &json["mlp_bias"], false.into()),
            ("rope type", rope.get("rope_type").unwrap_or(&rope["type"]), "default".into()),
        ];
        if let Some((key, value, _)) = supported.iter().find(|(_, value, only)| !value.is_null() && *value != only) {
            return Err(Error::file(&path, format!("the {key} {value} is not supported")));
        }

        let keys = Keys::deserialize(&json).map_err(|error| Error::file(&path, error))?;
        let size = |size: NonZeroU32| size.get() as usize;
        let (width, heads) = (size(keys.hidden_size), size(keys.num_attention_heads));
        let (kv_heads, head_dim) =
            (keys.num_key_value_heads.map_or(heads, size), keys.head_dim.map_or(width / heads, size));
        if !heads.is_multiple_of(kv_heads) || !head_dim.is_multiple_of(2) || !(2..=1024).contains(&head_dim) {
            return Err(Error::file(
                &path,
                format!("{heads} heads of size {head_dim} cannot share {kv_heads} key heads"),
            ));
        }

        let generation = folder.join("generation_config.json");
        let generation: Value = if generation.exists() { read_json(&generation)? } else { Value::Null };
        let ends = generation.get("eos_token_id").unwrap_or(&json["eos_token_id"]);
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        Ok(Self {
            layers: size(keys.num_hidden_layers),
            hidden: size(keys.intermediate_size),
            vocabulary: size(keys.vocab_size),
            context: size(keys.max_position_embeddings),
            eps: keys.rms_norm_eps,
            rope_base: rope["rope_theta"].as_f64().or(json["rope_theta"].as_f64()).unwrap_or(10_000.0),
            tied: keys.tie_word_embeddings,
            end_tokens: ends.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
            width,
            heads,
            kv_heads,
            head_dim,
        })
    }
}
