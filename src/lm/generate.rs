//! Producing tokens one after another.

use super::{Cache, Model};
use crate::random::Key;
use crate::{Array, DType, Error, Reading, Result};

/// A prompt is read this many tokens at a time, which bounds the temporaries.
const PREFILL_CHUNK: usize = 512;

/// How the next token is chosen. The default always takes the likeliest.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f32,
    /// The same seed gives the same text.
    pub seed: u64,
}

/// An iterator over new tokens, from [`Model::generate`]. Drop it to stop.
pub struct Generation<'a> {
    model: &'a Model,
    cache: &'a mut Cache,
    sampling: Sampling,
    left: usize,
    /// The next token, on the GPU and on its way back.
    next: Option<(Array, Reading<u32>)>,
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
        self.check(cache, prompt)?;
        if !(sampling.temperature >= 0.0 && sampling.temperature.is_finite()) {
            return Err(Error::Invalid(format!("the temperature must be 0 or more, not {}", sampling.temperature)));
        }
        let mut logits = None;
        for chunk in prompt.chunks(PREFILL_CHUNK) {
            if logits.take().is_some() {
                self.device.eval_async(cache.layers.iter().flatten())?;
            }
            logits = Some(self.feed(cache, self.device.array(chunk, [chunk.len()])).1);
        }
        let left = max_tokens.min(self.config.context + 1 - cache.len);
        let mut generation = Generation { model: self, cache, sampling: sampling.clone(), left, next: None };
        generation.next = logits.filter(|_| left > 0).map(|logits| generation.choose(logits)).transpose()?;
        Ok(generation)
    }
}

impl Generation<'_> {
    fn choose(&self, logits: Array) -> Result<(Array, Reading<u32>)> {
        let Sampling { temperature, seed } = self.sampling;
        let key = Key::new(&self.model.device, seed).fold_in(self.cache.len);
        let token = if temperature == 0.0 { logits.argmax(-1) } else { key.categorical(&(&logits / temperature)) };
        let token = token.astype(DType::U32).reshape([1]);
        drop(logits);
        let reading = token.to_vec_async()?;
        Ok((token, reading))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let (token, reading) = self.next.take()?;
        self.left -= 1;
        // The following token is submitted before this one is read, so the GPU never waits for the host.
        if self.left > 0 {
            let logits = self.model.feed(self.cache, token).1;
            match self.choose(logits) {
                Ok(next) => self.next = Some(next),
                Err(error) => return Some(Err(error)),
            }
        }
        Some(reading.wait().map(|tokens| tokens[0]))
    }
}
