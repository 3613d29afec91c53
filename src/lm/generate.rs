//! Producing tokens one after another.

use super::cache::Mark;
use super::model::not_finite;
use super::{Cache, Model, Sampling};
use crate::random::Key;
use crate::{Array, Error, Pending, Result, concatenate};

/// An iterator over new tokens, from [`Model::generate`]. Drop it to cancel.
///
/// The cache then holds the prompt and all but the last of the tokens that were given, so the sequence can go on with
/// a prompt that starts with that one. After an error it gives no more, and the cache is as it was before the prompt.
pub struct Generation<'a> {
    model: &'a Model,
    cache: &'a mut Cache,
    sampling: Sampling,
    left: usize,
    /// The last tokens, for the repetition penalty. Places before the first token hold one that does not exist.
    recent: Array,
    /// The next token, on the GPU and on its way back.
    next: Option<(Array, Pending<Vec<u32>>)>,
    /// The cache before the prompt.
    start: Mark,
    /// The last token that was given. The step that reads it has been submitted, and counts once the next one is given.
    given: Option<u32>,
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
        let start = cache.mark();
        let logits = self.prefill(cache, prompt)?;
        let window = sampling.repetition_window;
        let recent = cache.tokens.iter().rev().copied().chain(std::iter::repeat(u32::MAX)).take(window).collect();
        let mut generation = Generation {
            model: self,
            sampling: sampling.clone(),
            left: max_tokens.min(self.config.context + 1 - cache.len()),
            recent: self.device.from_vec(recent, [window]),
            next: None,
            start,
            given: None,
            cache,
        };
        if generation.left > 0 {
            generation.choose(logits, 0).map_err(|error| generation.fail(error))?;
        }
        Ok(generation)
    }
}

impl Generation<'_> {
    /// Chooses from the `logits` that come after the cache's tokens and `ahead` more.
    fn choose(&mut self, logits: Array, ahead: usize) -> Result<()> {
        let key = Key::new(&self.model.device, self.sampling.seed).fold_in(self.cache.len() + ahead);
        let token = self.sampling.choose(&logits, &self.recent, &key).reshape([1]);
        drop(logits);
        if self.sampling.repetition_penalty != 1.0 {
            self.recent = concatenate(&[&token, &self.recent.slice(0, ..self.recent.size() - 1)], 0);
        }
        let reading = token.to_vec_async()?;
        self.next = Some((token, reading));
        Ok(())
    }

    /// Ends the generation, and takes back all that it did.
    fn fail(&mut self, error: Error) -> Error {
        // Both keep the failed work alive.
        (self.next, self.recent) = (None, self.recent.zeros_like());
        self.cache.roll_back(self.start);
        if matches!(error, Error::Index(_)) { not_finite() } else { error }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let (token, reading) = self.next.take()?;
        self.left -= 1;
        self.cache.tokens.extend(self.given);
        // The following token is submitted before this one is read, so the GPU never waits for the host.
        let logits = (self.left > 0).then(|| self.model.step(self.cache, token, 0).1);
        let token = logits.map_or(Ok(()), |logits| self.choose(logits, 1)).and_then(|()| reading.wait());
        self.given = token.as_ref().ok().map(|tokens| tokens[0]);
        Some(token.map(|tokens| tokens[0]).map_err(|error| self.fail(error)))
    }
}
