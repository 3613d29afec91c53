//! A save that fails or is killed leaves the old checkpoint or the new one, whole.

use crate::*;
use lazuli::Error;
use std::cell::Cell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A folder of three shards among other files, inside a folder of its own.
fn old_checkpoint(root: &Path) -> PathBuf {
    let folder = root.join("model");
    save(&folder, &numbered(3, 1), 400);
    fs::create_dir(folder.join("logs")).unwrap();
    fs::write(folder.join("logs/run.txt"), "loss 0.1")
        .and(fs::write(folder.join("adapter.safetensors"), "mine"))
        .unwrap();
    std::os::unix::fs::symlink("logs/run.txt", folder.join("latest")).unwrap();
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

/// Checks that the folder has one whole checkpoint, by its index and by globbing, and says whether it is the new one.
fn is_new(folder: &Path) -> bool {
    let indexed = contents(&checkpoint::open(folder).unwrap());
    let shards = listing(folder).into_iter().filter(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    let globbed: Vec<_> = shards.flat_map(|name| contents(&checkpoint::open(folder.join(name)).unwrap())).collect();
    assert_eq!(globbed, indexed);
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
        let was_replaced = is_new(&folder);
        outcomes.push((finished, was_replaced));
        // The next save works, and clears away the half-written files.
        save(&folder, &numbered(4, 2), 800);
        assert!(is_new(&folder) && (was_replaced || listing(&root) == ["model"]));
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
