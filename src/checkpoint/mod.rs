//! Checkpoints: named tensors in files, loaded lazily.
//!
//! ```no_run
//! # let gpu = lazuli::Device::new()?;
//! let file = lazuli::checkpoint::load(&gpu, "model/")?; // reads the headers only
//! let up = file.array("model.layers.0.mlp.up_proj.weight")?; // its bytes move when it is first used
//! # lazuli::Result::Ok(())
//! ```

mod file;
mod folder;
mod safetensors;

use crate::quant::Format;
use crate::{Array, DType, Device, Error, Quantized, Result, Weight};
pub use folder::read_json;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The tensors of a checkpoint, as arrays of one device.
///
/// Its files stay open for as long as it, or an array that has yet to be read from them, is alive. Deleting or
/// replacing one meanwhile does no harm, and changing one in place makes the read an error.
pub struct Checkpoint {
    device: Device,
    path: PathBuf,
    tensors: BTreeMap<String, Tensor>,
    metadata: BTreeMap<String, String>,
    /// MLX's description of its quantized modules, from `config.json`.
    quantization: Value,
}

#[derive(Clone)]
struct Tensor {
    /// The dtype, or the name of one that arrays do not have.
    dtype: Result<DType, String>,
    shape: Vec<usize>,
    bytes: file::Region,
}

/// Opens a `.safetensors` file, or a folder of them with or without an index, and reads their headers.
pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Checkpoint> {
    let path = path.as_ref();
    let folder::Contents { tensors, metadata } = folder::open(path)?;
    let config = if path.is_dir() { path.join("config.json") } else { path.with_file_name("config.json") };
    let quantization = if config.exists() { read_json::<Value>(&config)?["quantization"].clone() } else { Value::Null };
    Ok(Checkpoint { device: device.clone(), path: path.to_owned(), tensors, metadata, quantization })
}

impl Checkpoint {
    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The free-form text in its headers.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// A tensor as it is stored. Each call gives a new array, which is read when it is first used.
    pub fn array(&self, name: &str) -> Result<Array> {
        let tensor =
            self.tensors.get(name).ok_or_else(|| Error::file(&self.path, format!("it has no tensor `{name}`")))?;
        let dtype = tensor
            .dtype
            .clone()
            .map_err(|dtype| Error::file(&self.path, format!("`{name}` is {dtype}, which arrays cannot hold")))?;
        Ok(self.device.from_source(tensor.bytes.clone(), &tensor.shape, dtype))
    }

    /// Placeholder
    pub fn weights(&self) -> Result<BTreeMap<String, Weight>> {
        unimplemented!()
    }

    /// The weight of `module`, such as `model.layers.0.mlp.up_proj`: quantized if it is stored in MLX's layout, with
    /// `scales` and `biases` beside its `weight`.
    pub fn weight(&self, module: &str) -> Result<Weight> {
        let part = |part: &str| self.array(&format!("{module}.{part}"));
        if !self.contains(&format!("{module}.scales")) {
            return part("weight").map(Weight::Dense);
        }
        let fault = |cause: String| Error::file(&self.path, format!("`{module}` is quantized, but {cause}"));
        let setting = |key: &str| self.quantization[module].get(key).or(self.quantization.get(key));
        let number = |key| {
            setting(key).and_then(Value::as_u64).ok_or_else(|| fault(format!("config.json has no quantization.{key}")))
        };
        if let Some(mode) = setting("mode").filter(|&mode| mode != "affine") {
            return Err(fault(format!("its mode {mode} is not supported")));
        }
        let format = Format::Affine { bits: number("bits")? as usize, group_size: number("group_size")? as usize };
        let packed = Quantized::from_parts(format, part("weight")?, part("scales")?, Some(part("biases")?));
        packed.map(Weight::Quantized).map_err(|error| fault(error.to_string()))
    }
}
