//! The argument that names a model.

use crate::hub::{self, Check, Request};
use anyhow::{Context, ensure};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Source {
    /// A folder, a .safetensors or .gguf file, or a Hugging Face id: OWNER/REPO, OWNER/REPO:Q4_0, OWNER/REPO/FILE.gguf
    model: PathBuf,
    /// The branch, tag or commit of a model on Hugging Face [default: main]
    #[arg(long)]
    revision: Option<String>,
}

impl Source {
    /// What the model is called: its id, or the last part of its path.
    pub fn name(&self) -> String {
        let local = self.model.canonicalize().ok().and(std::path::absolute(&self.model).ok());
        local.as_deref().and_then(Path::file_name).unwrap_or(self.model.as_os_str()).to_string_lossy().into_owned()
    }

    /// Where the model is on this machine. One on Hugging Face is downloaded to the usual cache first.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        self.fetch(None)
    }

    /// As [`Source::path`], but no weights are downloaded unless `check` passes. It gets a folder that has all but the
    /// weights, or a GGUF file that has only its header.
    pub fn checked_path(&self, check: impl Fn(&Path) -> lazuli::Result<()>) -> anyhow::Result<PathBuf> {
        self.fetch(Some(&check))
    }

    fn fetch(&self, check: Option<Check>) -> anyhow::Result<PathBuf> {
        let id = self.model.to_string_lossy();
        if self.model.exists() {
            ensure!(self.revision.is_none(), "{id} is on this machine, and --revision is for a model on Hugging Face");
            return Ok(self.model.clone());
        }
        let request = Request::parse(&id).with_context(|| format!("{id}: there is no such file or folder"))?;
        hub::fetch(&request, self.revision.as_deref().unwrap_or("main"), check)
    }
}
