//! Rotary positions, from the settings of `config.json`.

use crate::lm::settings::{Parsed, first, number, require};
use crate::lm::{Config, Context};
use crate::{Array, Error, Result, Rope};
use serde_json::{Value, json};
use std::f64::consts::TAU;

/// The rotary positions of a model: plain, linear, Llama 3's, YaRN, LongRoPE or proportional.
#[derive(Clone, Debug)]
pub struct Rotation {
    frequencies: Array,
    /// LongRoPE has other frequencies for a sequence of more than so many tokens.
    long: Option<(usize, Array)>,
    gain: f32,
    pairs: bool,
}

/// The settings that count. As in transformers, the older `rope_scaling` replaces `rope_parameters` unless it is empty.
pub fn rope_settings(config: &Value) -> &Value {
    let older = &config["rope_scaling"];
    if older.is_null() || *older == json!({}) { &config["rope_parameters"] } else { older }
}

impl Rotation {
    /// The rotation of all the features of a head.
    pub fn new(config: &Config) -> Result<Self> {
        let rope = rope_settings(config.json());
        for place in [config.json(), rope].into_iter().filter(|_| rope["rope_type"] != "proportional") {
            require("partial_rotary_factor", &place["partial_rotary_factor"], &[json!(1)]).map_err(Error::Invalid)?;
        }
        Self::partial(config)
    }

    /// The rotation of the share of the features that `partial_rotary_factor` gives.
    pub fn partial(config: &Config) -> Result<Self> {
        let (head_dim, context) = (super::head_dim(config)?, config.size("max_position_embeddings")?);
        let settings = Settings { config: config.json(), rope: rope_settings(config.json()), context: context as f64 };
        let Scaled { short, long, gain } = settings.scaled(head_dim).map_err(Error::Invalid)?;
        let array = |all: Vec<f64>| config.device().array(&Vec::from_iter(all.iter().map(|&x| x as f32)), [all.len()]);
        Ok(Self {
            frequencies: array(short),
            long: long.map(|(len, frequencies)| (len, array(frequencies))),
            gain: gain as f32 * config.optional_number("gguf.rope_gain")?.unwrap_or(1.0),
            pairs: config.flag("gguf.rope_pairs")?,
        })
    }

    /// Rotates `[batch, heads, tokens, features]`.
    #[track_caller]
    pub fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let frequencies = match &self.long {
            Some((len, long)) => context.is_longer_than(*len).expand_dims(1).select(long, &self.frequencies),
            None => self.frequencies.clone(),
        };
        let rope = Rope::with_frequencies(frequencies).scaled(self.gain);
        let rope = if self.pairs { rope.pairs() } else { rope };
        // A projection gives the heads token by token. In that order, its own kernel can rotate them.
        x.swap_axes(1, 2).rope_along(-3, &rope, context.positions()).swap_axes(1, 2)
    }
}

/// Radians for each position, for each pair of features, and what multiplies the rotated features.
struct Scaled {
    short: Vec<f64>,
    long: Option<(usize, Vec<f64>)>,
    gain: f64,
}

struct Settings<'a> {
    config: &'a Value,
    rope: &'a Value,
    context: f64,
}

impl Settings<'_> {
    /// A setting of the rope's own, or else of the whole config.
    fn either(&self, key: &str, default: f64) -> Parsed<f64> {
        number(self.rope, key, Some(number(self.config, key, Some(default))?))
    }

    /// The context that the model had before its positions were stretched.
    fn original_context(&self) -> Parsed<f64> {
        const KEY: &str = "original_max_position_embeddings";
        number(self.config, KEY, Some(number(self.rope, KEY, Some(self.context))?))
    }

    fn stretch(&self) -> Parsed<f64> {
        number(self.rope, "factor", Some(self.context / self.original_context()?))
    }

    fn scaled(&self, head_dim: usize) -> Parsed<Scaled> {
        let rope = self.rope;
        // Nested settings are for different kinds of layer, among which a family chooses first.
        if !rope.is_null() && rope.as_object().is_none_or(|rope| rope.values().any(Value::is_object)) {
            return Err(format!("the rope settings {rope} are not supported"));
        }
        let (kind, share) = (first(rope, &["rope_type", "type"]), self.either("partial_rotary_factor", 1.0)?);
        let rotated = (head_dim as f64 * share) as usize;
        let dims = if kind == "proportional" { head_dim } else { rotated };
        if share > 1.0 || dims == 0 || !dims.is_multiple_of(2) {
            return Err(format!("rotating {rotated} of {head_dim} features is not supported"));
        }
        let base = self.either("rope_theta", 10_000.0)?;
        let plain = Vec::from_iter((0..dims / 2).map(|pair| base.powf(-2.0 * pair as f64 / dims as f64)));
        // GGUF has Llama 3's and the proportional scaling as a list of divisors.
        let plain = if rope["divisors"].is_null() { plain } else { self.divided(&plain, "divisors")? };
        // Each pair is slowed by `factor`, except for the share of it that is `kept`.
        let slowed = |factor: f64, kept: &dyn Fn(usize) -> f64| {
            Vec::from_iter(plain.iter().enumerate().map(|(pair, x)| x * (kept(pair) + (1.0 - kept(pair)) / factor)))
        };
        let only = |short| Scaled { short, long: None, gain: 1.0 };
        Ok(match kind.as_str().map_or_else(|| kind.to_string(), str::to_owned).as_str() {
            "null" | "default" | "none" => only(plain),
            "linear" => only(slowed(number(rope, "factor", None)?, &|_| 0.0)),
            "proportional" => {
                let mut frequencies = slowed(number(rope, "factor", Some(1.0))?, &|_| 0.0);
                frequencies[rotated / 2..].fill(0.0);
                only(frequencies)
            }
            "llama3" => {
                let (low, high) = (number(rope, "low_freq_factor", None)?, number(rope, "high_freq_factor", None)?);
                let original = self.original_context()?;
                // Pairs that turn seldom within the original context are slowed, and those that turn often are not.
                only(slowed(number(rope, "factor", None)?, &|pair| {
                    let turns = original * plain[pair] / TAU;
                    if turns <= low { 0.0 } else { ((turns - low) / (high - low).max(0.0)).min(1.0) }
                }))
            }
            "yarn" => {
                let (first, last) = self.yarn_ramp(dims, base)?;
                let kept = |pair: usize| 1.0 - ((pair as f64 - first) / (last - first)).clamp(0.0, 1.0);
                Scaled { short: slowed(self.stretch()?, &kept), long: None, gain: self.yarn_gain()? }
            }
            "longrope" | "su" => {
                let original = self.original_context()?;
                let usual_gain = (1.0 + self.stretch()?.max(1.0).ln() / original.ln()).sqrt();
                Scaled {
                    short: self.divided(&plain, "short_factor")?,
                    long: Some((original as usize, self.divided(&plain, "long_factor")?)),
                    gain: number(rope, "attention_factor", Some(usual_gain))?,
                }
            }
            other => return Err(format!("the rope type {other} is not supported")),
        })
    }

    /// Each of `frequencies` over its own entry of the list `key`.
    fn divided(&self, frequencies: &[f64], key: &str) -> Parsed<Vec<f64>> {
        let list = self.rope[key].as_array().filter(|list| list.len() == frequencies.len());
        let divide = |(divisor, x): (&Value, &f64)| Some(x / divisor.as_f64().filter(|&divisor| divisor > 0.0)?);
        let divided = list.and_then(|list| list.iter().zip(frequencies).map(divide).collect());
        divided.ok_or_else(|| format!("its rope's {key} is not a list of {} positive numbers", frequencies.len()))
    }

    /// The pair at which YaRN starts to slow the frequencies, and the one from which it slows them in full.
    fn yarn_ramp(&self, dims: usize, base: f64) -> Parsed<(f64, f64)> {
        let original = self.original_context()?;
        let pair_that_turns = |turns: f64| dims as f64 * (original / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut first = pair_that_turns(number(self.rope, "beta_fast", Some(32.0))?);
        let mut last = pair_that_turns(number(self.rope, "beta_slow", Some(1.0))?);
        if self.rope["truncate"] != false {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(dims as f64 - 1.0));
        Ok((first, if first == last { last + 0.001 } else { last }))
    }

    fn yarn_gain(&self) -> Parsed<f64> {
        let stretch = self.stretch()?.max(1.0);
        let gain = |strength: f64| 1.0 + 0.1 * strength * stretch.ln();
        let usual = match ["mscale", "mscale_all_dim"].map(|key| self.rope[key].as_f64().filter(|&x| x != 0.0)) {
            [Some(rotated), Some(all)] => gain(rotated) / gain(all),
            _ => gain(1.0),
        };
        number(self.rope, "attention_factor", Some(usual))
    }
}
