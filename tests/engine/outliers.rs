//! Quantized products of activations with outliers, in every kernel.

use crate::common::host::{product, unpack};
use crate::common::*;
use crate::weights::transposed;
use lazuli::quant::Format;
use lazuli::{Array, DType, Quantized, Sparsity};

/// The terms that the outliers meet: two in one chunk, and the rest apart.
const OUTLIERS: [usize; 8] = [5, 6, 40, 130, 200, 333, 400, 511];

/// Weights of `[rows, terms]` that are 0 at the outliers, so that the other terms are all of the result.
fn weights(rows: usize, terms: usize, format: Format, is_transposed: bool) -> (Quantized, Vec<f64>) {
    let mut w = Rng(1).floats(rows * terms);
    for row in w.chunks_mut(terms) {
        // These extremes give 0 a code in affine formats too, even once the scale is rounded.
        let least = -1.0 + 0.5f32.powi(format.bits() as i32 - 1);
        row.iter_mut().for_each(|w| *w = w.max(least));
        row.chunks_mut(32).for_each(|group| (group[0], group[1]) = (1.0, least));
        OUTLIERS.iter().for_each(|&term| row[term] = 0.0);
    }
    let w = gpu().from_vec(w, [rows, terms]).astype(DType::F16);
    if is_transposed {
        let packed = w.t().quantize(format).unwrap();
        return (packed.clone(), transposed(&unpack(&packed).0, rows));
    }
    let packed = w.quantize(format).unwrap();
    (packed.clone(), unpack(&packed).0)
}

/// Activations near 0.05. Vector `i` has `i % 8 + 1` outliers, each smaller than the last, except that the third has
/// none.
fn activations(vectors: usize, terms: usize, outlier: f32, dtype: DType) -> Array {
    let mut x = Vec::from_iter(Rng(2).floats(vectors * terms).iter().map(|x| 0.1 * x));
    for (i, row) in x.chunks_mut(terms).enumerate().filter(|row| row.0 != 2) {
        let count = if vectors == 1 { 8 } else { i % 8 + 1 };
        for (number, &term) in OUTLIERS[..count].iter().enumerate() {
            row[term] = -outlier.powf(1.0 - 0.1 * (number / 2) as f32);
        }
    }
    gpu().from_vec(x, [vectors, terms]).astype(dtype)
}

#[track_caller]
fn assert_accurate(what: &str, got: &Array, x: &Array, w: &[f64]) {
    let (want, width) = (product(&values(x), w, x.dim(-1)), got.dim(-1));
    for (vector, (got, want)) in values(got).chunks(width).zip(want.chunks(width)).enumerate() {
        let squared_error: f64 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
        let error = (squared_error / want.iter().map(|want| want * want).sum::<f64>()).sqrt();
        assert!(error < 0.01, "{what}: vector {vector} of {x:?} is off by {error:e}");
    }
}

/// Each dtype, with outliers from those of real models up to nearly the largest that it holds.
const SIZES: [(DType, &[f32]); 3] =
    [(DType::F16, &[20.0, 3000.0, 6e4]), (DType::BF16, &[3000.0, 1e10, 3e38]), (DType::F32, &[1e7, 3e38])];

#[test]
fn outliers_of_any_size_leave_products_within_one_percent() {
    let affine = |bits| Format::Affine { bits, group_size: 32 };
    // One vector, two, the few that meet thousands of rows in integers, and tiles.
    let cases = [(1, 64, 1024), (2, 64, 544), (11, 3900, 544), (40, 64, 1024)];
    let formats = [Format::Q4_0, affine(3), Format::Mxfp4, Format::Q8_0, affine(6)];
    for (number, (vectors, rows, terms)) in cases.into_iter().enumerate() {
        for format in [formats[0], formats[1 + number]] {
            let (packed, w) = weights(rows, terms, format, false);
            for (dtype, &outlier) in SIZES.iter().flat_map(|(dtype, sizes)| sizes.iter().map(|size| (*dtype, size))) {
                let x = activations(vectors, terms, outlier, dtype);
                assert_accurate(&format!("{format}, {outlier:e}"), &x.matmul(packed.t()), &x, &w);
            }
        }
    }
}

#[test]
fn so_they_do_in_transposed_sparse_and_routed_products() {
    let ((packed, w), (transposed, w_transposed)) =
        (weights(64, 512, Format::Q4_0, false), weights(64, 512, Format::Q4_0, true));
    let experts = lazuli::stack(&[packed.dequantize(), packed.dequantize()], 0).quantize(Format::Q4_0).unwrap();
    for (dtype, outlier) in [(DType::F16, 6e4), (DType::BF16, 1e20)] {
        for vectors in [1, 40] {
            let x = activations(vectors, 512, outlier, dtype);
            let all = |neurons| Sparsity::new(gpu().ones([vectors, neurons], DType::F32));
            let routed = x.expand_dims(1).gather_matmul(experts.t(), None, Some(&(gpu().arange(vectors) % 2)));
            assert_accurate("transposed", &x.matmul(&transposed), &x, &w_transposed);
            assert_accurate("down", &x.sparse_matmul_down(&transposed, &all(512)), &x, &w_transposed);
            assert_accurate("up", &x.sparse_matmul(&packed, &all(64)), &x, &w);
            assert_accurate("routed", &routed, &x, &w);
        }
    }
}

#[test]
fn so_they_do_after_a_norm_that_the_product_absorbs() {
    for format in [Format::Q4_0, Format::Q8_0, Format::Affine { bits: 5, group_size: 32 }] {
        let (packed, w) = weights(64, 1024, format, false);
        for outlier in [30.0, 5e3, 1e5, 1e7, 1e17] {
            let normed = || activations(1, 1024, outlier, DType::F32).rms_norm(None, 0.0);
            assert_accurate(&format!("{format}, {outlier:e}"), &normed().matmul(packed.t()), &normed(), &w);
        }
    }
}

#[test]
fn tiny_activations_survive_beside_an_ordinary_one() {
    let (packed, w) = weights(64, 512, Format::Q4_0, false);
    for vectors in [1, 40] {
        let x = (activations(vectors, 512, 1e7, DType::F32) * 1e-8).astype(DType::BF16);
        assert_accurate("tiny", &x.matmul(packed.t()), &x, &w);
    }
}

#[test]
fn infinity_stays_infinity() {
    for (vectors, rows) in [(1, 64), (2, 64), (11, 3900), (40, 64)] {
        let (packed, w) = weights(rows, 544, Format::Q4_0, false);
        let (transposed, w_transposed) = weights(64, 544, Format::Q4_0, true);
        for dtype in FLOATS {
            let mut x = activations(vectors, 544, if dtype == DType::F16 { 1e4 } else { 1e8 }, dtype);
            x.update(1, 77, &gpu().full([1, 1], f32::INFINITY, dtype));
            for (got, w) in [(x.matmul(packed.t()), &w), (x.matmul(&transposed), &w_transposed)] {
                assert_exact(&format!("{got:?}"), &values(&got), &product(&values(&x), w, 544));
            }
        }
    }
}
