//! Positioned reads on an open file. Nothing is mapped, so a file that changes is an error and never a signal.

use crate::{Error, Result, Source};
use positioned_io::{Cursor, ReadAt};
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

/// What tells one version of a file from another. The time alone is too coarse.
#[derive(PartialEq)]
pub struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    inode: u64,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(metadata);
        #[cfg(not(unix))]
        let inode = 0;
        Self { len: metadata.len(), modified: metadata.modified().ok(), inode }
    }
}

pub struct OpenFile {
    pub path: PathBuf,
    pub len: u64,
    modified: Option<SystemTime>,
    file: File,
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = opened.map_err(|error| Error::file(path, error))?;
        Ok(Arc::new(Self { path: path.to_owned(), len: metadata.len(), modified: metadata.modified().ok(), file }))
    }

    /// The file from its start, for parsers.
    pub fn cursor(&self) -> Cursor<&File> {
        Cursor::new(&self.file)
    }

    pub fn error(&self, cause: impl ToString) -> Error {
        Error::file(&self.path, cause)
    }
}

impl Source for OpenFile {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact_at(offset, into);
        // Afterwards, so that a change during the read is seen too.
        let now = self.file.metadata().map_err(|error| self.error(error))?;
        if (now.len(), now.modified().ok()) != (self.len, self.modified) {
            return Err(self.error("it has changed since it was opened"));
        }
        read.map_err(|error| self.error(error))
    }
}
