//! A checkpoint on a device.

use super::Files;
use crate::{Array, Device, Error, Quantized, Result, Weight};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The tensors of a checkpoint, as lazy arrays of one device. Each call gives new arrays.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    device: Device,
    path: PathBuf,
    files: Files,
}

/// [`open`](super::open)s a checkpoint for `device`.
pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Checkpoint> {
    Ok(Checkpoint::new(device, super::open(&path)?, path))
}

impl Checkpoint {
    /// A checkpoint of `files`, whose errors name `path`.
    pub fn new(device: &Device, files: Files, path: impl AsRef<Path>) -> Self {
        Self { device: device.clone(), path: path.as_ref().to_owned(), files }
    }

    /// Its tensors and metadata.
    pub fn files(&self) -> &Files {
        &self.files
    }

    fn fault(&self, name: &str) -> impl Fn(Error) -> Error {
        move |error| {
            Error::file(
                &self.path,
                if error.to_string().contains('`') { error.to_string() } else { format!("`{name}`: {error}") },
            )
        }
    }

    /// One tensor as it is stored. GGML's blocks are dequantized.
    pub fn array(&self, name: &str) -> Result<Array> {
        let tensor = self
            .files
            .tensors
            .get(name)
            .ok_or_else(|| Error::file(&self.path, format!("there is no tensor `{name}`")))?;
        Ok(tensor.to_named_weight(&self.device, name).map_err(self.fault(name))?.to_dense())
    }

    /// The weight `name`, such as `model.layers.0.mlp.up_proj.weight`, quantized if it is stored so.
    pub fn weight(&self, name: &str) -> Result<Weight> {
        if let Some(tensor) = self.files.fp8_weight(name)? {
            return tensor.to_weight(&self.device).map_err(self.fault(name));
        }
        let weight = self.files.weight(name).and_then(|(format, tensors)| {
            let mut weights: Vec<Weight> =
                tensors.iter().map(|tensor| tensor.to_named_weight(&self.device, name)).collect::<Result<_>>()?;
            let Some(format) = format else { return Ok(weights.remove(0)) };
            Quantized::from_arrays(format, weights.iter().map(Weight::to_dense).collect()).map(Weight::from)
        });
        weight.map_err(self.fault(name))
    }

    /// All its weights, by name.
    pub fn weights(&self) -> Result<BTreeMap<String, Weight>> {
        let joined = Self::new(&self.device, self.files.clone().join_fp8_scales()?, &self.path);
        joined.files.weight_names().map(|name| Ok((name.to_owned(), joined.weight(name)?))).collect()
    }
}
