//! The project's chores: `cargo xtask TASK`.

mod driver;

use anyhow::Result;
use std::process::ExitCode;
use xshell::{Shell, cmd};

const USAGE: &str = "usage: cargo xtask TASK
  demo                         scan, quantize and multiply sparsely, and watch the memory go back
  test [FILTER]                run all the tests that need no download
  test-models                  check the command on real models, which it downloads
  interop [PYTHON]             check that mlx-lm and transformers read our checkpoints; installs them unless given a Python
  bench [FILTER...] [--json]   run the benchmarks; --profile also prints the time of each kernel";

fn interop(sh: &Shell, cargo: &str, python: Option<&String>) -> Result<ExitCode> {
    if python.is_none() {
        let mlx = if cfg!(target_os = "macos") { "mlx" } else { "mlx[cpu]" };
        cmd!(sh, "python3 -m venv target/interop").run()?;
        cmd!(sh, "target/interop/bin/pip install --quiet {mlx} mlx-lm transformers torch").run()?;
    }
    let python = python.map_or("target/interop/bin/python", String::as_str);
    cmd!(sh, "{cargo} build --release --all-features --bin lazuli --target-dir target").run()?;
    cmd!(sh, "{python} tests/interop.py target/release/lazuli").run()?;
    Ok(ExitCode::SUCCESS)
}

fn run(task: &str, rest: &[String]) -> Result<ExitCode> {
    let sh = Shell::new()?;
    sh.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let cargo = std::env::var("CARGO").unwrap_or("cargo".into());
    let command = match task {
        "demo" => cmd!(sh, "{cargo} run --example demo"),
        "test" => cmd!(sh, "{cargo} test --all-features {rest...}"),
        "test-models" => cmd!(sh, "{cargo} test --all-features --test cli {rest...} -- --ignored --nocapture"),
        "interop" => return interop(&sh, &cargo, rest.first()),
        "bench" => cmd!(sh, "{cargo} bench --features lm --bench bench -- {rest...}"),
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::from(2));
        }
    };
    driver::ensure(&sh)?;
    // Mesa complains at every start if this is not set.
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").unwrap_or(std::env::temp_dir().into());
    command.env("XDG_RUNTIME_DIR", runtime).run()?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    arguments.split_first().map_or_else(|| run("", &[]), |(task, rest)| run(task, rest))
}
