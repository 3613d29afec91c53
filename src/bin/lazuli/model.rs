//! The arguments that say how to load a model.

use crate::progress::{byte_bar, show, tell};
use crate::source::Source;
use lazuli::lm::{LoadOptions, Model, ModelKind, Tokenizer};
use lazuli::nn::{Parameter, Parameters};
use lazuli::quant::Format;
use lazuli::{DType, Device};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Quantization {
    /// Quantize the weights to this many bits
    #[arg(long)]
    bits: Option<usize>,
    /// How many weights share a scale
    #[arg(long, default_value_t = 64, requires = "bits")]
    group_size: usize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Precision {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::Bf16 => Self::BF16,
        }
    }
}

/// What every command that runs a model takes.
#[derive(clap::Args)]
pub struct Running {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    quantization: Quantization,
    /// The dtype of activations and of the cache [default: a half type for a language model, else that of the weights]
    #[arg(long)]
    precision: Option<Precision>,
    /// The folder of a LoRA adapter from PEFT or mlx-lm
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// Leave out tensors that the model has no use for
    #[arg(long)]
    ignore_unused: bool,
}

impl Quantization {
    pub fn format(&self) -> Option<Format> {
        let format = Format::Affine { bits: self.bits?, group_size: self.group_size };
        format.check(0).unwrap_or_else(|error| wrong_usage(error));
        Some(format)
    }

    /// Says how many matrices `--bits` could not quantize. `widths` gives those of the ones that are still dense.
    pub fn tell_of_dense(&self, widths: impl FnOnce() -> lazuli::Result<Vec<usize>>) -> lazuli::Result<()> {
        if self.bits.is_none() {
            return Ok(());
        }
        let size = self.group_size;
        let count = widths()?.iter().filter(|width| !width.is_multiple_of(size)).count();
        if count > 0 {
            tell(format!(
                "{count} matrices are not quantized, because --group-size {size} does not divide their widths\n"
            ));
        }
        Ok(())
    }
}

impl Running {
    /// Where the model is on this machine. A language model's weights are downloaded only if its settings pass.
    pub fn path(&self, device: &Device) -> anyhow::Result<PathBuf> {
        self.source.checked_path(|path| check_settings(device, path))
    }

    /// As [`Running::path`], if the model must also have a tokenizer.
    pub fn path_with_tokenizer(&self, device: &Device) -> anyhow::Result<PathBuf> {
        self.source.checked_path(|path| check_settings(device, path).and_then(|()| Tokenizer::load(path).map(drop)))
    }

    /// Loads a language model and its tokenizer at the same time.
    pub fn load_with_tokenizer(
        &self,
        device: &Device,
        path: &Path,
        cache_bytes: Option<u64>,
    ) -> lazuli::Result<(Model, Tokenizer)> {
        std::thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::load(path));
            let model = self.load(device, path, cache_bytes);
            Ok((model?, tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
        })
    }

    pub fn load(&self, device: &Device, path: &Path, cache_bytes: Option<u64>) -> lazuli::Result<Model> {
        let model = self.load_with(|options| Model::load(device, path, &LoadOptions { cache_bytes, ..*options }))?;
        self.quantization.tell_of_dense(|| Ok(dense_widths(&model)))?;
        Ok(model)
    }

    /// Loads a model of any kind, with the options that the arguments give and a progress bar.
    pub fn load_with<M>(&self, load: impl FnOnce(&LoadOptions) -> lazuli::Result<M>) -> lazuli::Result<M> {
        let bar = byte_bar("loading");
        load(&LoadOptions {
            format: self.quantization.format(),
            dtype: self.precision.map(DType::from),
            adapter: self.adapter.as_deref(),
            ignore_unused: self.ignore_unused,
            progress: &|done, total| show(&bar, done, total),
            ..LoadOptions::default()
        })
    }
}

fn dense_widths(model: &Model) -> Vec<usize> {
    let mut widths = Vec::new();
    model.network().visit("", &mut |_, parameter| match parameter {
        Parameter::Weight(weight) if weight.format().is_none() => widths.extend(weight.shape().last()),
        _ => {}
    });
    widths
}

fn check_settings(device: &Device, path: &Path) -> lazuli::Result<()> {
    match ModelKind::of(path)? {
        ModelKind::Language => Model::check_config(device, path, &LoadOptions::default()),
        _ => Ok(()),
    }
}

/// Ends the program as a mistake in its arguments does.
pub fn wrong_usage(error: lazuli::Error) -> ! {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{error}\n")).exit()
}
