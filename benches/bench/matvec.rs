//! Matrix-vector products, dense and sparse, with weights rotated so that they come from memory and not the cache.

use crate::harness::{Bench, Outcome, check, floats};
use crate::weights::{FOUR_BITS, bytes, check_product, normal, tolerance, weight};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Sparsity, Weight, compile};

fn sizes(bench: &Bench) -> [[usize; 2]; 3] {
    bench.sized([[4096, 4096], [14336, 4096], [4096, 14336]], [[64, 256], [224, 256], [64, 1024]])
}

fn copies(
    bench: &Bench,
    gpu: &Device,
    shape: [usize; 2],
    dtype: DType,
    format: Option<Format>,
) -> Outcome<Vec<Weight>> {
    (0..bench.sized(24, 2)).map(|seed| weight(gpu, seed, &shape, dtype, format)).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// Each product takes its vector from the one before, and so waits for it, as on a CUDA stream or in a model.
    Series,
    /// Products may overlap, and those of one vector share dispatches. This shows what a kernel can sustain.
    Any,
}

/// A vector, and anything else that goes with it, times a matrix.
type Product = fn(&[Array], &Weight) -> Array;

/// A product with each of `weights` for each of `inputs`, all with the first input's vector or what has become of it.
fn in_series(inputs: &[Vec<Array>], weights: &[Weight], product: Product) -> Vec<Array> {
    // A result may be narrower than the next vector, so it is written over the start of an older one.
    let (width, widest) = (inputs[0][0].dim(1), weights[0].shape().into_iter().fold(0, usize::max));
    let mut from = inputs[0][0].pad(1, 0, widest - width, 0);
    let mut to = from.clone();
    for (input, weight) in inputs.iter().flat_map(|input| weights.iter().map(move |weight| (input, weight))) {
        to.update(1, 0, &product(&[&[from.slice(1, ..width)], &input[1..]].concat(), weight));
        std::mem::swap(&mut from, &mut to);
    }
    vec![from]
}

/// The microseconds of one `product`, out of a run in which each of `weights` meets each of several inputs.
fn time_each(
    bench: &Bench,
    order: Order,
    weights: &[Weight],
    input: impl Fn(usize) -> Vec<Array>,
    product: Product,
) -> Outcome<f64> {
    // A series is long, so that starting it is a small part. Otherwise all the results are held at once.
    let rounds = bench.sized(if order == Order::Series { 50 } else { 10 }, 2);
    let (inputs, weights): (Vec<Vec<Array>>, _) = ((0..rounds).map(input).collect(), weights.to_vec());
    inputs[0][0].device().eval(inputs.iter().flatten())?;
    let alone = Vec::from_iter(floats(&product(&inputs[0], &weights[0]))?.into_iter().map(f64::from));
    let first = &in_series(&inputs[..1], &weights[..1], product)[0];
    check("a series", &floats(first)?[..alone.len()], &alone, tolerance(first.dtype()))?;
    let count = inputs.len() * weights.len();
    let all = compile(move |inputs: Vec<Vec<Array>>| match order {
        Order::Series => in_series(&inputs, &weights, product),
        Order::Any => inputs.iter().flat_map(|input| weights.iter().map(move |w| product(input, w))).collect(),
    });
    Ok(bench.time(|| all.call(inputs.clone()))? / count as f64)
}

/// The microseconds and the GB/s of a product with a vector of `dtype`.
fn time_dense(bench: &Bench, order: Order, weights: &[Weight], dtype: DType) -> Outcome<(f64, f64)> {
    let input =
        |round: usize| vec![normal(weights[0].arrays()[0].device(), 100 + round, &[1, weights[0].shape()[1]], dtype)];
    check_product(&input(0)[0].matmul(weights[0].t()), &input(0)[0], &weights[0])?;
    let micros = time_each(bench, order, weights, input, |input, w| input[0].matmul(w.t()))?;
    Ok((micros, bytes(&weights[0]) / micros * 1e-3))
}

fn report(bench: &Bench, order: Order, name: &str, [n, k]: [usize; 2], format: Option<Format>) -> Outcome {
    let weights = copies(bench, &bench.gpu, [n, k], DType::BF16, format)?;
    let (micros, speed) = time_dense(bench, order, &weights, DType::BF16)?;
    bench.report(&format!("matvec {name} {n}x{k}"), micros, &format!("{speed:.0} GB/s"));
    Ok(())
}

pub fn shapes(bench: &Bench) -> Outcome {
    let x = Key::new(&bench.gpu, 0).bits([bench.sized(1 << 28, 1 << 18)]);
    x.eval()?;
    let micros = bench.time(|| vec![&x + 1])?;
    bench.report("copy", micros, &format!("{:.0} GB/s read plus written", 8e-3 * x.size() as f64 / micros));
    for size in sizes(bench) {
        report(bench, Order::Series, "16-bit", size, None)?;
        report(bench, Order::Series, "4-bit", size, Some(FOUR_BITS))?;
    }
    Ok(())
}

pub fn formats(bench: &Bench) -> Outcome {
    use Format::*;
    let affine = [2, 3, 4, 5, 6, 8].map(|bits| Affine { bits, group_size: 64 });
    let mut all = affine.into_iter().chain(Format::GGML.iter().copied()).chain([Fp8 { group_size: 128 }]);
    all.try_for_each(|format| report(bench, Order::Any, &format.to_string(), sizes(bench)[1], Some(format)))
}

pub fn sparse(bench: &Bench) -> Outcome {
    type Half = (&'static str, usize, Product, fn(&Array, &Array, &Weight) -> Array);
    let (gpu, [n, k]) = (&bench.gpu, sizes(bench)[1]);
    let halves: [Half; 2] = [
        (
            "up",
            k,
            |input, w| input[0].sparse_matmul(w, &Sparsity::new(input[1].clone())),
            |x, kept, w| kept.select(x.matmul(w.t()), 0),
        ),
        (
            "down",
            n,
            |input, w| input[0].sparse_matmul_down(w, &Sparsity::new(input[1].clone())),
            |h, kept, w| kept.select(h, 0).matmul(w.to_dense()),
        ),
    ];
    let orders = [(Order::Any, ""), (Order::Series, " in series")];
    let formats = [("Q4_0", Some(Format::Q4_0)), ("f16", None)];
    for ((name, format), (order, how)) in formats.into_iter().flat_map(|format| orders.map(|order| (format, order))) {
        let weights = copies(bench, gpu, [n, k], DType::F16, format)?;
        let (dense, speed) = time_dense(bench, order, &weights, DType::F16)?;
        bench.report(&format!("sparse {name} {n}x{k} dense{how}"), dense, &format!("{speed:.0} GB/s"));
        for ((half, width, product, by_mask), percent) in halves.into_iter().flat_map(|half| [(half, 10), (half, 100)])
        {
            let scores = |round: usize| Key::new(gpu, round as u64).uniform([1, n]) + (percent as f32 / 100.0 - 1.0);
            let input = |round: usize| vec![normal(gpu, 100 + round, &[1, width], DType::F16), scores(round)];
            let want = floats(&by_mask(&input(0)[0].astype(DType::F32), &scores(0).greater_equal(0), &weights[0]))?;
            check(
                half,
                &floats(&product(&input(0), &weights[0]))?,
                &Vec::from_iter(want.into_iter().map(f64::from)),
                tolerance(DType::F16),
            )?;
            let micros = time_each(bench, order, &weights, input, product)?;
            let note = format!(
                "{:.2}x dense, {:.0} GB/s",
                dense / micros,
                speed * dense / micros * f64::from(percent) / 100.0
            );
            bench.report(&format!("sparse {name} {n}x{k} {half} {percent}%{how}"), micros, &note);
        }
    }
    Ok(())
}
