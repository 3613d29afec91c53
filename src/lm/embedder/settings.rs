//! How sentence-transformers prepares a model's texts, and how much of each vector it keeps.

use crate::Result;
use crate::lm::pretrained::parse_optional;
use crate::lm::settings::{MAX_SIZE, flag, require, size};
use serde_json::{Value, json};
use std::path::Path;

/// The keys of `sentence_bert_config.json` that would change the result if they had anything in them.
const OVERRIDES: [&str; 8] = [
    "processing_kwargs",
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
    "tokenizer_name_or_path",
];

pub struct Settings {
    /// Goes before every text.
    pub prompt: String,
    pub lowercases: bool,
    pub max_tokens: usize,
    pub max_dimensions: usize,
}

impl Settings {
    /// The settings in `folder`, for an encoder that has positions for `context` tokens.
    pub fn read(folder: &Path, context: usize) -> Result<Self> {
        let tokenizer_limit = parse_optional(folder, "tokenizer_config.json", |json| {
            require("truncation_side", &json["truncation_side"], &[json!("right")])?;
            require("padding_side", &json["padding_side"], &[json!("right")])?;
            // A tokenizer without a limit has 10³⁰ here.
            let is_unlimited = json["model_max_length"].as_f64().is_some_and(|limit| limit > MAX_SIZE as f64);
            if is_unlimited { Ok(context) } else { size(json, &["model_max_length"], Some(context)) }
        })?;
        let (limit, lowercases) = parse_optional(folder, "sentence_bert_config.json", |json| {
            require("transformer_task", &json["transformer_task"], &[json!("feature-extraction")])?;
            require("module_output_name", &json["module_output_name"], &[json!("token_embeddings")])?;
            let output = &json["modality_config"]["text"]["method_output_name"];
            require("method_output_name", output, &[json!("last_hidden_state")])?;
            OVERRIDES.iter().try_for_each(|key| require(key, &json[key], &[json!({})]))?;
            Ok((size(json, &["max_seq_length"], Some(tokenizer_limit))?, flag(json, "do_lower_case")?))
        })?;
        parse_optional(folder, "config_sentence_transformers.json", |json| {
            require("model_type", &json["model_type"], &[json!("SentenceTransformer")])?;
            let prompt = match &json["default_prompt_name"] {
                Value::Null => Some(""),
                name => name.as_str().and_then(|name| json["prompts"][name].as_str()),
            };
            Ok(Self {
                prompt: prompt.ok_or("its default_prompt_name is not among its prompts")?.to_owned(),
                lowercases,
                max_tokens: limit.min(context),
                max_dimensions: size(json, &["truncate_dim"], Some(usize::MAX))?,
            })
        })
    }
}
