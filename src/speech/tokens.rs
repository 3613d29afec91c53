//! Whisper's special tokens and the prompts that they make, from `generation_config.json`.

use super::config::Config;
use super::{Task, languages};
use crate::lm::settings::{Parsed, require, size};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The start, the language, the task, and the token that turns timestamps off.
const LONGEST_PROMPT: usize = 4;

/// The vocabulary has the text tokens first, then `end`, then the other special tokens, and last the timestamps.
#[derive(Clone, Debug)]
pub struct Tokens {
    pub start: u32,
    pub end: u32,
    pub no_timestamps: u32,
    /// The token of each language's code. A model for English alone has none.
    pub languages: BTreeMap<String, u32>,
    /// The tokens that ask to transcribe and to translate. A model for English alone has none.
    tasks: Option<[u32; 2]>,
    /// What a fine-tuned model is set to, unless the caller says otherwise.
    default_language: Option<u32>,
    default_task: Task,
    pub suppressed: Vec<u32>,
    pub suppressed_at_first: Vec<u32>,
    /// How many steps of time may pass before the first timestamp of a window.
    pub max_initial_timestamp: Option<u32>,
    /// The most tokens that a window may add to its prompt.
    pub max_new: usize,
}

/// Refuses the settings that would make transformers choose other tokens than the likeliest.
fn check_greedy(json: &Value) -> Parsed<()> {
    let neutral = json!({
        "num_beams": 1, "repetition_penalty": 1, "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0,
        "min_length": 0, "min_new_tokens": 0, "bad_words_ids": [], "sequence_bias": [], "forced_bos_token_id": null,
        "forced_eos_token_id": null, "condition_on_prev_tokens": false, "no_speech_threshold": null,
    });
    let mut neutral = neutral.as_object().into_iter().flatten();
    neutral.try_for_each(|(key, value)| require(&format!("setting {key} ="), &json[key], std::slice::from_ref(value)))
}

impl Tokens {
    /// `forced` are the `forced_decoder_ids` of `config.json`, which count if `json` has none.
    pub fn parse(json: &Value, config: &Config, forced: &Value) -> Parsed<Self> {
        check_greedy(json)?;
        let token = |key: &str, value: &Value| {
            let id = value.as_u64().filter(|&id| id < config.vocabulary as u64);
            id.map(|id| id as u32).ok_or_else(|| format!("its {key} has {value}, which is no token of the model"))
        };
        let list = |key: &str| match &json[key] {
            Value::Null => Ok(Vec::new()),
            Value::Array(ids) => ids.iter().map(|id| token(key, id)).collect(),
            id => Ok(vec![token(key, id)?]),
        };
        let single = |key: &str| match list(key)?[..] {
            [id] => Ok(id),
            _ => Err(format!("its {key} is {}, and must be one token", json[key])),
        };
        let listed = json["lang_to_id"].as_object().filter(|_| json["is_multilingual"] != false);
        let languages: BTreeMap<String, u32> = (listed.into_iter().flatten())
            .map(|(name, id)| Ok((languages::code(name), token("lang_to_id", id)?)))
            .collect::<Parsed<_>>()?;
        if languages.is_empty() && json["is_multilingual"] == true {
            return Err("it is for a multilingual model, and has no lang_to_id".into());
        }
        let task = |name: &str| token("task_to_id", &json["task_to_id"][name]);
        let max_initial_timestamp = match &json["max_initial_timestamp_index"] {
            Value::Null => None,
            index => Some(token("max_initial_timestamp_index", index)?),
        };
        let mut tokens = Self {
            start: single("decoder_start_token_id")?,
            end: single("eos_token_id")?,
            no_timestamps: single("no_timestamps_token_id")?,
            tasks: if languages.is_empty() { None } else { Some([task("transcribe")?, task("translate")?]) },
            languages,
            default_language: None,
            default_task: Task::Transcribe,
            suppressed: list("suppress_tokens")?,
            suppressed_at_first: list("begin_suppress_tokens")?,
            max_initial_timestamp,
            max_new: size(json, &["max_new_tokens", "max_length"], Some(config.context))?,
        };
        if tokens.end >= tokens.no_timestamps || tokens.first_timestamp() as usize == config.vocabulary {
            return Err("its no_timestamps_token_id must come after eos_token_id, and before the timestamps".into());
        } else if config.context <= LONGEST_PROMPT {
            return Err(format!("the model's {} positions leave no room after the prompt", config.context));
        }
        tokens.read_defaults(json, json.get("forced_decoder_ids").filter(|ids| !ids.is_null()).unwrap_or(forced))?;
        Ok(tokens)
    }

    /// As in transformers, the `forced` tokens count only without `language` and `task`.
    fn read_defaults(&mut self, json: &Value, forced: &Value) -> Parsed<()> {
        require("task", &json["task"], &[json!("transcribe"), json!("translate")])?;
        if json["task"] == "translate" {
            self.default_task = Task::Translate;
        }
        if !json["language"].is_null() {
            let name = json["language"].as_str().ok_or_else(|| format!("its language is {}", json["language"]))?;
            self.default_language = self.language(Some(name))?;
        }
        let forced = forced.as_array().filter(|_| json["language"].is_null() && json["task"].is_null());
        for id in forced.into_iter().flatten().map(|pair| &pair[1]).filter(|id| !id.is_null()) {
            if let Some(&language) = self.languages.values().find(|&&language| *id == language) {
                self.default_language = Some(language);
            } else if self.tasks.is_some_and(|[_, translate]| *id == translate) {
                self.default_task = Task::Translate;
            } else if *id != self.no_timestamps && self.tasks.is_none_or(|[transcribe, _]| *id != transcribe) {
                return Err(format!("its forced_decoder_ids have {id}, which is no language or task"));
            }
        }
        Ok(())
    }

    /// The timestamp for the start of a window. Each later token is one step of time on.
    pub fn first_timestamp(&self) -> u32 {
        self.no_timestamps + 1
    }

    /// The token of the language that is asked for, or else of the model's default. There is none if the language has
    /// to be detected, or if the model knows only English.
    pub fn language(&self, name: Option<&str>) -> Parsed<Option<u32>> {
        let Some(name) = name else { return Ok(self.default_language) };
        let code = languages::code(name);
        match self.languages.get(&code) {
            Some(&token) => Ok(Some(token)),
            None if self.languages.is_empty() && code == "en" => Ok(None),
            None => Err(format!("the language {name:?} is not among the model's: {}", self.codes().join(", "))),
        }
    }

    /// The codes of the languages that the model knows.
    pub fn codes(&self) -> Vec<&str> {
        if self.languages.is_empty() { vec!["en"] } else { self.languages.keys().map(String::as_str).collect() }
    }

    /// The code of a result of [`Tokens::language`].
    pub fn code(&self, language: Option<u32>) -> &str {
        self.languages.iter().find(|entry| Some(*entry.1) == language).map_or("en", |entry| entry.0)
    }

    /// The token of the task that is asked for, or else of the model's default, if the model has such tokens.
    pub fn task(&self, task: Option<Task>) -> Parsed<Option<u32>> {
        match (task.unwrap_or(self.default_task), self.tasks) {
            (Task::Transcribe, tasks) => Ok(tasks.map(|[transcribe, _]| transcribe)),
            (Task::Translate, Some([_, translate])) => Ok(Some(translate)),
            (Task::Translate, None) => Err("the model knows only English, and cannot translate".into()),
        }
    }
}
