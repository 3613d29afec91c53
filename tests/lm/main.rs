//! Language models: reading them as their authors' tools do, and generating from them.
#![cfg(feature = "lm")]

#[path = "../common/mod.rs"]
mod common;

#[cfg(feature = "speech")]
mod audio;
mod configs;
mod embeddings;
mod generation;
mod gguf;
#[cfg(feature = "speech")]
mod speech;
mod templates;
mod tokenizers;

use common::{gpu, values};
use lazuli::DType;
use lazuli::checkpoint::read_json;
use lazuli::lm::{LoadOptions, Model};
use serde_json::Value;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

fn data(name: &str) -> PathBuf {
    Path::new("tests/reference/data").join(name)
}

/// A copy of one of the reference models, to change.
fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy(&data(name), folder.path());
    folder
}

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        return std::fs::write(to, std::fs::read(from).unwrap()).unwrap();
    }
    std::fs::create_dir_all(to).unwrap();
    from.read_dir().unwrap().map(Result::unwrap).for_each(|file| copy(&file.path(), &to.join(file.file_name())));
}

/// Sets the keys of `changes` in the JSON `file` of `folder`, and takes out those that are `removed`.
fn edit(folder: &TempDir, file: &str, changes: Value, removed: &[&str]) {
    let path = folder.path().join(file);
    let mut json: serde_json::Map<String, Value> =
        if path.exists() { read_json(&path).unwrap() } else { Default::default() };
    json.extend(changes.as_object().unwrap().clone());
    json.retain(|key, _| !removed.contains(&key.as_str()));
    std::fs::write(path, Value::from(json).to_string()).unwrap();
}

fn load_on(device: &lazuli::Device, path: impl AsRef<Path>) -> lazuli::Result<Model> {
    Model::load(device, path, &LoadOptions { dtype: Some(DType::F32), ..LoadOptions::default() })
}

fn load(path: impl AsRef<Path>) -> lazuli::Result<Model> {
    load_on(gpu(), path)
}

/// What the model at `path` says after a fixed text.
fn logits(path: impl AsRef<Path>) -> Vec<f64> {
    let model = load(path).unwrap();
    values(&model.prefill(&mut model.cache(), &[5, 9, 200, 17, 31, 8]).unwrap())
}

#[track_caller]
fn assert_refused<T>(outcome: lazuli::Result<T>, cause: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("no error about {cause}")).to_string();
    assert!(error.contains(cause), "{error}");
}
