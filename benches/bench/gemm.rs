//! Large matrix products.

use crate::harness::{Bench, Outcome};
use crate::weights::{FOUR_BITS, check_product, normal, weight};
use lazuli::quant::Format;
use lazuli::{DType, Device, Options, TileShape, Tuning};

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

/// Tries tiles, for `src/kernels/tuning.rs`. One that does not fit in workgroup memory gives the built-in one's time.
pub fn sweep(bench: &Bench) -> Outcome {
    let tiles = [
        [128, 128, 32, 2, 2],
        [128, 128, 64, 2, 2],
        [128, 128, 64, 2, 4],
        [128, 128, 64, 4, 2],
        [128, 256, 32, 2, 4],
        [256, 128, 32, 4, 2],
        [64, 128, 64, 2, 4],
        [64, 64, 64, 2, 2],
        [64, 64, 128, 2, 4],
    ];
    let cases = [
        (4096, DType::F32, None),
        (4096, DType::F16, None),
        (4096, DType::F16, Some(FOUR_BITS)),
        (512, DType::F16, Some(Format::Q4_0)),
    ];
    for tile @ [rows, columns, depth, down, across] in tiles {
        let tuning = Tuning { matvec: None, tile: Some(TileShape { rows, columns, depth, down, across }) };
        let gpu = Device::with_options(Options { tuning, ..Options::default() })?;
        let results: Vec<_> =
            cases.into_iter().map(|(m, dtype, format)| time(bench, &gpu, m, dtype, format)).collect::<Outcome<_>>()?;
        let (times, speeds): (Vec<f64>, Vec<f64>) = results.into_iter().unzip();
        bench.report(
            &format!("tile {tile:?}"),
            times.iter().sum(),
            &format!("{speeds:.0?} TFLOP/s: f32, f16, 4-bit, and 4-bit by 512"),
        );
    }
    Ok(())
}
