//! Matrix-vector products, with weights rotated so that they come from memory and not from the cache.

use crate::harness::{Bench, Outcome, check, floats};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Array, DType, Device, MatvecShape, Options, Weight, compile};

const FOUR_BITS: Format = Format::Affine { bits: 4, group_size: 64 };

fn shapes(bench: &Bench) -> [(usize, usize); 3] {
    bench.sized([(4096, 4096), (14336, 4096), (4096, 14336)], [(256, 256), (896, 256), (256, 896)])
}

fn bytes(weight: &Weight) -> f64 {
    weight.arrays().iter().map(|array| array.size() * array.dtype().size()).sum::<usize>() as f64
}

/// The microseconds and the GB/s of one product.
fn time_matvec(bench: &Bench, gpu: &Device, (n, k): (usize, usize), format: Option<Format>) -> Outcome<(f64, f64)> {
    let (copies, rounds) = bench.sized((24, 10), (2, 2));
    let draw = |seed: u64, shape: [usize; 2]| Key::new(gpu, seed).normal(shape).astype(DType::BF16);
    let mut weights = Vec::new();
    for seed in 0..copies {
        let dense = Weight::from(draw(seed, [n, k]));
        weights.push(format.map_or(Ok(dense.clone()), |format| dense.quantize(format))?);
    }
    // A vector for each round, or equal products would be merged.
    let xs: Vec<Array> = (0..rounds).map(|round| draw(100 + round, [1, k])).collect();
    gpu.eval(weights.iter().flat_map(Weight::arrays).chain(&xs))?;

    let (x, w) = (floats(&xs[0])?, floats(&weights[0].rows(&(gpu.arange(64) * (n / 64)), DType::F32))?);
    let want: Vec<f64> =
        w.chunks(k).map(|row| row.iter().zip(&x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum()).collect();
    check("the product", &floats(&xs[0].matmul(weights[0].t()).slice_step(1, .., n as isize / 64))?, &want, 4e-3)?;

    let size = bytes(&weights[0]);
    let all = compile(move |xs: Vec<Array>| {
        xs.iter().flat_map(|x| weights.iter().map(move |w| x.matmul(w.t()))).collect::<Vec<_>>()
    });
    let micros = bench.time(|| all.call(xs.clone()))? / (copies * rounds) as f64;
    Ok((micros, size / micros * 1e-3))
}

pub fn matvec(bench: &Bench) -> Outcome {
    let x = Key::new(&bench.gpu, 0).bits([bench.sized(1 << 28, 1 << 20)]);
    x.eval()?;
    let micros = bench.time(|| (1..=4).map(|i| &x + i).collect())? / 4.0;
    bench.report("copy", micros, &format!("{:.0} GB/s read plus written", 8e-3 * x.size() as f64 / micros));
    for (n, k) in shapes(bench) {
        for (name, format) in [("16-bit", None), ("4-bit", Some(FOUR_BITS))] {
            let (micros, speed) = time_matvec(bench, &bench.gpu, (n, k), format)?;
            bench.report(&format!("matvec {name} {n}x{k}"), micros, &format!("{speed:.0} GB/s"));
        }
    }
    Ok(())
}

/// Tries the ways of sharing a matvec among threads, for `src/kernels/tuning.rs`.
pub fn sweep(bench: &Bench) -> Outcome {
    for (words, unroll) in [(1, 4), (2, 2), (4, 1), (4, 2)] {
        for (threads, rows) in [(32, 4), (32, 8), (64, 4), (64, 8), (128, 4), (128, 8), (128, 16), (256, 8)] {
            let shape = MatvecShape { threads, rows, words, unroll };
            let gpu = Device::with_options(Options { matvec: Some(shape), ..Options::default() })?;
            let times: Vec<f64> = shapes(bench)
                .into_iter()
                .map(|size| Ok(time_matvec(bench, &gpu, size, Some(FOUR_BITS))?.0))
                .collect::<Outcome<_>>()?;
            bench.report(&format!("{shape:?}"), times.iter().sum(), &format!("{times:.1?}"));
        }
    }
    Ok(())
}
