//! The arguments that say how to load a model.

use crate::progress::{byte_bar, show};
use crate::source::Source;
use lazuli::lm::{LoadOptions, Model};
use lazuli::quant::Format;
use lazuli::{DType, Device};
use std::path::Path;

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
}

impl Quantization {
    pub fn format(&self) -> Option<Format> {
        let format = Format::Affine { bits: self.bits?, group_size: self.group_size };
        format.check(0).unwrap_or_else(|error| wrong_usage(error));
        Some(format)
    }
}

impl Running {
    pub fn load(&self, device: &Device, path: &Path) -> lazuli::Result<Model> {
        self.load_with(|options| Model::load(device, path, options))
    }

    /// Loads a model of any kind, with the options that the arguments give and a progress bar.
    pub fn load_with<M>(&self, load: impl FnOnce(&LoadOptions) -> lazuli::Result<M>) -> lazuli::Result<M> {
        let bar = byte_bar("loading");
        load(&LoadOptions {
            format: self.quantization.format(),
            dtype: self.precision.map(DType::from),
            progress: &|done, total| show(&bar, done, total),
        })
    }
}

/// Ends the program as a mistake in its arguments does.
pub fn wrong_usage(error: lazuli::Error) -> ! {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{error}\n")).exit()
}
