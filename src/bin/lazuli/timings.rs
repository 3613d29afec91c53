//! The headline timings of one GPU, for a report. Each takes about a second, apart from compiling its kernels.

use anyhow::Result;
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Array, Attention, DType, Device, Weight, compile, scan_n};
use std::time::{Duration, Instant};

/// A name, a unit, and what measures it.
type Timing = (&'static str, &'static str, fn(&Device) -> Result<f64>);

pub const TIMINGS: &[Timing] = &[
    ("one small evaluation", "µs", round_trip),
    ("one dispatch of many", "µs", dispatches),
    ("upload", "GB/s", upload),
    ("elementwise", "GB/s", elementwise),
    ("matvec, f16", "GB/s", |gpu| matvec(gpu, None)),
    ("matvec, Q4_0", "GB/s", |gpu| matvec(gpu, Some(Format::Q4_0))),
    ("tiled product, f32", "GFLOP/s", |gpu| product(gpu, DType::F32, None)),
    ("tiled product, f16", "GFLOP/s", |gpu| product(gpu, DType::F16, None)),
    ("tiled product, Q4_0", "GFLOP/s", |gpu| product(gpu, DType::F16, Some(Format::Q4_0))),
    ("attention, decoding", "GB/s", attention),
    ("stacked scan", "million steps/s", scan),
    ("experts", "µs", |gpu| experts(gpu, Duration::ZERO)),
    // macOS unwires the buffers of a GPU that has been idle for a second, unless they are kept resident.
    ("experts after a pause", "µs", |gpu| experts(gpu, Duration::from_millis(1500))),
];

/// A software adapter gets a size that it can finish.
fn sized(gpu: &Device, size: usize) -> usize {
    if gpu.adapter().software { size / 16 } else { size }
}

fn random(gpu: &Device, shape: &[usize], dtype: DType) -> Result<Array> {
    let values = (Key::new(gpu, shape.len() as u64).uniform(shape) - 0.5).astype(dtype);
    Ok(values.eval().map(|()| values)?)
}

fn weight(gpu: &Device, shape: &[usize], dtype: DType, format: Option<Format>) -> Result<Weight> {
    let dense = Weight::from(random(gpu, shape, dtype)?);
    let weight = format.map_or(Ok(dense.clone()), |format| dense.quantize(format))?;
    Ok(gpu.eval(weight.arrays()).map(|()| weight)?)
}

/// The median seconds to evaluate what `work` gives and wait for it, each time after a `pause`.
fn seconds_after(pause: Duration, work: impl Fn() -> Array) -> Result<f64> {
    work().eval()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || times.len() < 200 && start.elapsed() < Duration::from_millis(300) {
        std::thread::sleep(pause);
        let clock = Instant::now();
        work().eval()?;
        times.push(clock.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64())
}

fn seconds(work: impl Fn() -> Array) -> Result<f64> {
    seconds_after(Duration::ZERO, work)
}

fn round_trip(gpu: &Device) -> Result<f64> {
    let x = random(gpu, &[256], DType::F32)?;
    Ok(1e6 * seconds(|| &x + 1)?)
}

fn dispatches(gpu: &Device) -> Result<f64> {
    let (x, w) = (random(gpu, &[1, 256], DType::F32)?, random(gpu, &[256, 256], DType::F32)?);
    let chain = compile(move |x: Array| (0..100).fold(x, |x, _| x.matmul(w.t()).tanh()));
    Ok(1e6 * seconds(|| chain.call(x.clone()))? / gpu.plan([&chain.call(x.clone())])?.dispatches() as f64)
}

fn upload(gpu: &Device) -> Result<f64> {
    // As when a model is loaded, no buffer is reused.
    gpu.trim()?;
    let len = sized(gpu, 1 << 26);
    let (x, start) = (gpu.from_vec(vec![1u32; len], [len]), Instant::now());
    x.eval()?;
    Ok(1e-9 * x.bytes() as f64 / start.elapsed().as_secs_f64())
}

fn elementwise(gpu: &Device) -> Result<f64> {
    let x = random(gpu, &[sized(gpu, 1 << 26)], DType::F32)?;
    Ok(2e-9 * x.bytes() as f64 / seconds(|| &x * 2 + 1)?)
}

/// Several matrices in series, each after a norm, as in decoding. Together they are too large for a cache.
fn matvec(gpu: &Device, format: Option<Format>) -> Result<f64> {
    let width = sized(gpu, 8192);
    let weights = (0..8).map(|_| weight(gpu, &[width, width], DType::F16, format)).collect::<Result<Vec<_>>>()?;
    let bytes: u64 = weights.iter().flat_map(Weight::arrays).map(Array::bytes).sum();
    let x = random(gpu, &[1, width], DType::F16)?;
    Ok(1e-9 * bytes as f64 / seconds(|| weights.iter().fold(x.clone(), |x, w| x.rms_norm(None, 1e-5).matmul(w.t())))?)
}

fn product(gpu: &Device, dtype: DType, format: Option<Format>) -> Result<f64> {
    let [rows, width] = [2048, 4096].map(|size| sized(gpu, size));
    let (x, w) = (random(gpu, &[rows, width], dtype)?, weight(gpu, &[width, width], dtype, format)?);
    Ok(2e-9 * (rows * width * width) as f64 / seconds(|| x.matmul(w.t()))?)
}

fn attention(gpu: &Device) -> Result<f64> {
    let shape = [1, 8, sized(gpu, 32_768), 128];
    let (keys, values) = (random(gpu, &shape, DType::F16)?, random(gpu, &shape, DType::F16)?);
    let queries = random(gpu, &[1, 32, 1, 128], DType::F16)?;
    Ok(2e-9 * keys.bytes() as f64 / seconds(|| queries.attention(&keys, &values, &Attention::new()))?)
}

fn scan(gpu: &Device) -> Result<f64> {
    let (start, steps) = (random(gpu, &[sized(gpu, 200_000)], DType::F32)?, 200);
    let rows = || scan_n(start.clone(), steps, |c| ((0.99 * &c + 0.01).tanh(), c)).1;
    Ok(1e-6 * (start.size() * steps) as f64 / seconds(rows)?)
}

/// One token reads 8 of 128 experts, so most of the buffer that it binds is not touched.
fn experts(gpu: &Device, pause: Duration) -> Result<f64> {
    let width = sized(gpu, 2048);
    let w = weight(gpu, &[128, 768, width], DType::F16, Some(Format::Q4_0))?;
    let (x, chosen) = (random(gpu, &[1, 1, width], DType::F16)?, gpu.arange(8) * 16);
    Ok(1e6 * seconds_after(pause, || x.gather_matmul(w.t(), None, Some(&chosen)))?)
}
