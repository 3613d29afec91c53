//! The argument that names a model, and fetching it.

use crate::progress::byte_bar;
use anyhow::{Context, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::ProgressBar;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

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
        let wanted = [
            "model*.safetensors",
            "model*.json",
            "*config.json",
            "tokenizer.json",
            "special_tokens_map.json",
            "chat_template.jinja",
        ];
        let download = hf_hub::HFClientSync::new()?
            .model(owner, name)
            .snapshot_download()
            .allow_patterns(wanted.map(String::from).to_vec())
            .progress(Download(byte_bar("downloading"), Mutex::default()))
            .send();
        download.with_context(|| format!("{id} is not a folder here, and could not be downloaded from Hugging Face"))
    }
}
