//! Fetching a model from Hugging Face, into the cache that its own tools use.

mod progress;
mod remote;
mod request;

pub use request::Request;

use anyhow::{Context, Result, ensure};
use hf_hub::{HFClient, HFClientSync};
use remote::{Remote, Repository};
use request::{Selection, is_relative};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How long to wait for the hub, when the cache has the model.
const PATIENCE: Duration = Duration::from_secs(5);

/// Refuses a model by its config, or by the header of its GGUF file.
pub type Check<'a> = &'a dyn Fn(&Path) -> lazuli::Result<()>;

/// The folder or the GGUF file of a model. Without the hub, what the cache has is used.
pub fn fetch(request: &Request, revision: &str, check: Option<Check>) -> Result<PathBuf> {
    ensure!(is_relative(revision), "{revision:?} is not the name of a branch, a tag or a commit");
    let failed = || format!("{request} is not a folder here, and could not be downloaded from Hugging Face");
    let repository = HFClientSync::new().with_context(failed)?.model(request.owner, request.name);
    let cached = cached(&repository, request, revision);
    if is_offline() {
        let missing = || format!("{request} is not a folder here or in the cache, and HF_HUB_OFFLINE is set");
        return cached.with_context(missing);
    } else if let Some(path) = cached.clone().filter(|_| !hub_answers(request)) {
        return Ok(path);
    }
    let or_cached = |error: anyhow::Error| cached.clone().ok_or(error).with_context(failed);
    let remote = match Remote::list(&repository, revision) {
        Ok(remote) => remote,
        Err(error) => return or_cached(error),
    };
    let paths = Vec::from_iter(remote.sizes.keys().map(String::as_str));
    let selection = request.select(&paths).with_context(|| request.to_string())?;
    let is_current = cached.as_ref().is_some_and(|path| path.iter().any(|folder| folder == remote.commit.as_str()));
    if let Some(check) = check.filter(|_| !is_current) {
        check_before_weights(&remote, &selection, check)
            .with_context(|| format!("{request} cannot be used, so its weights were not downloaded"))?;
    }
    let all = [&selection.companions[..], &selection.weights].concat();
    remote.download(&all, revision).map(|folder| selection.path_in(folder)).or_else(or_cached)
}

impl Selection {
    fn path_in(&self, folder: PathBuf) -> PathBuf {
        self.gguf.iter().fold(folder, |folder, file| folder.join(file))
    }
}

/// If what it needs cannot be fetched, it passes: the download that follows says why.
fn check_before_weights(remote: &Remote, selection: &Selection, check: Check) -> Result<()> {
    if selection.gguf.is_none() {
        let folder = remote.download(&selection.companions, &remote.commit);
        return folder.map_or(Ok(()), |folder| Ok(check(&folder)?));
    }
    let Ok(folder) = tempfile::tempdir() else { return Ok(()) };
    let parts = selection.weights.iter().map(|part| remote.download_header(part, folder.path()));
    parts.collect::<Result<Vec<_>>>().map_or(Ok(()), |parts| Ok(check(&parts[0])?))
}

/// The model in the cache, if its weights are there.
fn cached(repository: &Repository, request: &Request, revision: &str) -> Option<PathBuf> {
    let folder = repository.snapshot_download().revision(revision).local_files_only(true).send().ok()?;
    let entries = walkdir::WalkDir::new(&folder).into_iter().flatten().filter(|entry| entry.path().is_file());
    let relative =
        |entry: walkdir::DirEntry| Some(entry.path().strip_prefix(&folder).ok()?.to_str()?.replace('\\', "/"));
    let paths = Vec::from_iter(entries.filter_map(relative));
    Some(request.select(&Vec::from_iter(paths.iter().map(String::as_str))).ok()?.path_in(folder))
}

/// As Hugging Face's own tools read these variables.
fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").or_else(|_| std::env::var("TRANSFORMERS_OFFLINE"));
    value.is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// Whether the hub knows the model, and says so in time. A network that drops packets would keep a request for minutes.
fn hub_answers(Request { owner, name, .. }: &Request) -> bool {
    let (sender, receiver) = std::sync::mpsc::channel();
    let repository = HFClient::builder().retry_max_attempts(0).build_sync().map(|client| client.model(*owner, *name));
    std::thread::spawn(move || sender.send(repository.and_then(|repository| repository.info().send()).is_ok()));
    receiver.recv_timeout(PATIENCE).unwrap_or(false)
}
