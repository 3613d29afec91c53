//! Checkpoints: named tensors in safetensors or GGUF files, read lazily and saved whole or not at all.
//!
//! ```
//! use lazuli::checkpoint::{self, Files, SaveOptions};
//! # let (gpu, folder) = (lazuli::Device::new()?, tempfile::tempdir().unwrap());
//! let files = Files::from_weights([("steps".to_owned(), gpu.arange(3).into())])?;
//! checkpoint::save(&folder, &files, &SaveOptions::default())?;
//!
//! let loaded = checkpoint::load(&gpu, &folder)?; // reads the headers only
//! assert_eq!(loaded.array("steps")?.to_vec::<i32>()?, [0, 1, 2]); // the bytes move here
//! # Ok::<(), lazuli::Error>(())
//! ```
//!
//! [`open`], [`save`] and the conversions of [`Tensor`] need no GPU, and stream tensors of any size.

mod convert;
mod file;
mod folder;
mod gguf;
mod journal;
mod load;
#[cfg(feature = "npy")]
mod npy;
mod replace;
mod safetensors;
mod save;
mod shards;
mod tensor;
mod text;
mod weights;

pub use folder::{companion, open};
pub use load::{Checkpoint, load};
#[cfg(feature = "npy")]
pub use npy::{load_npy, save_npy};
pub use save::{SaveOptions, save};
pub use tensor::{Tensor, TensorType};
pub use text::{read_json, read_text};

use indexmap::IndexMap;
use serde_json::{Map, Value};

/// The contents of a checkpoint, on no device. To make one, fill in the rest with `..Files::default()`.
///
/// Files stay open for as long as a tensor, or an array that has yet to be read, needs them. Deleting or replacing one
/// meanwhile does no harm, and changing one in place makes the read an error.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// The tensors by name, in the order in which they are stored.
    pub tensors: IndexMap<String, Tensor>,
    /// The texts in safetensors headers, or GGUF's typed keys.
    pub metadata: Map<String, Value>,
    /// How modules are quantized, in the form of the `quantization` of MLX's `config.json`. An object, or null.
    pub quantization: Value,
}
