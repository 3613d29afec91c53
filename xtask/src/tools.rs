//! Programs and drivers from conda-forge, installed under `target`.

use anyhow::{Context, Result};
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// The folder of an environment with `packages`, which is made on first use.
pub fn conda(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = sh.current_dir().join("target/tools").join(name);
    let (receipt, wanted) = (folder.join("receipt"), packages.join(" "));
    if sh.read_file(&receipt).ok().as_ref() != Some(&wanted) {
        sh.remove_path(&folder)?;
        let create =
            cmd!(sh, "micromamba create --quiet --yes --override-channels -c conda-forge -p {folder} {packages...}");
        create.run().context("this task needs micromamba: see https://mamba.readthedocs.io")?;
        sh.write_file(receipt, wanted)?;
    }
    Ok(folder)
}

/// `PATH`, with the programs of an environment first.
pub fn path_with(environment: &std::path::Path) -> Result<std::ffi::OsString> {
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    Ok(std::env::join_paths([environment.join("bin")].into_iter().chain(std::env::split_paths(&inherited)))?)
}
