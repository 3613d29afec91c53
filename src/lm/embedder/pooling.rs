//! Turning the hidden states of a text's tokens into one vector.

use crate::lm::settings::{Parsed, flag};
use crate::{Array, DType, concatenate};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    First,
    Max,
    Mean,
    /// The sum, divided by the root of the length.
    MeanSqrtLength,
    /// Each token counts in proportion to its position.
    WeightedMean,
    Last,
}

/// Each mode's name in `pooling_mode`, and the flag that sets it in older files.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "pooling_mode_cls_token"),
    (Mode::Max, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (Mode::MeanSqrtLength, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Mode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

/// The modes of sentence-transformers' `Pooling`, whose results are joined.
#[derive(Clone, Debug)]
pub struct Pooling(Vec<Mode>);

impl Default for Pooling {
    fn default() -> Self {
        Self(vec![Mode::Mean])
    }
}

impl Pooling {
    pub fn parse(json: &Value) -> Parsed<Self> {
        let named = |name: &Value| {
            let known = MODES.iter().find(|mode| name == mode.1);
            known.map(|mode| mode.0).ok_or_else(|| format!("the pooling_mode {name} is not supported"))
        };
        let flagged = |&(mode, _, key): &(Mode, &str, &str)| flag(json, key).map(|is_set| is_set.then_some(mode));
        let modes: Vec<Mode> = match &json["pooling_mode"] {
            Value::Null => MODES.iter().filter_map(|mode| flagged(mode).transpose()).collect::<Parsed<_>>()?,
            Value::Array(names) => names.iter().map(named).collect::<Parsed<_>>()?,
            name => vec![named(name)?],
        };
        if modes.len() > MODES.len() {
            return Err(format!("it has {} pooling modes, and there are only {}", modes.len(), MODES.len()));
        }
        Ok(if modes.is_empty() { Self::default() } else { Self(modes) })
    }

    /// The length of the vector that states of `width` give.
    pub fn dimensions(&self, width: usize) -> usize {
        self.0.len() * width
    }

    /// Maps `[texts, tokens, width]` to `[texts, dimensions]`. Only the first `lengths` tokens of each text count.
    pub fn forward(&self, states: &Array, lengths: &Array) -> Array {
        let numbers = states.device().arange(states.dim(1)).expand_dims(1) + 1;
        let (lengths, count) = (lengths.reshape([lengths.size(), 1, 1]), lengths.astype(DType::F32).expand_dims(1));
        let is_token = numbers.less_equal(&lengths);
        let sum = |terms: &Array| is_token.select(terms, 0).sum(1);
        let pooled = self.0.iter().map(|mode| match mode {
            Mode::First => states.at(1, 0),
            Mode::Max => is_token.select(states, f32::NEG_INFINITY).max(1),
            Mode::Mean => sum(states) / &count,
            Mode::MeanSqrtLength => sum(states) / count.sqrt(),
            Mode::WeightedMean => sum(&(states * &numbers)) / (&count * (&count + 1) * 0.5),
            Mode::Last => numbers.equal(&lengths).select(states, 0).sum(1),
        });
        concatenate(&Vec::from_iter(pooled), 1)
    }
}
