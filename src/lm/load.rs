//! From files to a model on the GPU.

use super::weights::format_for;
use super::{Config, Family, Model, Network, Weights, adapter};
use crate::checkpoint;
use crate::nn::{Module, Parameter, Parameters};
use crate::quant::Format;
use crate::{DType, Device, Error, Result, Weight};
use serde_json::json;
use std::path::Path;

/// Weights are loaded in evaluations of about this many bytes, between which progress is reported.
const LOAD_BYTES: u64 = 1 << 28;

/// Choices for [`Model::load`]. Fill in the rest with `..LoadOptions::default()`.
pub struct LoadOptions<'a> {
    /// Quantizes each matrix whose width allows it. Routers get 8 bits.
    pub format: Option<Format>,
    /// The dtype of activations and of the cache. By default it is that of dense half weights, and otherwise bf16.
    pub dtype: Option<DType>,
    /// The folder of a LoRA adapter, as PEFT or mlx-lm saves it.
    pub adapter: Option<&'a Path>,
    /// Families of your own, which come before the built-in ones.
    pub families: &'a [Family],
    /// Whether tensors that the network has no use for are left out. Otherwise they are an error.
    pub ignore_unused: bool,
    /// The most bytes that the state of all of [`Model::session`]'s sequences may take.
    pub cache_bytes: Option<u64>,
    /// Told the bytes that are on the GPU, and the bytes in all.
    pub progress: &'a dyn Fn(u64, u64),
}

impl Default for LoadOptions<'_> {
    fn default() -> Self {
        Self {
            format: None,
            dtype: None,
            adapter: None,
            families: &[],
            ignore_unused: false,
            cache_bytes: None,
            progress: &|_, _| {},
        }
    }
}

fn bytes(weight: &Weight) -> u64 {
    weight.arrays().iter().map(|array| array.bytes()).sum()
}

/// Puts `weights` on the GPU, unless they cannot fit.
pub(super) fn upload(device: &Device, weights: &Weights, progress: &dyn Fn(u64, u64)) -> Result<()> {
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

/// Makes an error that names no file name `path`.
pub(super) fn about(path: &Path) -> impl Fn(Error) -> Error {
    move |error| if let Error::File { .. } = error { error } else { Error::file(path, error) }
}

/// A network of the right shape, whose parameters are still to be loaded.
fn build(config: &Config) -> Result<Box<dyn Network>> {
    let checked = config.require("is_causal", &[json!(true)]).and_then(|()| config.end_tokens());
    checked.and_then(|_| (config.family.build)(config)).map_err(about(&config.file))
}

fn check_floats(weights: &Weights) -> Result<()> {
    match weights.iter().find(|(_, weight)| weight.format().is_none() && !weight.arrays()[0].dtype().is_float()) {
        Some((name, weight)) => Err(Error::Invalid(format!("`{name}` is {:?}, not floats", weight.arrays()[0]))),
        None => Ok(()),
    }
}

fn activation_dtype(config: &Config, parameters: &Weights) -> DType {
    let mut dense = parameters.values().filter(|weight| weight.shape().len() > 1 && weight.format().is_none());
    let is_f16 = dense.next().is_some_and(|weight| weight.arrays()[0].dtype() == DType::F16);
    if is_f16 && !config.family.overflows_f16 { DType::F16 } else { DType::BF16 }
}

impl Model {
    /// Loads a Hugging Face folder, an MLX folder or a GGUF file, and puts its weights on the GPU.
    ///
    /// An architecture that is not known, or a setting that would have to be ignored, is an error that names it. So is
    /// a model that is too large, before any weight is read.
    pub fn load(device: &Device, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let path = path.as_ref();
        options.format.map_or(Ok(()), |format| format.check(0))?;
        if let Some(dtype) = options.dtype.filter(|dtype| !dtype.is_float()) {
            return Err(Error::Invalid(format!("activations must be floats, not {dtype}")));
        } else if !path.exists() {
            let advice = "there is no such file or folder. A model on Hugging Face needs `hf download` first";
            return Err(Error::file(path, advice));
        }
        let files = checkpoint::open(path)?.join_fp8_scales()?;
        let mut config = Config::read(device, path, Some(&files), false, options.families)?;
        config.has_adapter = options.adapter.is_some();
        let mut network = build(&config)?;
        let mut weights = (config.family.weights)(&config, files).map_err(about(path))?;
        // As in transformers, a stored output layer that differs from the embedding is used after all.
        if config["tie_word_embeddings"] == true && weights.contains_key("lm_head.weight") {
            network = build(&config.with(&json!({ "tie_word_embeddings": false })))?;
        }
        if options.ignore_unused {
            let wanted = network.parameters();
            weights.retain(|name, _| wanted.contains_key(name));
        }
        network.update(weights).and_then(|()| check_floats(&network.parameters())).map_err(about(path))?;
        network.quantize(|name, shape| format_for(name, shape, options.format?))?;
        let dtype = options.dtype.unwrap_or_else(|| activation_dtype(&config, &network.parameters()));
        // Norms and biases are used in f32. Cast there, they would be stored again for each shape of step.
        network.visit("", &mut |_, parameter| {
            if let Parameter::Array(small) = parameter {
                *small = small.astype(DType::F32);
            }
        });
        if let Some(folder) = options.adapter {
            adapter::load(&mut network, &config, folder)?;
        }
        upload(device, &network.parameters(), options.progress)?;
        Self::new(config, network, dtype, options.cache_bytes)
    }

    /// Checks that [`Model::load`] would accept the settings of the model at `path`, before its weights are fetched.
    ///
    /// That is a folder with a `config.json`, or a GGUF file, of which only the header is read.
    pub fn check_config(device: &Device, path: impl AsRef<Path>, options: &LoadOptions) -> Result<()> {
        let path = path.as_ref();
        let files = path.is_file().then(|| checkpoint::open(path)).transpose()?;
        let config = Config::read(device, path, files.as_ref(), true, options.families)?;
        build(&config)?;
        (config.family.weights)(&config, checkpoint::Files::default()).map(drop).map_err(about(&config.file))
    }
}
