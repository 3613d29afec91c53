//! Large matrix products.

use crate::harness::{Bench, Outcome};
use crate::weights::{FOUR_BITS, check_product, normal, weight};
use lazuli::quant::Format;
use lazuli::{DType, Device};

/// The microseconds and the TFLOP/s of `[m, size]` times `[size, size]`.
fn time(bench: &Bench, gpu: &Device, m: usize, dtype: DType, format: Option<Format>) -> Outcome<(f64, f64)> {
    let (size, count) = bench.sized((4096, 10), (192, 1));
    let (w, xs) = (
        weight(gpu, 0, &[size, size], dtype, format)?,
        Vec::from_iter((1..=count).map(|seed| normal(gpu, seed, &[m.min(size), size], dtype))),
    );
    gpu.eval(&xs)?;
    check_product(&xs[0].matmul(w.t()), &xs[0], &w)?;
    let micros = bench.time(|| xs.iter().map(|x| x.matmul(w.t())).collect())? / count as f64;
    Ok((micros, 2e-6 * (xs[0].size() * size) as f64 / micros))
}

pub fn run(bench: &Bench) -> Outcome {
    let cases = [
        ("torch.float32", DType::F32, None),
        ("torch.float16", DType::F16, None),
        ("bf16", DType::BF16, None),
        ("4-bit", DType::F16, Some(FOUR_BITS)),
    ];
    for (name, dtype, format) in cases {
        let (micros, speed) = time(bench, &bench.gpu, 4096, dtype, format)?;
        bench.report(&format!("gemm {} {name}", bench.sized(4096, 192)), micros, &format!("{speed:.1} TFLOP/s"));
    }
    Ok(())
}
