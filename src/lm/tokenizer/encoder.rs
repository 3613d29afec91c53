//! What the tokenizers of BERT and XLM-RoBERTa need: settings that override `tokenizer.json`, and truncation.

use super::{Tokenizer, folder, invalid};
use crate::Result;
use serde_json::{Value, json};
use std::path::Path;
use tokenizers::{EncodeOptions, Override, TruncationParams};

/// transformers builds these classes from the `settings` of `tokenizer_config.json`, whatever `json` says.
pub(super) fn apply_class_settings(json: &mut Value, settings: &Value) {
    let flag = |key: &str| settings[key].as_bool().unwrap_or(true);
    match settings["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast") {
        "BertTokenizer" => {
            json["normalizer"] = json!({
                "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": flag("tokenize_chinese_chars"),
                "strip_accents": settings["strip_accents"].as_bool(), "lowercase": flag("do_lower_case"),
            });
        }
        "XLMRobertaTokenizer" => {
            let scheme = if flag("add_prefix_space") { "always" } else { "never" };
            let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": true });
            json["pre_tokenizer"] =
                json!({ "type": "Sequence", "pretokenizers": [{ "type": "WhitespaceSplit" }, metaspace] });
        }
        _ => {}
    }
}

impl Tokenizer {
    /// The tokenizer of a Hugging Face folder. If it `lowercases`, it does so first, but not to special tokens.
    pub(in crate::lm) fn load_for_encoder(path: &Path, lowercases: bool) -> Result<Self> {
        let mut parts = folder::read(path)?;
        if lowercases {
            let normalizers = [json!({ "type": "Lowercase" }), parts.json["normalizer"].take()];
            let normalizers = Vec::from_iter(normalizers.into_iter().filter(|normalizer| !normalizer.is_null()));
            parts.json["normalizer"] = json!({ "type": "Sequence", "normalizers": normalizers });
        }
        Self::build(parts, &path.join("tokenizer.json"))
    }

    /// As [`Tokenizer::encode_document`], without the end of the text if there would be more than `max_length` tokens.
    pub(in crate::lm) fn encode_truncated(&self, text: &str, max_length: usize) -> Result<Vec<u32>> {
        let (mut options, mut truncation) = (EncodeOptions::default(), TruncationParams::default());
        truncation.max_length = max_length;
        options.encode_special_tokens = self.parts.splits_special_tokens;
        (options.padding, options.truncation) = (Override::Off, Override::With(truncation));
        Ok(self.inner.encode(text, &options).wait().map_err(invalid)?[0].ids().to_vec())
    }
}
