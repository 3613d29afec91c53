//! The arguments that name a model, and fetching it.

use anyhow::{Context, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressStyle};
use lazuli::lm::{LoadOptions, Model};
use lazuli::quant::Format;
use lazuli::{DType, Device};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

#[derive(clap::Args)]
pub struct Source {
    /// A folder, a .safetensors or .gguf file, or a Hugging Face id
    model: PathBuf,
}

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
    /// The dtype of activations and of the cache [default: a half type]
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
        let bar = byte_bar("loading");
        Model::load(
            device,
            path,
            &LoadOptions {
                format: self.quantization.format(),
                dtype: self.precision.map(DType::from),
                progress: &|done, total| show(&bar, done, total),
            },
        )
    }
}

pub fn byte_bar(verb: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")
        .expect("the template is valid");
    ProgressBar::new(0).with_style(style).with_prefix(verb).with_finish(indicatif::ProgressFinish::AndClear)
}

pub fn show(bar: &ProgressBar, done: u64, total: u64) {
    bar.set_length(total);
    bar.set_position(done);
}

/// Ends the program as a mistake in its arguments does.
pub fn wrong_usage(error: lazuli::Error) -> ! {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{error}\n")).exit()
}

/// A bar, and the bytes of each file so far.
struct Download(ProgressBar, Mutex<HashMap<String, u64>>);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        match (event, self.1.lock()) {
            (ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }), _) => self.0.set_length(*total_bytes),
            (ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }), _) => {
                self.0.set_position(*bytes_completed)
            }
            (ProgressEvent::Download(DownloadEvent::Progress { files }), Ok(mut done)) => {
                done.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
                self.0.set_position(done.values().sum());
            }
            _ => {}
        }
    }
}

impl Source {
    /// Where the model is on this machine. A Hugging Face id is downloaded to the usual cache first.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        if self.model.exists() {
            return Ok(self.model.clone());
        }
        let id = self.model.to_string_lossy();
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = self.model.extension().is_some_and(|ending| ending == "safetensors" || ending == "gguf");
        let Some((owner, name)) =
            id.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name) && !is_file)
        else {
            bail!("{id}: there is no such file or folder");
        };
        let wanted = [
            "model*.safetensors",
            "model*.json",
            "*config.json",
            "tokenizer.json",
            "special_tokens_map.json",
            "chat_template.jinja",
        ];
        let download = hf_hub::HFClientSync::new()?
            .model(owner, name)
            .snapshot_download()
            .allow_patterns(wanted.map(String::from).to_vec())
            .progress(Download(byte_bar("downloading"), Mutex::default()))
            .send();
        download.with_context(|| format!("{id} is not a folder here, and could not be downloaded from Hugging Face"))
    }
}
