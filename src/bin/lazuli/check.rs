//! A short test of each kind of kernel against plain arithmetic on the CPU.

use anyhow::{Result, ensure};
use lazuli::quant::{Format, encode};
use lazuli::random::Key;
use lazuli::{Array, Attention, DType, Device, Error, Kernel, Quantized, Sparsity, Weight, bf16, f16, scan_n};

type Check = (&'static str, fn(&Device) -> Result<()>);

const FOUR_BITS: Option<Format> = Some(Format::Affine { bits: 4, group_size: 64 });

pub const CHECKS: &[Check] = &[
    ("arithmetic as written", arithmetic),
    ("maths", maths),
    ("half types", half_types),
    ("reductions", reductions),
    ("sorting and scattering", sorting),
    ("random numbers", random),
    ("loop of lanes", |gpu| recurrence(gpu, 4)),
    ("loop of coupled lanes", |gpu| recurrence(gpu, 64)),
    ("replayed loop", |gpu| recurrence(gpu, 300)),
    ("quantizing", quantizing),
    ("matvec, f16", |gpu| product(gpu, 1, DType::F16, None, 1.0)),
    ("matvec, 4 bits", |gpu| product(gpu, 3, DType::F32, FOUR_BITS, 1.0)),
    ("matvec, mxfp4", |gpu| product(gpu, 1, DType::F32, Some(Format::Mxfp4), 1.0)),
    ("matvec, subnormal scales", |gpu| product(gpu, 1, DType::F32, Some(Format::Q8_0), 1e-3)),
    ("matvec of one half vector", one_vector),
    ("formats read from files", stored_formats),
    ("paired products of 3 vectors", |gpu| small_batch(gpu, 3)),
    ("paired products of 11 vectors", |gpu| small_batch(gpu, 11)),
    ("a small batch of large bf16", |gpu| product(gpu, 9, DType::BF16, Some(Format::Mxfp4), 1e6)),
    ("matvec after a norm", normed),
    ("tiled product, f32", |gpu| product(gpu, 150, DType::F32, None, 1.0)),
    ("tiled product, f16", |gpu| product(gpu, 150, DType::F16, None, 1.0)),
    ("tiled product, large bf16", |gpu| product(gpu, 150, DType::BF16, FOUR_BITS, 1e6)),
    ("tiled product, a few rows by 8 bits", |gpu| product(gpu, 40, DType::F16, Some(Format::Q8_0), 1.0)),
    ("sparse products", sparse),
    ("experts, few tokens", |gpu| experts(gpu, 2)),
    ("experts, a few tokens each", |gpu| experts(gpu, 33)),
    ("experts, many tokens", |gpu| experts(gpu, 70)),
    ("attention, decoding", |gpu| attention(gpu, 1, DType::F32)),
    ("attention, prefill", |gpu| attention(gpu, 70, DType::F32)),
    ("attention, prefill in f16", |gpu| attention(gpu, 70, DType::F16)),
    ("a user's kernel", own_kernel),
    ("a bad index", bad_index),
];

/// Values from -1 to 1 with no simple pattern.
fn noise(gpu: &Device, shape: &[usize]) -> Array {
    let count = shape.iter().product::<usize>();
    gpu.from_vec((count..2 * count).map(|i| (i as f64).powi(2).sin() as f32).collect(), shape)
}

fn read(array: &Array) -> Result<Vec<f64>> {
    Ok(array.astype(DType::F32).to_vec::<f32>()?.into_iter().map(f64::from).collect())
}

/// Fails unless each element is within `tolerance` times the largest that is wanted.
fn compare(what: &str, got: &Array, want: impl IntoIterator<Item = f64>, tolerance: f64) -> Result<()> {
    let (got, want) = (read(got)?, Vec::from_iter(want));
    let bound = tolerance * want.iter().filter(|x| x.is_finite()).fold(0.0, |most: f64, x| most.max(x.abs()));
    ensure!(got.len() == want.len(), "{what}: {} elements, not {}", got.len(), want.len());
    for (i, (got, want)) in got.into_iter().zip(want).enumerate() {
        let is_close = got == want || (got - want).abs() <= bound || got.is_nan() && want.is_nan();
        ensure!(is_close, "{what}: element {i} is {got:e}, not {want:e}");
    }
    Ok(())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The expressions that a compiler would simplify.
fn arithmetic(gpu: &Device) -> Result<()> {
    let (a, b) = (gpu.array(&[1e8, f32::INFINITY, f32::NAN], [3]), gpu.array(&[1f32; 3], [3]));
    compare("the error of a sum", &(&b - ((&a + &b) - &a)), [1.0, f64::NAN, f64::NAN], 0.0)?;
    compare("a product with zero", &(&a * a.zeros_like()), [0.0, f64::NAN, f64::NAN], 0.0)?;
    let masked = gpu.arange(3).equal(1).select(f32::NEG_INFINITY, b);
    compare("a masked softmax", &masked.softmax(0), [0.5, 0.0, 0.5], 1e-6)
}

/// The arguments on which a compiler's fast maths goes wrong.
fn maths(gpu: &Device) -> Result<()> {
    let x = gpu.array(&[0.0, 1e-5, -0.7, -3.0, 44.0, 45.0, 1000.0, 1e9, f32::INFINITY, f32::NAN], [10]);
    let host = read(&x)?;
    let want = |f: fn(f64) -> f64| host.iter().copied().map(f);
    compare("tanh", &x.tanh(), want(f64::tanh), 1e-6)?;
    compare("sin", &x.sin(), want(f64::sin), 1e-6)?;
    compare("log", &x.log(), want(f64::ln), 1e-6)?;
    compare("exp", &(-&x).exp(), want(|x| (-x).exp()), 2e-6)?;
    compare("pow", &x.minimum(5).pow(3), want(|x| if x > 5.0 { 125.0 } else { x.powi(3) }), 1e-6)?;
    compare("round", &(gpu.arange(4) - 1.5).round(), [-2.0, 0.0, 0.0, 2.0], 0.0)?;
    compare("division", &(1 / &x), want(|x| f64::from(1.0 / x as f32)), 0.0)?;
    compare("comparison", &x.less(1), want(|x| f64::from(x < 1.0)), 0.0)
}

fn half_types(gpu: &Device) -> Result<()> {
    let x = noise(gpu, &[1001]) * gpu.linspace(-18.0, 12.0, 1001).exp();
    let host = x.to_vec::<f32>()?;
    ensure!(
        x.astype(DType::F16).to_vec::<f16>()?.into_iter().eq(host.iter().map(|&x| f16::from_f32(x))),
        "f16 rounds wrongly"
    );
    compare("bf16", &x.astype(DType::BF16), host.iter().map(|&x| bf16::from_f32(x).into()), 0.0)
}

fn reductions(gpu: &Device) -> Result<()> {
    let x = noise(gpu, &[3, 10_001]);
    let host = read(&x)?;
    let totals = Vec::from_iter(host.chunks(10_001).map(|row| row.iter().map(|x| x.exp()).sum::<f64>()));
    compare("softmax", &x.softmax(1), host.iter().enumerate().map(|(i, x)| x.exp() / totals[i / 10_001]), 1e-5)?;
    compare("max", &x.max(0), (0..10_001).map(|i| host[i].max(host[i + 10_001]).max(host[i + 20_002])), 0.0)?;
    compare("cumsum", &gpu.arange(3000).cumsum(0), (0..3000).map(|i| f64::from(i * (i + 1) / 2)), 0.0)
}

fn sorting(gpu: &Device) -> Result<()> {
    let (x, mut counts) = (noise(gpu, &[2500]), gpu.zeros([3], DType::I32));
    let mut sorted = read(&x)?;
    sorted.sort_by(f64::total_cmp);
    compare("sort", &x.sort(0), sorted.clone(), 0.0)?;
    compare("long sort", &x.repeat(5, 0).sort(0), sorted.iter().flat_map(|&x| [x; 5]), 0.0)?;
    counts.scatter_add(&(gpu.arange(8) % 3), &gpu.scalar(1), 0);
    compare("scatter_add", &counts, [3.0, 3.0, 2.0], 0.0)
}

/// A key from a seed is split on the CPU, and an array of keys on the GPU.
fn random(gpu: &Device) -> Result<()> {
    let key = Key::new(gpu, 7);
    let on_cpu = key.split::<2>().map(|key| key.data().to_vec::<u32>());
    ensure!(key.split_n(2).data().to_vec::<u32>()? == [on_cpu[0].clone()?, on_cpu[1].clone()?].concat(), "keys differ");
    compare("variance", &key.normal([50_000]).var(.., 0), [1.0], 0.03)
}

fn recurrence(gpu: &Device, width: usize) -> Result<()> {
    let (start, w) = (noise(gpu, &[3, width]), noise(gpu, &[width, width]) / (width as f32).sqrt());
    let (mut state, columns, mut want) = (read(&start)?, read(&w.t())?, Vec::new());
    for _ in 0..5 {
        want.extend(&state);
        state =
            state.chunks(width).flat_map(|h| columns.chunks(width).map(move |column| dot(h, column).tanh())).collect();
    }
    compare("rows", &scan_n(start, 5, |h| (h.matmul(&w).tanh(), h)).1, want, 2e-5)
}

fn quantizing(gpu: &Device) -> Result<()> {
    let w = noise(gpu, &[9, 128]);
    for format in [Format::Affine { bits: 3, group_size: 32 }, Format::Q4_0, Format::Mxfp4] {
        let is_same = w.quantize(format)?.codes().to_vec::<u32>()? == encode(format, &w.to_vec()?)?.codes;
        ensure!(is_same, "the codes of {format} differ");
    }
    Ok(())
}

/// Weights, and their values as the CPU works them out.
fn weights(
    gpu: &Device,
    shape: &[usize],
    dtype: DType,
    format: Option<Format>,
    gain: f32,
) -> Result<(Weight, Vec<f64>)> {
    let w = (noise(gpu, shape) * gain).astype(dtype);
    let Some(format) = format else { return Ok((w.clone().into(), read(&w)?)) };
    let w = w.astype(DType::F32);
    let mut encoded = encode(format, &w.to_vec()?)?;
    if matches!(format, Format::Q4_0 | Format::Q8_0) {
        encoded.scales.iter_mut().for_each(|scale| *scale = f16::from_f32(*scale).into());
    }
    let values = lazuli::quant::decode(format, &encoded)?;
    Ok((w.quantize(format)?.into(), values.into_iter().map(f64::from).collect()))
}

fn product(gpu: &Device, rows: usize, dtype: DType, format: Option<Format>, gain: f32) -> Result<()> {
    let (x, (weight, w)) = (noise(gpu, &[rows, 576]).astype(dtype), weights(gpu, &[70, 576], dtype, format, gain)?);
    let host = read(&x)?;
    let want = host.chunks(576).flat_map(|x| w.chunks(576).map(move |w| dot(x, w)));
    compare("product", &x.matmul(weight.t()), want, if dtype == DType::F32 { 1e-5 } else { 6e-3 })
}

/// Each width of code is unpacked in its own way.
fn one_vector(gpu: &Device) -> Result<()> {
    let formats = [2, 3, 4, 5, 6].map(|bits| Format::Affine { bits, group_size: 64 });
    formats.into_iter().chain([Format::Mxfp4]).try_for_each(|format| product(gpu, 1, DType::BF16, Some(format), 1.0))
}

/// The products against `dequantize`, which shares little of their code.
fn stored_formats(gpu: &Device) -> Result<()> {
    let x = noise(gpu, &[1, 512]).astype(DType::BF16);
    for format in [Format::Q2_K, Format::Q3_K, Format::IQ4_XS, Format::Fp8 { group_size: 128 }] {
        // With these bits clear, any scale is finite and below 1.
        let bytes = (0..format.ggml_bytes(9 * 512).unwrap_or(0)).map(|i| (i * i % 251) as u8 & 0xbb);
        let weight = Quantized::from_ggml(gpu, format, Vec::from_iter(bytes), [9, 512])?;
        let (host, w) = (read(&x)?, read(&weight.dequantize())?);
        compare(&format.to_string(), &x.matmul(weight.t()), w.chunks(512).map(|w| dot(&host, w)), 6e-3)?;
    }
    Ok(())
}

fn small_batch(gpu: &Device, vectors: usize) -> Result<()> {
    let x = noise(gpu, &[vectors, 512]).astype(DType::F16);
    let [a, b] = [1.0, -0.3].map(|gain| weights(gpu, &[3850, 512], DType::F16, FOUR_BITS, gain));
    let ((a, b), host) = ((a?, b?), read(&x)?);
    let want = host.chunks(512).flat_map(|x| a.1.chunks(512).zip(b.1.chunks(512)).map(|(a, b)| dot(x, a) - dot(x, b)));
    compare("product", &(x.matmul(a.0.t()) - x.matmul(b.0.t())), want, 2e-3)
}

fn normed(gpu: &Device) -> Result<()> {
    let (x, (weight, w)) = (noise(gpu, &[576]), weights(gpu, &[576, 576], DType::F32, FOUR_BITS, 1.0)?);
    let host = read(&x)?;
    let (gain, y) = ((576.0 / dot(&host, &host)).sqrt(), x.rms_norm(None, 0.0));
    compare("product", &y.matmul(weight.t()), w.chunks(576).map(|w| gain * dot(&host, w)), 1e-5)?;
    compare("norm", &y, host.iter().map(|x| gain * x), 1e-6)
}

fn sparse(gpu: &Device) -> Result<()> {
    let (x, scores) = (noise(gpu, &[256]), noise(gpu, &[1100]));
    let (weight, w) = weights(gpu, &[1100, 256], DType::F32, Some(Format::Q4_0), 1.0)?;
    let (host, kept, sparsity) = (read(&x)?, read(&scores.greater_equal(0))?, Sparsity::new(scores));
    let hidden = Vec::from_iter(w.chunks(256).zip(kept).map(|(w, kept)| kept * dot(&host, w)));
    let up = x.sparse_matmul(&weight, &sparsity);
    compare("up", &up, hidden.clone(), 1e-5)?;
    compare("up, in f16", &x.astype(DType::F16).sparse_matmul(&weight, &sparsity), hidden.clone(), 2e-3)?;
    let down = (0..256).map(|column| hidden.iter().zip(w.chunks(256)).map(|(h, w)| h * w[column]).sum());
    compare("down", &up.sparse_matmul_down(&weight, &sparsity), down, 1e-5)
}

fn experts(gpu: &Device, tokens: usize) -> Result<()> {
    let x = noise(gpu, &[tokens, 1, 1152]).astype(DType::F16);
    let ((weight, w), host) = (weights(gpu, &[7, 20, 1152], DType::F16, FOUR_BITS, 1.0)?, read(&x)?);
    let want = (0..tokens * 20).map(|i| dot(&host[i / 20 * 1152..][..1152], &w[(i / 20 % 7 * 20 + i % 20) * 1152..]));
    compare("product", &x.gather_matmul(weight.t(), None, Some(&(gpu.arange(tokens) % 7))), want, 2e-3)
}

fn attention(gpu: &Device, queries: usize, dtype: DType) -> Result<()> {
    let [q, cache] = [[1, 2, queries, 64], [1, 1, 200, 64]].map(|shape| noise(gpu, &shape).astype(dtype));
    let (host, keys, mut want) = (read(&q)?, read(&cache)?, Vec::new());
    for (row, query) in host.chunks(64).enumerate() {
        let seen = keys.chunks(64).take(150 - queries + row % queries + 1);
        let weights = Vec::from_iter(seen.map(|key| (dot(query, key) / 8.0).exp()));
        let sum =
            |feature: usize| weights.iter().zip(keys.chunks(64)).map(|(w, value)| w * value[feature]).sum::<f64>();
        want.extend((0..64).map(|feature| sum(feature) / weights.iter().sum::<f64>()));
    }
    let tolerance = if dtype == DType::F32 { 2e-5 } else { 2e-3 };
    compare("attention", &q.attention(&cache, &cache, &Attention::new().causal().length(150)), want, tolerance)
}

fn own_kernel(gpu: &Device) -> Result<()> {
    let source = "@group(0) @binding(0) var<storage> x: array<i32>;
        @group(0) @binding(1) var<storage, read_write> sum: atomic<i32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&x) { atomicAdd(&sum, x[id.x]); }
        }";
    let [sum] = Kernel::new("sum", source)?.call(&[&gpu.arange(101)], [(&[], DType::I32)], [101, 1, 1]);
    compare("sum", &sum, [5050.0], 0.0)
}

fn bad_index(gpu: &Device) -> Result<()> {
    let outcome = gpu.arange(3).take(&gpu.scalar(3), 0).eval();
    ensure!(matches!(outcome, Err(Error::Index(_))), "it gave {outcome:?}");
    Ok(())
}
