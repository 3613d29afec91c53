//! Checks of what users will get: the package, on other systems and with the oldest compiler.

use crate::tools::{conda, path_with};
use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

const MAX_CRATE_BYTES: u64 = 2_000_000;
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The first is for build scripts.
const TARGETS: [&str; 3] = ["x86_64-unknown-linux-gnu", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

/// `cargo check` for macOS and Windows, with the oldest Rust that is supported. `npy` and `cli` are left out, since
/// they compile C.
pub fn cross(sh: &Shell) -> Result<()> {
    let version = env!("CARGO_PKG_RUST_VERSION");
    let libraries = TARGETS.map(|target| format!("rust-std-{target}={version}"));
    let compiler = format!("rust={version}");
    let packages = Vec::from_iter(["--no-deps", &compiler].into_iter().chain(libraries.iter().map(String::as_str)));
    let rust = conda(sh, "rust", &packages)?;
    let targets = TARGETS[1..].iter().map(|target| format!("--target={target}"));
    let check =
        cmd!(sh, "{rust}/bin/cargo check --locked --features speech,ndarray --target-dir target/cross {targets...}");
    Ok(check.env("PATH", path_with(&rust)?).env("RUSTFLAGS", "-D warnings").run()?)
}

/// Uses the packaged crate, and then the last commit through git, as a user would: from a folder outside the checkout.
pub fn package(sh: &Shell) -> Result<()> {
    let (root, outside) = (sh.current_dir(), sh.create_temp_dir()?);
    let (folder, url) = (outside.path(), format!("file://{}", root.display()));
    cmd!(sh, "cargo package --no-verify --target-dir target").run()?;
    let archive = root.join(format!("target/package/lazuli-{VERSION}.crate"));
    let bytes = archive.metadata()?.len();
    ensure!(bytes < MAX_CRATE_BYTES, "the crate has {bytes} bytes");
    cmd!(sh, "tar xf {archive} -C {folder}").run()?;
    let unpacked = folder.join(format!("lazuli-{VERSION}")).display().to_string();

    let tree = cmd!(sh, "cargo tree --edges normal --prefix none").read()?;
    let unwanted = ["tokenizers ", "hf-hub ", "reqwest ", "clap "].into_iter().find(|name| tree.contains(name));
    ensure!(unwanted.is_none(), "the default features need {unwanted:?}");

    let readme = sh.read_file("README.md")?;
    let example = readme.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next()).context("no example")?;
    let _shared = sh.push_env("CARGO_TARGET_DIR", root.join("target/package/build"));
    for (name, source) in [("from-crate", ["--path", &unpacked]), ("from-git", ["--git", &url])] {
        let _outside = sh.push_dir(folder);
        cmd!(sh, "cargo new --quiet --vcs none {name}").run()?;
        let _project = sh.push_dir(name);
        cmd!(sh, "cargo add --quiet lazuli {source...}").run()?;
        sh.write_file("src/main.rs", example)?;
        cmd!(sh, "cargo run --quiet").run()?;

        cmd!(sh, "cargo install --quiet --debug --root . {source...} lazuli --features cli").run()?;
        let (command, model) = (sh.current_dir().join("bin/lazuli"), root.join("tests/reference/data/tiny_llama"));
        let text = cmd!(sh, "{command} generate {model} --raw --ignore-eos --max-tokens 8 --prompt The").read()?;
        ensure!(!text.trim().is_empty(), "the installed command wrote nothing");
    }
    eprintln!("the crate has {bytes} bytes, and it and the git repository both work");
    Ok(())
}
