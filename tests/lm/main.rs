//! Language models: reading them as their authors' tools do, and generating from them.
#![cfg(feature = "lm")]

#[path = "../common/mod.rs"]
mod common;

mod adapters;
#[cfg(feature = "speech")]
mod audio;
mod batches;
mod configs;
mod embeddings;
mod families;
mod generation;
mod gguf;
mod replies;
mod sessions;
#[cfg(feature = "speech")]
mod speech;
mod templates;
mod tokenizers;

use common::{gpu, values};
use lazuli::DType;
use lazuli::checkpoint::{self, Files, SaveOptions, read_json};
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

fn change_tensors(folder: &TempDir, change: impl FnOnce(&mut Files)) {
    let mut files = checkpoint::open(folder).unwrap();
    change(&mut files);
    checkpoint::save(folder, &files, &SaveOptions::default()).unwrap();
}

/// One of the models of `family_fixtures.py`.
fn family(name: &str) -> PathBuf {
    data("families").join(name)
}

/// The numbers under `key` that the reference gave for one of those.
fn reference(name: &str, key: &str) -> Vec<f64> {
    serde_json::from_value(read_json::<Value>(&family(&format!("{name}.json"))).unwrap()[key].take()).unwrap()
}

/// The 150 tokens of their text.
fn tokens() -> Vec<u32> {
    reference("mistral", "tokens").into_iter().map(|token| token as u32).collect()
}

fn likelihoods(model: &Model, tokens: &[u32]) -> Vec<f64> {
    model.negative_log_likelihoods(tokens).unwrap().into_iter().map(f64::from).collect()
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
