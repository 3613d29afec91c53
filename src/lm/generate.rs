//! Producing the tokens of one sequence, which is a batch of one.

use super::{Batch, Cache, Event, Model, Request, Sampling, Session};
use crate::Result;
use std::collections::VecDeque;

/// An iterator over new tokens, from [`Session::generate`]. Drop it to cancel.
///
/// The session then holds the prompt and all but the last of the tokens that were given, so the sequence can go on with
/// a prompt that starts with that one. After an error it gives no more, and the session is as it was before the prompt.
pub struct Generation<'a> {
    batch: Batch<&'a mut Session>,
    ready: VecDeque<Result<u32>>,
}

impl Session {
    /// Adds `prompt` to the sequence, and continues it by up to `max_tokens`, or until the context is full.
    ///
    /// It does not stop at [`Model::end_tokens`]: that is the caller's choice. A [`Batch`] does that and more, and can
    /// own the session.
    pub fn generate(&mut self, prompt: &[u32], sampling: &Sampling, max_tokens: usize) -> Result<Generation<'_>> {
        let mut generation = Generation { batch: Batch::new(), ready: VecDeque::new() };
        let request = Request { sampling: sampling.clone(), max_tokens, ignore_end: true, ..Request::new(prompt) };
        generation.batch.add(self, request)?;
        while generation.batch.is_reading() {
            let events = generation.batch.read();
            generation.collect_events(events);
        }
        generation.ready.pop_front().transpose().map(|_| generation)
    }
}

impl Model {
    /// [`Session::generate`].
    pub fn generate<'a>(
        &'a self,
        cache: &'a mut Cache,
        prompt: &[u32],
        sampling: &Sampling,
        max_tokens: usize,
    ) -> Result<Generation<'a>> {
        self.own(cache)?.generate(prompt, sampling, max_tokens)
    }
}

impl Generation<'_> {
    fn collect_events<Id>(&mut self, events: Vec<(Id, Event<&mut Session>)>) {
        self.ready.extend(events.into_iter().filter_map(|(_, event)| match event {
            Event::Token(token) => Some(Ok(token.id)),
            Event::Finished(finished) => finished.reason.err().map(Err),
            Event::Reading { .. } => None,
        }));
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        while self.ready.is_empty() && !self.batch.is_empty() {
            let events = self.batch.step();
            self.collect_events(events);
        }
        self.ready.pop_front()
    }
}
