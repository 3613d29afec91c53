//! What the loaders of embedding and speech models share: the files of a Hugging Face folder, and its weights.

use super::LoadOptions;
use super::config::check_quantization;
use super::load::upload;
use super::settings::{Parsed, size};
use crate::checkpoint::{self, companion, read_json};
use crate::nn::Module;
use crate::{Array, DType, Device, Error, Result, Weight};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::Path;

/// More than any model has. It keeps a damaged file from taking all memory.
const MAX_LAYERS: usize = 1024;
/// The most features that attention takes in a head.
const MAX_HEAD_DIM: usize = 1024;

/// The folder of the model at `path`, which must exist.
pub fn folder(path: &Path) -> Result<&Path> {
    if path.exists() {
        return Ok(super::folder(path));
    }
    Err(Error::file(path, "there is no such file or folder. A model on Hugging Face needs `hf download` first"))
}

/// Parses the JSON object in the file `name` of `folder`. Errors name the file.
pub fn parse<T>(folder: &Path, name: &str, parser: impl FnOnce(&Value) -> Parsed<T>) -> Result<T> {
    let file = companion(folder, name)?.unwrap_or_else(|| folder.join(name));
    parser(&read_json::<Map<String, Value>>(&file)?.into()).map_err(|cause| Error::file(&file, cause))
}

/// As [`parse`], but a file that is absent reads as one without keys.
pub fn parse_optional<T>(folder: &Path, name: &str, parser: impl FnOnce(&Value) -> Parsed<T>) -> Result<T> {
    match companion(folder, name)? {
        Some(_) => parse(folder, name, parser),
        None => parser(&Value::Null).map_err(|cause| Error::file(&folder.join(name), cause)),
    }
}

/// The sizes of a stack of transformer layers.
#[derive(Clone, Copy, Debug)]
pub struct Stack {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub hidden: usize,
    pub activation: fn(&Array) -> Array,
}

impl Stack {
    /// Reads the four sizes and the activation from `keys`, which are in the order of the fields.
    pub fn parse(json: &Value, keys: [&str; 5]) -> Parsed<Self> {
        check_quantization(json)?;
        let [layers, width, heads, hidden] = [0, 1, 2, 3].map(|field| size(json, &[keys[field]], None));
        let (layers, width, heads, hidden) = (layers?, width?, heads?, hidden?);
        if layers > MAX_LAYERS {
            return Err(format!("it has {layers} layers, and a model may have {MAX_LAYERS}"));
        } else if !width.is_multiple_of(heads) || width / heads > MAX_HEAD_DIM {
            return Err(format!("{heads} heads in a width of {width} are not supported"));
        }
        let name = &json[keys[4]];
        let activation = match name.as_str().or(name.is_null().then_some("gelu")) {
            Some("gelu") => Array::gelu,
            Some("gelu_new" | "gelu_pytorch_tanh") => Array::gelu_tanh,
            Some("relu") => Array::relu,
            Some("silu" | "swish") => Array::silu,
            _ => return Err(format!("the {} {name} is not supported", keys[4])),
        };
        Ok(Self { layers, width, heads, hidden, activation })
    }

    pub fn head_dim(&self) -> usize {
        self.width / self.heads
    }
}

/// The weights at `path`, under the names that `rename` gives them. Those that it gives no name are left out.
pub fn weights(
    device: &Device,
    path: &Path,
    rename: impl Fn(&str) -> Option<String>,
) -> Result<BTreeMap<String, Weight>> {
    let (checkpoint, mut weights) = (checkpoint::load(device, path)?, BTreeMap::new());
    for name in checkpoint.files().weight_names() {
        let Some(renamed) = rename(name) else { continue };
        let weight = checkpoint.weight(name)?;
        if matches!(&weight, Weight::Dense(array) if !array.dtype().is_float()) {
            return Err(Error::file(path, format!("`{name}` is {:?}, not floats", weight.arrays()[0])));
        } else if weights.insert(renamed, weight).is_some() {
            return Err(Error::file(path, format!("it has `{name}` under two names")));
        }
    }
    Ok(weights)
}

/// Puts `weights`, which come from `path`, in `network` and on the GPU, and gives the dtype of activations.
///
/// That is the dtype of the weights, unless `options` has another. Matrices are cast to a half type that it asks for,
/// since a product of two dtypes would be computed in f32.
pub fn load(
    device: &Device,
    network: &mut impl Module,
    mut weights: BTreeMap<String, Weight>,
    path: &Path,
    options: &LoadOptions,
) -> Result<DType> {
    options.format.map_or(Ok(()), |format| format.check(0))?;
    if options.adapter.is_some() {
        return Err(Error::Invalid("only a language model can take an adapter".into()));
    } else if options.ignore_unused {
        let wanted = network.parameters();
        weights.retain(|name, _| wanted.contains_key(name));
    }
    let mut matrices = Vec::from_iter(weights.values_mut().filter_map(|weight| match weight {
        Weight::Dense(array) if array.ndim() > 1 => Some(array),
        _ => None,
    }));
    let dtype = options.dtype.or(matrices.first().map(|matrix| matrix.dtype())).unwrap_or(DType::F32);
    if !dtype.is_float() {
        return Err(Error::Invalid(format!("activations must be floats, not {dtype}")));
    } else if dtype != DType::F32 {
        matrices.iter_mut().for_each(|matrix| **matrix = matrix.astype(dtype));
    }
    network.update(weights).map_err(|error| Error::file(path, error))?;
    network.quantize(|_, shape| options.format.filter(|format| format.check(shape[shape.len() - 1]).is_ok()))?;
    upload(device, &network.parameters(), options.progress)?;
    Ok(dtype)
}
