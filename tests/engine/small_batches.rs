//! A few half vectors times quantized weights, which have kernels of their own.
//!
//! Up to four vectors are multiplied in integers, and more on matrix units. `cargo xtask test-adapters` runs some of
//! these tests on an adapter that has both.

use crate::common::host::product;
use crate::common::*;
use crate::weights::{
    assert_defined, assert_defined_within, assert_product, fitted, formats, random_weight, tolerance,
};
use lazuli::quant::Format;
use lazuli::{Array, DType, Options, Rope, Weight};

/// Checks each format with one of the `shapes`, in turn. A NaN in one vector must reach only its own results.
fn check_every_format(shapes: &[[usize; 3]]) {
    for (number, format) in formats().into_iter().flatten().enumerate() {
        let (mut rng, dtype, [m, n, k]) = (Rng(3), FLOATS[1 + number % 2], shapes[number % shapes.len()]);
        let k = fitted(Some(format), k);
        let weight = random_weight(&mut rng, gpu(), Some(format), dtype, &[n, k]);
        let x = (rng.array(gpu(), &[m, k]) * (gpu().arange(k) / 32 % 5 - 2).floor().exp()).astype(dtype);
        x.eval().unwrap();
        assert_product(&x, &weight);

        let x = changed(&x, |x| x.update(0, 1, &gpu().full([1, k], f32::NAN, dtype)));
        let are_nan = Vec::from_iter(values(&x.matmul(weight.t())).iter().map(|y| y.is_nan()));
        assert_eq!(are_nan, Vec::from_iter((0..m * n).map(|at| at / n == 1)), "{format:?}");
    }
}

#[test]
fn up_to_four_vectors_by_every_format() {
    // Several passes, idle threads, and terms in parts of which the last is short.
    check_every_format(&[[2, 9001, 512], [3, 70, 4352], [4, 1, 768], [4, 130, 1056], [3, 9, 9248]]);
}

#[test]
fn more_vectors_by_every_format() {
    // Several tiles, several bands, a last slab that is short, and terms in parts.
    check_every_format(&[[5, 7001, 32], [13, 1, 768], [19, 130, 288], [32, 20, 4384], [9, 70, 1120]]);
}

#[test]
fn vectors_may_be_a_view_that_moves_whole_chunks() {
    let mut rng = Rng(5);
    let weight = random_weight(&mut rng, gpu(), Some(Format::Q4_0), DType::F16, &[37, 480]);
    for (tokens, features) in [(3, 40), (7, 96), (4, 60)] {
        let heads = rng.array(gpu(), &[480 / features, tokens + 1, features]).astype(DType::BF16);
        heads.eval().unwrap();
        assert_product(&heads.slice(1, 1..).swap_axes(0, 1).reshape([tokens, 480]), &weight);
    }
}

#[test]
fn each_way_of_decoding_weights_for_matrix_units() {
    // Levels, 4-bit floats, and codes that go by way of f32.
    for format in [Format::IQ4_XS, Format::Mxfp4, Format::Q5_0] {
        let mut rng = Rng(8);
        let weight = random_weight(&mut rng, gpu(), Some(format), DType::F16, &[37, 512]);
        let x = rng.array(gpu(), &[6, 512]).astype(DType::F16);
        x.eval().unwrap();
        assert_product(&x, &weight);
    }
}

#[test]
fn vectors_and_weights_far_from_the_range_of_f16_are_scaled() {
    let (mut rng, [m, n, k]) = (Rng(6), [7, 40, 544]);
    let format = Format::Affine { bits: 4, group_size: 32 };
    let powers_of_ten = |exponents: &[i32], len: usize| {
        gpu().from_vec((0..len).map(|i| 10f32.powi(exponents[i % exponents.len()])).collect(), [len, 1])
    };
    // Some fit once they are scaled. Others are too far out, or too far from their neighbours.
    for of_vectors in [&[0][..], &[-9, 0, 7], &[-20, 3]] {
        for of_rows in [&[0][..], &[-6], &[6, 5], &[-5, 4]] {
            let x = (rng.array(gpu(), &[m, k]) * powers_of_ten(of_vectors, m)).astype(DType::BF16);
            let weight =
                Weight::from((rng.array(gpu(), &[n, k]) * powers_of_ten(of_rows, n)).quantize(format).unwrap());
            gpu().eval(weight.arrays().into_iter().chain([&x])).unwrap();
            assert_product(&x, &weight);
        }
    }
}

#[test]
fn products_of_the_same_vectors_share_a_dispatch_whatever_their_formats() {
    for [m, k] in [[1, 1024], [3, 8448], [6, 1024]] {
        let mut rng = Rng(4);
        let shapes = [(Format::Q4_K, 150), (Format::Q4_K, 22), (Format::Q6_K, 41)];
        let weights = shapes.map(|(format, n)| random_weight(&mut rng, gpu(), Some(format), DType::F16, &[n, k]));
        let x = rng.array(gpu(), &[m, k]).astype(DType::BF16);
        gpu().eval(weights.iter().flat_map(Weight::arrays).chain([&x])).unwrap();
        let got = weights.each_ref().map(|w| x.matmul(w.t()));
        let plan = gpu().plan(&got).unwrap();
        assert!(plan.to_string().contains(&format!("{m}x213x{k}")), "{plan}");
        let tolerances = [0, 1, 2].map(|number| tolerance(&got[number], &weights[number]));
        gpu().eval(&got).unwrap();
        for ((got, weight), tolerance) in got.iter().zip(&weights).zip(tolerances) {
            assert_defined_within(tolerance, got, &x, weight, |x, w| product(x, w, k));
        }
    }
}

#[test]
fn a_sibling_with_one_scale_does_not_lend_its_decoder() {
    let mut rng = Rng(7);
    for rows in [[1, 40], [40, 1]] {
        // Neighbouring rows get different scales.
        let dense = rows.map(|n| rng.array(gpu(), &[n, 32]) * (gpu().arange(n) % 4 * 7 + 1).expand_dims(1));
        let weights = dense.map(|w| Weight::from(w.quantize(Format::Mxfp4).unwrap()));
        let x = rng.array(gpu(), &[1, 32]);
        gpu().eval(weights.iter().flat_map(Weight::arrays).chain([&x])).unwrap();
        let normed = x.rms_norm(None, 1e-5);
        let together = weights.each_ref().map(|w| normed.matmul(w.t()));
        gpu().eval(&together).unwrap();
        for (got, weight) in together.iter().zip(&weights) {
            assert_defined(got, &normed, weight, |x, w| product(x, w, 32));
        }
    }
}

#[test]
fn twins_meet_in_one_kernel_and_take_windows_of_their_weights() {
    let small_bindings = unrestricted(Options { max_binding_bytes: Some(1 << 16), ..Options::default() });
    for (device, m) in [(gpu(), 3), (&small_bindings, 4), (&small_bindings, 6)] {
        let mut rng = Rng(5);
        let weights = [(); 2].map(|()| random_weight(&mut rng, device, Some(Format::Q4_0), DType::F16, &[301, 640]));
        let x = rng.array(device, &[m, 640]).astype(DType::F16);
        let both = || weights.each_ref().map(|w| x.matmul(w.t()));
        weights.iter().for_each(|weight| assert_product(&x, weight));
        let [a, b] = both().each_ref().map(values);
        let larger: Array = both().into_iter().reduce(|a, b| a.maximum(b)).unwrap();
        assert_exact("the larger", &values(&larger), &Vec::from_iter(a.iter().zip(b).map(|(a, b)| a.max(b))));
    }
}

#[test]
fn a_few_vectors_rotate_their_results_and_write_each_to_its_place() {
    for (m, heads, dim) in [(2, 3, 6), (3, 5, 64), (4, 70, 128)] {
        let [got, want] = [gpu(), unfused()].map(|device| {
            let mut rng = Rng(6);
            let weight = random_weight(&mut rng, device, Some(Format::Q4_0), DType::F16, &[heads * dim, 512]);
            // The second vector has an outlier, and is multiplied in floats.
            let gains =
                device.from_vec((0..m * 512).map(|at| if at == 600 { 3e3f32 } else { 0.1 }).collect(), [m, 512]);
            let x = (rng.array(device, &[m, 512]) * gains).astype(DType::F16);
            let mut cache = rng.array(device, &[heads, 9, dim]).astype(DType::F16);
            let places = (device.arange(m) * 7 + 1) % 9;
            device.eval(weight.arrays().into_iter().chain([&x, &cache, &places])).unwrap();
            let keys =
                x.matmul(weight.t()).reshape([m, heads, 1, dim]).rope(&Rope::new(device, dim, 100.0, 1.0), &places);
            cache.update_at(1, &places, &keys.squeeze(2).swap_axes(0, 1));
            cache
        });
        assert_relative(&format!("{m} of {heads} heads"), &values(&got), &values(&want), 0.5f64.powi(9));
    }
}
