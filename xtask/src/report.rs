//! Builds the benchmarks and their peers, for `benches/peers/report.py` to run.

use crate::tools::conda;
use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub fn run(sh: &Shell, python: &str) -> Result<()> {
    let llama = conda(sh, "llama", &["llama.cpp"])?.join("bin/llama-bench");
    cmd!(sh, "cargo build --release --manifest-path benches/peers/burn/Cargo.toml --target-dir target/burn").run()?;
    let built = cmd!(
        sh,
        "cargo build --release --features cli --bin lazuli --bench bench --message-format json-render-diagnostics"
    )
    .read()?;
    let messages = built.lines().map(serde_json::from_str).collect::<Result<Vec<serde_json::Value>, _>>()?;
    let executable = |name: &str| {
        let mut own = messages.iter().filter(|message| message["target"]["name"] == name);
        own.find_map(|message| message["executable"].as_str()).with_context(|| format!("cargo built no `{name}`"))
    };
    let (bench, lazuli, burn) = (executable("bench")?, executable("lazuli")?, "target/burn/release/burn-peer");
    let programs = ["--bench", bench, "--lazuli", lazuli, "--peer", burn];
    Ok(cmd!(sh, "{python} benches/peers/report.py target/report {programs...} --llama-bench {llama}").run()?)
}
