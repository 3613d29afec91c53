//! Continuous batching: many sequences that each get a token from one pass over the weights.

mod choice;
mod entry;
mod grammar;
mod request;

pub use grammar::{Grammar, Grammars};
pub use request::{Event, Finish, Finished, Request, RequestId, Token};

use super::Session;
use super::model::PIECE_TOKENS;
use crate::{Array, Error, Pending, Result};
use choice::Choice;
use entry::{Entry, Phase};
use std::borrow::BorrowMut;
use std::sync::Arc;

/// A shorter piece of a prompt counts as so many tokens, since it too takes a pass over the weights.
const MIN_PIECE_COST: usize = 64;

/// Requests that are continued together. They may join and leave between any two steps.
///
/// It owns each request's session, or with `Batch<&mut Session>` borrows it. When memory for their state runs out,
/// idle sessions of the same pool lose theirs, and then the newest requests wait. Lost state is computed again.
///
/// ```no_run
/// use lazuli::lm::{Batch, Event, LoadOptions, Model, Request};
/// # let gpu = lazuli::Device::new()?;
/// let model = Model::load(&gpu, "SmolLM2-135M-Instruct/", &LoadOptions::default())?;
/// let mut batch = Batch::new();
/// for prompt in [&[504, 3575][..], &[6403, 1980, 253]] {
///     batch.add(model.session(), Request { max_tokens: 20, ..Request::new(prompt) })?;
/// }
/// while !batch.is_empty() {
///     for (request, event) in batch.step() {
///         match event {
///             Event::Token(token) => println!("{request:?} has {}", token.id),
///             Event::Finished(finished) => println!("{request:?} ends with {:?}", finished.reason?),
///             _ => {}
///         }
///     }
/// }
/// # Ok::<(), lazuli::Error>(())
/// ```
pub struct Batch<S = Session> {
    /// From the oldest.
    entries: Vec<Entry<S>>,
    choices: Vec<Choice>,
    events: Vec<(RequestId, Event<S>)>,
    /// Ready when the last piece of a prompt but one has been read.
    fence: Option<Pending<Vec<bool>>>,
    max_sequences: usize,
    /// Whether memory ran out, so that no prompt is read until a request leaves.
    is_full: bool,
    added: u64,
}

impl<S: BorrowMut<Session>> Default for Batch<S> {
    fn default() -> Self {
        Self::new()
    }
}

/// The rows of a step for `count` sequences. Few sizes need few plans, and at most a fifth of the rows are idle.
fn padded(count: usize) -> usize {
    count.next_multiple_of((count.next_power_of_two() / 8).max(1))
}

impl<S: BorrowMut<Session>> Batch<S> {
    /// An empty batch, which continues up to 64 sequences at a time.
    pub fn new() -> Self {
        let (entries, choices, events) = Default::default();
        Self { entries, choices, events, fence: None, max_sequences: 64, is_full: false, added: 0 }
    }

    /// Continues up to `count` sequences at a time instead, and at least one. Further requests wait their turn.
    pub fn max_sequences(self, count: usize) -> Self {
        Self { max_sequences: count.max(1), ..self }
    }

    /// How many requests it has, those that wait included.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has no request.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds a request, whose prompt follows the tokens of `session`. Nothing runs until [`Batch::step`].
    ///
    /// All the sessions of a batch must share a pool, as those of [`Model::session`](super::Model::session) do. A
    /// session whose request is refused is dropped: [`Request::check`] says beforehand.
    pub fn add(&mut self, session: S, request: Request) -> Result<RequestId> {
        if self.entries.first().is_some_and(|first| !Arc::ptr_eq(&first.session().pool, &session.borrow().pool)) {
            return Err(Error::Invalid("the sessions of a batch must come from one model's `session`".into()));
        }
        self.added += 1;
        self.entries.push(Entry::new(RequestId(self.added), session, request)?);
        Ok(RequestId(self.added))
    }

    /// Cancels a request, if it is still there. Its session has the prompt, and all but the last of the given tokens.
    pub fn remove(&mut self, id: RequestId) -> Option<S> {
        self.take(id).map(Entry::into_session)
    }

    /// Reads about 512 tokens of waiting prompts, and gives each request that has been read its next token. While
    /// there is no such request, it may read up to 2,048.
    ///
    /// The step after it has been submitted when it returns, so the GPU works while the caller does.
    pub fn step(&mut self) -> Vec<(RequestId, Event<S>)> {
        let mut read = 0;
        while read < PIECE_TOKENS
            && let Some(count) = self.read_piece()
        {
            read += count.max(MIN_PIECE_COST);
        }
        if let Some(choice) = self.choice_to_run_ahead_of() {
            choice.requests.iter().for_each(|&id| self.entry_mut(id).confirm());
            // If this fails, it is tried again with the tokens known, where failures are dealt with.
            let next = self.decode(&choice.requests, choice.tokens.expand_dims(1));
            self.deliver(choice);
            next.into_iter().flatten().for_each(|next| self.await_choice(next));
        } else {
            std::mem::take(&mut self.choices).into_iter().for_each(|choice| self.deliver(choice));
        }
        self.decode_ready();
        std::mem::take(&mut self.events)
    }

    pub(super) fn is_reading(&self) -> bool {
        self.entries.iter().any(|entry| entry.phase == Phase::Reading)
    }

    /// Reads one piece of a prompt, and decodes nothing.
    pub(super) fn read(&mut self) -> Vec<(RequestId, Event<S>)> {
        self.read_piece();
        std::mem::take(&mut self.events)
    }

    fn entry(&self, id: RequestId) -> Option<&Entry<S>> {
        self.entries.binary_search_by_key(&id, |entry| entry.id).ok().map(|at| &self.entries[at])
    }

    fn entry_mut(&mut self, id: RequestId) -> &mut Entry<S> {
        let at = self.entries.binary_search_by_key(&id, |entry| entry.id).expect("it is in the batch");
        &mut self.entries[at]
    }

    fn take(&mut self, id: RequestId) -> Option<Entry<S>> {
        let entry = self.entries.remove(self.entries.binary_search_by_key(&id, |entry| entry.id).ok()?);
        self.is_full &= entry.phase == Phase::Reading;
        if self.entries.is_empty() {
            (self.choices, self.fence) = (Vec::new(), None);
        }
        Some(entry)
    }

    fn finish(&mut self, id: RequestId, reason: Result<Finish>) {
        let finished = self.take(id).map(|entry| entry.finish(reason));
        self.events.extend(finished);
    }

    fn in_phase(&self, is_wanted: impl Fn(Phase) -> bool) -> Vec<RequestId> {
        self.entries.iter().filter(|entry| is_wanted(entry.phase)).map(|entry| entry.id).collect()
    }

    fn await_choice(&mut self, choice: Choice) {
        self.entries
            .iter_mut()
            .filter(|entry| choice.requests.contains(&entry.id))
            .for_each(|it| it.phase = Phase::Choosing);
        if choice.requests.iter().any(|&id| self.entry(id).is_some()) {
            self.choices.push(choice);
        }
    }

    /// Reads a piece of the oldest prompt that has any left, unless it must wait. Gives the tokens of the piece.
    fn read_piece(&mut self) -> Option<usize> {
        let decoding = self.in_phase(|phase| phase != Phase::Reading);
        let has_room = decoding.is_empty() || !self.is_full && decoding.len() < self.max_sequences;
        let id = *self.in_phase(|phase| phase == Phase::Reading).first().filter(|_| has_room)?;
        let mut may_shrink = true;
        loop {
            match self.try_to_read(id, decoding.is_empty()) {
                Ok(count) => return Some(count),
                Err(Error::OutOfMemory { .. }) if self.evict_idle(&[&decoding[..], &[id]].concat()) => {}
                Err(Error::OutOfMemory { .. }) if !decoding.is_empty() => {
                    self.entry_mut(id).start_over();
                    self.is_full = true;
                    return None;
                }
                Err(Error::OutOfMemory { .. }) if std::mem::take(&mut may_shrink) && self.shrink_pool() => {}
                Err(error) => {
                    self.finish(id, Err(error));
                    return Some(0);
                }
            }
        }
    }

    fn try_to_read(&mut self, id: RequestId, may_be_long: bool) -> Result<usize> {
        // Another request may have read the same prefix meanwhile.
        let entry = self.entry_mut(id);
        entry.session().pool().extend(entry.session().id, &[], 1);
        let (unread, total) = (entry.session().unread(), entry.session().len());
        entry.cached_tokens.get_or_insert(total - unread);

        let (entry, done) = (self.entry(id).expect("it is in the batch"), total - unread);
        let session = entry.session();
        let (end, choice) = session.read_piece(done, 1, may_be_long, |hidden| {
            let logits = (entry.left > 0).then(move || session.model().head(&hidden.slice(0, hidden.dim(0) - 1..)));
            logits.map(|logits| Choice::new(&[entry], logits, None)).transpose()
        })?;
        let count = end - done;
        // One piece stays queued, so the GPU does not wait, and a prompt that is cancelled costs little more.
        let fence = if count < unread { session.pool().fence().unwrap_or(None) } else { None };
        let waited = std::mem::replace(&mut self.fence, fence).map(Pending::wait).transpose();
        self.events.push((id, Event::Reading { done: done + count, total }));
        match (choice.flatten(), waited) {
            (_, Err(error)) => self.finish(id, Err(error)),
            (Some(choice), _) => self.await_choice(choice),
            (None, _) if count == unread => self.finish(id, Ok(Finish::Length)),
            (None, _) => {}
        }
        Ok(count)
    }

    /// Takes the state of the sequence that was used longest ago, except those of the `busy` requests.
    fn evict_idle(&self, busy: &[RequestId]) -> bool {
        let busy = Vec::from_iter(busy.iter().filter_map(|&id| Some(self.entry(id)?.session().id)));
        let mut pool = self.entries[0].session().pool();
        pool.least_used(&busy).map(|idle| pool.evict(idle)).is_some()
    }

    fn shrink_pool(&self) -> bool {
        self.entries[0].session().pool().shrink()
    }

    /// The one choice under way, if the next step needs nothing of it but its tokens on the GPU.
    fn choice_to_run_ahead_of(&mut self) -> Option<Choice> {
        let goes_on = |&id: &RequestId| {
            self.entry(id).is_some_and(|entry| entry.left > 1 && entry.allowed.is_none() && entry.can_decode())
        };
        let is_alone = matches!(&self.choices[..], [only] if only.requests.iter().all(goes_on));
        self.choices.pop_if(|_| is_alone)
    }

    /// Feeds `tokens`, `[batch, 1]`, to the sequences of these `requests`, and submits the choice of the next.
    ///
    /// It does nothing if another thread has just evicted one of them.
    fn decode(&self, requests: &[RequestId], tokens: Array) -> Result<Option<Choice>> {
        let entries = Vec::from_iter(requests.iter().filter_map(|&id| self.entry(id)));
        let (ids, session) = (Vec::from_iter(entries.iter().map(|entry| entry.session().id)), entries[0].session());
        let mut pool = session.pool();
        if entries.iter().any(|entry| pool.computed(entry.session().id) != entry.session().len()) {
            return Ok(None);
        }
        pool.step(&ids, [tokens.dim(0), 1], |addresses, state| {
            let (model, hidden) = (session.model(), session.model().step(tokens.clone(), addresses, state).squeeze(1));
            // Quantized weights meet a half type faster than f32.
            let logits = model.head(&hidden.astype(model.dtype()));
            // The network's plan is large. Apart from the choice, it stays the same whatever the requests ask for.
            if entries.len() > 1 {
                logits.eval_async()?;
            }
            Choice::new(&entries, logits, Some(&tokens)).map(Some)
        })
    }

    /// The requests whose newest token is known and can be fed. Any that has lost its state starts over.
    fn ready(&mut self) -> Vec<RequestId> {
        let stale = self.entries.iter_mut().filter(|entry| entry.phase == Phase::Ready && !entry.can_decode());
        stale.for_each(Entry::start_over);
        self.in_phase(|phase| phase == Phase::Ready)
    }

    fn decode_ready(&mut self) {
        let mut may_shrink = true;
        while let ready @ [.., newest] = &self.ready()[..] {
            let mut tokens = Vec::from_iter(ready.iter().filter_map(|&id| self.entry(id)?.newest));
            tokens.resize(padded(ready.len()), 0);
            let device = self.entries[0].session().model().device();
            match self.decode(ready, device.array(&tokens, [tokens.len(), 1])) {
                Ok(choice) => choice.into_iter().for_each(|choice| self.await_choice(choice)),
                Err(Error::OutOfMemory { .. }) if self.evict_idle(ready) => self.is_full = true,
                Err(Error::OutOfMemory { .. }) if ready.len() > 1 => {
                    self.entry_mut(*newest).start_over();
                    self.is_full = true;
                }
                Err(Error::OutOfMemory { .. }) if std::mem::take(&mut may_shrink) && self.shrink_pool() => {}
                Err(error) => ready.iter().for_each(|&id| self.finish(id, Err(error.clone()))),
            }
        }
    }

    /// Waits for a choice, and gives its tokens to those of its requests that are still there.
    fn deliver(&mut self, choice: Choice) {
        for (id, chosen) in choice.wait() {
            if self.entry(id).is_none() {
                continue;
            }
            match chosen.and_then(|chosen| self.entry_mut(id).accept(chosen)) {
                Ok((token, finish)) => {
                    self.events.extend(token.map(|token| (id, Event::Token(token))));
                    finish.into_iter().for_each(|finish| self.finish(id, Ok(finish)));
                }
                Err(error) => self.finish(id, Err(error)),
            }
        }
    }
}
