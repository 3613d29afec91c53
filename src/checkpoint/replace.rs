//! Replacing several files of a folder in one step.
//!
//! No rename can do that, but two folders can be exchanged. So the new files are written to a hidden folder beside the
//! real one, which also gets a hard link to everything else, and the two are exchanged. The real folder, now hidden, is
//! brought up to date and exchanged back: it may be someone's working directory, and it keeps its owner and permissions.

use crate::{Error, Result};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// In the hidden folder, a file that its maker keeps locked.
const LOCK: &str = "lock";
/// Present while the hidden folder may hold the real one, which must then never be deleted.
const EXCHANGED: &str = "exchanged";

pub struct Replacement {
    target: PathBuf,
    hidden: TempDir,
    staged: PathBuf,
    _lock: File,
}

#[cfg(any(target_os = "linux", target_os = "macos"))]
fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)?;
    File::open(a.parent().unwrap_or(a))?.sync_all()
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn exchange(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn names(folder: &Path) -> io::Result<Vec<OsString>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Makes `to` show what `from` does, sharing its files.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    if !metadata.is_dir() {
        return fs::hard_link(from, to);
    }
    fs::create_dir(to)?;
    names(from)?.iter().try_for_each(|name| mirror(&from.join(name), &to.join(name)))?;
    fs::set_permissions(to, metadata.permissions())
}

impl Replacement {
    pub fn begin(folder: &Path) -> Result<Self> {
        Self::try_begin(folder).map_err(|error| Error::file(folder, format!("cannot start to save: {error}")))
    }

    fn try_begin(folder: &Path) -> io::Result<Self> {
        let target =
            if folder.exists() { folder.canonicalize()? } else { std::path::absolute(folder)?.components().collect() };
        let (Some(parent), Some(name), false) = (target.parent(), target.file_name(), target.is_file()) else {
            return Err(io::Error::other("it must be a folder inside another"));
        };
        fs::create_dir_all(parent)?;
        let prefix = format!(".{}.saving-", name.display());
        // What a killed save left behind.
        for old in names(parent)?
            .iter()
            .filter(|name| name.to_string_lossy().starts_with(&prefix))
            .map(|name| parent.join(name))
        {
            if !old.join(EXCHANGED).exists() && File::open(old.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(old);
            }
        }
        let hidden = tempfile::Builder::new().prefix(&prefix).tempdir_in(parent)?;
        let (lock, staged) = (File::create(hidden.path().join(LOCK))?, hidden.path().join("files"));
        lock.lock()?;
        fs::create_dir(&staged)?;
        Ok(Self { target, hidden, staged, _lock: lock })
    }

    /// Where to write the new files.
    pub fn path(&self) -> &Path {
        &self.staged
    }

    /// Puts the new files in place, and removes the old ones that are `outdated`. `step` is called before each change,
    /// and until the first exchange an error from it cancels.
    pub fn commit(mut self, outdated: &dyn Fn(&str) -> bool, step: &dyn Fn() -> Result<()>) -> Result<()> {
        let target = self.target.clone();
        let failed = |error: io::Error| {
            Error::file(&target, format!("cannot replace its checkpoint, so save to a new folder: {error}"))
        };
        // Saves take turns from here, or one could exchange the other's stand-in.
        let turn = File::open(self.hidden.path().join("..")).ok();
        turn.iter().for_each(|parent| drop(parent.lock()));
        step()?;
        if !target.exists() {
            return fs::rename(&self.staged, &target).map_err(failed);
        }
        let new = names(&self.staged).map_err(failed)?;
        let is_replaced = |name: &OsString| new.contains(name) || name.to_str().is_some_and(outdated);
        let (old, others): (Vec<_>, Vec<_>) = names(&target).map_err(failed)?.into_iter().partition(is_replaced);
        others.iter().try_for_each(|name| mirror(&target.join(name), &self.staged.join(name))).map_err(failed)?;
        target
            .metadata()
            .and_then(|metadata| fs::set_permissions(&self.staged, metadata.permissions()))
            .map_err(failed)?;
        step()?;
        File::create(self.hidden.path().join(EXCHANGED))
            .and_then(|_| exchange(&target, &self.staged))
            .map_err(failed)?;

        // The new checkpoint is in place. If the real folder cannot be brought back, it is left hidden, not deleted.
        let restored = self.restore(&old, &new, &others, &|| drop(step()));
        self.hidden.disable_cleanup(restored.is_err());
        Ok(())
    }

    fn restore(&self, old: &[OsString], new: &[OsString], others: &[OsString], step: &dyn Fn()) -> io::Result<()> {
        let (target, staged) = (&self.target, &self.staged);
        for name in old {
            step();
            fs::remove_file(staged.join(name))?;
        }
        for name in new {
            step();
            fs::hard_link(target.join(name), staged.join(name))?;
        }
        step();
        exchange(target, staged)?;
        step();
        // Whatever another program put in the stand-in during those moments.
        let added = names(staged)?.into_iter().filter(|name| !new.contains(name) && !others.contains(name));
        added.into_iter().try_for_each(|name| fs::rename(staged.join(&name), target.join(name)))
    }
}
