//! `/v1/embeddings`

use super::error::{ApiError, ApiResult};
use super::text::Inputs;
use super::{Queued, Served, Server, Shared};
use axum::Json;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

/// As at OpenAI.
const MAX_INPUTS: usize = 2048;

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Deserialize)]
pub struct Body {
    input: Inputs,
    encoding_format: Option<Encoding>,
    dimensions: Option<usize>,
}

pub async fn answer(State(server): Shared, Queued(body, place): Queued<Body>) -> ApiResult<Json<Value>> {
    server.in_turn(place, move |server| embed(server, body)).await.map(Json)
}

fn embed(server: &Server, Body { input, encoding_format, dimensions }: Body) -> ApiResult<Value> {
    let Served::Embedding(embedder) = &server.served else { return Err(server.cannot("embed texts")) };
    if dimensions.is_some_and(|count| count != embedder.dimensions()) {
        return Err(ApiError::invalid(format!("this model's vectors have {} dimensions", embedder.dimensions()))
            .about("dimensions"));
    } else if !(1..=MAX_INPUTS).contains(&input.count()) {
        return Err(ApiError::invalid(format!("there must be 1 to {MAX_INPUTS} inputs")).about("input"));
    }
    let tokens = input.tokens(|texts| embedder.tokenize(texts))?;
    let data = embedder.embed_tokens(&tokens)?.into_iter().enumerate().map(|(index, vector)| {
        let embedding: Value = match encoding_format {
            Some(Encoding::Base64) => {
                BASE64_STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()))).into()
            }
            _ => vector.into(),
        };
        json!({ "object": "embedding", "index": index, "embedding": embedding })
    });
    let count: usize = tokens.iter().map(Vec::len).sum();
    let usage = json!({ "prompt_tokens": count, "total_tokens": count });
    Ok(json!({ "object": "list", "data": Value::from_iter(data), "model": server.name, "usage": usage }))
}
