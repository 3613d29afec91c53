//! A loaded model.

use super::state::{Addresses, Layout, Pool};
use super::{Cache, Config, Context, Network, Session, Weights, load};
use crate::nn::{Module, loss};
use crate::{Array, Compiled, DType, Device, Error, Result, compile};
use std::sync::{Arc, Mutex, OnceLock};

/// A prompt is read this many tokens at a time, which bounds the temporaries.
pub(super) const PIECE_TOKENS: usize = 512;
/// Longer pieces fill a GPU better and give each expert more rows, so they are used where they hold nothing up.
pub(super) const LONG_PIECE_TOKENS: usize = 2048;

/// From tokens, their addresses and the arrays of state, to the last hidden states and those arrays.
type Step = Compiled<(Array, Addresses, Vec<Array>), (Array, Vec<Array>)>;

/// A language model on a device. It is a cheap handle: a clone has the same weights.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    config: Config,
    network: Box<dyn Network>,
    dtype: DType,
    vocabulary: usize,
    context: usize,
    end_tokens: Vec<u32>,
    step: Step,
    layout: Arc<Layout>,
    cache_bytes: Option<u64>,
    /// Where the sessions have their state.
    pool: Arc<Mutex<Pool>>,
    fingerprint: OnceLock<u32>,
}

impl Model {
    pub(super) fn new(
        config: Config,
        network: Box<dyn Network>,
        dtype: DType,
        cache_bytes: Option<u64>,
    ) -> Result<Self> {
        // One lazy pass shows what state the layers ask for.
        let token = config.device().zeros([1, 1], DType::U32);
        let mut context = Context::new(&token, dtype);
        let vocabulary = network.logits(&network.hidden(&token, &mut context)).dim(-1);
        let (layout, traced) = (Arc::new(context.into_layout()), network.clone());
        let step = compile(move |(tokens, addresses, state): (Array, Addresses, Vec<Array>)| {
            let mut context = Context::cached(&tokens, dtype, state, addresses);
            // A token that could not be chosen is past the vocabulary. It must not fail the state of other sequences.
            (traced.hidden(&tokens.minimum(vocabulary - 1), &mut context), context.into_state())
        });
        Ok(Self(Arc::new(Shared {
            context: config.size("max_position_embeddings").map_err(load::about(&config.file))?,
            end_tokens: config.end_tokens()?,
            pool: Arc::new(Mutex::new(Pool::new(config.device(), &layout, cache_bytes))),
            fingerprint: OnceLock::new(),
            config,
            network,
            dtype,
            vocabulary,
            step,
            layout,
            cache_bytes,
        })))
    }

    /// The device that has its weights.
    pub fn device(&self) -> &Device {
        self.0.config.device()
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The dtype of its activations and of its cache.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The tokens that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }

    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.0.context
    }

    /// How many tokens it knows.
    pub fn vocabulary_size(&self) -> usize {
        self.0.vocabulary
    }

    /// Its computation, as a [`Module`] that shares its parameters. [`Model::with_network`] takes it back, changed.
    pub fn network(&self) -> Box<dyn Network> {
        self.0.network.clone()
    }

    /// Its parameters, by name.
    pub fn parameters(&self) -> Weights {
        self.0.network.parameters()
    }

    /// A model with the same settings and another `network`, such as this one's after training.
    pub fn with_network(&self, network: Box<dyn Network>) -> Result<Self> {
        network.eval()?;
        Self::new(self.0.config.clone(), network, self.0.dtype, self.0.cache_bytes)
    }

    /// A new sequence. All such sessions keep their state in one pool, so they share prefixes and can be batched.
    pub fn session(&self) -> Session {
        Session::new(self, self.0.pool.clone())
    }

    /// A new sequence with a pool of its own, whose memory goes when it and its forks do.
    pub fn cache(&self) -> Cache {
        Session::new(self, Arc::new(Mutex::new(Pool::new(self.device(), &self.0.layout, None))))
    }

    /// [`Session::logits`].
    pub fn logits(&self, cache: &mut Cache, tokens: &[u32]) -> Result<Array> {
        self.own(cache)?.logits(tokens)
    }

    /// [`Session::prefill`].
    pub fn prefill(&self, cache: &mut Cache, tokens: &[u32]) -> Result<Array> {
        self.own(cache)?.prefill(tokens)
    }

    /// The input of each layer and then the last hidden state, each `[tokens, width]`, as transformers gives them.
    ///
    /// They are lazy, and those that are dropped are not stored.
    pub fn hidden_states(&self, tokens: &[u32]) -> Result<Vec<Array>> {
        self.check(0, tokens)?;
        let tokens = self.device().array(tokens, [1, tokens.len()]);
        let mut context = Context::new(&tokens, self.dtype());
        let last = self.0.network.hidden(&tokens, &mut context);
        Ok(context.hidden_states().iter().chain([&last]).map(|hidden| hidden.squeeze(0)).collect())
    }

    /// `-ln p` of each of `tokens` after the first, given those before it. It is an error if the model gives NaN.
    pub fn negative_log_likelihoods(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (mut session, mut all) = (self.cache(), Vec::new());
        session.extend(tokens, tokens.len())?;
        for (start, next) in (0..).step_by(PIECE_TOKENS).zip(tokens[1..].chunks(PIECE_TOKENS)) {
            all.extend(session.read(start..start + next.len(), |hidden| {
                loss::cross_entropy(&self.head(&hidden), &self.device().array(next, [next.len()])).to_vec::<f32>()
            })?);
        }
        if all.iter().any(|x| x.is_nan()) { Err(not_finite()) } else { Ok(all) }
    }

    /// `session`, if it is one of this model's.
    pub(super) fn own<'a>(&self, session: &'a mut Session) -> Result<&'a mut Session> {
        let is_own = Arc::ptr_eq(&self.0, &session.model().0);
        if is_own { Ok(session) } else { Err(Error::Invalid("the cache belongs to another model".into())) }
    }

    /// Checks that `tokens` can follow `before` others.
    pub(super) fn check(&self, before: usize, tokens: &[u32]) -> Result<()> {
        let Shared { vocabulary, context, .. } = *self.0;
        let cause = if tokens.is_empty() {
            "the text has no tokens".to_owned()
        } else if before + tokens.len() > context {
            format!("the text makes {} tokens, and the model's context holds {context}", before + tokens.len())
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            format!("token {token} is not among the model's {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }

    /// The last hidden states of `tokens`, `[batch, tokens]`. It updates `state`, lazily.
    pub(super) fn step(&self, tokens: Array, addresses: Addresses, state: &mut Vec<Array>) -> Array {
        let hidden;
        (hidden, *state) = self.0.step.call((tokens, addresses, std::mem::take(state)));
        hidden
    }

    pub(super) fn head(&self, hidden: &Array) -> Array {
        self.0.network.logits(hidden)
    }

    pub(super) fn fingerprint(&self) -> &OnceLock<u32> {
        &self.0.fingerprint
    }
}

pub(super) fn not_finite() -> Error {
    Error::Invalid("the model's logits are not finite: its weights are damaged, or it needs f32 activations".into())
}
