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

/// Parts of the names of the tests that each take lavapipe 20 seconds or more, in most cases to compile shaders.
const SLOW: [&str; 27] = [
    "adapters_get_the_gradient_of_the_loss",
    "attention::lengths_windows_caps_sinks_and_pages",
    "attention_tiles::heads_of_any_size",
    "attention_tiles::long_sums_are_split",
    "attention_tiles::the_gradient_has_a_gradient",
    "attention_tiles::the_gradient_of_a_half_gradient",
    "batches::a_crowded_pool_changes_no_token",
    "bodies::each_kind_of_step_is_right_in_one_kernel",
    "edges::a_hidden_key_has_no_effect_whatever_it_holds",
    "edges::a_query_that_sees_no_key",
    "edges::rows_and_columns_that_a_loss_leaves_out",
    "families::half_precision_and_eight_bits_stay_close",
    "gradients::products_and_attention",
    "graphs::properties::with_default_limits_and_no_features",
    "limits::long_chains_of_reductions",
    "products::properties::products_in_every_format",
    "quantization::mlx_affine",
    "rehearsals::when_the_driver_refuses_a_buffer",
    "running_gradients::along_short_and_long_rows_and_columns",
    "saving::a_first_tensor_past_the_limit",
    "sparse::properties::both_halves_of_a_sparse_layer",
    "sweep::products",
    "sweep::rows_and_columns",
    "transforms::forward_mode_agrees_with_reverse_mode",
    "transforms::vmap_of_any_operation",
    "tuning::every_candidate_is_right",
    "wide::each_row_is_right_in_its_first_dtype",
];

fn cargo_test(sh: &Shell) -> Cmd<'_> {
    cmd!(sh, "cargo test --features full")
}

/// The tests that `arguments` choose. Without any it leaves out the [`SLOW`] ones, and with `--all` none.
pub fn run(sh: &Shell, arguments: &[String]) -> Result<()> {
    let filters = Vec::from_iter(arguments.iter().filter(|&argument| argument != "--all"));
    if filters.is_empty() {
        sh.remove_path(SHADERS)?;
    }
    let skips = SLOW.into_iter().flat_map(|name| ["--skip", name]);
    let skips = ["--"].into_iter().chain(skips).filter(|_| arguments.is_empty());
    Ok(cargo_test(sh).args(filters).args(skips).env("LAZULI_TEST_SHADERS", sh.create_dir(SHADERS)?).run()?)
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
        "small_batches::a_few_vectors_rotate",
        "small_batches::each_way_of_decoding",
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
