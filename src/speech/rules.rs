//! Choosing Whisper's next token, on the GPU: the likeliest of those that its rules allow.
//!
//! With timestamps, a window is a series of segments such as `<|0.00|> text <|2.40|><|2.40|> text <|5.00|>`:
//!
//! - The first token is a timestamp near the start of the window.
//! - A timestamp after text closes a segment, and text cannot follow it.
//! - Any other timestamp opens a segment, and a timestamp cannot follow it.
//! - Time never goes back, and a segment closes later than it opens.
//! - If all timestamps together are likelier than any other token, the likeliest of them is chosen.

use super::tokens::Tokens;
use crate::{Array, DType, Device, Result, tree};

const FORBIDDEN: f32 = f32::NEG_INFINITY;
/// What is chosen from logits that are not finite. It is no token.
pub const NOT_FINITE: i32 = -1;

/// What the rules need to know of a window's tokens so far, as scalars.
#[derive(Clone)]
pub struct History {
    /// Whether the last token was a timestamp, or there was none.
    after_timestamp: Array,
    /// The greatest timestamp so far.
    latest: Array,
}
tree!(History { after_timestamp, latest });

#[derive(Clone)]
pub struct Rules {
    /// Whether each token of the vocabulary is suppressed, always and as the first of a window.
    suppressed: Array,
    suppressed_at_first: Array,
    end: i32,
    first_timestamp: i32,
    last_initial_timestamp: i32,
}

impl Rules {
    pub fn new(device: &Device, tokens: &Tokens, vocabulary: usize) -> Result<Self> {
        let mut flags = vec![false; vocabulary];
        let [suppressed, suppressed_at_first] = [&tokens.suppressed, &tokens.suppressed_at_first].map(|ids| {
            ids.iter().for_each(|&id| flags[id as usize] = true);
            device.array(&flags, [vocabulary])
        });
        device.eval([&suppressed, &suppressed_at_first])?;
        let first_timestamp = tokens.first_timestamp() as i32;
        let last_initial_timestamp =
            tokens.max_initial_timestamp.map_or(i32::MAX, |steps| first_timestamp + steps as i32);
        Ok(Self { suppressed, suppressed_at_first, end: tokens.end as i32, first_timestamp, last_initial_timestamp })
    }

    /// The first token of a window, and if it is to have `timestamps`, the history before that token.
    pub fn first(&self, logits: &Array, timestamps: bool) -> (Array, Option<History>) {
        let (device, scores) = (logits.device(), self.suppressed_at_first.select(FORBIDDEN, logits));
        if !timestamps {
            return (likeliest(&scores), None);
        }
        let ids = device.arange(logits.size());
        let is_allowed = ids.greater_equal(self.first_timestamp) & ids.less_equal(self.last_initial_timestamp);
        let history = History { after_timestamp: device.scalar(true), latest: device.scalar(0) };
        (likeliest(&is_allowed.select(scores, FORBIDDEN)), Some(history))
    }

    /// The token after `last`, and the history before it, given the `history` before `last`.
    pub fn next(&self, logits: &Array, last: &Array, history: Option<History>) -> (Array, Option<History>) {
        let scores = self.suppressed.select(FORBIDDEN, logits);
        let Some(History { after_timestamp, latest }) = history else { return (likeliest(&scores), None) };
        let (is_timestamp, latest) = (last.greater_equal(self.first_timestamp), latest.maximum(last));
        let (opens, closes) = (&is_timestamp & &after_timestamp, &is_timestamp & !after_timestamp);

        let (ids, boundary) = (logits.device().arange(logits.size()), self.first_timestamp as usize);
        let is_too_early = ids.less(&latest + (!&closes).astype(DType::I32));
        let times = (is_too_early | opens).select(FORBIDDEN, &scores).slice(0, boundary..);
        // The token just before the timestamps turns them off, and is never chosen.
        let others = (closes & ids.less(self.end)).select(FORBIDDEN, scores).slice(0, ..boundary - 1);
        let (all_times, best_other) = (times.logsumexp(..), others.max(..));
        let token = all_times.greater(&best_other).select(times.argmax(..) + self.first_timestamp, others.argmax(..));
        let token = if_finite(&all_times.maximum(best_other), token);
        (token, Some(History { after_timestamp: is_timestamp, latest }))
    }
}

/// The position of the greatest of `scores`, or [`NOT_FINITE`].
pub fn likeliest(scores: &Array) -> Array {
    if_finite(&scores.max(..), scores.argmax(..))
}

fn if_finite(score: &Array, token: Array) -> Array {
    score.abs().less(f32::INFINITY).select(token, NOT_FINITE)
}
