//! One sequence, with all that is needed to continue it.

use super::Model;
use super::model::{LONG_PIECE_TOKENS, PIECE_TOKENS};
use super::state::{Pool, SequenceId};
use crate::{Array, Error, Pending, Result};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The tokens of a sequence, and what the model remembers of them. It owns a handle to its model, and is `Send`.
///
/// Its state is in pages, which forks and other sessions with the same prefix share. A call that fails leaves its
/// tokens as they were.
pub struct Session {
    model: Model,
    pub(super) pool: Arc<Mutex<Pool>>,
    pub(super) id: SequenceId,
    tokens: Vec<u32>,
}

/// A [`Session`] from [`Model::cache`].
pub type Cache = Session;

impl Session {
    pub(super) fn new(model: &Model, pool: Arc<Mutex<Pool>>) -> Self {
        let id = lock(&pool).add(None);
        Self { model: model.clone(), pool, id, tokens: Vec::new() }
    }

    /// The model that it belongs to.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// How many tokens it holds.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The tokens that it holds.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Another session with the same tokens. It copies nothing, and the two then go their own ways.
    pub fn fork(&self) -> Self {
        let id = self.pool().add(Some(self.id));
        Self { model: self.model.clone(), pool: self.pool.clone(), id, tokens: self.tokens.clone() }
    }

    /// Rewinds to the first `len` tokens.
    ///
    /// A recurrent layer, or one whose window has moved on, goes back to a state that was kept from before, and the
    /// tokens after that are read again with the next call. Once a quarter of the pool would do, that call shrinks it.
    #[doc(alias = "rewind")]
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.pool().truncate(self.id, len);
    }

    /// Lets go of the earlier states that it kept for rewinding, and gives the pool's spare memory back at once.
    pub fn shrink(&mut self) {
        let mut pool = self.pool();
        pool.truncate(self.id, self.len());
        pool.forget_earlier_states(self.id);
        pool.shrink();
    }

    /// Adds `tokens`, in pieces, and gives the f32 logits after the last as `[vocabulary]`.
    ///
    /// The layers' work has been submitted when it returns. The output layer's is lazy.
    pub fn prefill(&mut self, tokens: &[u32]) -> Result<Array> {
        self.prefill_with(tokens, |_, _| Ok(()))
    }

    /// As [`Session::prefill`]. Before each piece, and at the end, `progress` is told how many of the session's tokens
    /// have been read and how many there are. An error from it cancels the call.
    pub fn prefill_with(&mut self, tokens: &[u32], progress: impl FnMut(usize, usize) -> Result<()>) -> Result<Array> {
        self.add(tokens, 1, progress).map(|logits| logits.squeeze(0))
    }

    /// Adds `tokens` in one piece, and gives the f32 logits after each as `[tokens, vocabulary]`.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Array> {
        self.add(tokens, tokens.len(), |_, _| Ok(()))
    }

    /// Adds `tokens`, and gives the logits after each of the `last` so many.
    fn add(
        &mut self,
        tokens: &[u32],
        last: usize,
        mut progress: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Array> {
        let before = self.len();
        self.extend(tokens, last)?;
        let mut read = || {
            let (mut done, mut fence) = (self.len() - self.unread(), None);
            let hidden = loop {
                progress(done, self.len())?;
                let (end, hidden) = self.read_piece(done, last, true, |hidden| {
                    // A copy, so that the other rows are a temporary, for which a new length needs no new buffer.
                    let rows = hidden.slice(0, hidden.dim(0) - last..) * 1;
                    drop(hidden);
                    rows.eval_async().map(|()| rows)
                })?;
                if let Some(hidden) = hidden {
                    break hidden;
                }
                // One piece stays queued, so the GPU does not wait, and progress is at most that far ahead of it.
                let next = self.pool().fence()?;
                std::mem::replace(&mut fence, next).map(Pending::wait).transpose()?;
                done = end;
            };
            progress(self.len(), self.len()).map(|()| self.model.head(&hidden))
        };
        read().inspect_err(|_| self.roll_back(before))
    }

    /// Reads the piece after `done` tokens, and gives where it ends. The final piece has at least the `last` so many
    /// tokens, and only its hidden states go to `finish`, as in [`Session::read`].
    ///
    /// A piece that `may_be_long` is so if the device has room for it, unless the model has a window or a recurrence.
    /// Those go back only to the ends of pieces, and a window holds all of a piece.
    pub(super) fn read_piece<T>(
        &self,
        done: usize,
        last: usize,
        may_be_long: bool,
        finish: impl Fn(Array) -> Result<T>,
    ) -> Result<(usize, Option<T>)> {
        let is_long = may_be_long && self.pool().layout().can_rewind_anywhere();
        let most = if is_long { LONG_PIECE_TOKENS } else { PIECE_TOKENS };
        let read_until = |end: usize| {
            self.read(done..end, |hidden| Ok((end, (end == self.len()).then(|| finish(hidden)).transpose()?)))
        };
        let [end, short_end] = [most, PIECE_TOKENS].map(|most| self.end_of_piece(done, last, most));
        match read_until(end) {
            Err(Error::OutOfMemory { .. } | Error::Limit(_)) if short_end < end => read_until(short_end),
            outcome => outcome,
        }
    }

    /// Where a piece of the `most` so many tokens after `done` ends.
    fn end_of_piece(&self, done: usize, last: usize, most: usize) -> usize {
        let branch = self.pool().branch_ahead(self.id).filter(|&branch| branch > done);
        let limit = branch.or((self.len() - done > most.max(last)).then_some(self.len() - last));
        limit.map_or(self.len(), |limit| limit.min(done + most))
    }

    pub(super) fn pool(&self) -> MutexGuard<'_, Pool> {
        lock(&self.pool)
    }

    /// Adds `tokens` without reading them. At least the session's `last` so many stay to be read.
    pub(super) fn extend(&mut self, tokens: &[u32], last: usize) -> Result<()> {
        self.model.check(self.len(), tokens)?;
        self.pool().check_fits(self.len() + tokens.len())?;
        self.pool().extend(self.id, tokens, last);
        self.tokens.extend(tokens);
        Ok(())
    }

    /// Adds a token that a generation has chosen.
    pub(super) fn confirm(&mut self, token: u32) {
        self.pool().confirm(self.id, token);
        self.tokens.push(token);
    }

    /// How many of its tokens have no state.
    pub(super) fn unread(&self) -> usize {
        self.len().saturating_sub(self.pool().computed(self.id))
    }

    /// Computes the state for a `piece` of its tokens, which have none. `finish` gets their hidden states, lazily, and
    /// what it evaluates is submitted together with them.
    pub(super) fn read<T>(&self, piece: Range<usize>, finish: impl FnOnce(Array) -> Result<T>) -> Result<T> {
        let mut pool = self.pool();
        // Another thread may have evicted the state of the tokens before.
        for start in (pool.computed(self.id)..piece.start).step_by(PIECE_TOKENS) {
            self.step(&mut pool, start..piece.start.min(start + PIECE_TOKENS), |_| Ok(()))?;
        }
        self.step(&mut pool, piece, finish)
    }

    fn step<T>(&self, pool: &mut Pool, piece: Range<usize>, finish: impl FnOnce(Array) -> Result<T>) -> Result<T> {
        let shape = [1, piece.len()];
        let tokens = self.model.device().array(&self.tokens[piece], shape);
        pool.step(&[self.id], shape, |addresses, state| {
            let hidden = self.model.step(tokens, addresses, state).squeeze(0);
            finish(hidden)
        })
    }

    /// Takes back the tokens after the first `len`, and the memory that they took.
    pub(super) fn roll_back(&mut self, len: usize) {
        self.truncate(len);
        self.pool().shrink();
    }
}

/// A pool is whole between any two of its calls, so another thread's panic does not spoil it.
pub(super) fn lock(pool: &Mutex<Pool>) -> MutexGuard<'_, Pool> {
    pool.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Session {
    fn drop(&mut self) {
        self.pool().remove(self.id);
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a session of {} tokens", self.len())
    }
}
