//! Producing tokens one after another.

use super::{Cache, Model, Sampling};
use crate::random::Key;
use crate::{Array, Error, Pending, Result, concatenate};

/// An iterator over new tokens, from [`Model::generate`]. Drop it to cancel.
///
/// The cache then holds the prompt and all but the last of the tokens that were given, so the sequence can go on with
/// a prompt that starts with that one.
pub struct Generation<'a> {
    model: &'a Model,
    cache: &'a mut Cache,
    sampling: Sampling,
    left: usize,
    /// The last tokens, for the repetition penalty. Places before the first token hold one that does not exist.
    recent: Array,
    /// The next token, on the GPU and on its way back.
    next: Option<(Array, Pending<Vec<u32>>)>,
    /// What the cache holds if the caller stops now.
    settled: usize,
}

impl Model {
    /// Adds `prompt` to the sequence in `cache`, and continues it by up to `max_tokens`, or until the context is full.
    ///
    /// It does not stop at [`Model::end_tokens`]: that is the caller's choice.
    pub fn generate<'a>(
        &'a self,
        cache: &'a mut Cache,
        prompt: &[u32],
        sampling: &Sampling,
        max_tokens: usize,
    ) -> Result<Generation<'a>> {
        sampling.check()?;
        let logits = self.prefill(cache, prompt)?;
        let window = sampling.repetition_window;
        let recent = prompt.iter().rev().copied().chain(std::iter::repeat(u32::MAX)).take(window).collect();
        let (left, settled) = (max_tokens.min(self.config.context + 1 - cache.len), cache.len);
        let mut generation = Generation {
            model: self,
            cache,
            sampling: sampling.clone(),
            left,
            recent: self.device.from_vec(recent, [window]),
            next: None,
            settled,
        };
        if left > 0 {
            generation.choose(logits)?;
        }
        Ok(generation)
    }
}

impl Generation<'_> {
    fn choose(&mut self, logits: Array) -> Result<()> {
        let key = Key::new(&self.model.device, self.sampling.seed).fold_in(self.cache.len);
        let token = self.sampling.choose(&logits, &self.recent, &key).reshape([1]);
        drop(logits);
        if self.sampling.repetition_penalty != 1.0 {
            self.recent = concatenate(&[&token, &self.recent.slice(0, ..self.recent.size() - 1)], 0);
        }
        let reading = token.to_vec_async()?;
        self.next = Some((token, reading));
        Ok(())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let (token, reading) = self.next.take()?;
        (self.left, self.settled) = (self.left - 1, self.cache.len);
        // The following token is submitted before this one is read, so the GPU never waits for the host.
        let logits = (self.left > 0).then(|| self.model.feed(self.cache, token).1);
        let token = logits.map_or(Ok(()), |logits| self.choose(logits)).and_then(|()| reading.wait());
        if token.is_err() {
            self.next = None;
        }
        Some(token.map(|tokens| tokens[0]).map_err(|error| match error {
            Error::Index(_) => Error::Invalid(
                "the model's logits are not finite: its weights are damaged, or it needs f32 activations".into(),
            ),
            other => other,
        }))
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        self.cache.truncate(self.settled);
    }
}
