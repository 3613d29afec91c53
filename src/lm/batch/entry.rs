//! One request in a batch, from its prompt to its last token.

use super::choice::Chosen;
use super::{Event, Finish, Finished, Request, RequestId, Token};
use crate::Result;
use crate::lm::model::not_finite;
use crate::lm::{Session, TextStream};
use std::borrow::BorrowMut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Some of the session's tokens have no state.
    Reading,
    /// Its next token is being chosen on the GPU.
    Choosing,
    /// Its newest token is known, and is still to be fed to the model.
    Ready,
}

pub struct Entry<S> {
    pub id: RequestId,
    session: S,
    pub request: Request,
    pub phase: Phase,
    /// The session's length before the prompt, and after it.
    before: usize,
    pub prompt_end: usize,
    /// The tokens that had state when it first had its turn.
    pub cached_tokens: Option<usize>,
    /// The last token that was given. It joins the session when the next is asked for.
    pub newest: Option<u32>,
    /// How many more tokens it may give.
    pub left: usize,
    /// The tokens that its grammar allows next.
    pub allowed: Option<Vec<u32>>,
    stream: Option<TextStream>,
    /// Text that may be the start of a stop string.
    held: String,
}

impl<S: BorrowMut<Session>> Entry<S> {
    pub fn new(id: RequestId, mut session: S, mut request: Request) -> Result<Self> {
        let own: &mut Session = session.borrow_mut();
        request.check(own)?;
        let (allowed, before) = (request.grammar.as_mut().map(|grammar| grammar.allowed()).transpose()?, own.len());
        own.extend(&std::mem::take(&mut request.prompt), 1)?;
        Ok(Self {
            prompt_end: own.len(),
            left: request.max_tokens.min(own.model().context_length() + 1 - own.len()),
            stream: request.tokenizer.as_ref().map(|tokenizer| tokenizer.stream(own.tokens())),
            phase: Phase::Reading,
            cached_tokens: None,
            newest: None,
            held: String::new(),
            id,
            session,
            request,
            before,
            allowed,
        })
    }

    pub fn session(&self) -> &Session {
        self.session.borrow()
    }

    pub fn session_mut(&mut self) -> &mut Session {
        self.session.borrow_mut()
    }

    pub fn into_session(self) -> S {
        self.session
    }

    /// Adds the newest token to the session.
    pub fn confirm(&mut self) {
        if let Some(token) = self.newest.take() {
            self.session_mut().confirm(token);
        }
    }

    /// Whether its state is ready for the token that is being chosen, or for the newest. Another user of the pool may
    /// have evicted it, and a sequence that grows long needs another state.
    pub fn can_decode(&self) -> bool {
        let (session, pool) = (self.session(), self.session().pool());
        let is_fed = self.phase == Phase::Choosing && self.newest.is_some();
        pool.computed(session.id) == session.len() + usize::from(is_fed) && !pool.turns_long(session.id)
    }

    /// Lets go of its state, which is computed again from its tokens when it next has its turn.
    pub fn start_over(&mut self) {
        self.confirm();
        self.session().pool().evict(self.session().id);
        self.phase = Phase::Reading;
    }

    /// Takes its next token. Gives that, unless it is an end token, and why the text ends there if it does.
    pub fn accept(&mut self, chosen: Chosen) -> Result<(Option<Token>, Option<Finish>)> {
        let Chosen { id, log_probability, mut alternatives } = chosen;
        let model = self.session().model().clone();
        if id as usize >= model.vocabulary_size() {
            return Err(not_finite());
        }
        self.confirm();
        (self.newest, self.phase, self.left) = (Some(id), Phase::Ready, self.left - 1);
        if model.end_tokens().contains(&id) && (!self.request.ignore_end || self.request.grammar.is_some()) {
            return Ok((None, Some(Finish::EndToken(id))));
        }
        let (text, mut finish) = self.text_of(id)?;
        if let Some(grammar) = self.request.grammar.as_mut().filter(|_| finish.is_none()) {
            match grammar.advance(id)? {
                true => finish = Some(Finish::Complete),
                false => self.allowed = Some(grammar.allowed()?),
            }
        }
        alternatives.truncate(self.request.log_probabilities.unwrap_or(0));
        let token =
            Token { id, text, log_probability: self.request.log_probabilities.and(log_probability), alternatives };
        Ok((Some(token), finish.or((self.left == 0).then_some(Finish::Length))))
    }

    /// The text that the token `id` releases, and the stop string if it completes one.
    fn text_of(&mut self, id: u32) -> Result<(String, Option<Finish>)> {
        let Some(stream) = &mut self.stream else { return Ok((String::new(), None)) };
        let (mut text, stops) = (std::mem::take(&mut self.held) + &stream.push(id)?, &self.request.stop);
        if let Some((at, stop)) = stops.iter().filter_map(|stop| Some((text.find(stop)?, stop))).min() {
            text.truncate(at);
            return Ok((text, Some(Finish::Stop(stop.clone()))));
        }
        let mut starts = text.char_indices().map(|(at, _)| at);
        let open = starts.find(|&at| stops.iter().any(|stop| stop.starts_with(&text[at..])));
        self.held = text.split_off(open.unwrap_or(text.len()));
        Ok((text, None))
    }

    pub fn finish(mut self, reason: Result<Finish>) -> (RequestId, Event<S>) {
        let (before, len) = (self.before, self.session().len());
        match reason {
            // This lets go of any state that was ahead.
            Ok(_) => self.session_mut().truncate(len),
            Err(_) => self.session_mut().roll_back(before),
        }
        let cached_tokens = self.cached_tokens.unwrap_or(0);
        (self.id, Event::Finished(Finished { session: self.session, reason, text: self.held, cached_tokens }))
    }
}
