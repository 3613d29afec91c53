//! Dense and quantized products against f64.

use crate::common::host::{Host, product, rounded, unpack};
use crate::common::{Rng, *};
use crate::weights::*;
use lazuli::quant::{Format, encode};
use lazuli::{DType, MatvecShape, Options, Quantized, Restriction, TileShape, Tuning, Weight};
use proptest::prelude::*;
use proptest::sample::select;

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(32))]

        #[test]
        fn the_gpu_quantizes_as_the_cpu_does(
            device in devices(), format in select(makeable()), dtype in select(&FLOATS[..]),
            rows in 0..40usize, groups in 1..6usize, exponent in -20..10i32, seed: u64,
        ) {
            let w = (Rng(seed).array(device, &[groups * format.group_size(), rows]) * 2f32.powi(exponent)).astype(dtype).t();
            let (packed, want) = (w.quantize(format).unwrap(), encode(format, &w.astype(DType::F32).to_vec().unwrap()).unwrap());
            prop_assert_eq!(packed.codes().to_vec::<u32>().unwrap(), want.codes);
            let stored = |numbers: &[f32]| Vec::from_iter(numbers.iter().map(|&x| rounded(x.into(), packed.scales().dtype())));
            prop_assert_eq!(values(packed.scales()), stored(&want.scales));
            prop_assert_eq!(packed.biases().map(values).unwrap_or_default(), stored(&want.biases));

            let (restored, (exact, terms)) = (packed.dequantize(), unpack(&packed));
            assert_within("dequantized", &values(&restored), &exact, |i| 5e-7 * terms[i] + last_place(exact[i], restored.dtype()));
            // No value moves by more than a step between codes, as long as its scale is not too small for its dtype.
            let (original, step) = (values(&w), if format == Format::Mxfp4 { 0.34 } else { 2.0 / f64::from((1 << format.bits()) - 1) });
            assert_within("restored", &exact, &original, |_| (step + 0.02) * 2f64.powi(exponent) + 2e-5);
        }

        #[test]
        fn products_in_every_format(
            device in devices(), format in select(formats()), dtypes in dtypes(), m in select(vec![1, 1, 2, 3, 7, 70]),
            n in 1..150usize, k in select(vec![32, 96, 300, 1024, 1400, 5000]), seed: u64,
        ) {
            let (mut rng, k) = (Rng(seed), fitted(format, k));
            let weight = random_weight(&mut rng, device, format, dtypes[0], &[n, k]);
            assert_product(&rng.array(device, &[k, m]).astype(dtypes[1]).t(), &weight);
            let x = rng.array(device, &[m, n]).astype(dtypes[1]);
            assert_defined(&x.matmul(&weight), &x, &weight, |x, w| product(x, &transposed(w, k), n));
        }

        #[test]
        fn dense_products(
            device in devices(), dtypes in dtypes(), stored_by_rows: bool, m in select(vec![1, 1, 2, 5, 33, 130]),
            n in select(vec![1, 6, 65, 257]), k in select(vec![1, 7, 128, 333, 1000, 4104]), seed: u64,
        ) {
            let mut rng = Rng(seed);
            let x = rng.array(device, &[m + 1, k]).astype(dtypes[0]).slice(0, 1..);
            let w = if stored_by_rows { rng.array(device, &[n, k]).astype(dtypes[1]) } else { rng.array(device, &[k, n]).astype(dtypes[1]).t() };
            assert_product(&x, &w.into());
        }
    }
}

#[test]
fn every_format_in_each_kernel_and_in_a_gradient() {
    for (number, format) in formats().into_iter().enumerate() {
        let (mut rng, dtype) = (Rng(1), FLOATS[number % 3]);
        let weight = random_weight(&mut rng, gpu(), format, dtype, &[24, 256]);
        let [x, many, g] = [[1, 256], [17, 256], [1, 24]].map(|shape| rng.array(gpu(), &shape).astype(dtype));
        assert_product(&x, &weight);
        assert_product(&many, &weight);
        let gradient = lazuli::vjp(x, |x| x.matmul(weight.t())).1.call(g.clone());
        assert_eq!(gradient.dtype(), dtype);
        assert_defined(&gradient, &g, &weight, |g, w| product(g, &transposed(w, 256), 24));
    }
}

#[test]
fn long_sums_with_few_results_are_cut_into_parts() {
    let mut rng = Rng(7);
    for k in [4096, 70_001] {
        let (x, w) = (rng.array(gpu(), &[k, 40]).t(), rng.array(gpu(), &[33, k]));
        assert!(gpu().plan([&x.matmul(w.t())]).unwrap().to_string().contains("gemm"));
        assert_product(&x, &w.into());
    }
}

#[test]
fn a_few_vectors_by_a_large_matrix_with_a_row_for_each_term() {
    let mut rng = Rng(17);
    // Only the last two have rows that cannot be read 16 bytes at a time.
    let cases = [(1, 0, 1032), (8, 8, 264), (2, 1, 1032), (3, 0, 1029)];
    for (number, (m, skipped, n)) in cases.into_iter().enumerate() {
        let (device, dtype, k) = ([gpu(), portable()][number % 2], FLOATS[number % 3], (1 << 20) / n + 1);
        let (x, all) = (rng.array(device, &[m, k]).astype(dtype), rng.array(device, &[skipped + k * n]).astype(dtype));
        all.eval().unwrap();
        let w = all.slice(0, skipped..).reshape([k, n]);
        assert_eq!(device.plan([&x.matmul(&w)]).unwrap().to_string().contains("vecmat"), number < 2);
        assert_product(&x, &w.t().into());
    }
}

#[test]
fn transposed_products_are_split_to_fit_bindings_and_workgroups() {
    let limits = Options { restriction: Some(Restriction::WebGpu), ..Options::default() };
    let (small, mut rng) = (with(Options { max_binding_bytes: Some(2 << 20), ..limits }), Rng(18));
    let [x, w] = [[1, 256], [256, 4096]].map(|shape| rng.array(&small, &shape).astype(DType::F16));
    let wide = small.arange(4096 * 1024).reshape([4096, 1024]).astype(DType::F32);
    small.eval([&x, &w, &wide]).unwrap();
    let alone = small.from_vec(x.matmul(&w).astype(DType::F32).to_vec::<f32>().unwrap(), [4096]);
    assert_exact("a column added", &values(&(x.matmul(&w) + wide.at(1, 0))), &values(&(alone + wide.at(1, 0))));

    // Side by side, these matrices get wider bands, and so room for more slices.
    let few = unrestricted(Options { max_workgroups: Some(4), ..Options::default() });
    let (x, weights) = (few.ones([1, 2048], DType::F16), [2816, 2560, 2816].map(|n| few.ones([2048, n], DType::F16)));
    few.eval(weights.iter().chain([&x])).unwrap();
    let plan = few.plan(&weights.map(|w| x.matmul(w))).unwrap().to_string();
    assert!(plan.contains("vecmat f16 1x8192x2048, 4 workgroups") && !plan.contains(", 8 workgroups"), "{plan}");
}

#[test]
fn tiny_and_huge_vectors_survive_the_unpacking_of_codes() {
    let mut rng = Rng(13);
    let weight = random_weight(&mut rng, gpu(), Some(Format::Q4_0), DType::F32, &[256, 64]);
    for exponent in [-105, 85] {
        let h = rng.array(gpu(), &[256]) * 2f32.powi(exponent);
        assert_defined(&h.matmul(&weight), &h, &weight, |h, w| product(h, &transposed(w, 64), 256));
    }
}

#[test]
fn every_way_of_sharing_a_product_is_right() {
    let tile = |rows, columns, depth, down, across| TileShape { rows, columns, depth, down, across };
    let tiles = [tile(16, 16, 16, 1, 1), tile(32, 64, 64, 2, 4), tile(64, 32, 32, 4, 1)];
    for ((threads, rows, chunk, unroll), tile) in
        [(32, 1, 8, 1), (64, 16, 16, 3), (256, 5, 32, 2)].into_iter().zip(tiles)
    {
        let tuning = Tuning { matvec: Some(MatvecShape { threads, rows, chunk, unroll }), tile: Some(tile) };
        let (device, mut rng) = (with(Options { tuning, ..Options::default() }), Rng(1));
        for (format, dtype) in [(Some(Format::Q4_0), DType::F32), (Some(Format::Q5_0), DType::BF16), (None, DType::F16)]
        {
            for [m, n, k] in [[2, 19, 17 * 1024 + 64], [250, 300, 96]] {
                assert_product(
                    &rng.array(&device, &[m, k]).astype(dtype),
                    &random_weight(&mut rng, &device, format, dtype, &[n, k]),
                );
            }
        }
    }
}

#[test]
fn the_largest_tiles_are_right() {
    let mut rng = Rng(2);
    for (format, dtype) in [(None, DType::F32), (None, DType::F16), (Some(Format::Q4_0), DType::BF16)] {
        assert_product(
            &rng.array(gpu(), &[1400, 96]).astype(dtype),
            &random_weight(&mut rng, gpu(), format, dtype, &[1410, 96]),
        );
    }
}

#[test]
fn bf16_far_outside_the_range_of_f16_survives_matrix_units() {
    let mut rng = Rng(3);
    let mut spread = |rows: usize, shift: f32| {
        (rng.array(gpu(), &[rows, 512]) * ((gpu().arange(rows) % 7 - 3) * shift).exp().expand_dims(1))
            .astype(DType::BF16)
    };
    for shifts in [[9.0, 0.0], [0.0, 9.0], [7.0, 5.0]] {
        let (x, weight) = (spread(100, shifts[0]), Weight::from(spread(130, shifts[1])));
        assert_product(&x, &weight);
        assert_product(&x, &weight.quantize(Format::Affine { bits: 8, group_size: 64 }).unwrap());
    }
}

#[test]
fn small_cotangents_survive_matrix_units_whatever_their_first_terms_are() {
    let (mut rng, [m, n, k]) = (Rng(5), [100, 520, 130]);
    let [x, w] = [m, n].map(|rows| rng.array(gpu(), &[rows, k]).astype(DType::BF16));
    // The sizes of the first 128 terms of each sum, of the other terms, and of the last rows relative to the rest.
    let sizes = [[1e-6, 1e-6, 1.0], [1e-30, 1e-30, 0.1], [0.0, 1e-6, 1.0], [1e-30, 1e20, 1.0], [1e-5, 1e-5, 1e-9f32]];
    for [first, later, last_rows] in sizes {
        let of_rows = gpu().arange(m).less(90).select(1f32, last_rows).expand_dims(1);
        let g =
            (rng.array(gpu(), &[m, n]) * gpu().arange(n).less(128).select(first, later) * of_rows).astype(DType::BF16);
        let got = lazuli::vjp(x.clone(), |x| x.matmul(w.t())).1.call(g.clone());
        assert_defined(&got, &g, &w.clone().into(), |g, w| product(g, &transposed(w, k), n));
    }
}

#[test]
fn a_large_matrix_by_a_few_columns_is_read_in_the_order_in_which_it_is_stored() {
    let mut rng = Rng(18);
    let cases =
        [([2304, 4, 2096], false, "matvec"), ([2304, 3, 2096], true, "reduce"), ([90, 4, 50_001], true, "reduce")];
    for (([m, n, k], is_transposed, kernel), dtype) in cases.into_iter().zip(FLOATS) {
        let stored = rng.array(gpu(), &if is_transposed { [k, m] } else { [m, k] }).astype(dtype);
        stored.eval().unwrap();
        let (a, b) = (if is_transposed { stored.t() } else { stored }, rng.array(gpu(), &[k, n]).astype(dtype));
        let plan = gpu().plan([&a.matmul(&b)]).unwrap().to_string();
        assert!(plan.contains(kernel), "{plan}");
        assert_product(&a, &b.t().into());
    }
}

#[test]
fn each_of_a_batch_of_large_matrices_meets_its_own_few_columns() {
    let (mut rng, [m, n, k]) = (Rng(20), [90, 4, 50_001]);
    let (a, b) = (rng.array(gpu(), &[2, k, m]).t(), rng.array(gpu(), &[2, k, n]));
    let got = a.matmul(&b);
    got.eval().unwrap();
    for number in 0..2 {
        assert_defined(&got.at(0, number), &a.at(0, number), &b.at(0, number).t().into(), |a, b| product(a, b, k));
    }
}

#[test]
fn a_large_matrix_by_a_few_columns_is_cut_to_fit_small_bindings() {
    let (gpu, mut rng) = (with(Options { max_binding_bytes: Some(1 << 16), ..Options::default() }), Rng(21));
    let [a, b] = [100, 4].map(|rows| gpu.from_vec(rng.floats(rows << 16), [rows, 1 << 16]));
    assert_product(&a, &b.into());
}

#[test]
fn a_tiled_product_finishes_runs_of_any_length_in_any_dtype() {
    let mut rng = Rng(19);
    for (n, dtype) in [(136, DType::F32), (132, DType::F32), (134, DType::F32), (134, DType::F16), (133, DType::F32)] {
        let [x, w, bias] =
            [[150, 256], [n, 256], [150, n]].map(|shape| (rng.array(gpu(), &shape) * 2).round().astype(dtype));
        gpu().eval([&x, &w, &bias]).unwrap();
        let sums = product(&values(&x), &values(&w), 256).into_iter().zip(values(&bias));
        let want = Vec::from_iter(sums.map(|(sum, bias)| sum + bias));
        let layer = || x.matmul(w.t()) + &bias;
        assert_exact("a layer", &values(&layer()), &want);
        assert_exact(
            "its signs",
            &values(&layer().greater(0)),
            &Vec::from_iter(want.iter().map(|&y| f64::from(y > 0.0))),
        );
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
        assert_product(&x, &weight);
    }
}

#[test]
fn zeros_and_tiny_values_quantize_to_finite_ones() {
    for (format, value) in makeable().into_iter().step_by(2).flat_map(|format| [(format, 0.0), (format, 1e-25)]) {
        let packed = (Rng(4).array(gpu(), &[2, 256]) * value).quantize(format).unwrap();
        assert!(values(packed.scales()).iter().all(|scale| scale.is_finite()));
        // mxfp4 may round a value up by a third.
        assert_within("restored", &values(&packed.dequantize()), &[0.0; 512], |_| 1.34 * value);
    }
}

#[test]
fn bad_formats_are_errors() {
    let w = gpu().ones([4, 96], DType::F32);
    let error = |result: lazuli::Result<lazuli::Quantized>| result.unwrap_err().to_string();
    assert!(error(w.quantize(Format::Affine { bits: 4, group_size: 64 })).contains("multiple of 64 wide, not 96"));
    assert!(error(w.quantize(Format::Affine { bits: 7, group_size: 32 })).contains("7 bits"));
    assert!(error(gpu().arange(32).quantize(Format::Q4_0)).contains("i32[32]"));
    assert!(error(gpu().ones([256], DType::F32).quantize(Format::Q4_K)).contains("Q4_K can be read but not made"));
    assert!(
        error(Quantized::from_ggml(gpu(), Format::Q6_K, vec![0u8; 210], [2, 128])).contains("multiple of 256 wide")
    );
    assert!(Quantized::from_ggml(gpu(), Format::Q4_0, vec![0u8; 17], [32]).unwrap().dequantize().eval().is_err());
    let (codes, scales) = (gpu().zeros([4, 12], DType::U32), gpu().ones([4, 3], DType::F16));
    let parts = |format| lazuli::Quantized::from_arrays(format, vec![codes.clone(), scales.clone()]);
    assert!(error(parts(Format::Affine { bits: 0, group_size: 0 })).contains("0 bits"));
    assert!(error(parts(Format::Affine { bits: 4, group_size: 32 })).contains("[u32[4, 12], f16[4, 3]] are not"));
    assert!(parts(Format::Q4_0).is_ok());
}

#[test]
fn rows_of_a_quantized_table() {
    let table =
        Weight::from(Rng(5).array(gpu(), &[50, 128]).quantize(Format::Affine { bits: 4, group_size: 64 }).unwrap());
    let indices = gpu().array(&[49, 0, 7, 7], [2, 2]);
    assert_exact("rows", &values(&table.rows(&indices, DType::F32)), &values(&table.to_dense().take(&indices, 0)));
}

#[test]
fn products_of_one_vector_share_a_dispatch_in_any_order() {
    let (gpu, mut rng) = (gpu(), Rng(4));
    let (x, [keys, values]) = (rng.array(gpu, &[1, 256]), [(); 2].map(|()| rng.array(gpu, &[64, 256])));
    let mut caches = [(); 2].map(|()| rng.array(gpu, &[9, 64]));
    gpu.eval([&x, &keys, &values].into_iter().chain(&caches)).unwrap();
    let want = [x.matmul(keys.t()).flip(1), x.matmul(values.t())].map(|row| crate::common::values(&row));
    let rows = [&keys, &values].map(|weights| x.matmul(weights.t()));
    // The keys are needed before the values' own kernel, which writes them into their cache, would run.
    caches[0].update(0, 3, &rows[0].flip(1));
    caches[1].update(0, 3, &rows[1]);
    drop(rows);
    assert_eq!(gpu.plan(&caches).unwrap().dispatches(), 2, "{}", gpu.plan(&caches).unwrap());
    gpu.eval(&caches).unwrap();
    for (cache, want) in caches.iter().zip(want) {
        assert_within("row", &crate::common::values(&cache.at(0, 3)), &want, |_| 1e-5);
    }
}

#[test]
fn a_product_to_f32_keeps_what_a_half_type_would_round_away() {
    let mut rng = Rng(6);
    for (m, format) in [(1, None), (40, None), (3, Some(Format::Q8_0)), (40, Some(Format::Q8_0))] {
        let (x, weight) = (
            rng.array(gpu(), &[m, 2048]).astype(DType::BF16),
            random_weight(&mut rng, gpu(), format, DType::BF16, &[70, 2048]),
        );
        let (got, want) = (x.matmul_to_f32(weight.t()), values(&x.astype(DType::F32).matmul(weight.t())));
        let peak = want.iter().fold(0.0f64, |peak, y| peak.max(y.abs()));
        assert_eq!(got.dtype(), DType::F32);
        assert_within(&format!("{m} rows, {format:?}"), &values(&got), &want, |_| last_place(peak, DType::BF16) / 8.0);
    }
}

#[test]
fn large_operands_that_are_transposed_or_ragged_are_copied_first() {
    let mut rng = Rng(8);
    for k in [2104, 2101] {
        let (x, w) = (rng.array(gpu(), &[k, 512]), rng.array(gpu(), &[k, 500]));
        gpu().eval([&x, &w]).unwrap();
        let got = x.t().matmul(&w);
        assert!(gpu().plan([&got]).unwrap().dispatches() >= 3, "{}", gpu().plan([&got]).unwrap());
        let want = product(&values(&x.t().slice(0, 510..)), &values(&w.t()), k);
        assert_within("last rows", &values(&got.slice(0, 510..)), &want, |_| 1e-4);
    }
}
