//! The file in which [`Device::tune`](crate::Device::tune) keeps what it found for one adapter, and the one
//! that has the outcome of its first check.

use super::Adapter;
use crate::plan::{Caps, Class, Settings, TuningProfile};
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    driver: String,
    /// Those that differ from the built-in ones.
    settings: Settings,
}

pub struct TuningFile {
    pub path: PathBuf,
    driver: String,
}

impl TuningFile {
    /// One adapter has a file for each set of features that it is opened with, since those decide the kernels.
    pub fn new(folder: &Path, adapter: &Adapter, caps: &Caps) -> Self {
        let features = [caps.subgroup_size().unwrap_or(0), caps.matrix_side.unwrap_or(0), caps.workgroup_bytes >> 10];
        let name = format!("{} {} {features:?}", adapter.name, adapter.backend).to_lowercase();
        let words = Vec::from_iter(name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()));
        Self { path: folder.join(words.join("-") + ".json"), driver: adapter.driver.clone() }
    }

    /// The file for the outcome of checking the adapter's features.
    pub fn of_checks(folder: &Path, adapter: &Adapter, caps: &Caps) -> Self {
        let file = Self::new(folder, adapter, caps);
        Self { path: file.path.with_extension("checked.json"), ..file }
    }

    pub fn load(&self, class: Class) -> Option<TuningProfile> {
        TuningProfile::with(class, &self.settings()?)
    }

    /// There are none if the file is missing or damaged, or is for another driver or for other kernels.
    pub fn settings(&self) -> Option<Settings> {
        let Contents { version, driver, settings } = serde_json::from_slice(&std::fs::read(&self.path).ok()?).ok()?;
        Some(settings).filter(|_| version == VERSION && driver == self.driver)
    }

    /// An empty file beside the real one, which is deleted when it is dropped.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        let folder = self.path.parent().expect("it was joined to one");
        std::fs::create_dir_all(folder)?;
        NamedTempFile::new_in(folder)
    }

    /// A program that opens a device meanwhile finds the old file or the new one, whole.
    pub fn store(&self, settings: Settings) -> io::Result<()> {
        let mut file = self.draft()?;
        serde_json::to_writer_pretty(&mut file, &Contents { version: VERSION, driver: self.driver.clone(), settings })?;
        writeln!(file)?;
        Ok(file.persist(&self.path).map(drop)?)
    }
}
