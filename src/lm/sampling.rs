//! Choosing the next token, on the GPU.

use crate::random::Key;
use crate::{Array, DType, Error, Result};

/// How the next token is chosen. The default always takes the likeliest. Fill in the rest with
/// `..Sampling::default()`.
///
/// The penalty comes first, then the three filters on the untempered probabilities, and the temperature last.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities reach this. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this fraction as likely as the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones. 1 changes nothing.
    pub repetition_penalty: f32,
    /// How many tokens count as recent, up to 1,024.
    pub repetition_window: usize,
    /// The same seed gives the same text.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_window: 20,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Checks that each setting is in its range.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=1e6),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("repetition penalty", self.repetition_penalty, 1e-3..=1e3),
            ("repetition window", self.repetition_window as f32, 1.0..=1024.0),
        ];
        let outside = ranges.into_iter().find(|(_, value, range)| !range.contains(value));
        outside.map_or(Ok(()), |(name, value, range)| {
            Err(Error::Invalid(format!("the {name} must be from {} to {}, not {value}", range.start(), range.end())))
        })
    }

    /// One u32 token for each row of `logits`, `[..., vocabulary]`, given the `recent` u32 tokens.
    ///
    /// Logits with a NaN, as after an overflow, give an [`Error::Index`] and not an arbitrary token.
    #[track_caller]
    pub fn choose(&self, logits: &Array, recent: &Array, key: &Key) -> Array {
        let (mut logits, tokens) = (logits.astype(DType::F32), logits.device().arange(logits.dim(-1)));
        if self.repetition_penalty != 1.0 {
            let is_recent = tokens.astype(DType::U32).equal(recent.flatten().expand_dims(1)).any(0);
            logits = is_recent.select(
                logits.less(0).select(&logits * self.repetition_penalty, &logits / self.repetition_penalty),
                &logits,
            );
        }
        // NaN in any logit makes all of these NaN, which no draw accepts.
        let relative = &logits - logits.max(crate::KeepDims(-1));
        if self.temperature == 0.0 {
            let likeliest = relative.equal(0).select(&tokens, tokens.size()).min(-1);
            return tokens.take(&likeliest, 0).astype(DType::U32);
        }
        // A row without a draw has a position that is out of range, which `take` reports.
        let draw = |scores: Array| {
            let kept = scores.greater_equal(self.min_p.ln()).select(scores, f32::NEG_INFINITY);
            key.categorical(&(kept / self.temperature)).astype(DType::U32)
        };
        if self.top_k == 0 && self.top_p >= 1.0 {
            return tokens.take(&draw(relative), 0).astype(DType::U32);
        }
        let (best, order) =
            relative.top_k(if self.top_k == 0 { tokens.size() } else { self.top_k.min(tokens.size()) }, -1);
        let chances = (&best - relative.logsumexp(crate::KeepDims(-1))).exp();
        let is_cut = (chances.cumsum(-1) - chances).greater_equal(if self.top_p < 1.0 {
            self.top_p.max(f32::MIN_POSITIVE)
        } else {
            2.0
        });
        order
            .take_along_axis(&draw(is_cut.select(f32::NEG_INFINITY, best)).expand_dims(-1), -1)
            .squeeze(-1)
            .astype(DType::U32)
    }
}
