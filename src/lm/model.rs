//! A loaded model.

use super::Cache;
use super::config::Config;
use super::llama::Llama;
use crate::quant::Format;
use crate::{Array, Compiled, DType, Device, Error, Result, checkpoint, compile};
use std::path::Path;

/// Choices for [`Model::load`].
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// Quantizes each matrix whose width allows it.
    pub format: Option<Format>,
    /// The dtype of activations and of the cache. By default it is the checkpoint's.
    pub dtype: Option<DType>,
}

/// Tokens, the position of the first and the cache, to all the logits, the last logits and the cache.
type Step = Compiled<(Array, Array, Vec<[Array; 2]>), (Array, Array, Vec<[Array; 2]>)>;

/// A language model on a device.
pub struct Model {
    pub(super) device: Device,
    pub(super) config: Config,
    dtype: DType,
    step: Step,
}

impl Model {
    /// Loads a Llama model from a Hugging Face or MLX folder, and puts its weights on the GPU.
    pub fn load(device: &Device, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        options.format.map_or(Ok(()), |format| format.check(0))?;
        let file = checkpoint::load(device, &path)?;
        let config = Config::read(super::folder(path.as_ref()))?;
        let network = Llama::load(device, &file, &config, options.format, options.dtype)?;
        device.eval(network.arrays())?;
        let dtype = network.dtype;
        let step = compile(move |(tokens, position, mut cache): (Array, Array, Vec<[Array; 2]>)| {
            let hidden = network.hidden(&tokens, &position, &mut cache);
            (network.logits(&hidden), network.logits(&hidden.at(0, -1)), cache)
        });
        Ok(Self { device: device.clone(), config, dtype, step })
    }

    /// The tokens that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.config.end_tokens
    }

    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.config.context
    }

    /// A cache for a new sequence.
    pub fn cache(&self) -> Cache {
        Cache::new(&self.device, self.config.layers, self.config.kv_heads, self.config.head_dim, self.dtype)
    }

    /// Adds `tokens` to the sequence, and gives the f32 logits after each as `[tokens, vocabulary]`.
    pub fn logits(&self, cache: &mut Cache, tokens: &[u32]) -> Result<Array> {
        self.check(cache, tokens)?;
        Ok(self.feed(cache, self.device.array(tokens, [tokens.len()])).0)
    }

    pub(super) fn check(&self, cache: &Cache, tokens: &[u32]) -> Result<()> {
        let Config { vocabulary, context, .. } = self.config;
        let cause = if tokens.is_empty() {
            "the prompt has no tokens".to_owned()
        } else if cache.len + tokens.len() > context {
            format!("the prompt makes {} tokens, and the model's context holds {context}", cache.len + tokens.len())
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            format!("token {token} is not among the model's {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }

    /// The logits after each of `tokens`, and those after the last. Whichever is dropped is not computed.
    pub(super) fn feed(&self, cache: &mut Cache, tokens: Array) -> (Array, Array) {
        let position = self.device.scalar(cache.len as u32);
        cache.len += tokens.size();
        cache.reserve(cache.len);
        let (all, last);
        (all, last, cache.layers) = self.step.call((tokens, position, std::mem::take(&mut cache.layers)));
        (all, last)
    }
}
