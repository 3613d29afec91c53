//! Language models, written on the public API alone.
//!
//! ```no_run
//! use lazuli::lm::{LoadOptions, Model, Sampling, Tokenizer};
//! # let gpu = lazuli::Device::new()?;
//! let model = Model::load(&gpu, "SmolLM2-135M-Instruct/", &LoadOptions::default())?;
//! let tokenizer = Tokenizer::load("SmolLM2-135M-Instruct/")?;
//! let prompt = tokenizer.encode("The capital of France is")?;
//! let ids = model.generate(&mut model.cache(), &prompt, &Sampling::default(), 20)?.collect::<Result<Vec<_>, _>>()?;
//! println!("{}", tokenizer.decode(&ids)?);
//! # Ok::<(), lazuli::Error>(())
//! ```

mod cache;
mod config;
mod convert;
mod embedder;
mod generate;
mod gguf;
mod kind;
mod model;
mod names;
mod network;
pub(crate) mod pretrained;
mod rope;
mod sampling;
pub(crate) mod settings;
mod template;
mod tokenizer;

pub use cache::Cache;
pub use convert::{ConvertOptions, convert};
pub use embedder::Embedder;
pub use generate::Generation;
pub use kind::ModelKind;
pub use model::{LoadOptions, Model};
pub use sampling::Sampling;
pub use template::ChatTemplate;
pub use tokenizer::{Message, TextStream, Tokenizer};

use std::path::Path;

/// The folder that has a model's JSON files: `path`, or the one that it is in.
fn folder(path: &Path) -> &Path {
    if path.is_file() { path.parent().unwrap_or(path) } else { path }
}
