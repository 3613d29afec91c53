//! The journal of a save: which files of a folder it replaces, and whether it has passed the point of no return.
//!
//! A save first lists its files in `.lazuli-journal`, as one line of JSON, and keeps that file locked. It writes each
//! new file beside its place, as `.NAME.lazuli-ID-new`. A second line, `committed`, then makes the new checkpoint the
//! valid one. Renames follow: first every old file to `.NAME.lazuli-ID-old`, then every new one into place. So a reader
//! that knows nothing of journals finds some files of one checkpoint, and never files of both.
//!
//! Whoever finds the journal of a killed save finishes those renames if it was committed, and deletes its hidden files.

use super::shards::is_shard;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub const JOURNAL: &str = ".lazuli-journal";
pub const COMMITTED: &str = "committed\n";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 100_000_000;
/// As many symbolic links as Linux follows.
const MAX_LINKS: usize = 40;

/// What a save does to a folder.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    version: u32,
    /// It is in the names of the hidden files, since links can lead saves to different folders to the same place.
    id: u32,
    /// In the order in which they appear. The weights come last, so that they are never whole without the rest.
    pub written: Vec<String>,
    pub removed: Vec<String>,
}

/// A journal, as it was read.
#[derive(Debug, PartialEq)]
pub struct Journal {
    changes: Changes,
    is_committed: bool,
}

/// Whether `name` names a file directly inside a folder.
pub fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name() == Some(name.as_ref())
}

/// Where `path` leads through any symbolic links at its end, whether or not there is a file.
pub fn follow_links(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).last().unwrap_or_default()
}

fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether opening `path` failed with `error` because there was nothing. Another save may have put something there
/// since.
fn is_absent(path: &Path, error: &io::Error) -> bool {
    if error.kind() == io::ErrorKind::NotFound { !path.is_symlink() } else { !is_there(path) }
}

/// Makes the names in a folder durable. Not every system can.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder.join(".")).and_then(|folder| folder.sync_all());
}

impl Changes {
    pub fn new(written: Vec<String>, removed: Vec<String>) -> Self {
        Self { version: VERSION, id: RandomState::new().hash_one(()) as u32, written, removed }
    }

    fn hidden_beside(&self, place: &Path, ending: &str) -> PathBuf {
        let (name, ending) = (place.file_name().unwrap_or_default(), format!(".lazuli-{}-{ending}", self.id));
        place.with_file_name(OsString::from_iter([".".as_ref(), name, ending.as_ref()]))
    }

    /// Where the new file for `place` is written.
    pub fn staged(&self, place: &Path) -> PathBuf {
        self.hidden_beside(place, "new")
    }

    /// Where the old file of `place` waits until the save has succeeded.
    fn retired(&self, place: &Path) -> PathBuf {
        self.hidden_beside(place, "old")
    }

    /// The places of the written files, which are beyond any links, and those of the removed ones, which are not.
    fn places(&self, folder: &Path) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let written = self.written.iter().map(|name| follow_links(&folder.join(name)));
        (written.collect(), self.removed.iter().map(|name| folder.join(name)).collect())
    }

    /// The renames that are still to do after the commit: those that retire old files, and those that bring in new
    /// ones.
    pub fn renames(&self, folder: &Path) -> [Vec<[PathBuf; 2]>; 2] {
        let (mut written, removed) = self.places(folder);
        written.retain(|place| is_there(&self.staged(place)));
        let old = removed.iter().chain(written.iter().rev()).filter(|place| is_there(place));
        let retirements = old.map(|place| [place.clone(), self.retired(place)]).collect();
        [retirements, written.into_iter().map(|place| [self.staged(&place), place]).collect()]
    }

    /// Deletes the hidden files, and last the journal.
    pub fn clean_up(&self, folder: &Path) -> io::Result<()> {
        let (written, removed) = self.places(folder);
        let hidden = written
            .iter()
            .chain(&removed)
            .map(|place| self.retired(place))
            .chain(written.iter().map(|it| self.staged(it)));
        hidden.chain([folder.join(JOURNAL)]).filter(|path| is_there(path)).try_for_each(fs::remove_file)
    }
}

impl Journal {
    /// The journal in `folder`. One whose first line is not whole yet lists nothing.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(JOURNAL);
        let text = match File::open(&path).and_then(|file| io::read_to_string(file.take(MAX_BYTES))) {
            Ok(text) => text,
            Err(error) if is_absent(&path, &error) => return Ok(None),
            Err(error) => return Err(Error::file(&path, error)),
        };
        let Some((first, rest)) = text.split_once('\n') else {
            return Ok(Some(Self { changes: Changes::new(Vec::new(), Vec::new()), is_committed: false }));
        };
        let changes = serde_json::from_str::<Changes>(first).ok().filter(|changes| {
            changes.version == VERSION
                && changes.written.iter().all(|name| is_plain_name(name))
                && changes.removed.iter().all(|name| is_shard(name))
        });
        let unknown = || Error::file(&path, format!("it is not the journal of a save, of version {VERSION}"));
        Ok(Some(Self { changes: changes.ok_or_else(unknown)?, is_committed: rest == COMMITTED }))
    }

    /// Where the valid checkpoint's file `name` is, or would be.
    pub fn locate(&self, folder: &Path, name: &str) -> PathBuf {
        let (usual, has) =
            (folder.join(name), |names: &[String]| self.is_committed && names.iter().any(|it| it == name));
        let new = self.changes.staged(&follow_links(&usual));
        if has(&self.changes.removed) || has(&self.changes.written) && is_there(&new) { new } else { usual }
    }
}

/// Whether the journal that was opened as `file` has since been deleted.
pub fn is_deleted(file: &File, folder: &Path) -> bool {
    #[cfg(unix)]
    if file.metadata().is_ok_and(|metadata| std::os::unix::fs::MetadataExt::nlink(&metadata) == 0) {
        return true;
    }
    file.metadata().is_err() || !is_there(&folder.join(JOURNAL))
}

/// Finishes or clears away a killed save in `folder`. For one that is still running it either waits, or does nothing.
pub fn recover(folder: &Path, waits: bool) -> Result<()> {
    let path = folder.join(JOURNAL);
    let failed = |error| Error::file(&path, format!("cannot finish the save that left it: {error}"));
    // Some network file systems lock only files that are open for writing.
    let file = match OpenOptions::new().append(true).open(&path).or_else(|_| File::open(&path)) {
        Ok(file) => file,
        Err(error) if is_absent(&path, &error) => return Ok(()),
        Err(error) => return Err(failed(error)),
    };
    if waits {
        // A file system without locks cannot tell a running save from a killed one, and saves must still work there.
        let _ = file.lock();
    } else if file.try_lock().is_err() {
        return Ok(());
    }
    let Some(Journal { changes, is_committed }) = Journal::read(folder)?.filter(|_| !is_deleted(&file, folder)) else {
        return Ok(());
    };
    for renames in changes.renames(folder).iter().filter(|_| is_committed) {
        renames.iter().try_for_each(|[from, to]| fs::rename(from, to)).map_err(failed)?;
        sync_folder(folder);
    }
    changes.clean_up(folder).map_err(failed)
}
