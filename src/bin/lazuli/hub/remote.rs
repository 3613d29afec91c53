//! One commit of a repository on the hub, and downloading its files.

use super::progress::DownloadBar;
use super::request::is_relative;
use anyhow::{Context, Result, ensure};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFRepositorySync, RepoTypeModel};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

pub type Repository = HFRepositorySync<RepoTypeModel>;

/// How much of a GGUF file to ask for at first. Its header is mostly its vocabulary, which takes a few megabytes.
const FIRST_HEADER_BYTES: u64 = 1 << 20;

pub struct Remote<'a> {
    repository: &'a Repository,
    pub commit: String,
    /// The size of each file.
    pub sizes: BTreeMap<String, u64>,
}

/// A pattern that matches only `path`.
fn literal(path: &str) -> String {
    path.chars().map(|c| if "*?[]{}".contains(c) { format!("[{c}]") } else { c.into() }).collect()
}

impl<'a> Remote<'a> {
    pub fn list(repository: &'a Repository, revision: &str) -> Result<Self> {
        let commit = repository.info().revision(revision).send()?.sha.context("the hub names no commit")?;
        let listing = repository.list_tree().revision(&commit).recursive(true).send()?;
        let sizes = listing.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path, size, .. } if is_relative(&path) => Some((path, size)),
            _ => None,
        });
        Ok(Self { repository, commit, sizes: sizes.collect() })
    }

    /// Puts `paths` in the cache, and gives their folder. Unless `revision` is a commit, the cache then knows that
    /// folder by it.
    pub fn download(&self, paths: &[String], revision: &str) -> Result<PathBuf> {
        let patterns = paths.iter().map(|path| literal(path)).collect();
        let download = self.repository.snapshot_download().revision(revision).allow_patterns(patterns);
        let folder = download.progress(DownloadBar::new()).send()?;
        // The client takes an error page for the file that it asked for, and would keep it for good.
        let is_damaged =
            |path: &&String| folder.join(path).metadata().map(|file| file.len()).ok() != self.sizes.get(*path).copied();
        let damaged = Vec::from_iter(paths.iter().filter(is_damaged).map(String::as_str));
        for link in damaged.iter().map(|path| folder.join(path)) {
            let _ = link.canonicalize().and_then(std::fs::remove_file);
            let _ = std::fs::remove_file(link);
        }
        ensure!(damaged.is_empty(), "the hub sent something else for {}. Try again", damaged.join(", "));
        Ok(folder)
    }

    /// Writes a file in `folder` that has the name, the size and the header of the GGUF file `path`, and a hole for the
    /// rest.
    pub fn download_header(&self, path: &str, folder: &Path) -> Result<PathBuf> {
        let (copy, size) = (folder.join(Path::new(path).file_name().unwrap_or_default()), self.sizes[path]);
        let (mut file, mut len) = (File::create(&copy)?, 0);
        while len < size && lazuli::checkpoint::lacks_header(&copy) {
            let end = size.min(FIRST_HEADER_BYTES.max(2 * len));
            let download = self.repository.download_file_to_bytes().filename(path).revision(&self.commit);
            let bytes = download.range(len..end).send()?;
            ensure!(bytes.len() as u64 == end - len, "the hub does not send parts of files");
            file.write_all(&bytes)?;
            len = end;
        }
        file.set_len(size)?;
        Ok(copy)
    }
}
