//! Choosing the next token, on the GPU.

use crate::random::Key;
use crate::{Array, DType, Error, KeepDims, Result};
use std::collections::BTreeMap;

/// How the next token is chosen. The default always takes the likeliest. Fill in the rest with
/// `..Sampling::default()`.
///
/// The bias and the penalties come first, then the three filters on the untempered probabilities, and the temperature
/// last.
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
    /// Is taken from the logit of each token that has been generated, from -2 to 2.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each time that it has been generated, from -2 to 2.
    pub frequency_penalty: f32,
    /// What is added to the logits of some tokens. Minus infinity bans one.
    pub logit_bias: BTreeMap<u32, f32>,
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
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: BTreeMap::new(),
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
            ("presence penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency penalty", self.frequency_penalty, -2.0..=2.0),
        ];
        let biases = self.logit_bias.values().map(|&bias| ("logit bias", bias, f32::NEG_INFINITY..=1e6));
        let outside = ranges.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value));
        outside.map_or(Ok(()), |(name, value, range)| {
            Err(Error::Invalid(format!("the {name} must be from {} to {}, not {value}", range.start(), range.end())))
        })
    }

    /// One u32 token for each row of `logits`, `[..., vocabulary]`. The `recent` u32 tokens count for all penalties.
    ///
    /// Logits with a NaN, as after an overflow, give an [`Error::Index`] and not an arbitrary token.
    #[track_caller]
    pub fn choose(&self, logits: &Array, recent: &Array, key: &Key) -> Array {
        let (rows, tokens) =
            (Rows { settings: &[self], logits }, logits.device().arange(logits.dim(-1)).astype(DType::U32));
        let counts = tokens.equal(recent.flatten().expand_dims(1)).astype(DType::F32).sum(0);
        let chosen = rows.draw(&rows.adjusted(|| counts.greater(0), || counts.clone()), key);
        tokens.take(&chosen, 0)
    }

    pub(super) fn counts_tokens(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    fn is_filtered(&self) -> bool {
        self.temperature > 0.0 && (self.top_k > 0 || self.top_p < 1.0)
    }
}

/// Logits of `[..., vocabulary]` with one setting for all, or of `[rows, vocabulary]` with one for each row.
pub(super) struct Rows<'a> {
    pub settings: &'a [&'a Sampling],
    pub logits: &'a Array,
}

impl Rows<'_> {
    fn any(&self, test: impl Fn(&Sampling) -> bool) -> bool {
        self.settings.iter().any(|settings| test(settings))
    }

    /// A number for each row, which broadcasts against the logits.
    fn each(&self, number: impl Fn(&Sampling) -> f32) -> Array {
        let (device, all) =
            (self.logits.device(), Vec::from_iter(self.settings.iter().map(|settings| number(settings))));
        if all.iter().all(|&x| x == all[0]) { device.scalar(all[0]) } else { device.array(&all, [all.len(), 1]) }
    }

    /// `[rows, vocabulary]` with zeros, except at the tokens that `entries` gives for the number of a row.
    pub fn sparse(&self, entries: impl Fn(usize) -> BTreeMap<u32, f32>) -> Array {
        let (device, rows, vocabulary) = (self.logits.device(), self.settings.len(), self.logits.dim(-1));
        let of_row = |row: usize| {
            let known = entries(row).into_iter().filter(move |&(token, _)| (token as usize) < vocabulary);
            known.map(move |(token, value)| ((row * vocabulary) as u32 + token, value))
        };
        let mut all = Vec::from_iter((0..rows).flat_map(of_row));
        // Repeating an entry changes nothing, and few lengths need few plans.
        all.resize(all.len().next_power_of_two().max(256), all.first().copied().unwrap_or((0, 0.0)));
        let (places, values): (Vec<u32>, Vec<f32>) = all.into_iter().unzip();
        let mut flat = device.zeros([rows * vocabulary], DType::F32);
        flat.update_at(0, &device.array(&places, [places.len()]), &device.array(&values, [values.len()]));
        if rows == 1 { flat } else { flat.reshape([rows, vocabulary]) }
    }

    /// The logits after the bias and the penalties, given which tokens are recent and how often each was generated.
    pub fn adjusted(&self, is_recent: impl FnOnce() -> Array, counts: impl FnOnce() -> Array) -> Array {
        let mut logits = self.logits.astype(DType::F32);
        if self.any(|settings| !settings.logit_bias.is_empty()) {
            logits += self.sparse(|row| self.settings[row].logit_bias.clone());
        }
        if self.any(|settings| settings.repetition_penalty != 1.0) {
            let penalty = self.each(|settings| settings.repetition_penalty);
            logits = is_recent().select(logits.less(0).select(&logits * &penalty, &logits / &penalty), &logits);
        }
        if self.any(Sampling::counts_tokens) {
            let counts = counts();
            logits -= counts.minimum(1) * self.each(|it| it.presence_penalty)
                + &counts * self.each(|it| it.frequency_penalty);
        }
        logits
    }

    /// A u32 token for each row of `adjusted` logits. A row that has a NaN, or nothing to choose, gives the size of the
    /// vocabulary. No row's token depends on the settings of another.
    pub fn draw(&self, adjusted: &Array, key: &Key) -> Array {
        let tokens = adjusted.device().arange(adjusted.dim(-1));
        if !self.any(|settings| settings.temperature > 0.0) {
            // This finds a NaN, if there is one.
            let likeliest = adjusted.argmax(KeepDims(-1)).astype(DType::U32);
            let is_sound = adjusted.take_along_trusted(&likeliest, adjusted.ndim() - 1).isfinite();
            return is_sound.select(likeliest, tokens.size()).squeeze(-1);
        }
        // NaN in any logit makes all of these NaN.
        let relative = adjusted - adjusted.max(KeepDims(-1));
        let likeliest = relative.equal(0).select(&tokens, tokens.size()).min(KeepDims(-1));
        let (is_sound, temperature) = (likeliest.less(tokens.size()), self.each(|settings| settings.temperature));
        let relative = is_sound.select(relative, 0.0);
        let mut is_kept = relative.greater_equal(self.each(|settings| settings.min_p.ln()));
        if self.any(Sampling::is_filtered) {
            is_kept &= self.is_among_likeliest(&relative, &tokens);
        }
        let drawn = key.categorical(&is_kept.select(relative / temperature.maximum(1e-30), f32::NEG_INFINITY));
        (is_sound & temperature.greater(0)).select(drawn.expand_dims(-1), likeliest).squeeze(-1).astype(DType::U32)
    }

    /// Which `tokens` pass both `top_k` and `top_p`. Of equally likely ones, the first do.
    fn is_among_likeliest(&self, relative: &Array, tokens: &Array) -> Array {
        let most =
            |settings: &Sampling| if settings.top_k == 0 { tokens.size() } else { settings.top_k.min(tokens.size()) };
        let sorted = self.settings.iter().filter(|it| it.is_filtered()).map(|it| most(it)).fold(1, usize::max);
        let (best, order) = relative.top_k(sorted.next_power_of_two().min(tokens.size()), -1);
        let chances = (&best - relative.logsumexp(KeepDims(-1))).exp();
        let top_p = self.each(|settings| if settings.top_p < 1.0 { settings.top_p } else { 2.0 });
        let is_kept = (chances.cumsum(-1) - chances).less(top_p)
            & tokens.slice(0, ..best.dim(-1)).less(self.each(|settings| most(settings) as f32));
        let last = (is_kept.astype(DType::I32).sum(KeepDims(-1)) - 1).maximum(0);
        let [least, token] = [best, order].map(|sorted| sorted.take_along_axis(&last, -1));
        let is_unfiltered = self.each(|settings| f32::from(settings.is_filtered())).equal(0);
        is_unfiltered | relative.greater(&least) | (relative.equal(&least) & tokens.less_equal(token))
    }
}
