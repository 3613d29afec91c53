//! The argument that names a model, and fetching it.

use crate::progress::byte_bar;
use anyhow::{Context, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientSync};
use indicatif::ProgressBar;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

const WANTED: [&str; 9] = [
    "modules.json",
    "*_Dense/model.safetensors",
    "model*.safetensors",
    "model*.json",
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];
/// How long to wait for the hub, when the cache has the model.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Source {
    /// A folder, a .safetensors or .gguf file, or a Hugging Face id
    model: PathBuf,
}

/// A bar, and the bytes of each file so far.
struct Download(ProgressBar, Mutex<HashMap<String, u64>>);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        match (event, self.1.lock()) {
            (ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }), _) => self.0.set_length(*total_bytes),
            (ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }), _) => {
                self.0.set_position(*bytes_completed)
            }
            (ProgressEvent::Download(DownloadEvent::Progress { files }), Ok(mut done)) => {
                done.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
                self.0.set_position(done.values().sum());
            }
            _ => {}
        }
    }
}

impl Source {
    /// Where the model is on this machine. A Hugging Face id is downloaded to the usual cache first.
    /// Without the hub, what the cache has is used.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        if self.model.exists() {
            return Ok(self.model.clone());
        }
        let id = self.model.to_string_lossy();
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = self.model.extension().is_some_and(|ending| ending == "safetensors" || ending == "gguf");
        let Some((owner, name)) =
            id.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name) && !is_file)
        else {
            bail!("{id}: there is no such file or folder");
        };
        let failed = || format!("{id} is not a folder here, and could not be downloaded from Hugging Face");
        let repository = HFClientSync::new().with_context(failed)?.model(owner, name);
        let cached = repository.snapshot_download().local_files_only(true).send();
        if is_offline() {
            return cached
                .ok()
                .with_context(|| format!("{id} is not a folder here or in the cache, and HF_HUB_OFFLINE is set"));
        } else if cached.is_ok() && !hub_answers(owner, name) {
            return Ok(cached?);
        }
        let download = repository
            .snapshot_download()
            .allow_patterns(WANTED.map(String::from).to_vec())
            .progress(Download(byte_bar("downloading"), Mutex::default()))
            .send();
        let folder = match download {
            Ok(folder) => folder,
            Err(error) => return cached.map_err(|_| error).with_context(failed),
        };
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        let listing = repository.list_tree().revision(commit).send().unwrap_or_default();
        discard_damaged(&folder, listing).with_context(failed)?;
        Ok(folder)
    }
}

/// Deletes each downloaded file that does not have the size in the hub's `listing`, and then fails. The client takes an
/// error page for the file that it asked for, and would keep it for good.
fn discard_damaged(folder: &Path, listing: Vec<RepoTreeEntry>) -> anyhow::Result<()> {
    let mut damaged = Vec::new();
    for entry in listing {
        let RepoTreeEntry::File { path: name, size, .. } = entry else { continue };
        let link = folder.join(Path::new(&name).file_name().unwrap_or_default());
        if link.metadata().is_ok_and(|file| file.is_file() && file.len() != size) && is_wanted(&name) {
            std::fs::remove_file(link.canonicalize()?)?;
            let _ = std::fs::remove_file(link);
            // Without the name of its revision, the incomplete folder is not taken for a cached model.
            let _ = std::fs::remove_file(folder.join("../../refs/main"));
            damaged.push(name);
        }
    }
    anyhow::ensure!(damaged.is_empty(), "the hub sent something else for {}. Try again", damaged.join(", "));
    Ok(())
}

fn is_wanted(name: &str) -> bool {
    WANTED.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end) && !name.contains('/'),
        None => name == *pattern,
    })
}

/// As Hugging Face's own tools read these variables.
fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").or_else(|_| std::env::var("TRANSFORMERS_OFFLINE"));
    value.is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// Whether the hub knows the model, and says so in time. A network that drops packets would keep a request for minutes.
fn hub_answers(owner: &str, name: &str) -> bool {
    let (sender, receiver) = std::sync::mpsc::channel();
    let repository = HFClient::builder().retry_max_attempts(0).build_sync().map(|client| client.model(owner, name));
    std::thread::spawn(move || sender.send(repository.and_then(|repository| repository.info().send()).is_ok()));
    receiver.recv_timeout(PATIENCE).unwrap_or(false)
}
