//! Allowing only the tokens that keep a text within a grammar, through llguidance.

use crate::lm::{Model, Tokenizer};
use crate::{Error, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use std::sync::Arc;

/// Makes the [`Grammar`]s of one model. It indexes the vocabulary, which takes a moment, so keep it.
pub struct Grammars(ParserFactory);

/// The texts that a request may give, for [`Request::grammar`](super::Request::grammar).
pub struct Grammar(Matcher);

fn invalid(error: impl ToString) -> Error {
    // After its first line, a message has the parser's state.
    Error::Invalid(format!("the grammar failed: {}", error.to_string().lines().next().unwrap_or_default()))
}

impl Grammars {
    /// For `model`, whose tokens are those of `tokenizer`.
    pub fn new(model: &Model, tokenizer: &Tokenizer) -> Result<Self> {
        let vocabulary = model.vocabulary_size() as u32;
        let ends = Vec::from_iter(model.end_tokens().iter().copied().filter(|&id| id < vocabulary));
        let first_end = *ends.first().ok_or_else(|| invalid("the model has no end token"))?;
        let word = |id: u32| match tokenizer.token_bytes(id) {
            bytes if tokenizer.is_special(id) || ends.contains(&id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], &bytes[..]].concat()
            }
            bytes => bytes,
        };
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary, first_end), &Vec::from_iter((0..vocabulary).map(word)));
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(invalid)?;
        factory.quiet();
        Ok(Self(factory))
    }

    /// The JSON texts that follow `schema`. A keyword that cannot be enforced is an error that names it.
    pub fn json_schema(&self, schema: &Value) -> Result<Grammar> {
        let mut schema = if *schema == true { json!({}) } else { schema.clone() };
        // Given free white space, a model may write it without end.
        let options = json!({ "whitespace_pattern": r"[ \n\t]{1,20}" });
        schema.as_object_mut().ok_or_else(|| invalid("a schema is an object"))?.insert("x-guidance".into(), options);
        self.grammar(TopLevelGrammar::from_json_schema(schema))
    }

    /// The texts of a grammar in llguidance's dialect of Lark.
    pub fn lark(&self, grammar: &str) -> Result<Grammar> {
        self.grammar(TopLevelGrammar::from_lark(grammar.into()))
    }

    fn grammar(&self, grammar: TopLevelGrammar) -> Result<Grammar> {
        let matcher = Matcher::new(self.0.create_parser(grammar));
        matcher.get_error().map_or(Ok(Grammar(matcher)), |error| Err(invalid(error)))
    }
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// A bit for each token, which is set if it may come next.
    pub(super) fn allowed(&mut self) -> Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(invalid)?.as_slice().to_vec())
    }

    /// Goes on by `token`, and says whether nothing can follow it.
    pub(super) fn advance(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(invalid)?;
        Ok(self.0.is_stopped())
    }
}
