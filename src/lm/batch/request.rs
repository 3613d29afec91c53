//! What a batch is asked for, and what it reports.

use super::Grammar;
use crate::lm::{Sampling, Session, Tokenizer};
use crate::{Error, Result};
use std::sync::Arc;

const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// A prompt, and how to continue it. Start from [`Request::new`], and fill in the rest with `..`.
#[derive(Clone)]
pub struct Request {
    /// The tokens that are added to the session first.
    pub prompt: Vec<u32>,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The most tokens to give. A full context ends the text too.
    pub max_tokens: usize,
    /// Whether to go on past the model's end tokens.
    pub ignore_end: bool,
    /// With it, each [`Token`] has its text.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Up to 64 texts of up to 1,024 bytes, any of which ends the text and is not part of it. They need the tokenizer.
    pub stop: Vec<String>,
    /// Gives each token its log-probability, and so many of the likeliest tokens with theirs, up to 20.
    pub log_probabilities: Option<usize>,
    /// Allows only the texts of a grammar, such as those that follow a JSON schema.
    pub grammar: Option<Grammar>,
}

impl Request {
    /// Takes the likeliest token after `prompt` until the model ends the text.
    pub fn new(prompt: &[u32]) -> Self {
        Self {
            prompt: prompt.to_vec(),
            sampling: Sampling::default(),
            max_tokens: usize::MAX,
            ignore_end: false,
            tokenizer: None,
            stop: Vec::new(),
            log_probabilities: None,
            grammar: None,
        }
    }

    /// Checks that `session` can take this request.
    pub fn check(&self, session: &Session) -> Result<()> {
        self.sampling.check()?;
        session.model().check(session.len(), &self.prompt)?;
        session.pool().check_fits(session.len() + self.prompt.len())?;
        let vocabulary = session.model().vocabulary_size();
        let cause = if self.log_probabilities.is_some_and(|count| count > MAX_ALTERNATIVES) {
            format!("a token can have at most {MAX_ALTERNATIVES} alternatives")
        } else if self.stop.len() > MAX_STOPS
            || self.stop.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
        {
            format!("there can be {MAX_STOPS} stop strings, each of 1 to {MAX_STOP_BYTES} bytes")
        } else if !self.stop.is_empty() && self.tokenizer.is_none() {
            "stop strings need a tokenizer".to_owned()
        } else if let Some((token, _)) = self.sampling.logit_bias.range(vocabulary as u32..).next() {
            format!("the logit bias is for token {token}, which is not among the model's {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }
}

/// Which request of a batch an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// What has happened to a request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<S = Session> {
    /// A piece of its prompt has been submitted.
    #[non_exhaustive]
    Reading {
        /// The tokens of its session that have state, after this piece.
        done: usize,
        /// The tokens of its session in all.
        total: usize,
    },
    /// It has one more token.
    Token(Token),
    /// It has left the batch.
    Finished(Finished<S>),
}

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// The text that it completes. Part of a character, or what may be the start of a stop string, comes later.
    pub text: String,
    /// The model's own, before any bias, penalty or temperature, if the request asks for it.
    pub log_probability: Option<f32>,
    /// The likeliest tokens in its place, with their log-probabilities.
    pub alternatives: Vec<(u32, f32)>,
}

/// Why a text has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose this end token, which is not given as a [`Token`].
    EndToken(u32),
    /// The text reached this stop string.
    Stop(String),
    /// The text is complete by its grammar, which allows nothing more.
    Complete,
    /// It has `max_tokens`, or the context is full.
    Length,
}

/// A request that has left its batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<S = Session> {
    /// It holds the prompt and all the chosen tokens but the last. After an error it is as it was before the prompt.
    pub session: S,
    /// Why it has ended.
    pub reason: Result<Finish>,
    /// Text that was held back for a stop string which did not come.
    pub text: String,
    /// How many tokens of the session and the prompt had state already, of its own or from another session.
    pub cached_tokens: usize,
}
