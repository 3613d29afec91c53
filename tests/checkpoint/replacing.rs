//! A save touches only its own files, and one that fails or is killed leaves the old checkpoint or the new one, whole.

use crate::*;
use lazuli::Error;
use std::cell::Cell;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

/// A folder of three shards among other files, inside a folder of its own.
fn old_checkpoint(root: &Path) -> PathBuf {
    let folder = root.join("model");
    save(&folder, &numbered(3, 1), 400);
    fs::create_dir(folder.join("logs")).unwrap();
    fs::write(folder.join("logs/run.txt"), "loss 0.1")
        .and(fs::write(folder.join("adapter.safetensors"), "mine"))
        .unwrap();
    symlink("logs/run.txt", folder.join("latest")).unwrap();
    folder
}

/// Saves two shards over it, and calls `fault` at step number `at`. Says whether that step was reached.
fn save_with_fault(folder: &Path, at: usize, fault: impl Fn() -> Error) -> (lazuli::Result<()>, bool) {
    let steps = Cell::new(0);
    let progress = &|_, _| if steps.replace(steps.get() + 1) == at { Err(fault()) } else { Ok(()) };
    let outcome = checkpoint::save(
        folder,
        &numbered(4, 2),
        &SaveOptions { max_shard_bytes: 800, progress, ..SaveOptions::default() },
    );
    (outcome, steps.get() > at)
}

/// The tensors that a reader finds by the names of the shards alone.
fn globbed(folder: &Path) -> Vec<(String, String, Vec<u8>)> {
    let (elsewhere, names) = (tempfile::tempdir().unwrap(), listing(folder));
    let shards = names.iter().filter(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    let copies = shards
        .map(|name| fs::copy(folder.join(name), elsewhere.path().join(name)).map(|_| elsewhere.path().join(name)));
    copies.flat_map(|copy| contents(&checkpoint::open(copy.unwrap()).unwrap())).collect()
}

/// Checks that the folder has one whole checkpoint and nothing hidden, and says whether it is the new one.
fn is_new(folder: &Path) -> bool {
    let indexed = contents(&checkpoint::open(folder).unwrap());
    assert_eq!(globbed(folder), indexed);
    assert!(listing(folder).iter().all(|name| !name.starts_with('.')), "{:?}", listing(folder));
    assert!([contents(&numbered(3, 1)), contents(&numbered(4, 2))].contains(&indexed));
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    assert_eq!([read("latest"), read("logs/run.txt"), read("adapter.safetensors")], ["loss 0.1", "loss 0.1", "mine"]);
    assert!(folder.join("latest").is_symlink());
    indexed.len() == 4
}

#[test]
fn failing_at_each_step() {
    for at in 0.. {
        let root = tempfile::tempdir().unwrap();
        let folder = old_checkpoint(root.path());
        let identity = || ["", "logs", "adapter.safetensors"].map(|name| folder.join(name).metadata().unwrap().ino());
        let (before, (outcome, reached)) =
            (identity(), save_with_fault(&folder, at, || Error::Invalid("the disk is full".into())));
        assert_eq!((is_new(&folder), identity(), listing(&root)), (outcome.is_ok(), before, vec!["model".to_owned()]));
        if !reached {
            return assert!(at > 12 && outcome.is_ok());
        }
    }
}

#[test]
fn being_killed_at_each_step() {
    if let Some((at, folder)) = child_argument().as_ref().and_then(|argument| argument.split_once(' ')) {
        return save_with_fault(Path::new(folder), at.parse().unwrap(), || std::process::abort()).0.unwrap();
    }
    let mut outcomes: Vec<(bool, bool)> = Vec::new();
    while outcomes.last().is_none_or(|&(finished, _)| !finished) {
        let root = tempfile::tempdir().unwrap();
        let folder = old_checkpoint(root.path());
        let finished = in_child("ulimit -c 0", &format!("{} {}", outcomes.len(), folder.display())).status.success();
        // A reader that knows nothing of journals finds parts of one checkpoint only.
        let seen = globbed(&folder);
        assert!(
            [numbered(3, 1), numbered(4, 2)].iter().any(|one| seen.iter().all(|tensor| contents(one).contains(tensor)))
        );
        // The next save works whether or not a reader came first.
        let twin = root.path().join("twin");
        assert!(Command::new("cp").arg("-a").args([&folder, &twin]).status().unwrap().success());
        outcomes.push((finished, is_new(&folder)));
        for folder in [folder, twin] {
            save(&folder, &numbered(4, 2), 800);
            assert!(is_new(&folder) && listing(&root) == ["model", "twin"]);
        }
    }
    assert!(outcomes.len() > 12 && outcomes.is_sorted() && !outcomes[0].1, "{outcomes:?}");
}

#[test]
fn saves_to_one_folder_at_once_do_not_mix() {
    let root = tempfile::tempdir().unwrap();
    let folder = &old_checkpoint(root.path());
    std::thread::scope(|scope| {
        for (count, version, limit) in [(3, 1, 400), (4, 2, 800), (4, 2, 9999)] {
            scope.spawn(move || (0..10).for_each(|_| save(folder, &numbered(count, version), limit)));
        }
    });
    is_new(folder);
    assert_eq!(listing(&root), ["model"]);
}

#[test]
fn others_can_read_the_checkpoint_and_write_beside_it_during_saves() {
    let root = tempfile::tempdir().unwrap();
    let (folder, is_done) = (&old_checkpoint(root.path()), &AtomicBool::new(false));
    let meanwhile = || (0..).take_while(|_| !is_done.load(Ordering::Relaxed));
    let names = |number: usize| [format!("logs/{number}"), format!("note{number}")].map(|name| folder.join(name));
    let written = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            meanwhile().take(2000).flat_map(names).inspect(|file| fs::write(file, "mine").unwrap()).collect()
        });
        scope.spawn(|| {
            let versions = [numbered(3, 1), numbered(4, 2)].map(|files| contents(&files));
            meanwhile().for_each(|_| assert!(versions.contains(&contents(&checkpoint::open(folder).unwrap()))));
        });
        for _ in 0..30 {
            save(folder, &numbered(3, 1), 400);
            save(folder, &numbered(4, 2), 800);
        }
        is_done.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    assert!(is_new(folder) && Vec::into_iter(written).all(|file| file.exists()));
}

#[test]
fn modes_and_links_are_kept_and_what_cannot_be_read_is_left_alone() {
    let root = tempfile::tempdir().unwrap();
    let [folder, link, far] = ["model", "link", "far"].map(|name| root.path().join(name));
    let set_mode = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    let mode = |name: &str| folder.join(name).metadata().unwrap().mode() & 0o777;
    save(&folder, &numbered(3, 1), 9999);
    let weights = folder.join("model.safetensors");
    fs::rename(&weights, &far)
        .and_then(|()| symlink("../far", &weights))
        .and_then(|()| symlink("model", &link))
        .unwrap();
    fs::create_dir(folder.join("lost+found")).unwrap();
    for (path, mode) in [(&far, 0o600), (&folder.join("lost+found"), 0), (&folder, 0o750)] {
        set_mode(path, mode);
    }

    save(&link, &numbered(4, 2), 9999);
    assert!(link.is_symlink() && weights.is_symlink() && listing(&root) == ["far", "link", "model"]);
    assert_eq!(contents(&checkpoint::open(&far).unwrap()), contents(&numbered(4, 2)));
    assert_eq!([mode("model.safetensors"), mode("lost+found"), mode("")], [0o600, 0, 0o750]);
    // Private weights stay private under new names, also where the folder's parent cannot be written.
    set_mode(root.path(), 0o500);
    save(&folder, &numbered(4, 2), 800);
    assert_eq!(mode("model-00002-of-00002.safetensors"), 0o600);
    [root.path(), &folder.join("lost+found")].into_iter().for_each(|path| set_mode(path, 0o700));
}
