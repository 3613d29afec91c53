//! The thread that runs the batch, and the way to it.

use super::error::{ApiError, ApiResult};
use lazuli::lm::{Batch, Event, Finish, Grammars, Model, Request, RequestId, Session, Token, Tokenizer};
use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

/// How many finished sessions stay, so that the next turn of a conversation finds its prefix. Together they have at
/// most as many tokens as the model's context.
const KEPT_SESSIONS: usize = 64;

pub struct Language {
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
    grammars: OnceLock<lazuli::Result<Grammars>>,
    jobs: Sender<(Request, Client)>,
}

/// Where one text goes. If nobody listens there any more, it is cancelled.
pub struct Client {
    /// Which of its request's texts this is.
    pub choice: usize,
    /// It is dropped before `updates`, whose end is that of the reply. So the client's next request finds it free.
    pub _place: OwnedSemaphorePermit,
    pub updates: UnboundedSender<(usize, Update)>,
}

pub enum Update {
    Token(Token),
    Finished { reason: Finish, text: String, cached_tokens: usize },
    Failed(ApiError),
}

pub struct Worker {
    model: Model,
    jobs: Receiver<(Request, Client)>,
    batch: Batch,
    clients: BTreeMap<RequestId, Client>,
    /// From the oldest.
    kept: VecDeque<Session>,
}

pub fn start(model: Model, tokenizer: Tokenizer, max_sequences: usize) -> (Language, Worker) {
    let ((sender, jobs), batch) = (channel(), Batch::new().max_sequences(max_sequences));
    let worker = Worker { model: model.clone(), jobs, batch, clients: BTreeMap::new(), kept: VecDeque::new() };
    (Language { model, tokenizer: Arc::new(tokenizer), grammars: OnceLock::new(), jobs: sender }, worker)
}

impl Language {
    pub fn grammars(&self) -> ApiResult<&Grammars> {
        Ok(self.grammars.get_or_init(|| Grammars::new(&self.model, &self.tokenizer)).as_ref().map_err(Clone::clone)?)
    }

    pub fn submit(&self, request: Request, client: Client) -> ApiResult<()> {
        self.jobs.send((request, client)).map_err(|_| ApiError::internal("the model has stopped"))
    }
}

impl Client {
    fn send(&self, update: Update) {
        // A client that has left is noticed before the next step.
        let _ = self.updates.send((self.choice, update));
    }
}

impl Worker {
    /// Runs until nothing can send it a job.
    pub fn run(mut self) {
        while let Ok(job) = self.jobs.recv() {
            self.add(job);
            while !self.batch.is_empty() {
                self.step();
            }
        }
    }

    fn add(&mut self, (request, client): (Request, Client)) {
        match self.batch.add(self.model.session(), request) {
            Ok(id) => drop(self.clients.insert(id, client)),
            Err(error) => client.send(Update::Failed(error.into())),
        }
    }

    fn step(&mut self) {
        while let Ok(job) = self.jobs.try_recv() {
            self.add(job);
        }
        let left = self.clients.extract_if(.., |_, client| client.updates.is_closed());
        // Their pages are free at once. It is steps that shrink the pool, and an empty batch takes none.
        if left.filter_map(|(id, _)| self.batch.remove(id)).count() > 0 && self.batch.is_empty() {
            self.model.session().shrink();
        }
        for (id, event) in self.batch.step() {
            match event {
                Event::Token(token) => self.clients[&id].send(Update::Token(token)),
                Event::Finished(finished) => {
                    let (text, cached_tokens) = (finished.text, finished.cached_tokens);
                    self.keep(finished.session);
                    self.clients.remove(&id).expect("each request has one").send(match finished.reason {
                        Ok(reason) => Update::Finished { reason, text, cached_tokens },
                        Err(error) => Update::Failed(ApiError::internal(error)),
                    });
                }
                _ => {}
            }
        }
    }

    fn keep(&mut self, session: Session) {
        self.kept.retain(|older| !session.tokens().starts_with(older.tokens()));
        self.kept.push_back(session);
        while self.kept.len() > KEPT_SESSIONS
            || self.kept.iter().map(Session::len).sum::<usize>() > self.model.context_length()
        {
            self.kept.pop_front();
        }
    }
}
