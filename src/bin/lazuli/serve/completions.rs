//! `/v1/completions`

use super::error::{ApiError, ApiResult};
use super::reply::{Delta, Reply};
use super::text::{self, Format, Inputs, Plan, Settings};
use super::worker::Language;
use super::{Queued, Shared};
use axum::extract::State;
use axum::response::Response;
use lazuli::lm::{Request, Token, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

const FORMAT: Format = Format { id_prefix: "cmpl", objects: ["text_completion"; 2], choice };
/// As at OpenAI.
const USUAL_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
pub struct Body {
    prompt: Inputs,
    logprobs: Option<usize>,
    echo: Option<bool>,
    suffix: Option<String>,
    best_of: Option<usize>,
    #[serde(flatten)]
    settings: Settings,
}

pub async fn answer(State(server): Shared, Queued(body, place): Queued<Body>) -> ApiResult<Response> {
    text::answer(server, place, &FORMAT, |language| plan(body, language)).await
}

fn plan(Body { prompt, logprobs, echo, suffix, best_of, settings }: Body, language: &Language) -> ApiResult<Plan> {
    if suffix.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(ApiError::unsupported("suffix"));
    } else if best_of.is_some_and(|count| count != settings.n.unwrap_or(1)) {
        return Err(ApiError::unsupported("best_of"));
    } else if echo == Some(true) && logprobs.is_some() {
        return Err(ApiError::invalid("the log-probabilities of a prompt are not supported").about("echo"));
    }
    let (tokenizer, mut added) = (language.tokenizer.clone(), Vec::new());
    let prompts = prompt.tokens(|texts| {
        added = tokenizer.encode_document("")?;
        texts.iter().map(|text| tokenizer.encode_document(text)).collect()
    })?;
    let usual = settings.request(language, USUAL_MAX_TOKENS, settings.schema()?.as_ref())?;
    let reply = move |prompt: &[u32]| {
        // An echo leaves out the tokens that the tokenizer puts first.
        let own = &prompt[prompt.iter().zip(&added).take_while(|(a, b)| a == b).count()..];
        Ok(Reply { echo: if echo == Some(true) { tokenizer.decode(own)? } else { String::new() }, ..Reply::default() })
    };
    Ok(Plan { settings, prompts, request: Request { log_probabilities: logprobs, ..usual }, reply: Box::new(reply) })
}

fn choice(delta: &Delta, tokenizer: &Tokenizer, _: bool) -> Value {
    let text = |id: u32| {
        String::from_utf8(tokenizer.token_bytes(id))
            .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
    };
    let likeliest = |token: &Token| token.alternatives.iter().map(|&(id, it)| (text(id), it.max(-9999.0))).collect();
    let tokens = delta.tokens.as_ref().map(|tokens| {
        let each = |field: &dyn Fn(&Token) -> Value| Value::from_iter(tokens.iter().map(|(_, token)| field(token)));
        json!({
            "tokens": each(&|token| text(token.id).into()),
            "token_logprobs": each(&|token| token.log_probability.into()),
            "top_logprobs": each(&likeliest),
            "text_offset": Value::from_iter(tokens.iter().map(|(offset, _)| *offset)),
        })
    });
    json!({ "text": delta.content, "logprobs": tokens })
}
