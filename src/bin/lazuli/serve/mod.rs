//! `lazuli serve`: OpenAI's HTTP interface, for one model.

mod chat;
mod completions;
mod embeddings;
mod error;
mod guard;
mod reply;
mod text;
mod transcriptions;
mod worker;

use crate::model::{Running, wrong_usage};
use crate::progress::tell;
use anyhow::Context;
use axum::extract::{FromRequest, Path, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use error::{ApiError, ApiResult};
use lazuli::lm::{Embedder, ModelKind};
use lazuli::speech::Whisper;
use lazuli::{Device, Error};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::io::{Write, stdout};
use std::net::{TcpListener, ToSocketAddrs};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const NO_SUCH_PATH: &str = "there is no such path. The server has /v1/chat/completions, /v1/completions, \
    /v1/embeddings, /v1/audio/transcriptions, /v1/models and /health";

const MAX_JSON_BYTES: usize = 8 << 20;
/// How long a client may take to send its body.
const BODY_TIME: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    running: Running,
    /// The address to listen on. Any but a loopback one needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// With 0, any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that clients must send as `Authorization: Bearer KEY`
    #[arg(long, env = "LAZULI_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// How many texts are continued at a time
    #[arg(long, default_value = "64")]
    max_sequences: NonZeroU16,
    /// How many more requests may wait. Any further one is refused
    #[arg(long, default_value_t = 256)]
    max_queue: u16,
    /// The most memory for the state of all conversations, such as 4GiB [default: what the GPU has]
    #[arg(long)]
    cache_size: Option<ByteSize>,
}

enum Served {
    Language(Box<worker::Language>),
    Embedding(Box<Embedder>),
    Speech(Box<Whisper>),
}

struct Server {
    /// The model's name, which has no path in it.
    name: String,
    started: u64,
    device: Device,
    served: Served,
    /// One permit for each request that may run or wait.
    places: Arc<Semaphore>,
    capacity: usize,
    /// Embeddings and transcriptions take turns, so that their temporaries do not add up.
    turn: Arc<tokio::sync::Mutex<()>>,
}

type Shared = State<Arc<Server>>;

impl Server {
    /// Takes `count` places in the queue, until they are dropped.
    fn take_places(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the server's queue is full: try again later");
        self.places.clone().try_acquire_many_owned(count as u32).map_err(full)
    }

    /// Runs `work` when it has its turn. If the client leaves before that, it never runs.
    async fn in_turn<T: Send + 'static>(
        self: Arc<Self>,
        place: OwnedSemaphorePermit,
        work: impl FnOnce(&Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let held = (place, self.turn.clone().lock_owned().await);
        blocking(move || (work(&self), held).0).await
    }

    fn cannot(&self, what: &str) -> ApiError {
        ApiError::invalid(format!("the model {} cannot {what}", self.name)).about("model")
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Runs work that blocks, on a thread of its own.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> ApiResult<T> + Send + 'static) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

/// Refuses a body past `limit` before it is read, if its length is declared.
fn check_length(request: &Request, limit: usize) -> ApiResult<()> {
    let declared = request.headers().get("content-length").and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if declared.is_some_and(|length| length > limit as u64) { Err(ApiError::too_large(limit)) } else { Ok(()) }
}

async fn in_time<T>(reading: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
    tokio::time::timeout(BODY_TIME, reading).await.map_err(late)?
}

/// A request's JSON, and its place in the queue. The place comes first, so the bodies in memory are bounded too.
struct Queued<T>(T, OwnedSemaphorePermit);

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for Queued<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> ApiResult<Self> {
        check_length(&request, MAX_JSON_BYTES)?;
        let (place, body) = (server.take_places(1)?, axum::body::to_bytes(request.into_body(), MAX_JSON_BYTES));
        let bytes = in_time(async { body.await.map_err(|_| ApiError::too_large(MAX_JSON_BYTES)) }).await?;
        let json = Json::from_bytes(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        Ok(Self(json.map_err(|rejection| ApiError::invalid(rejection.body_text()))?.0, place))
    }
}

fn description(server: &Server) -> Value {
    json!({ "id": server.name, "object": "model", "created": server.started, "owned_by": "lazuli" })
}

async fn model(State(server): Shared, Path(name): Path<String>) -> ApiResult<Json<Value>> {
    let unknown = || ApiError::new(StatusCode::NOT_FOUND, format!("the one model here is {}", server.name));
    (name == server.name).then(|| Json(description(&server))).ok_or_else(unknown)
}

async fn health(State(server): Shared) -> Json<Value> {
    let (memory, requests) = (server.device.memory(), server.capacity - server.places.available_permits());
    Json(json!({
        "status": "ok", "requests": requests, "gpu_bytes": memory.live_bytes, "pooled_bytes": memory.pooled_bytes,
    }))
}

fn routes(server: Server, guard: guard::Guard) -> Router {
    let refused = |status, text: &'static str| move || async move { ApiError::new(status, text) };
    Router::new()
        .route("/v1/chat/completions", post(chat::answer))
        .route("/v1/completions", post(completions::answer))
        .route("/v1/embeddings", post(embeddings::answer))
        .route("/v1/audio/transcriptions", post(transcriptions::answer).layer(transcriptions::limit()))
        .route(
            "/v1/models",
            get(async |State(server): Shared| Json(json!({ "object": "list", "data": [description(&server)] }))),
        )
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .fallback(refused(StatusCode::NOT_FOUND, NO_SUCH_PATH))
        .method_not_allowed_fallback(refused(StatusCode::METHOD_NOT_ALLOWED, "this path does not take that method"))
        .layer(axum::middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .with_state(Arc::new(server))
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let Arguments { running, host, port, api_key, max_sequences, max_queue, cache_size } = arguments;
    let addresses =
        Vec::from_iter((host.trim_matches(['[', ']']), *port).to_socket_addrs().with_context(|| host.clone())?);
    let is_local = addresses.iter().all(|address| address.ip().is_loopback());
    if !is_local && api_key.is_none() {
        wrong_usage(Error::Invalid(format!("other machines can reach {host}, so it needs --api-key")));
    }
    let listener =
        TcpListener::bind(&addresses[..]).with_context(|| format!("cannot listen on {host}, port {port}"))?;

    let device = Device::new()?;
    let path = running.path_with_tokenizer(&device)?;
    let (served, work) = match ModelKind::of(&path)? {
        ModelKind::Language => {
            let (model, tokenizer) = running.load_with_tokenizer(&device, &path, cache_size.map(|size| size.0))?;
            let (language, work) = worker::start(model, tokenizer, max_sequences.get().into());
            (Served::Language(Box::new(language)), Some(work))
        }
        ModelKind::Embedding => {
            (Served::Embedding(running.load_with(|it| Embedder::load(&device, &path, it))?.into()), None)
        }
        ModelKind::Speech => (Served::Speech(running.load_with(|it| Whisper::load(&device, &path, it))?.into()), None),
    };
    // Recordings are large, and take turns anyway.
    let most = if let Served::Speech(_) = served { transcriptions::MAX_WAITING } else { usize::MAX };
    let capacity = (usize::from(max_sequences.get()) + usize::from(*max_queue)).min(most);
    let (name, places) = (running.source.name(), Arc::new(Semaphore::new(capacity)));
    let url = format!("http://{}/v1", listener.local_addr()?);
    tell(format!("serving {name} at {url}\n"));
    if json {
        writeln!(stdout(), "{}", json!({ "url": url, "model": name }))?;
    }

    let server = Server { name, started: now(), device, served, places, capacity, turn: Default::default() };
    let routes = routes(server, guard::Guard { is_local, key: api_key.clone() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let http = std::thread::spawn(move || {
        runtime.block_on(async {
            use axum::serve::ListenerExt;
            // A token must not wait to fill a packet.
            let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
            axum::serve(listener, routes).await
        })
    });
    // The model runs on this thread, so that the program cannot outlive it.
    work.into_iter().for_each(worker::Worker::run);
    Ok(http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}
