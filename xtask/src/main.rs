//! The project's chores: `cargo xtask TASK`.

mod driver;
mod mpi;
mod release;
mod report;
mod tests;
mod tools;

use anyhow::{Context, Result};
use std::process::ExitCode;
use xshell::{Shell, cmd};

const USAGE: &str = "usage: cargo xtask TASK
  demo                         scan, sample, quantize and multiply sparsely, and watch the memory go back
  test [--all | FILTER]        run the tests that need no download; without an argument, not the slowest
  test-adapters [--all]        after `test --all`: run kernels as other adapters would, and list any that no test ran
  test-fast-math               run the MSL of kernels on the CPU, compiled by clang with fast maths
  test-models [--all]          check chat templates and the command on real ones, which it downloads
  test-server                  check `lazuli serve` on real models with OpenAI's Python client
  check-mpi                    install MPI, and lint the feature and its docs
  test-mpi                     install MPI, and run jobs of 1, 2 and 4 processes
  fuzz [SECONDS]               run the property tests with fresh seeds; 60 seconds by default
  soak [SECONDS]               check that memory levels off; 600 seconds on a CPU and 180 on a GPU by default
  interop [PYTHON]             check that mlx-lm and transformers read our checkpoints; installs them unless given a Python
  cross                        `cargo check` for macOS and Windows, with the oldest supported Rust
  package                      build the crate, and use it and the git repository from outside
  bench [FILTER...] [--json]   run the benchmarks; --profile also prints the time of each kernel
  bench wide [--seed N]        check and time every operation at shapes from the seed; --only TEXT picks rows
  report [PYTHON]              run all benchmarks beside their peers, and write tables and charts to target/report";

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (task, rest) = arguments.split_first().map_or(("", &[][..]), |(task, rest)| (task, rest));
    let whole = rest.iter().any(|flag| flag == "--all");
    let seconds = || rest.first().map(|text| text.parse().context("that is not a number of seconds")).transpose();
    let run: &dyn Fn(&Shell) -> Result<()> = match task {
        "demo" => &|sh| Ok(cmd!(sh, "cargo run --package demo --profile demo").run()?),
        "test" => &|sh| tests::run(sh, rest),
        "test-adapters" => &|sh| tests::adapters(sh, whole),
        "test-fast-math" => &tests::fast_math,
        "test-models" => &|sh| tests::models(sh, whole),
        "test-server" => &tests::server,
        "check-mpi" => &|sh| mpi::with_library(sh, mpi::check),
        "test-mpi" => &|sh| mpi::with_library(sh, mpi::test),
        "fuzz" => &|sh| tests::fuzz(sh, seconds()?.unwrap_or(60)),
        "soak" => &|sh| tests::soak(sh, seconds()?),
        "interop" => &|sh| tests::interop(sh, rest.first()),
        "cross" => &release::cross,
        "package" => &release::package,
        "bench" => &|sh| Ok(cmd!(sh, "cargo bench --features lm --bench bench -- {rest...}").run()?),
        "report" => &|sh| report::run(sh, rest.first().map_or("python3", String::as_str)),
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::from(2));
        }
    };
    let sh = Shell::new()?;
    sh.change_dir(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask is in the workspace")?);
    driver::ensure(&sh)?;
    // Mesa complains at every start if this is not set.
    sh.set_var("XDG_RUNTIME_DIR", std::env::var_os("XDG_RUNTIME_DIR").unwrap_or(std::env::temp_dir().into()));
    run(&sh).map(|()| ExitCode::SUCCESS)
}
