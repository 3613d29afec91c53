//! A loaded model.

use super::cache::FIRST_CAPACITY;
use super::config::Config;
use super::network::Network;
use super::{Cache, names};
use crate::checkpoint::{self, Checkpoint};
use crate::nn::{KvCache, Module, loss};
use crate::quant::Format;
use crate::{Array, Compiled, DType, Device, Error, Result, Rope, Weight, compile};
use std::collections::BTreeMap;
use std::path::Path;

/// A prompt is read this many tokens at a time, which bounds the temporaries.
const PREFILL_CHUNK: usize = 512;
/// Weights are loaded in evaluations of about this many bytes, between which progress is reported.
const LOAD_BYTES: u64 = 1 << 28;

/// Choices for [`Model::load`]. Fill in the rest with `..LoadOptions::default()`.
pub struct LoadOptions<'a> {
    /// Quantizes each matrix whose width allows it. Routers get 8 bits.
    pub format: Option<Format>,
    /// The dtype of activations and of the cache. By default it is that of dense half weights, and otherwise bf16.
    pub dtype: Option<DType>,
    /// Told the bytes that are on the GPU, and the bytes in all.
    pub progress: &'a dyn Fn(u64, u64),
}

impl Default for LoadOptions<'_> {
    fn default() -> Self {
        Self { format: None, dtype: None, progress: &|_, _| {} }
    }
}

/// Tokens, the position of the first and the caches, to all the logits, the last logits and the caches.
type Step = Compiled<(Array, Array, Vec<KvCache>), (Array, Array, Vec<KvCache>)>;

/// A language model on a device.
pub struct Model {
    pub(super) device: Device,
    pub(super) config: Config,
    empty: Vec<KvCache>,
    step: Step,
}

fn bytes(weight: &Weight) -> u64 {
    weight.arrays().iter().map(|array| array.bytes()).sum()
}

/// Puts `weights` on the GPU, unless they cannot fit.
pub(super) fn upload(device: &Device, weights: &BTreeMap<String, Weight>, progress: &dyn Fn(u64, u64)) -> Result<()> {
    let total = weights.values().map(bytes).sum();
    device
        .reserve(weights.values().flat_map(Weight::arrays))
        .map_err(|error| Error::Limit(format!("the model's {total} bytes do not fit: {error}")))?;
    let (mut done, mut reported, mut batch) = (0, 0, Vec::new());
    for weight in weights.values() {
        batch.extend(weight.arrays());
        done += bytes(weight);
        if done - reported >= LOAD_BYTES || done == total {
            device.eval_async(batch.drain(..))?;
            progress(done, total);
            reported = done;
        }
    }
    // Weights that were quantized on the way leave their originals in the pool.
    device.trim()
}

impl Model {
    /// Loads a Hugging Face folder, an MLX folder or a GGUF file, and puts its weights on the GPU.
    ///
    /// It takes Llama, Qwen2, Qwen3, Qwen3-MoE and Granite-MoE. Any other architecture, or a setting that it would have
    /// to ignore, is an error that names it. So is a model that is too large, before any weight is read.
    pub fn load(device: &Device, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let path = path.as_ref();
        options.format.map_or(Ok(()), |format| format.check(0))?;
        if !path.exists() {
            let advice = "there is no such file or folder. A model on Hugging Face needs `hf download` first";
            return Err(Error::file(path, advice));
        }
        let mut files = checkpoint::open(path)?;
        let mut config = Config::read(path, &files)?;
        config.tied = config.tied && names::tie(&mut files)?;
        let weights = Checkpoint::new(device, names::arrange(files)?, path).weights()?;
        let mut weights: BTreeMap<String, Weight> =
            weights.into_iter().map(|(name, weight)| (names::in_network(&name), weight)).collect();
        if let Some((name, weight)) =
            weights.iter().find(|(_, weight)| weight.format().is_none() && !weight.arrays()[0].dtype().is_float())
        {
            return Err(Error::file(path, format!("`{name}` is {:?}, not floats", weight.arrays()[0])));
        }

        let mut frequencies = device.array(&config.frequencies, [config.frequencies.len()]);
        // GGUF has Llama 3's rope scaling as a tensor of divisors.
        if let Some(divisors) = weights
            .extract_if(.., |name, weight| name == "rope_freqs.weight" && weight.shape() == frequencies.shape())
            .next()
        {
            frequencies /= divisors.1.to_dense();
        }
        let rope = Rope::with_frequencies(frequencies);
        let mut network = Network::new(device, &config, if config.rope_pairs { rope.pairs() } else { rope });
        network.update(weights).map_err(|error| Error::file(path, error))?;
        network.quantize(|name, shape| names::format_for(name, shape, options.format?))?;
        let parameters = network.parameters();
        upload(device, &parameters, options.progress)?;

        let dense = parameters
            .values()
            .filter(|weight| weight.shape().len() > 1)
            .find_map(|weight| weight.format().is_none().then(|| weight.arrays()[0].dtype()));
        let dtype = options.dtype.or(dense.filter(|&dtype| dtype != DType::F32)).unwrap_or(DType::BF16);
        if !dtype.is_float() {
            return Err(Error::Invalid(format!("activations must be floats, not {dtype}")));
        }
        let empty = network.caches(FIRST_CAPACITY, dtype);
        let step = compile(move |(tokens, position, mut caches): (Array, Array, Vec<KvCache>)| {
            let hidden = network.hidden(&tokens, &position, &mut caches);
            (network.logits(&hidden), network.logits(&hidden.at(0, -1)), caches)
        });
        Ok(Self { device: device.clone(), config, empty, step })
    }

    /// The tokens that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.config.end_tokens
    }

    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.config.context
    }

    /// How many tokens it knows.
    pub fn vocabulary_size(&self) -> usize {
        self.config.vocabulary
    }

    /// A cache for a new sequence.
    pub fn cache(&self) -> Cache {
        Cache::new(&self.empty)
    }

    /// Adds `tokens` to the sequence, and gives the f32 logits after each as `[tokens, vocabulary]`. It is lazy.
    pub fn logits(&self, cache: &mut Cache, tokens: &[u32]) -> Result<Array> {
        self.check(cache, tokens)?;
        Ok(self.feed(cache, tokens, 0).0)
    }

    /// Adds `tokens` to the sequence, in chunks, and gives the logits after the last as `[vocabulary]`.
    ///
    /// The work for all but the last chunk is submitted. If that fails, the cache is as it was. If reading the logits
    /// fails, [`Cache::truncate`] takes the tokens back.
    pub fn prefill(&self, cache: &mut Cache, tokens: &[u32]) -> Result<Array> {
        self.check(cache, tokens)?;
        let (mark, room) = (cache.mark(), cache.len() + tokens.len());
        let (early, last) = tokens.split_at((tokens.len() - 1) / PREFILL_CHUNK * PREFILL_CHUNK);
        for chunk in early.chunks(PREFILL_CHUNK) {
            self.feed(cache, chunk, room);
            let submitted = self.device.eval_async(cache.layers.iter().flat_map(|layer| [&layer.keys, &layer.values]));
            submitted.inspect_err(|_| cache.roll_back(mark))?;
        }
        Ok(self.feed(cache, last, room).1)
    }

    /// `-ln p` of each of `tokens` after the first, given those before it. It is an error if the model gives NaN.
    pub fn negative_log_likelihoods(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (mut cache, mut all) = (self.cache(), Vec::new());
        self.check(&cache, tokens)?;
        for (given, next) in tokens[..tokens.len() - 1].chunks(PREFILL_CHUNK).zip(tokens[1..].chunks(PREFILL_CHUNK)) {
            let (logits, next) = (self.logits(&mut cache, given)?, self.device.array(next, [next.len()]));
            all.extend(loss::cross_entropy(&logits, &next).to_vec::<f32>()?);
        }
        if all.iter().any(|x| x.is_nan()) { Err(not_finite()) } else { Ok(all) }
    }

    fn check(&self, cache: &Cache, tokens: &[u32]) -> Result<()> {
        let Config { vocabulary, context, .. } = self.config;
        let cause = if tokens.is_empty() {
            "the text has no tokens".to_owned()
        } else if cache.len() + tokens.len() > context {
            format!("the text makes {} tokens, and the model's context holds {context}", cache.len() + tokens.len())
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            format!("token {token} is not among the model's {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }

    /// Adds `tokens` to a cache that is given `room` for at least so many in all.
    fn feed(&self, cache: &mut Cache, tokens: &[u32], room: usize) -> (Array, Array) {
        let logits = self.step(cache, self.device.array(tokens, [tokens.len()]), room);
        cache.tokens.extend(tokens);
        logits
    }

    /// The logits after each of `tokens`, and those after the last. Whichever is dropped is not computed.
    ///
    /// The caller adds the tokens to those of the cache, once it knows them.
    pub(super) fn step(&self, cache: &mut Cache, tokens: Array, room: usize) -> (Array, Array) {
        let position = self.device.scalar(cache.len() as u32);
        cache.begin_step(room.max(cache.len() + tokens.size()));
        let (all, last);
        (all, last, cache.layers) = self.step.call((tokens, position, std::mem::take(&mut cache.layers)));
        (all, last)
    }
}

pub(super) fn not_finite() -> Error {
    Error::Invalid("the model's logits are not finite: its weights are damaged, or it needs f32 activations".into())
}
