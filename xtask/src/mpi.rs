//! The `mpi` feature, which needs an MPI library to link with and libclang to read its header.

use crate::tools::{conda, path_with};
use anyhow::Result;
use std::path::Path;
use xshell::{Shell, cmd};

const TARGETS: [&str; 4] = ["--features", "mpi", "--test", "mpi"];

/// Runs `task` with MPICH from conda-forge, and gives it the folder of that.
pub fn with_library(sh: &Shell, task: fn(&Shell, &Path) -> Result<()>) -> Result<()> {
    let tools = conda(sh, "mpi", &["mpich=5", "libclang=22"])?;
    // This libclang comes without the headers of a compiler, and this `mpicc` without a compiler.
    let headers = format!("-isystem {}", cmd!(sh, "cc -print-file-name=include").read()?);
    let _environment = [
        sh.push_env("PATH", path_with(&tools)?),
        sh.push_env("MPICH_CC", "cc"),
        sh.push_env("LIBCLANG_PATH", tools.join("lib")),
        sh.push_env("BINDGEN_EXTRA_CLANG_ARGS", headers),
        // The feature makes most dependencies build again, and its tests are too short to repay optimizing them.
        sh.push_env("CARGO_PROFILE_DEV_OPT_LEVEL", "0"),
    ];
    task(sh, &tools)
}

pub fn check(sh: &Shell, _: &Path) -> Result<()> {
    cmd!(sh, "cargo clippy --locked --lib {TARGETS...} -- -D warnings").run()?;
    Ok(cmd!(sh, "cargo doc --locked --no-deps --features mpi").env("RUSTDOCFLAGS", "-D warnings").run()?)
}

pub fn test(sh: &Shell, tools: &Path) -> Result<()> {
    let _libraries = sh.push_env("LD_LIBRARY_PATH", tools.join("lib"));
    cmd!(sh, "cargo test --locked --features mpi --doc distributed").run()?;
    Ok(cmd!(sh, "cargo test --locked {TARGETS...} -- --test-threads=1").run()?)
}
