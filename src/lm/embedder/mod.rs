//! Text embeddings: an encoder, and the pooling that sentence-transformers puts after it.

mod batches;
mod bert;
mod head;
mod pooling;
mod settings;

pub(super) use bert::ARCHITECTURES;

use super::{LoadOptions, Tokenizer, pretrained};
use crate::{Array, Compiled, Device, Error, Pending, Result, compile};
use batches::{Batch, batches};
use bert::{Bert, Config};
use head::Head;
use rayon::prelude::*;
use settings::Settings;
use std::path::Path;

/// A model on a device that turns each text into one vector.
///
/// ```no_run
/// use lazuli::lm::{Embedder, LoadOptions};
/// # let gpu = lazuli::Device::new()?;
/// let embedder = Embedder::load(&gpu, "all-MiniLM-L6-v2/", &LoadOptions::default())?;
/// let vectors = embedder.embed(&["The ferry leaves at noon.", "When does the boat go?"])?;
/// assert_eq!(vectors[0].len(), embedder.dimensions());
/// # Ok::<(), lazuli::Error>(())
/// ```
pub struct Embedder {
    device: Device,
    tokenizer: Tokenizer,
    settings: Settings,
    vocabulary: usize,
    dimensions: usize,
    /// From the tokens of a batch and the length of each row to its vectors.
    network: Compiled<(Array, Array), Array>,
}

impl Embedder {
    /// Loads a sentence-transformers or Hugging Face folder of BERT or XLM-RoBERTa, and puts its weights on the GPU.
    ///
    /// Activations have the dtype of the weights, unless `options` has another. Any other architecture, or a setting
    /// that it would have to ignore, is an error that names it.
    pub fn load(device: &Device, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let (path, folder) = (path.as_ref(), pretrained::folder(path.as_ref())?);
        let config = pretrained::parse(folder, "config.json", Config::parse)?;
        let settings = Settings::read(folder, config.context())?;
        let tokenizer = Tokenizer::load_for_encoder(folder, settings.lowercases)?;
        if tokenizer.encode_document("")?.len() >= settings.max_tokens {
            return Err(Error::file(path, format!("its limit of {} tokens leaves no room", settings.max_tokens)));
        }
        let head = Head::load(device, folder, config.stack.width, !settings.prompt.is_empty())?;
        let dimensions = head.dimensions.min(settings.max_dimensions);

        let (mut encoder, weights) = (Bert::new(device, config), pretrained::weights(device, path, bert::rename)?);
        let dtype = pretrained::load(device, &mut encoder, weights, path, options)?;
        let network = compile(move |(tokens, lengths): (Array, Array)| {
            head.forward(&encoder.forward(&tokens, &lengths, dtype), &lengths).slice(1, ..dimensions)
        });
        Ok(Self { device: device.clone(), tokenizer, settings, vocabulary: config.vocabulary, dimensions, network })
    }

    /// The length of each vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The most tokens of a text that the model reads, special ones included.
    pub fn max_tokens(&self) -> usize {
        self.settings.max_tokens
    }

    /// The tokens that the model reads of each of `texts`. One with more than [`Embedder::max_tokens`] loses its end.
    pub fn tokenize(&self, texts: &[impl AsRef<str> + Sync]) -> Result<Vec<Vec<u32>>> {
        let Settings { prompt, max_tokens, .. } = &self.settings;
        let encode = |text: &str| self.tokenizer.encode_truncated(&format!("{prompt}{text}"), *max_tokens);
        texts.par_iter().map(|text| encode(text.as_ref())).collect()
    }

    /// The vector of each of `texts`, in their order. Passing many at once is much faster than one at a time.
    pub fn embed(&self, texts: &[impl AsRef<str> + Sync]) -> Result<Vec<Vec<f32>>> {
        self.embed_tokens(&self.tokenize(texts)?)
    }

    /// As [`Embedder::embed`], for texts that [`Embedder::tokenize`] has turned into tokens.
    pub fn embed_tokens(&self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
        texts.iter().try_for_each(|tokens| self.check(tokens))?;
        let batches = batches(&Vec::from_iter(texts.iter().map(Vec::len)), self.max_tokens());
        let mut submitted = batches.iter().map(|batch| (batch, self.submit(batch, texts))).peekable();
        let mut vectors = vec![Vec::new(); texts.len()];
        while let Some((batch, reading)) = submitted.next() {
            let reading = reading?;
            // The following batch is submitted before this one is read, so the GPU never waits for the host.
            submitted.peek();
            for (&text, vector) in batch.texts.iter().zip(reading.wait()?.chunks(self.dimensions)) {
                vectors[text] = vector.to_vec();
            }
        }
        if vectors.iter().flatten().any(|value| !value.is_finite()) {
            let cause = "the model's vectors are not finite: its weights are damaged, or it needs f32 activations";
            return Err(Error::Invalid(cause.into()));
        }
        Ok(vectors)
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let cause = if !(1..=self.max_tokens()).contains(&tokens.len()) {
            format!("a text has {} tokens, and the model takes 1 to {}", tokens.len(), self.max_tokens())
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            format!("token {token} is not among the model's {}", self.vocabulary)
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }

    fn submit(&self, batch: &Batch, texts: &[Vec<u32>]) -> Result<Pending<Vec<f32>>> {
        let (mut tokens, mut lengths) = (vec![0; batch.rows * batch.tokens], vec![1; batch.rows]);
        for (row, text) in batch.texts.iter().map(|&text| &texts[text]).enumerate() {
            tokens[row * batch.tokens..][..text.len()].copy_from_slice(text);
            lengths[row] = text.len() as i32;
        }
        let tokens = self.device.from_vec(tokens, [batch.rows, batch.tokens]);
        self.network.call((tokens, self.device.from_vec(lengths, [batch.rows]))).to_vec_async()
    }
}
