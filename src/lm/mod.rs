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

mod adapter;
mod batch;
mod config;
mod context;
mod convert;
mod embedder;
mod families;
mod generate;
mod gguf;
mod kind;
pub mod layers;
mod load;
mod model;
mod network;
pub(crate) mod pretrained;
mod reply;
mod sampling;
mod session;
mod session_file;
pub(crate) mod settings;
mod state;
mod template;
mod tokenizer;
mod weights;

pub use batch::{Batch, Event, Finish, Finished, Grammar, Grammars, Request, RequestId, Token};
pub use config::Config;
pub use context::{Context, Keys};
pub use convert::{ConvertOptions, convert};
pub use embedder::Embedder;
pub use families::Family;
pub use generate::Generation;
pub use kind::ModelKind;
pub use load::LoadOptions;
pub use model::Model;
pub use network::{Layer, Network};
pub use reply::{ReplyParser, ReplyPart, ToolCall};
pub use sampling::Sampling;
pub use session::{Cache, Session};
pub use template::ChatTemplate;
pub use tokenizer::{Message, TextStream, Tokenizer};
pub use weights::Weights;

use std::path::Path;

/// The folder that has a model's JSON files: `path`, or the one that it is in.
fn folder(path: &Path) -> &Path {
    if path.is_file() { path.parent().unwrap_or(path) } else { path }
}
