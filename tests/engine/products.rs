//! Dense, quantized and sparse products against f64.

use crate::common::host::{Host, magnitudes, product, rounded, unpack};
use crate::common::{Rng, *};
use lazuli::quant::Format;
use lazuli::{Array, DType, Error, MatvecShape, Options, Sparsity, Weight};
use proptest::prelude::*;

pub fn formats() -> Vec<Format> {
    let affine =
        [4, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group_size| Format::Affine { bits, group_size }));
    affine.chain([Format::Q4_0]).collect()
}

/// The values of `weight`, and the size of the terms of each.
fn reference(weight: &Weight) -> (Vec<f64>, Vec<f64>) {
    match weight {
        Weight::Dense(array) => (values(array), magnitudes(&values(array))),
        Weight::Quantized(packed) => unpack(packed),
    }
}

/// Checks `x @ weight.t()`, where rounding error grows with the terms of each sum.
#[track_caller]
fn assert_product(got: &Array, x: &Array, weight: &Weight, place: impl Fn(Vec<f64>) -> Vec<f64>) {
    let (k, x, (w, terms)) = (x.dim(-1), values(x), reference(weight));
    let (want, sizes) = (place(product(&x, &w, k)), place(product(&magnitudes(&x), &terms, k)));
    assert_within(&format!("{got:?} by {weight:?}"), &values(got), &want, |i| {
        3e-6 * sizes[i] + last_place(want[i], got.dtype())
    });
}

/// The codes, scale and bias of one group, by the rules in `tests/reference/README.md`.
fn quantize_group(w: &[f32], format: Format) -> (Vec<u32>, f32, f32) {
    let top = ((1 << format.bits()) - 1) as f32;
    if format == Format::Q4_0 {
        let d = w.iter().fold(0.0, |m: f32, &x| if x.abs() > m.abs() { x } else { m }) / -8.0;
        let inverse = if d == 0.0 { 0.0 } else { 1.0 / d };
        return (w.iter().map(|x| (x * inverse + 8.5).min(top) as u32).collect(), d, 0.0);
    }
    let (low, high) = w.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let spacing = ((high - low) / top).max(1e-7);
    let (edge, scale) = if low.abs() > high.abs() { (low, spacing) } else { (high, -spacing) };
    let steps = (edge / scale).round_ties_even();
    let (scale, bias) = if steps == 0.0 { (scale, 0.0) } else { (edge / steps, edge) };
    (w.iter().map(|x| ((x - bias) / scale).round_ties_even().clamp(0.0, top) as u32).collect(), scale, bias)
}

fn devices() -> impl Strategy<Value = &'static lazuli::Device> {
    prop::sample::select(vec![gpu(), gpu(), portable()])
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn quantizing_follows_the_rules(
        device in devices(), format in prop::sample::select(formats()), dtype in prop::sample::select(&FLOATS[..]),
        rows in 0..40usize, groups in 1..6usize, exponent in -20..10i32, seed: u64,
    ) {
        let (group, bits) = (format.group_size(), format.bits());
        let w = (Rng(seed).array(device, &[groups * group, rows]) * 2f32.powi(exponent)).astype(dtype).t();
        let packed = w.quantize(format).unwrap();
        let host: Vec<f32> = values(&w).into_iter().map(|x| x as f32).collect();
        let want: Vec<_> = host.chunks(group).map(|w| quantize_group(w, format)).collect();
        let words = want.iter().flat_map(|group| group.0.chunks(32 / bits)).map(|codes| codes.iter().rev().fold(0, |word, code| word << bits | code));
        prop_assert_eq!(packed.codes().to_vec::<u32>().unwrap(), words.collect::<Vec<_>>());
        let stored = |x: f32| rounded(x.into(), packed.scales().dtype());
        prop_assert_eq!(values(packed.scales()), Vec::from_iter(want.iter().map(|group| stored(group.1))));
        if let Some(biases) = packed.biases() {
            prop_assert_eq!(values(biases), Vec::from_iter(want.iter().map(|group| stored(group.2))));
        }
        let (restored, (want, terms)) = (packed.dequantize(), unpack(&packed));
        assert_within("dequantized", &values(&restored), &want, |i| 5e-7 * terms[i] + last_place(want[i], restored.dtype()));
    }

    #[test]
    fn quantized_products(
        device in devices(), format in prop::sample::select(formats()), dtypes in prop::array::uniform2(prop::sample::select(&FLOATS[..])),
        m in prop::sample::select(vec![1, 1, 2, 3, 7, 70]), n in 1..150usize, groups in prop::sample::select(vec![1, 3, 9, 32, 45]), seed: u64,
    ) {
        let (mut rng, k) = (Rng(seed), groups * format.group_size());
        let weight = Weight::from(rng.array(device, &[n, k]).astype(dtypes[0]).quantize(format).unwrap());
        let x = rng.array(device, &[k, m]).astype(dtypes[1]).t();
        assert_product(&x.matmul(weight.t()), &x, &weight, |y| y);
    }

    #[test]
    fn dense_products(
        device in devices(), dtypes in prop::array::uniform2(prop::sample::select(&FLOATS[..])), stored_by_rows: bool,
        m in prop::sample::select(vec![1, 1, 2, 5, 33, 130]), n in prop::sample::select(vec![1, 6, 65, 257]),
        k in prop::sample::select(vec![1, 7, 128, 333, 1000, 4104]), seed: u64,
    ) {
        let mut rng = Rng(seed);
        let x = rng.array(device, &[m + 1, k]).astype(dtypes[0]).slice(0, 1..);
        let w = if stored_by_rows { rng.array(device, &[n, k]).astype(dtypes[1]) } else { rng.array(device, &[k, n]).astype(dtypes[1]).t() };
        assert_product(&x.matmul(w.t()), &x, &w.into(), |y| y);
    }

    #[test]
    fn sparse_products(
        device in devices(), quantized: bool, mapped: bool, dtype in prop::sample::select(vec![DType::F32, DType::F16]),
        tokens in prop::sample::select(vec![1, 1, 3, 21]), rows in 1..70usize, width in prop::sample::select(vec![32, 99, 160, 4096]),
        threshold in prop::sample::select(vec![0.0f32, 0.8, -2.0, 2.0]), seed: u64,
    ) {
        let (mut rng, neurons) = (Rng(seed), if mapped { rows + 11 } else { rows });
        let w = rng.array(device, &[rows, width]);
        let weight = if quantized && width != 99 { w.quantize(Format::Q4_0).unwrap().into() } else { Weight::from(w.astype(DType::F16)) };
        let x = rng.array(device, &[tokens, width]).astype(dtype);
        let mut scores = rng.floats(tokens * neurons);
        (scores[rng.below(tokens * neurons)], scores[0]) = (f32::NAN, threshold);
        let map = if mapped { rng.permutation(neurons)[..rows].to_vec() } else { (0..rows).collect() };
        let mut sparsity = Sparsity::new(device.array(&scores, [tokens, neurons])).threshold(threshold);
        if mapped {
            sparsity = sparsity.row_map(device.from_vec(map.iter().map(|&row| row as i32).collect(), [rows]));
        }
        // Where a neuron is skipped or unmapped, the bound is 0 as well as the value.
        assert_product(&x.sparse_matmul(&weight, &sparsity), &x, &weight, |dense| {
            let mut placed = vec![0.0; tokens * neurons];
            for (i, y) in dense.into_iter().enumerate() {
                let at = i / rows * neurons + map[i % rows];
                placed[at] = if scores[at] < threshold { 0.0 } else { y };
            }
            placed
        });
    }
}

#[test]
fn every_way_of_sharing_a_matvec_is_right() {
    for (threads, rows, words, unroll) in [(32, 1, 1, 1), (64, 16, 2, 3), (256, 5, 4, 2)] {
        let device = with(Options { matvec: Some(MatvecShape { threads, rows, words, unroll }), ..Options::default() });
        let mut rng = Rng(1);
        let (x, w) =
            (rng.array(&device, &[2, 17 * 1024 + 64]), Weight::from(rng.array(&device, &[19, 17 * 1024 + 64])));
        for weight in
            [w.quantize(Format::Q4_0).unwrap(), w.quantize(Format::Affine { bits: 8, group_size: 64 }).unwrap(), w]
        {
            assert_product(&x.matmul(weight.t()), &x, &weight, |y| y);
        }
    }
}

#[test]
fn batches_broadcast() {
    let mut rng = Rng(2);
    for (a, b) in [
        (&[2, 1, 3, 4][..], &[5, 4, 6][..]),
        (&[3, 130, 200], &[3, 200, 70]),
        (&[70, 64], &[2, 64, 5]),
        (&[2, 0, 4], &[4, 3]),
        (&[3, 0], &[0, 2]),
    ] {
        let (x, w) = (rng.array(gpu(), a), rng.array(gpu(), b));
        let (y, x, w) = (x.matmul(&w), Host::read(&x), Host::read(&w));
        let last = y.ndim() - 1;
        let want = Host::from_fn(y.shape(), DType::F32, |at| {
            (0..a[a.len() - 1]).map(|k| x.along(at, last, k) * w.along(at, last - 1, k)).sum()
        });
        assert_relative(&format!("{a:?} by {b:?}"), &values(&y), &want.data, 2e-6);
    }
    let stacked = rng.array(gpu(), &[3, 20, 64]).quantize(Format::Q4_0).unwrap();
    let x = rng.array(gpu(), &[2, 1, 5, 64]);
    assert_relative("quantized", &values(&x.matmul(stacked.t())), &values(&x.matmul(stacked.dequantize().t())), 2e-6);
    let v = gpu().arange(3);
    assert_eq!((v.matmul(&v).shape(), v.matmul(&v).item::<i32>()), (&[][..], Ok(5)));
}

#[test]
fn half_types_accumulate_in_f32_and_large_activations_survive() {
    let eights = gpu().full([4096], 8, DType::F16);
    assert_eq!(values(&eights.astype(DType::F32).matmul(&eights)), [262_144.0]);
    assert_eq!(values(&eights.matmul(&eights / 1024)), [256.0]);
    let mut rng = Rng(3);
    let weight = Weight::from(rng.array(gpu(), &[70, 256]).quantize(Format::Q4_0).unwrap());
    for m in [1, 300] {
        let mut x = rng.array(gpu(), &[m, 256]);
        x.update(1, 5, &gpu().full([1, 1], 100_000, DType::F32));
        assert_product(&x.matmul(weight.t()), &x, &weight, |y| y);
    }
}

#[test]
fn zeros_and_tiny_values_quantize_to_finite_ones() {
    for (format, value) in formats().into_iter().flat_map(|format| [(format, 0.0), (format, 1e-25)]) {
        let packed = (Rng(4).array(gpu(), &[2, 256]) * value).quantize(format).unwrap();
        assert!(values(packed.scales()).iter().all(|scale| scale.is_finite()));
        assert_within("restored", &values(&packed.dequantize()), &[0.0; 512], |_| value);
    }
}

#[test]
fn bad_formats_are_errors() {
    let w = gpu().ones([4, 96], DType::F32);
    let error = |result: lazuli::Result<lazuli::Quantized>| result.unwrap_err().to_string();
    assert!(error(w.quantize(Format::Affine { bits: 4, group_size: 64 })).contains("multiple of 64 wide, not 96"));
    assert!(error(w.quantize(Format::Affine { bits: 7, group_size: 32 })).contains("7 bits"));
    assert!(error(gpu().arange(32).quantize(Format::Q4_0)).contains("i32[32]"));
    let (codes, scales) = (gpu().zeros([4, 12], DType::U32), gpu().ones([4, 3], DType::F16));
    let parts = |format| lazuli::Quantized::from_parts(format, codes.clone(), scales.clone(), None);
    assert!(error(parts(Format::Affine { bits: 0, group_size: 0 })).contains("0 bits"));
    assert!(error(parts(Format::Affine { bits: 4, group_size: 32 })).contains("biases None"));
    assert!(parts(Format::Q4_0).is_ok());
}

#[test]
fn skipped_rows_cannot_spoil_a_sparse_product_and_bad_maps_are_errors() {
    let w = gpu().array(&[1.0, f32::NAN, 2.0], [3, 1]).broadcast_to([3, 64]).astype(DType::F16);
    let (x, sparsity) = (gpu().ones([64], DType::F32), Sparsity::new(gpu().array(&[1.0f32, -1.0, 0.0], [3])));
    assert_eq!(values(&x.sparse_matmul(&w, &sparsity)), [64.0, 0.0, 128.0]);
    for (map, cause) in
        [([0, 3, 1], "names neuron 3, and there are 3"), ([0, -1, 1], "names neuron -1"), ([2, 0, 2], "twice")]
    {
        let outcome = x.sparse_matmul(&w, &sparsity.clone().row_map(gpu().array(&map, [3]))).eval();
        assert!(matches!(&outcome, Err(Error::Index(message)) if message.contains(cause)), "{outcome:?}");
    }
}

#[test]
fn rows_of_a_quantized_table() {
    let table =
        Weight::from(Rng(5).array(gpu(), &[50, 128]).quantize(Format::Affine { bits: 4, group_size: 64 }).unwrap());
    let indices = gpu().array(&[49, 0, 7, 7], [2, 2]);
    assert_exact("rows", &values(&table.rows(&indices, DType::F32)), &values(&table.to_dense().take(&indices, 0)));
}
