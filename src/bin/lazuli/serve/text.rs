//! What the two ways of asking for text share: their settings, and sending the texts whole or as they come.

use super::error::{ApiError, ApiResult};
use super::reply::{Delta, Reply};
use super::worker::{Client, Language, Update};
use super::{Served, Server, blocking, now};
use crate::generate::fresh_seed;
use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use lazuli::lm::{Request, Sampling, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{Sender, UnboundedReceiver, channel, unbounded_channel};
use tokio_stream::wrappers::ReceiverStream;

/// The most texts that one request may ask for.
const MAX_CHOICES: usize = 128;

#[derive(Deserialize)]
#[serde(untagged, expecting = "one string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, a list of token ids, or a list of either")]
pub enum Inputs {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    ManyTokens(Vec<Vec<u32>>),
}

impl Inputs {
    pub fn count(&self) -> usize {
        match self {
            Self::Text(_) | Self::Tokens(_) => 1,
            Self::Texts(texts) => texts.len(),
            Self::ManyTokens(all) => all.len(),
        }
    }

    /// The tokens of each input, given how to `encode` texts.
    pub fn tokens(
        self,
        encode: impl FnOnce(&[String]) -> lazuli::Result<Vec<Vec<u32>>>,
    ) -> lazuli::Result<Vec<Vec<u32>>> {
        match self {
            Self::Text(text) => encode(&[text]),
            Self::Texts(texts) => encode(&texts),
            Self::Tokens(tokens) => Ok(vec![tokens]),
            Self::ManyTokens(all) => Ok(all),
        }
    }
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
pub struct Settings {
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<String, f32>>,
    seed: Option<i64>,
    stop: Option<Stops>,
    pub n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    response_format: Option<Value>,
    // These four are not OpenAI's, but other servers take them too.
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    ignore_eos: Option<bool>,
}

impl Settings {
    /// The schema that `response_format` asks for.
    pub fn schema(&self) -> ApiResult<Option<Value>> {
        let Some(format) = &self.response_format else { return Ok(None) };
        match (format["type"].as_str(), format["json_schema"].get("schema")) {
            (Some("text"), _) => Ok(None),
            (Some("json_object"), _) => Ok(Some(json!({ "type": "object" }))),
            (Some("json_schema"), Some(schema)) => Ok(Some(schema.clone())),
            _ => Err(ApiError::unsupported("response_format")),
        }
    }

    /// A request without its prompt.
    pub fn request(&self, language: &Language, usual_max_tokens: usize, schema: Option<&Value>) -> ApiResult<Request> {
        let bias = |(token, &bias): (&String, &f32)| match token.parse() {
            Ok(token) if (-100.0..=100.0).contains(&bias) => Ok((token, bias)),
            _ => Err(ApiError::invalid("logit_bias maps token ids to numbers from -100 to 100").about("logit_bias")),
        };
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(1.0),
            top_k: self.top_k.unwrap_or(0).max(0) as usize,
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            logit_bias: self.logit_bias.iter().flatten().map(bias).collect::<ApiResult<_>>()?,
            seed: self.seed.map_or_else(fresh_seed, i64::cast_unsigned),
            ..Sampling::default()
        };
        let stop = match &self.stop {
            Some(Stops::One(stop)) => vec![stop.clone()],
            Some(Stops::Many(stops)) => stops.clone(),
            None => Vec::new(),
        };
        Ok(Request {
            sampling,
            max_tokens: self.max_completion_tokens.or(self.max_tokens).unwrap_or(usual_max_tokens),
            ignore_end: self.ignore_eos == Some(true),
            tokenizer: Some(language.tokenizer.clone()),
            stop: stop.into_iter().filter(|stop| !stop.is_empty()).collect(),
            grammar: schema.map(|schema| ApiResult::Ok(language.grammars()?.json_schema(schema)?)).transpose()?,
            ..Request::new(&[])
        })
    }
}

/// How one of the two interfaces writes its answers.
pub struct Format {
    pub id_prefix: &'static str,
    /// What an answer is called whole, and what a piece of it is.
    pub objects: [&'static str; 2],
    /// One text, or if it is streamed one piece of it. The index and the reason to finish are added.
    pub choice: fn(&Delta, &Tokenizer, bool) -> Value,
}

/// Makes what reads one text, given its prompt.
type NewReply = dyn Fn(&[u32]) -> ApiResult<Reply>;

/// What a request has come to: its prompts, and how to continue each.
pub struct Plan {
    pub settings: Settings,
    pub prompts: Vec<Vec<u32>>,
    pub request: Request,
    pub reply: Box<NewReply>,
}

/// The texts of one request, as they come from the worker.
struct Texts {
    format: &'static Format,
    tokenizer: Arc<Tokenizer>,
    is_streamed: bool,
    streams_usage: bool,
    /// The fields that every piece has.
    head: Value,
    replies: Vec<Reply>,
    /// How many texts each prompt has.
    count: usize,
    prompt_tokens: usize,
    updates: UnboundedReceiver<(usize, Update)>,
}

/// Answers a request, which `plan` reads on another thread.
pub async fn answer(
    server: Arc<Server>,
    place: OwnedSemaphorePermit,
    format: &'static Format,
    plan: impl FnOnce(&Language) -> ApiResult<Plan> + Send + 'static,
) -> ApiResult<Response> {
    let texts = blocking(move || {
        let Served::Language(language) = &server.served else { return Err(server.cannot("write text")) };
        Texts::submit(&server, language, place, format, plan(language)?)
    });
    let texts = texts.await?;
    if !texts.is_streamed {
        return Ok(Json(texts.whole().await?).into_response());
    }
    let (sender, events) = channel(64);
    tokio::spawn(texts.stream(sender));
    Ok(Sse::new(ReceiverStream::new(events)).keep_alive(KeepAlive::default()).into_response())
}

impl Texts {
    fn submit(
        server: &Server,
        language: &Language,
        mut places: OwnedSemaphorePermit,
        format: &'static Format,
        plan: Plan,
    ) -> ApiResult<Self> {
        let (Plan { settings, prompts, request, reply }, most) = (plan, MAX_CHOICES.min(server.capacity));
        let (count, context) = (settings.n.unwrap_or(1), language.model.context_length());
        if !(1..=most).contains(&prompts.len().saturating_mul(count)) {
            return Err(ApiError::invalid(format!("the number of prompts times n must be from 1 to {most}")).about("n"));
        }
        let (mut requests, empty) = (Vec::new(), language.model.session());
        for (prompt, number) in prompts.iter().flat_map(|prompt| (0..count as u64).map(move |number| (prompt, number)))
        {
            let mut own = Request { prompt: prompt.clone(), ..request.clone() };
            own.sampling.seed = own.sampling.seed.wrapping_add(number << 32);
            own.check(&empty).map_err(|error| match ApiError::from(error) {
                error if prompt.len() > context => error.code("context_length_exceeded"),
                error => error,
            })?;
            requests.push(own);
        }
        let replies = requests.iter().map(|request| reply(&request.prompt)).collect::<ApiResult<_>>()?;
        places.merge(server.take_places(requests.len() - 1)?);
        let (sender, updates) = unbounded_channel();
        for (choice, request) in requests.into_iter().enumerate() {
            let place = places.split(1).expect("each has one");
            language.submit(request, Client { choice, updates: sender.clone(), _place: place })?;
        }
        let is_streamed = settings.stream == Some(true);
        let (id, object) =
            (format!("{}-{:014x}", format.id_prefix, fresh_seed()), format.objects[usize::from(is_streamed)]);
        Ok(Self {
            head: json!({ "id": id, "object": object, "created": now(), "model": server.name }),
            streams_usage: settings.stream_options.is_some_and(|options| options.include_usage == Some(true)),
            tokenizer: language.tokenizer.clone(),
            prompt_tokens: prompts.iter().map(Vec::len).sum(),
            format,
            is_streamed,
            replies,
            count,
            updates,
        })
    }

    /// The next piece of any text, and which text that is, until all have ended.
    async fn next(&mut self) -> ApiResult<Option<(usize, Delta)>> {
        match self.updates.recv().await {
            Some((choice, update)) => Ok(Some((choice, self.replies[choice].read(update)?))),
            None => Ok(None),
        }
    }

    fn choice(&self, index: usize, delta: &Delta) -> Value {
        let mut choice = (self.format.choice)(delta, &self.tokenizer, self.is_streamed);
        (choice["index"], choice["finish_reason"]) = (index.into(), delta.finish.into());
        choice
    }

    /// An answer with these `choices`, and if it is the `last`, with what has been used.
    fn body(&self, choices: Vec<Value>, is_last: bool) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        if is_last {
            let written: usize = self.replies.iter().map(|reply| reply.tokens).sum();
            let cached: usize = self.replies.iter().step_by(self.count).map(|reply| reply.cached_tokens).sum();
            body["usage"] = json!({
                "prompt_tokens": self.prompt_tokens, "completion_tokens": written,
                "total_tokens": self.prompt_tokens + written, "prompt_tokens_details": { "cached_tokens": cached },
            });
        }
        body
    }

    async fn whole(mut self) -> ApiResult<Value> {
        let mut texts = vec![Delta::default(); self.replies.len()];
        while let Some((choice, delta)) = self.next().await? {
            texts[choice].append(delta);
        }
        Ok(self.body(texts.iter().enumerate().map(|(index, text)| self.choice(index, text)).collect(), true))
    }

    /// Sends the pieces to `events`. It ends, and so cancels the texts, as soon as the client has left.
    async fn stream(mut self, events: Sender<Result<Event, Infallible>>) {
        let send = async |data: String| drop(events.send(Ok(Event::default().data(data))).await);
        loop {
            let next = tokio::select! {
                biased;
                () = events.closed() => return,
                next = self.next() => next,
            };
            match next {
                Ok(Some((_, delta))) if delta.is_empty() => {}
                Ok(Some((choice, delta))) => {
                    send(self.body(vec![self.choice(choice, &delta)], false).to_string()).await
                }
                Ok(None) => break,
                Err(error) => return send(error.json().to_string()).await,
            }
        }
        if self.streams_usage {
            send(self.body(Vec::new(), true).to_string()).await;
        }
        send("[DONE]".into()).await;
    }
}
