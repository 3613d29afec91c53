//! The tests that need more than `cargo test`: other adapters, fresh seeds, long runs and real models.

use crate::tools::{conda, path_with};
use anyhow::{Context, Result};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};
use xshell::{Cmd, Shell, cmd};

/// Where test binaries save the shaders that they compile.
const SHADERS: &str = "target/shaders";

/// A subgroup of lavapipe has one thread for each 32 of these bits.
const VECTOR_BITS: &str = "LP_NATIVE_VECTOR_WIDTH";

fn cargo_test(sh: &Shell) -> Cmd<'_> {
    cmd!(sh, "cargo test --features full")
}

pub fn all(sh: &Shell, filters: &[String]) -> Result<()> {
    if filters.is_empty() {
        sh.remove_path(SHADERS)?;
    }
    Ok(cargo_test(sh).args(filters).env("LAZULI_TEST_SHADERS", sh.create_dir(SHADERS)?).run()?)
}

/// The tests of kernels, or with `whole` all those of the engine, as other kinds of adapter would run them.
pub fn adapters(sh: &Shell, whole: bool) -> Result<()> {
    let tools = conda(sh, "adapters", &["mesa-lavapipe=26", "spirv-tools"])?;
    let mesa26 = tools.join(format!("share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH));
    let mesa26 = ("VK_DRIVER_FILES", mesa26.to_str().context("the path is not Unicode")?);
    let (metal, guarded) = (("LAZULI_TEST_LIKE", "metal"), ("LAZULI_TEST_GUARDED", "1"));
    let adapters: [&[(&str, &str)]; 5] = [
        &[("LAZULI_TEST_LIKE", "webgpu"), guarded],
        &[metal, (VECTOR_BITS, "128")],
        &[(VECTOR_BITS, "512")],
        &[mesa26, (VECTOR_BITS, "256"), guarded],
        &[mesa26, (VECTOR_BITS, "256"), metal],
    ];
    let _shaders = sh.push_env("LAZULI_TEST_SHADERS", sh.create_dir(SHADERS)?);
    // Mesa's cache would give one size of subgroup the code that was compiled for another.
    let _uncached = sh.push_env("MESA_SHADER_CACHE_DISABLE", "true");
    for adapter in adapters {
        eprintln!("with {adapter:?}");
        // Guards have nothing to say about arithmetic.
        let subset = ["--", "families::", "elementwise::"];
        let filters = &subset[..if whole { 0 } else { 3 - usize::from(adapter.contains(&guarded)) }];
        // Guards add to the plans and the buffers that some tests count.
        let settings = adapter.iter().copied().filter(|&setting| !whole || setting != guarded);
        cargo_test(sh).args(["--test", "engine"]).args(filters).envs(settings).run()?;
    }
    let products = [
        "small_batches::vectors_and_weights",
        "small_batches::twins",
        "products::small_cotangents",
        "products::a_tiled_product",
    ];
    let fragments = cargo_test(sh).args(["--test", "engine", "--", "attention_tiles::"]).args(products);
    fragments.envs([mesa26, (VECTOR_BITS, "256")]).run()?;
    // Only this driver has both dot products of bytes and subgroups of 16. Its matrix units crash with those.
    let clusters = cargo_test(sh).args(["--test", "engine", "--", "clusters::"]);
    clusters.envs([mesa26, (VECTOR_BITS, "512"), guarded]).run()?;
    let checks = cargo_test(sh).args(["--test", "engine", "--", "shaders::", "--ignored", "--nocapture"]);
    Ok(checks
        .env("PATH", path_with(&tools)?)
        .env(mesa26.0, mesa26.1)
        .envs(whole.then_some(("LAZULI_TEST_ALL", "1")))
        .run()?)
}

/// The kernels of a Mac, compiled for the CPU with fast maths as Metal compiles them. Older clangs assume less.
pub fn fast_math(sh: &Shell) -> Result<()> {
    let clang = conda(sh, "clang", &["clangxx=21"])?;
    Ok(cargo_test(sh).args(["--lib", "--", "fast_math::", "--ignored"]).env("PATH", path_with(&clang)?).run()?)
}

/// Real chat templates against transformers, and the command on real models.
pub fn models(sh: &Shell, whole: bool) -> Result<()> {
    cmd!(sh, "python3 -m venv target/templates").run()?;
    cmd!(sh, "target/templates/bin/pip install --quiet transformers==5.27.1 jinja2").run()?;
    // Only its templates are wanted.
    cmd!(sh, "target/templates/bin/pip install --quiet --no-deps trl==1.21.0").run()?;
    cmd!(sh, "target/templates/bin/python tests/lm/templates.py target/templates/rendered.json").run()?;
    let skipped = if whole { &[][..] } else { &["--skip", "slow_"] };
    Ok(cargo_test(sh).args(["--test", "lm", "--test", "cli", "--", "--ignored", "--nocapture"]).args(skipped).run()?)
}

/// The server on real models, through OpenAI's own client.
pub fn server(sh: &Shell) -> Result<()> {
    cmd!(sh, "python3 -m venv target/openai").run()?;
    cmd!(sh, "target/openai/bin/pip install --quiet openai").run()?;
    // Building the tests builds the command, with the same features as they have.
    cargo_test(sh).args(["--no-run", "--test", "serve", "--target-dir", "target"]).run()?;
    Ok(cmd!(sh, "target/openai/bin/python tests/openai_client.py target/debug/lazuli").run()?)
}

pub fn soak(sh: &Shell, seconds: Option<u64>) -> Result<()> {
    let soak = cargo_test(sh).args(["--test", "soak", "--test", "serve"]);
    let soak = soak.args(["--", "--ignored", "--nocapture", "--test-threads=1"]);
    Ok(soak.envs(seconds.map(|seconds| ("LAZULI_TEST_SECONDS", seconds.to_string()))).run()?)
}

/// Rounds of the property tests until the time is up. Each has a new seed, and every other one is guarded.
pub fn fuzz(sh: &Shell, seconds: u64) -> Result<()> {
    cargo_test(sh).args(["--no-run", "--test", "engine", "--test", "checkpoint"]).run()?;
    let end = Instant::now() + Duration::from_secs(seconds);
    for round in 0.. {
        let seed = RandomState::new().hash_one(round);
        // Kernels take a moment to compile, and files none.
        for (binary, cases) in [("engine", if seconds < 60 { 3 } else { 30 }), ("checkpoint", 200)] {
            let mut settings = vec![("PROPTEST_RNG_SEED", seed.to_string()), ("PROPTEST_CASES", cases.to_string())];
            settings.extend((round % 2 == 1).then(|| ("LAZULI_TEST_GUARDED", "1".into())));
            eprintln!("{}", settings.iter().map(|(name, value)| format!("{name}={value} ")).collect::<String>());
            cargo_test(sh).args(["--quiet", "--test", binary, "properties::"]).envs(settings).run()?;
        }
        if Instant::now() >= end {
            break;
        }
    }
    Ok(())
}

/// Checks that mlx-lm and transformers read converted models, installing them unless `python` has them.
pub fn interop(sh: &Shell, python: Option<&String>) -> Result<()> {
    if python.is_none() {
        let mlx = if cfg!(target_os = "macos") { "mlx" } else { "mlx[cpu]" };
        cmd!(sh, "python3 -m venv target/interop").run()?;
        cmd!(sh, "target/interop/bin/pip install --quiet {mlx} mlx-lm transformers torch").run()?;
    }
    let python = python.map_or("target/interop/bin/python", String::as_str);
    cmd!(sh, "cargo build --release --features full --bin lazuli --target-dir target").run()?;
    Ok(cmd!(sh, "{python} tests/interop.py target/release/lazuli").run()?)
}
