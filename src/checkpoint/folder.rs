//! Which files make up a checkpoint.

use super::{Tensor, safetensors};
use crate::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

const INDEX: &str = "model.safetensors.index.json";
const MAX_JSON_BYTES: u64 = 100_000_000;

#[derive(Default)]
pub struct Contents {
    pub(super) tensors: BTreeMap<String, Tensor>,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// Reads one of the JSON files that come with a checkpoint, of at most 100 MB. Errors name the file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file = std::fs::File::open(path).map_err(|error| Error::file(path, error))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_JSON_BYTES) {
        return Err(Error::file(path, format!("it is longer than {MAX_JSON_BYTES} bytes")));
    }
    let mut text = String::new();
    encoding_rs_io::DecodeReaderBytes::new(file).read_to_string(&mut text).map_err(|error| Error::file(path, error))?;
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}

pub fn open(path: &Path) -> Result<Contents> {
    if !path.is_dir() {
        return safetensors::open(path);
    }
    let index_path = path.join(INDEX);
    if !index_path.exists() {
        return merge(unindexed(path)?);
    }
    let Index { weight_map } = read_json(&index_path)?;
    if let Some(outside) = weight_map.values().find(|file| file.file_name() != Some(file.as_os_str())) {
        return Err(Error::file(&index_path, format!("it points outside its folder, to {}", outside.display())));
    }
    let contents = merge(weight_map.values().map(|file| path.join(file)).collect())?;
    match weight_map
        .iter()
        .find(|(name, file)| contents.tensors.get(*name).is_none_or(|tensor| tensor.bytes.file.path != path.join(file)))
    {
        Some((name, file)) => {
            Err(Error::file(&index_path, format!("it puts `{name}` in {}, which does not have it", file.display())))
        }
        None => Ok(contents),
    }
}

/// The `model*.safetensors` of a folder or, if there are none, all its `*.safetensors`.
fn unindexed(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let names = folder
        .read_dir()
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>, _>>());
    let names = names.map_err(|error| Error::file(folder, error))?;
    let names = names
        .iter()
        .filter_map(|name| name.to_str())
        .filter(|name| name.ends_with(".safetensors") && !name.starts_with('.'));
    let (model, other): (Vec<&str>, _) = names.partition(|name| name.starts_with("model"));
    let files: BTreeSet<PathBuf> =
        if model.is_empty() { other } else { model }.iter().map(|name| folder.join(name)).collect();
    if files.is_empty() { Err(Error::file(folder, "it has no .safetensors file")) } else { Ok(files) }
}

fn merge(files: BTreeSet<PathBuf>) -> Result<Contents> {
    let mut all = Contents::default();
    for path in files {
        let Contents { tensors, metadata } = safetensors::open(&path)?;
        all.metadata.extend(metadata);
        for (name, tensor) in tensors {
            if let Some(other) = all.tensors.insert(name.clone(), tensor) {
                return Err(Error::file(&path, format!("`{name}` is also in {}", other.bytes.file.path.display())));
            }
        }
    }
    Ok(all)
}
