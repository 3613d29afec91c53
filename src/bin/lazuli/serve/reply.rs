//! One text of an answer, from the worker's updates to the pieces that a client is sent.

use super::error::ApiResult;
use super::worker::Update;
use lazuli::lm::{Finish, ReplyParser, ReplyPart, Token, ToolCall};

/// A piece of a text, or all its pieces joined.
#[derive(Clone, Default)]
pub struct Delta {
    pub is_first: bool,
    pub content: String,
    pub reasoning: String,
    /// Each with its number among the calls of the text.
    pub calls: Vec<(usize, ToolCall)>,
    /// Each with the characters of the text before it, if log-probabilities were asked for.
    pub tokens: Option<Vec<(usize, Token)>>,
    pub finish: Option<&'static str>,
}

impl Delta {
    pub fn append(&mut self, later: Self) {
        self.content += &later.content;
        self.reasoning += &later.reasoning;
        self.calls.extend(later.calls);
        later.tokens.into_iter().for_each(|tokens| self.tokens.get_or_insert_default().extend(tokens));
        self.finish = later.finish;
    }

    pub fn is_empty(&self) -> bool {
        let has_text = !self.content.is_empty() || !self.reasoning.is_empty() || !self.calls.is_empty();
        !self.is_first && !has_text && self.tokens.is_none() && self.finish.is_none()
    }
}

#[derive(Default)]
pub struct Reply {
    /// Without it, all is content.
    pub parser: Option<ReplyParser>,
    pub has_one_call_at_most: bool,
    /// Text that comes before the model's.
    pub echo: String,
    /// The tokens that the model has chosen.
    pub tokens: usize,
    pub cached_tokens: usize,
    pub characters: usize,
    pub calls: usize,
}

impl Reply {
    pub fn read(&mut self, update: Update) -> ApiResult<Delta> {
        let mut delta =
            Delta { is_first: self.tokens == 0, content: std::mem::take(&mut self.echo), ..Delta::default() };
        self.characters += delta.content.chars().count();
        let (text, reason) = match update {
            Update::Token(token) => {
                self.tokens += 1;
                delta.tokens = token.log_probability.map(|_| vec![(self.characters, token.clone())]);
                (token.text, None)
            }
            Update::Finished { reason, text, cached_tokens } => {
                self.tokens += usize::from(matches!(reason, Finish::EndToken(_)));
                self.cached_tokens = cached_tokens;
                (text, Some(reason))
            }
            Update::Failed(error) => return Err(error),
        };
        self.characters += text.chars().count();
        let parts = match &mut self.parser {
            Some(parser) if reason.is_some() => [parser.push(&text), parser.finish()].concat(),
            Some(parser) => parser.push(&text),
            None => vec![ReplyPart::Content(text)],
        };
        for part in parts {
            match part {
                ReplyPart::Content(text) => delta.content += &text,
                ReplyPart::Reasoning(text) => delta.reasoning += &text,
                ReplyPart::Call(call) if self.calls == 0 || !self.has_one_call_at_most => {
                    delta.calls.push((self.calls, call));
                    self.calls += 1;
                }
                _ => {}
            }
        }
        delta.finish = reason.map(|reason| match reason {
            Finish::Length => "length",
            _ if self.calls > 0 => "tool_calls",
            _ => "stop",
        });
        Ok(delta)
    }
}
