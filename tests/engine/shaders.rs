//! Every kernel variant validates, and translates for Metal, DX12 and Vulkan. That is not to say that they ran there.

use crate::common::*;
use crate::translate::{as_cpp, translate};
use crate::weights::{formats, makeable, random_weight};
use lazuli::{Array, Attention, DType, Device, Restriction, Sparsity, scan};
use rayon::prelude::*;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Arrays whose plans take every branch of every shader.
fn variants(gpu: &Device) -> Vec<Array> {
    let of = |shape: &[usize], dtype| gpu.from_source(Never, shape, dtype);
    let mut all = Vec::new();
    for dtype in DTYPES {
        let mut x = of(&[300, 77], dtype);
        all.extend(DTYPES.map(|to| x.t().astype(to)));
        all.extend([
            x.sum(0),
            x.argmax(1),
            x.take(&of(&[5], DType::I32), 1),
            x.pad(0, 1, 1, false),
            of(&[1 << 20], dtype).flip(0),
        ]);
        all.push(scan(x.at(0, 0), x.clone(), |c, x| (c.maximum(x), c)).1);
        all.push(
            scan(gpu.ones([3, 100], x.dtype()), gpu.arange(2), |c, _| (c.minimum(c.max(lazuli::KeepDims(1))), c)).1,
        );
        all.extend([x.cumsum(0), of(&[3000], dtype).sort(0), x.searchsorted(&x, lazuli::Side::Left)]);
        x.update(1, of(&[], DType::U32), &x.slice(1, ..3));
        all.push(x);
    }
    let x = of(&[5000], DType::F32);
    all.push(
        (x.sin().cos().tanh().sigmoid().erf().erfinv().lgamma().expm1().log1p().sqrt().rsqrt().pow(&x) % &x)
            .floor_divide(&x)
            .logaddexp(&x),
    );
    all.push(x.asin().acos().atan().sinh().cosh().asinh().acosh().atanh().erfc().ndtr().log_ndtr().ndtri().digamma());
    all.extend(
        [[1, 100_000, 1], [4000, 5, 1], [9, 500, 1], [2, 500, 50]].map(|shape| of(&shape, DType::F32).softmax(1)),
    );
    let key = lazuli::random::Key::new(gpu, 0);
    all.extend([key.split_n(3).normal([5]), key.randint([5], 0..9), key.resample(&x)]);
    for dtype in FLOATS {
        all.extend(makeable().into_iter().map(|format| of(&[9, 256], dtype).quantize(format).unwrap().dequantize()));
        for format in formats() {
            let [weight, experts] =
                [&[200, 2304][..], &[4, 50, 256]].map(|shape| random_weight(&mut Rng(1), gpu, format, dtype, shape));
            all.extend([1, 7, 100, 9000].map(|m| of(&[m, 2304], dtype).matmul(weight.t())));
            all.push(of(&[200, 100], dtype).t().matmul(&weight));
            let sparsity = Sparsity::new(of(&[2, 400], dtype)).row_map(of(&[200], DType::I32));
            all.push(of(&[2, 2304], dtype).sparse_matmul(&weight, &sparsity).sparse_matmul_down(&weight, &sparsity));
            all.extend([2, 90].map(|rows| {
                of(&[rows, 1, 256], dtype).gather_matmul(experts.t(), None, Some(&of(&[rows], DType::I32)))
            }));
        }
        let (x, weights) = (of(&[1, 256], dtype), [(); 3].map(|()| of(&[64, 256], dtype).t()));
        all.push(lazuli::stack(&[x.matmul(&weights[0]) * x.matmul(&weights[1]), x.matmul(&weights[2])], 0));
        let layer = [of(&[8, 30, 30, 16], dtype), of(&[32, 3, 3, 16], dtype)];
        let (y, pullback) = lazuli::vjp(layer, |[x, w]| x.conv2d(&w, &lazuli::Conv::new().padding(1)));
        all.extend(pullback.call(y));
        for (queries, dim) in [(3, 80), (70, 20)] {
            let (q, k) = (of(&[1, 4, queries, dim], dtype), of(&[1, 2, 90, dim], dtype));
            let (y, pullback) =
                lazuli::vjp([q.clone(), k.clone()], |[q, k]| q.attention(&k, &k, &Attention::new().window(9)));
            all.extend(pullback.call(y));
            let paged = Attention::new().pages(&gpu.array(&[2, 0, 1], [1, 3]), 30).sinks(&of(&[4], dtype));
            all.extend(
                [
                    Attention::new().causal(),
                    Attention::new().mask(&of(&[90], DType::Bool)),
                    paged.window(9).soft_cap(5.0),
                ]
                .map(|settings| q.attention(&k, &k, &settings)),
            );
        }
    }
    all
}

/// The arrays are only planned.
struct Never;

impl lazuli::Source for Never {
    fn read(&self, _: u64, _: &mut [u8]) -> lazuli::Result<()> {
        unreachable!("planning reads nothing")
    }
}

fn planned() -> BTreeSet<String> {
    let mut sources = BTreeSet::new();
    for device in [gpu(), portable(), &like(Restriction::Metal)] {
        for array in variants(device) {
            sources.extend(device.plan([&array]).unwrap().shaders());
        }
    }
    let mut large = windowed().from_source(Never, [3000], DType::U8).astype(DType::F32);
    large.update(0, windowed().scalar(1), &large.take(&windowed().arange(9), 0));
    sources.extend(windowed().plan([&large]).unwrap().shaders());
    sources
}

/// Those of `sources` that have a line which no earlier one has, leaving numbers aside.
fn distinct(sources: &BTreeSet<String>) -> Vec<&String> {
    let mut lines = BTreeSet::new();
    let mut is_new = |line: &str| lines.insert(line.replace(|c: char| c.is_ascii_digit(), ""));
    sources.iter().filter(|source| source.lines().filter(|line| is_new(line)).count() > 0).collect()
}

#[test]
fn every_variant_translates_to_msl_hlsl_and_spirv() {
    let sources = planned();
    assert!(sources.len() > 500, "{}", sources.len());
    distinct(&sources).into_iter().for_each(|source| drop(translate(source)));
}

fn files(folder: &Path) -> impl Iterator<Item = (PathBuf, String)> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
}

/// The shaders that other tests ran.
fn recorded() -> BTreeSet<String> {
    let folder = std::env::var_os("LAZULI_TEST_SHADERS").expect("`cargo xtask test-adapters` names the folder");
    files(folder.as_ref()).map(|file| file.1).collect()
}

#[test]
#[ignore = "`cargo xtask test-adapters` runs it last"]
fn every_branch_of_every_file_was_in_a_shader_that_ran() {
    // A shader has `/*file:line*/` for each `@if`, `@else` and `@unroll for` whose item it contains.
    let sources = recorded();
    let marks: BTreeSet<&str> = sources
        .iter()
        .flat_map(|source| source.split("/*"))
        .filter_map(|rest| Some(rest.split_once("*/")?.0))
        .collect();
    let mut missed = Vec::new();
    for (path, source) in files("shaders".as_ref()) {
        for (line, number) in source.lines().zip(1..) {
            let mark = format!("{}:{number}", path.file_stem().unwrap().display());
            // No software adapter has such fragments or barriers, or matrix units in a subgroup that is wide enough for
            // lanes to share a row. The compiler's own tests validate those branches.
            let needs_gpu = ["@if(FRAGMENT == 16u)", "@if(!IS_SOFTWARE)", "gap < SHARERS"];
            let can_run = !needs_gpu.iter().any(|text| line.contains(text));
            let is_branch = ["@if", "@else", "@unroll for"].iter().any(|word| line.contains(word));
            if is_branch && can_run && !marks.contains(&*mark) {
                missed.push(format!("{mark}: {}", line.trim()));
            }
        }
    }
    assert!(missed.is_empty(), "no test ran:\n{}", missed.join("\n"));
}

#[test]
fn three_lines_in_four_of_the_kernels_are_plain_wgsl() {
    let library = ["arithmetic", "codes", "dtypes", "maths", "random"]
        .map(|name| Path::new("shaders").join(name).with_extension("wgsl"));
    let kernels = Vec::from_iter(files("shaders".as_ref()).filter(|file| !library.contains(&file.0)));
    let lines = kernels.iter().flat_map(|file| file.1.lines()).map(str::trim);
    let code = Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with("//")));
    let special = code.iter().filter(|line| ["@if", "@else", "@unroll"].iter().any(|word| line.contains(word))).count();
    assert!(4 * special < code.len(), "{special} of {}", code.len());
}

#[test]
#[ignore = "`cargo xtask test-adapters` runs it last"]
fn shaders_pass_spirv_val_and_their_msl_is_well_typed() {
    let (sources, scratch) = (&planned() | &recorded(), tempfile::tempdir().unwrap());
    let chosen =
        if std::env::var_os("LAZULI_TEST_ALL").is_some() { sources.iter().collect() } else { distinct(&sources) };
    let accepts = |program: &str, arguments: &[&str], name: &str, contents: &[u8]| {
        std::fs::write(scratch.path().join(name), contents).unwrap();
        let output = Command::new(program).args(arguments).arg(name).current_dir(&scratch).output();
        let output = output.unwrap_or_else(|error| panic!("{program}: {error}"));
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
    };
    chosen.par_chunks(100).for_each(|batch| {
        let (name, mut cpp) = (format!("{:p}", batch[0]), include_str!("metal.hpp").to_owned());
        for (number, source) in batch.iter().enumerate() {
            let (mut spirv, msl) = translate(source);
            if source.contains("wgpu_cooperative_matrix") {
                // `OpCapability VulkanMemoryModelDeviceScope`. wgpu enables that feature, and naga omits to declare it.
                spirv.splice(5..5, [2 << 16 | 17, 5346]);
            }
            // Not Vulkan's further rules: naga breaks one for every workgroup array (wgpu's issue 7696).
            accepts("spirv-val", &["--target-env", "spv1.6"], &name, bytemuck::cast_slice(&spirv))
                .unwrap_or_else(|error| panic!("{error}\n{source}"));
            cpp += &as_cpp(&msl.unwrap_or_default(), number);
        }
        accepts(
            "g++",
            &["-std=c++17", "-fsyntax-only", "-fsingle-precision-constant", "-Wno-attributes", "-x", "c++"],
            &name,
            cpp.as_bytes(),
        )
        .unwrap_or_else(|error| panic!("{error}"));
    });
    println!("{} of {} shaders were checked", chosen.len(), sources.len());
}
