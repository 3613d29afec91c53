//! Choosing the next token of several sequences at once, on the GPU.

use super::RequestId;
use super::entry::Entry;
use crate::lm::Session;
use crate::lm::sampling::Rows;
use crate::random::Key;
use crate::{Array, DType, Device, INFER, Pending, Result, concatenate, vmap};
use std::borrow::BorrowMut;
use std::collections::BTreeMap;

/// The next tokens of some requests: on the GPU, where the next step can use them, and on their way back.
pub struct Choice {
    pub requests: Vec<RequestId>,
    /// `[batch]`. The rows after those of the requests are idle.
    pub tokens: Array,
    /// For each row: its token, and if any request asks, its log-probability, the alternatives and theirs.
    words: Pending<Vec<u32>>,
}

pub struct Chosen {
    pub id: u32,
    pub log_probability: Option<f32>,
    pub alternatives: Vec<(u32, f32)>,
}

/// How often each of `tokens` is among them.
fn counted(tokens: &[u32]) -> BTreeMap<u32, f32> {
    let mut counts = BTreeMap::new();
    tokens.iter().for_each(|&token| *counts.entry(token).or_default() += 1.0);
    counts
}

/// The key of each row depends only on its seed and on the position of its token.
fn keys(device: &Device, seeds_and_positions: &[(u64, usize)]) -> Key {
    if let &[(seed, position)] = seeds_and_positions {
        return Key::new(device, seed).fold_in(position);
    }
    let words =
        seeds_and_positions.iter().flat_map(|&(seed, position)| [(seed >> 32) as u32, seed as u32, position as u32]);
    let words = device.from_vec(words.collect(), [seeds_and_positions.len(), 3]);
    vmap(words, |own| Key::from_data(&own.slice(0, ..2)).fold_in(own.at(0, 2)))
}

impl Choice {
    /// Submits the choice from `logits`, `[batch, vocabulary]`, whose first rows are those of `entries`.
    ///
    /// `fed` are the tokens that the logits come after, `[batch, 1]`, if they are not yet in their sessions.
    pub fn new<S: BorrowMut<Session>>(entries: &[&Entry<S>], logits: Array, fed: Option<&Array>) -> Result<Self> {
        let (device, batch, vocabulary) = (&logits.device().clone(), logits.dim(0), logits.dim(1));
        let of_row = |row: usize| entries[row.min(entries.len() - 1)];
        let settings = Vec::from_iter((0..batch).map(|row| &of_row(row).request.sampling));
        let rows = Rows { settings: &settings, logits: &logits };
        let ids = device.arange(vocabulary).astype(DType::U32);
        // How often each token is among those that `earlier` gives for a row, and the one that was fed.
        let count = |earlier: &dyn Fn(usize) -> BTreeMap<u32, f32>| {
            fed.into_iter().fold(rows.sparse(earlier), |counts, fed| counts + ids.equal(fed))
        };
        let recent = |row: usize| {
            let (tokens, window) =
                (of_row(row).session().tokens(), settings[row].repetition_window - usize::from(fed.is_some()));
            counted(&tokens[tokens.len().saturating_sub(window)..])
        };
        let generated = |row: usize| {
            let all = &of_row(row).session().tokens()[of_row(row).prompt_end..];
            counted(if settings[row].counts_tokens() { all } else { &[] })
        };
        let mut adjusted = rows.adjusted(|| count(&recent).greater(0), || count(&generated));
        if entries.iter().any(|entry| entry.allowed.is_some()) {
            let words = vocabulary.div_ceil(32);
            let bits = (0..batch)
                .flat_map(|row| (0..words).map(move |word| of_row(row).allowed.as_ref().map_or(!0, |bits| bits[word])));
            let bits =
                device.from_vec(bits.collect::<Vec<u32>>(), [batch, words, 1]) >> device.arange(32).astype(DType::U32);
            adjusted = (bits & 1u32)
                .reshape([batch, INFER])
                .slice(1, ..vocabulary)
                .equal(1)
                .select(adjusted, f32::NEG_INFINITY);
        }
        let place = |row: usize| (settings[row].seed, of_row(row).session().len() + usize::from(fed.is_some()));
        let key = keys(device, &Vec::from_iter((0..batch).map(place)));
        // One key draws for a single row what it would draw as one of many.
        let tokens = rows.draw(&if batch == 1 { adjusted.squeeze(0) } else { adjusted.clone() }, &key).reshape([batch]);
        let words = match entries.iter().filter_map(|entry| entry.request.log_probabilities).max() {
            Some(count) => with_log_probabilities(&tokens, &logits, count.min(vocabulary)),
            None => tokens.clone(),
        };
        // An array that is still held when its work is submitted would be stored.
        drop((adjusted, logits, ids, key));
        Ok(Self { requests: entries.iter().map(|entry| entry.id).collect(), words: words.to_vec_async()?, tokens })
    }

    /// Waits for the tokens of its requests.
    pub fn wait(self) -> Vec<(RequestId, Result<Chosen>)> {
        let words = self.words.wait();
        let of_row = |row: usize| {
            let words = words.as_ref().map_err(Clone::clone)?;
            let own = words.chunks(words.len() / self.tokens.size()).nth(row).expect("each row has as many");
            let (ids, numbers) = own.split_at(own.len().div_ceil(2));
            let mut pairs = ids.iter().copied().zip(numbers.iter().copied().map(f32::from_bits));
            Ok(Chosen { id: own[0], log_probability: pairs.next().map(|pair| pair.1), alternatives: pairs.collect() })
        };
        self.requests.iter().enumerate().map(|(row, &request)| (request, of_row(row))).collect()
    }
}

/// For each row: its token and the `count` likeliest, and then the bits of their log-probabilities.
fn with_log_probabilities(tokens: &Array, logits: &Array, count: usize) -> Array {
    let mut ids = tokens.expand_dims(1);
    if count > 0 {
        ids = concatenate(&[ids, logits.top_k(count, -1).1.astype(DType::U32)], 1);
    }
    let chosen = logits.take_along_axis(&ids.minimum(logits.dim(1) - 1), 1) - logits.logsumexp(crate::KeepDims(1));
    concatenate(&[ids, chosen.astype(DType::F32).bitcast(DType::U32)], 1)
}
