//! Replacing several files of a folder, all or none, and touching nothing else. [`super::journal`] has the protocol.

use super::journal::{self, COMMITTED, Changes, JOURNAL, follow_links, sync_folder};
use crate::{Error, Result};
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// A save under way. Dropping it before the commit takes back all that it did.
pub struct Replacement {
    folder: PathBuf,
    changes: Changes,
    /// It stays locked, so saves to one folder take turns.
    journal: File,
    /// Whether the journal must stay, because some renames are done and others are not.
    is_half_done: bool,
    /// The folders that had to be made, innermost first.
    made: Vec<PathBuf>,
}

/// Creates the file `path`, which is to replace the `old` one. It gets the same mode, and where it can the same owner.
pub fn create_like(path: &Path, old: Option<&Metadata>) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true);
    let Some(old) = old else { return options.open(path) };
    #[cfg(unix)]
    let file = {
        use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
        let file = options.mode(old.mode() & 0o600).open(path)?;
        let _ = fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
        file
    };
    #[cfg(not(unix))]
    let file = options.open(path)?;
    // A file system without modes may refuse, and has none to keep.
    let _ = file.set_permissions(old.permissions());
    Ok(file)
}

/// A new journal in `folder`, locked, once any other save there has ended.
fn take_turn(folder: &Path) -> Result<File> {
    loop {
        match File::create_new(folder.join(JOURNAL)) {
            Ok(file) => {
                let _ = file.lock();
                // Another process may have found it first, and taken it for what a killed save left.
                if !journal::is_deleted(&file, folder) {
                    return Ok(file);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => journal::recover(folder, true)?,
            Err(error) => return Err(Error::file(folder, format!("cannot save in it: {error}"))),
        }
    }
}

impl Replacement {
    /// Starts to replace the files `written`, which appear in that order, and to remove the others that are `outdated`.
    pub fn begin(folder: &Path, written: Vec<String>, outdated: impl Fn(&str) -> bool) -> Result<Self> {
        let folder = &follow_links(Path::new(".").join(folder).components().as_path());
        let failed = |error| Error::file(folder, format!("cannot save in it: {error}"));
        let made = folder.ancestors().take_while(|ancestor| !ancestor.exists()).map(Path::to_owned).collect();
        fs::create_dir_all(folder).map_err(failed)?;
        let (journal, changes) = (take_turn(folder)?, Changes::new(written, Vec::new()));
        let mut replacement = Self { folder: folder.clone(), changes, journal, is_half_done: false, made };

        let changes = &mut replacement.changes;
        for entry in folder.read_dir().map_err(failed)? {
            let name = entry.map_err(failed)?.file_name().into_string().ok();
            let is_removed =
                |name: &String| outdated(name) && !changes.written.contains(name) && !folder.join(name).is_dir();
            changes.removed.extend(name.filter(is_removed));
        }
        let line = serde_json::to_string(changes).expect("names are text") + "\n";
        replacement.journal.write_all(line.as_bytes()).and_then(|()| replacement.journal.sync_all()).map_err(failed)?;
        Ok(replacement)
    }

    /// Creates the new file `name`. If there is no old one, it is like the first file for which `is_kin` holds.
    pub fn create(&self, name: &str, is_kin: impl Fn(&str) -> bool) -> io::Result<File> {
        let place = follow_links(&self.folder.join(name));
        let old = match place.metadata() {
            Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a file, so it cannot be replaced")),
            Ok(old) => Some(old),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            Err(_) => {
                let mut kin = self.changes.removed.iter().chain(&self.changes.written).filter(|other| is_kin(other));
                kin.find_map(|other| self.folder.join(other).metadata().ok())
            }
        };
        create_like(&self.changes.staged(&place), old.as_ref())
    }

    /// Puts the new files in place. `step` is called before each change, and only its first call can cancel the save.
    pub fn commit(mut self, step: &dyn Fn() -> Result<()>) -> Result<()> {
        let path = self.folder.join(JOURNAL);
        let failed = |error| Error::file(&path, error);
        step()?;
        sync_folder(&self.folder);
        let uncommitted = self.journal.metadata().map_err(failed)?.len();
        let mut done = Vec::new();
        let outcome =
            self.journal.write_all(COMMITTED.as_bytes()).and_then(|()| self.journal.sync_all()).map_err(failed);
        self.is_half_done = true;
        let outcome = outcome.and_then(|()| self.rename_all(&mut done, &|| drop(step())));
        let undo = || {
            done.iter().rev().try_for_each(|[from, to]| fs::rename(to, from))?;
            self.journal.set_len(uncommitted)
        };
        self.is_half_done = outcome.is_err() && undo().is_err();
        outcome
    }

    /// Does the renames, and notes each in `done`.
    fn rename_all(&self, done: &mut Vec<[PathBuf; 2]>, step: &dyn Fn()) -> Result<()> {
        // The file that a user knows is the first of a retirement, and the second of the other kind.
        for (known, renames) in self.changes.renames(&self.folder).into_iter().enumerate() {
            for rename in renames {
                step();
                let failed = |error| Error::file(&rename[known], format!("cannot replace it: {error}"));
                fs::rename(&rename[0], &rename[1]).map_err(failed)?;
                done.push(rename);
            }
            sync_folder(&self.folder);
        }
        step();
        Ok(())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if !self.is_half_done {
            // If this fails the journal stays, and the next save or reader tries again.
            let _ = self.changes.clean_up(&self.folder);
            // Only a save that failed leaves them empty.
            let _ = self.made.iter().try_for_each(fs::remove_dir);
        }
    }
}
