//! Dense, quantized and sparse products against f64.

use crate::common::host::{Host, magnitudes, product, rounded, unpack};
use crate::common::{Rng, *};
use lazuli::quant::{Format, encode};
use lazuli::{
    Array, DType, Device, Error, MatvecShape, Options, Quantized, Restriction, Sparsity, TileShape, Tuning, Weight,
};
use proptest::prelude::*;
use proptest::sample::select;

/// The formats that floats can be quantized to.
pub fn makeable() -> Vec<Format> {
    let affine = [2, 3, 4, 5, 6, 8]
        .into_iter()
        .flat_map(|bits| [32, 64, 128].map(|group_size| Format::Affine { bits, group_size }));
    affine.chain([Format::Mxfp4, Format::Q4_0, Format::Q8_0]).collect()
}

/// Each way of storing weights, with one group size for each affine width. `None` is dense.
pub fn formats() -> Vec<Option<Format>> {
    let affine = [(2, 64), (3, 32), (4, 64), (5, 128), (6, 64), (8, 32)]
        .map(|(bits, group_size)| Format::Affine { bits, group_size });
    let others = [
        Format::Mxfp4,
        Format::Q4_0,
        Format::Q8_0,
        Format::Q4_1,
        Format::Q5_0,
        Format::Q5_1,
        Format::Q4_K,
        Format::Q5_K,
        Format::Q6_K,
    ];
    affine.into_iter().chain(others).map(Some).chain([None]).collect()
}

/// `width`, rounded up to what `format` can hold.
fn fitted(format: Option<Format>, width: usize) -> usize {
    (width..).find(|&width| format.is_none_or(|format| format.check(width).is_ok())).unwrap()
}

/// Random weights: floats of `dtype` that are quantized if that is possible, and otherwise random blocks.
pub fn random_weight(rng: &mut Rng, device: &Device, format: Option<Format>, dtype: DType, shape: &[usize]) -> Weight {
    // The bytes and values of a block, and where its f16 numbers are.
    let (bytes, block, halves): (usize, usize, &[usize]) = match format {
        Some(Format::Q4_1) => (20, 32, &[0, 2]),
        Some(Format::Q5_0) => (22, 32, &[0]),
        Some(Format::Q5_1) => (24, 32, &[0, 2]),
        Some(Format::Q4_K) => (144, 256, &[0, 2]),
        Some(Format::Q5_K) => (176, 256, &[0, 2]),
        Some(Format::Q6_K) => (210, 256, &[208]),
        Some(format) => return rng.array(device, shape).astype(dtype).quantize(format).unwrap().into(),
        None => return rng.array(device, shape).astype(dtype).into(),
    };
    let mut blocks: Vec<u8> = (0..shape.iter().product::<usize>() / block * bytes).map(|_| rng.bits() as u8).collect();
    for (block, &at) in (0..blocks.len()).step_by(bytes).flat_map(|block| halves.iter().map(move |at| (block, at))) {
        blocks[block + at..][..2].copy_from_slice(&lazuli::f16::from_f32(rng.floats(1)[0] * 1e-3).to_le_bytes());
    }
    Quantized::from_ggml(device, format.unwrap(), blocks, shape).unwrap().into()
}

/// The values of `weight`, and the size of the terms of each.
fn reference(weight: &Weight) -> (Vec<f64>, Vec<f64>) {
    match weight {
        Weight::Dense(array) => (values(array), magnitudes(&values(array))),
        Weight::Quantized(packed) => unpack(packed),
    }
}

/// The error of a product for each unit of its terms. Matrix units take quantized weights rounded to f16.
fn tolerance(got: &Array, weight: &Weight) -> f64 {
    let on_matrix_units = got.device().plan([got]).unwrap().shaders().any(|shader| shader.contains("coopMultiplyAdd"));
    3e-6 + if on_matrix_units && weight.format().is_some() { 0.5f64.powi(11) } else { 0.0 }
}

/// Checks `got` against `define(x, weights)`, where rounding error grows with the terms of each sum.
#[track_caller]
fn assert_defined(got: &Array, x: &Array, weight: &Weight, define: impl Fn(&[f64], &[f64]) -> Vec<f64>) {
    assert_defined_within(tolerance(got, weight), got, x, weight, define);
}

#[track_caller]
fn assert_defined_within(
    tolerance: f64,
    got: &Array,
    x: &Array,
    weight: &Weight,
    define: impl Fn(&[f64], &[f64]) -> Vec<f64>,
) {
    let (x, (w, terms)) = (values(x), reference(weight));
    let (want, sizes) = (define(&x, &w), define(&magnitudes(&x), &terms));
    assert_within(&format!("{got:?} by {weight:?}"), &values(got), &want, |i| {
        tolerance * sizes[i] + last_place(want[i], got.dtype())
    });
}

/// Checks `x @ weight.t()`.
#[track_caller]
pub fn assert_product(x: &Array, weight: &Weight) {
    assert_defined(&x.matmul(weight.t()), x, weight, |values, w| product(values, w, x.dim(-1)));
}

fn devices() -> impl Strategy<Value = &'static Device> {
    select(vec![gpu(), gpu(), gpu(), portable()])
}

fn dtypes() -> impl Strategy<Value = [DType; 2]> {
    prop::array::uniform2(select(&FLOATS[..]))
}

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

        #[test]
        fn both_halves_of_a_sparse_layer(
            device in devices(), format in prop_oneof![select(formats()), select(vec![None, Some(Format::Q4_0)])], mapped: bool,
            dtype in select(&FLOATS[..]), tokens in select(vec![1, 1, 3, 21]), rows in select(vec![1, 5, 64, 301]),
            width in select(vec![32, 99, 160, 2048]), threshold in select(vec![0.0f32, 0.8, -2.0, 2.0]), seed: u64,
        ) {
            let (mut rng, neurons, width) = (Rng(seed), if mapped { rows + 11 } else { rows }, fitted(format, width));
            let weight = random_weight(&mut rng, device, format, DType::F16, &[rows, width]);
            let mut scores = rng.floats(tokens * neurons);
            (scores[rng.below(tokens * neurons)], scores[0]) = (f32::NAN, threshold);
            let map = if mapped { rng.permutation(neurons)[..rows].to_vec() } else { (0..rows).collect() };
            let mut sparsity = Sparsity::new(device.array(&scores, [tokens, neurons])).threshold(threshold);
            if mapped {
                sparsity = sparsity.row_map(device.from_vec(map.iter().map(|&row| row as i32).collect(), [rows]));
            }
            // For each token and stored row, its place among the neurons if it is kept.
            let places: Vec<_> = (0..tokens * rows).map(|i| i / rows * neurons + map[i % rows]).map(|at| if scores[at] < threshold { None } else { Some(at) }).collect();

            // Where a neuron is skipped or unmapped, the bound is 0 as well as the value.
            let x = rng.array(device, &[tokens, width]).astype(dtype);
            assert_defined(&x.sparse_matmul(&weight, &sparsity), &x, &weight, |x, w| {
                let mut placed = vec![0.0; tokens * neurons];
                product(x, w, width).into_iter().zip(&places).for_each(|(y, at)| at.iter().for_each(|&at| placed[at] = y));
                placed
            });
            let h = rng.array(device, &[tokens, neurons]).astype(dtype);
            assert_defined(&h.sparse_matmul_down(&weight, &sparsity), &h, &weight, |h, w| {
                product(&Vec::from_iter(places.iter().map(|at| at.map_or(0.0, |at| h[at]))), &transposed(w, width), rows)
            });
        }

        #[test]
        fn routed_products(
            device in devices(), format in select(formats()), dtypes in dtypes(), experts in select(vec![1, 4, 9]),
            tokens in select(vec![1, 3, 20, 150]), m in select(vec![1, 1, 1, 3]), n in select(vec![5, 64, 70]),
            k in select(vec![32, 75, 96, 512]), favoured in 0..9usize, seed: u64,
        ) {
            let (mut rng, k) = (Rng(seed), fitted(format, k));
            let weight = random_weight(&mut rng, device, format, dtypes[0], &[experts, n, k]);
            let chosen = Vec::from_iter((0..2 * tokens).map(|_| (rng.below(2 * experts).min(experts + favoured) % experts) as u32));
            let x = rng.array(device, &[m, tokens, k]).astype(dtypes[1]).swap_axes(0, 1).expand_dims(1);
            let got = x.gather_matmul(weight.t(), None, Some(&device.array(&chosen, [tokens, 2])));
            assert_defined(&got, &x, &weight, |x, w| routed(x, w, &chosen, 2, [m, n, k]));
        }
    }
}

fn transposed(w: &[f64], width: usize) -> Vec<f64> {
    let rows = w.len() / width;
    (0..w.len()).map(|i| w[i % rows * width + i / rows]).collect()
}

/// Each of `chosen` times its token's matrix, where `per_token` choices share a token.
fn routed(x: &[f64], w: &[f64], chosen: &[u32], per_token: usize, [m, n, k]: [usize; 3]) -> Vec<f64> {
    let each = |(i, &expert): (usize, &u32)| {
        product(&x[i / per_token * m * k..][..m * k], &w[expert as usize * n * k..][..n * k], k)
    };
    chosen.iter().enumerate().flat_map(each).collect()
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
fn routed_rows_in_any_number_and_with_a_short_last_step() {
    let four_bits = Some(Format::Affine { bits: 4, group_size: 32 });
    for (rows, n, k, format) in [
        (12, 256, 64, None),
        (80, 64, 32, four_bits),
        (80, 64, 96, four_bits),
        (32_802, 16, 32, four_bits),
        (40_002, 16, 32, None),
    ] {
        let mut rng = Rng(1);
        let (weight, x) = (
            random_weight(&mut rng, gpu(), format, DType::F16, &[4, n, k]),
            rng.array(gpu(), &[rows, k]).astype(DType::F16),
        );
        let sorted = Vec::from_iter((0..rows).map(|row| (4 * row / rows) as u32));
        let got = x.expand_dims(1).gather_matmul(weight.t(), None, Some(&gpu().array(&sorted, [rows])));
        assert_defined(&got, &x, &weight, |x, w| routed(x, w, &sorted, 1, [1, n, k]));
    }
    let (x, w) = (gpu().ones([2, 1, 8], DType::F32), gpu().ones([3, 8, 4], DType::F32));
    let with = |experts: [i32; 2]| x.gather_matmul(&w, None, Some(&gpu().array(&experts, [2]))).to_vec::<f32>();
    assert_eq!(with([2, 0]), Ok(vec![8.0; 8]));
    assert_eq!(with([2, 3]), Err(Error::Index("gather_matmul: the right index is 3, and there are 3 matrices".into())));
}

#[test]
fn experts_with_a_few_rows_each_in_every_format() {
    // Some have none, and some more than a workgroup or a tile holds.
    let counts = [0, 1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 19, 0, 1];
    let sorted = Vec::from_iter(counts.iter().zip(0u32..).flat_map(|(&count, expert)| vec![expert; count]));
    for (number, format) in formats().into_iter().flatten().enumerate() {
        let (mut rng, dtype) = (Rng(8), FLOATS[1 + number % 2]);
        let [n, k] = [[100, 768], [7, 32], [33, 416], [9, 2336]][number % 4];
        let (k, chosen) = (fitted(Some(format), k), Vec::from_iter(rng.permutation(65).into_iter().map(|i| sorted[i])));
        let weight = random_weight(&mut rng, gpu(), Some(format), dtype, &[counts.len(), n, k]);
        let x = rng.array(gpu(), &[chosen.len(), 1, k]).astype(dtype);
        let got = x.gather_matmul(weight.t(), None, Some(&gpu().array(&chosen, [chosen.len()])));
        assert_defined(&got, &x, &weight, |x, w| routed(x, w, &chosen, 1, [1, n, k]));
    }
}

#[test]
fn twins_with_a_few_rows_each_over_several_passes() {
    // Experts with two slabs, and batches of one band and of two. Each last pass is short.
    let cases = [(Some(64), 130, [1100, 1056]), (None, 3, [7700, 96]), (None, 13, [34_000, 32])];
    for (experts, m, [n, k]) in cases {
        let (mut rng, shape) = (Rng(10), Vec::from_iter(experts.into_iter().chain([n, k])));
        let chosen = Vec::from_iter((0..m).map(|_| rng.below(experts.map_or(1, |experts| experts / 4)) as u32));
        let (x, indices) = (rng.array(gpu(), &[m, k]).astype(DType::F16), gpu().array(&chosen, [m]));
        // The experts are copies of two, which are quicker to make and to check.
        let stored = [(); 2].map(|()| rng.array(gpu(), &[experts.map_or(1, |_| 2), n, k]).astype(DType::F16));
        let spread = |w: &Array| w.take(&(gpu().arange(experts.unwrap_or(1)) % 2), 0).reshape(&shape[..]);
        let weights = stored.each_ref().map(|w| Weight::from(spread(w).quantize(Format::Q4_0).unwrap()));
        gpu().eval(weights.iter().flat_map(Weight::arrays).chain([&x])).unwrap();
        let got = weights.each_ref().map(|w| match experts {
            Some(_) => x.expand_dims(1).gather_matmul(w.t(), None, Some(&indices)),
            None => x.matmul(w.t()),
        });
        // Once they are evaluated, they have no plan to tell which kernel made them.
        let tolerance = tolerance(&got[0], &weights[0]);
        (&got[0] * &got[1]).eval().unwrap();
        let originals = Vec::from_iter(chosen.iter().map(|expert| expert % 2));
        for (got, w) in got.iter().zip(&stored) {
            let weight = w.quantize(Format::Q4_0).unwrap().into();
            assert_defined_within(tolerance, got, &x, &weight, |x, w| routed(x, w, &originals, 1, [1, n, k]));
        }
    }
}

#[test]
fn sparse_products_of_one_vector_share_a_dispatch() {
    let (device, mut rng) = (unrestricted(Options::default()), Rng(5));
    for (tokens, format) in [(1, Some(Format::Q4_0)), (3, None)] {
        let x = rng.array(&device, &[tokens, 256]).astype(DType::F16);
        let cases = [70, 301].map(|rows| {
            (random_weight(&mut rng, &device, format, DType::F16, &[rows, 256]), rng.array(&device, &[tokens, rows]))
        });
        device.eval(cases.iter().flat_map(|case| case.0.arrays()).chain([&x])).unwrap();
        let got = cases.each_ref().map(|(weight, scores)| x.sparse_matmul(weight, &Sparsity::new(scores.clone())));
        assert_eq!(device.plan(&got).unwrap().dispatches(), 1);
        device.eval(&got).unwrap();
        for (got, (weight, scores)) in got.iter().zip(&cases) {
            let kept = values(&scores.greater_equal(0));
            assert_defined(got, &x, weight, |x, w| product(x, w, 256).iter().zip(&kept).map(|(y, k)| y * k).collect());
        }
    }
}

#[test]
fn a_down_projection_whose_mask_and_factors_read_the_same_arrays_fits_few_bindings() {
    let limits =
        Options { restriction: Some(Restriction::WebGpu), max_binding_bytes: Some(4096), ..Options::default() };
    for device in [portable(), &with(limits)] {
        let mut rng = Rng(9);
        let [a, b, c, d] = [(); 4].map(|()| rng.array(device, &[64]));
        let weight = random_weight(&mut rng, device, None, DType::F32, &[64, 32]);
        let (h, scores) = (|| &a * &b + &c * &d, || &a + &b + &c + &d);
        let kept = values(&scores().greater_equal(0));
        assert_defined(&h().sparse_matmul_down(&weight, &Sparsity::new(scores())), &h(), &weight, |h, w| {
            product(&Vec::from_iter(h.iter().zip(&kept).map(|(h, kept)| h * kept)), &transposed(w, 32), 64)
        });
    }
}

#[test]
fn a_down_projection_keeps_to_every_limit_however_it_is_sliced() {
    let limits = Options { restriction: Some(Restriction::WebGpu), ..Options::default() };
    let small = with(Options { max_binding_bytes: Some(1 << 18), ..limits.clone() });
    let (few, mut rng) = (with(Options { max_workgroups: Some(3), ..limits }), Rng(12));
    // The factors are a column of an array that takes `spread` times their room.
    for (device, spread) in [(portable(), 1), (&small, 64), (&few, 1)] {
        let [wide, w, scores, c] =
            [&[8192, spread][..], &[8192, 8], &[8192], &[20]].map(|shape| rng.array(device, shape));
        let places = device.array(&[3, 1, 4, 1, 5, 9, 2, 6], [8]);
        device.eval([&wide, &w, &scores, &c, &places]).unwrap();
        let down = || wide.at(1, 0).sparse_matmul_down(&w, &Sparsity::new(scores.clone()));
        let kept = values(&scores.greater_equal(0));
        assert_defined(&down(), &wide.at(1, 0), &w.clone().into(), |h, w| {
            product(&Vec::from_iter(h.iter().zip(&kept).map(|(h, kept)| h * kept)), &transposed(w, 8), 8192)
        });
        // This epilogue reads the weights at a second width, and checks indices.
        let with_more = |y: Array| values(&(y + w.at(0, 0) + c.take(&places, 0)));
        assert_exact("fused", &with_more(down()), &with_more(device.from_vec(down().to_vec::<f32>().unwrap(), [8])));
        assert_eq!(device.plan([&down()]).unwrap().to_string().contains("scratch"), std::ptr::eq(device, portable()));
    }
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
fn experts_that_take_many_windows_are_not_made_twins() {
    let (device, mut rng) = (unrestricted(Options { max_binding_bytes: Some(8192), ..Options::default() }), Rng(14));
    let weights = [(); 2].map(|()| random_weight(&mut rng, &device, Some(Format::Q4_0), DType::F32, &[16, 64, 256]));
    let (x, chosen) = (rng.array(&device, &[65, 1, 256]).astype(DType::F16), device.arange(65) % 16);
    let both = || weights.each_ref().map(|w| x.gather_matmul(w.t(), None, Some(&chosen)));
    let ([a, b], apart) = (both(), both().map(|y| values(&y)));
    let want = Vec::from_iter(apart[0].iter().zip(&apart[1]).map(|(a, b)| a.max(*b)));
    assert_exact("the larger", &values(&a.maximum(b)), &want);
}

#[test]
fn a_down_projection_with_more_rows_than_one_round_holds() {
    // The weights of the last do not fit in a binding, so a second dispatch adds up its parts.
    let (small, packed) =
        (with(Options { max_binding_bytes: Some(1 << 18), ..Options::default() }), Some(Format::Q4_0));
    for (device, format, [rows, width]) in
        [(gpu(), None, [17_000, 3080]), (gpu(), packed, [70_003, 64]), (&small, packed, [20_004, 64])]
    {
        let mut rng = Rng(6);
        let weight = random_weight(&mut rng, device, format, DType::F16, &[rows, width]);
        let (h, scores) = (rng.array(device, &[rows]), rng.array(device, &[rows]));
        for threshold in [0.8, -0.9] {
            let kept = values(&scores.greater_equal(threshold));
            let got = h.sparse_matmul_down(&weight, &Sparsity::new(scores.clone()).threshold(threshold));
            assert_defined(&got, &h, &weight, |h, w| {
                let terms = || w.chunks(width).zip(h).zip(&kept).filter(|term| *term.1 == 1.0).map(|term| term.0);
                terms().fold(vec![0.0; width], |sum, (w, h)| sum.iter().zip(w).map(|(sum, w)| sum + h * w).collect())
            });
        }
    }
}

#[test]
fn the_slices_of_a_down_projection_add_up_the_same_every_time_and_leave_nothing_behind() {
    let (gpu, mut rng) = (fresh(), Rng(11));
    let weight = random_weight(&mut rng, &gpu, None, DType::F32, &[4096, 72]);
    let (h, sparsity) = (rng.array(&gpu, &[4096]), Sparsity::new(rng.array(&gpu, &[4096])));
    let down = |h: &Array| h.sparse_matmul_down(&weight, &sparsity);
    let want = values(&down(&h));
    assert!(gpu.plan([&down(&h)]).unwrap().to_string().contains("scratch"));

    // Sums with all bits clear or all set, between ordinary ones, in more dispatches than there are scratch buffers.
    let (zeros, nan) = (gpu.zeros([4096], DType::F32), gpu.array(&[u32::MAX; 4096], [4096]).bitcast(DType::F32));
    let inputs =
        Vec::from_iter((0..75).map(|i| gpu.from_vec([&h, &zeros, &nan][i % 3].to_vec::<f32>().unwrap(), [4096])));
    gpu.eval(&inputs).unwrap();
    let round = || {
        let all = Vec::from_iter(inputs.iter().map(down));
        gpu.eval(&all).unwrap();
        for three in all.chunks(3) {
            assert_exact("sums", &values(&three[0]), &want);
            assert_exact("zeros", &values(&three[1]), &[0.0; 72]);
            assert!(values(&three[2]).iter().all(|sum| sum.is_nan()));
        }
    };
    (0..2).for_each(|_| round());
    let counters = gpu.counters();
    round();
    assert_eq!((gpu.counters() - counters).created(), 0);
    let held = gpu.memory().wgpu_buffers - gpu.memory().pooled_buffers;
    gpu.trim().unwrap();
    assert!(gpu.memory().wgpu_buffers <= held - 32);
    round();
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
fn sparse_products_with_a_new_mask_each_time_allocate_nothing() {
    let (gpu, mut rng) = (fresh(), Rng(4));
    let (map, mut cases) =
        (gpu.from_vec(rng.permutation(128)[..64].iter().map(|&row| row as u32).collect(), [64]), Vec::new());
    for format in [Some(Format::Q4_0), None] {
        let weight = random_weight(&mut rng, &gpu, format, DType::F16, &[64, 16_384]);
        for (tokens, mapped, dtype) in (0..8).map(|case| ([1, 3][case % 2], case / 2 % 2 == 1, FLOATS[case / 4])) {
            cases.push((weight.clone(), rng.array(&gpu, &[tokens, 16_384]).astype(dtype), mapped));
        }
    }
    let mut call = |number: usize| {
        let (weight, x, mapped) = &cases[number % cases.len()];
        let sparsity = Sparsity::new(rng.array(&gpu, &[x.dim(0), if *mapped { 128 } else { 64 }]) - 0.5);
        values(&x.sparse_matmul(weight, &if *mapped { sparsity.row_map(map.clone()) } else { sparsity }))
    };
    (0..48).for_each(|number| drop(call(number)));
    let (counters, memory) = (gpu.counters(), gpu.memory());
    assert!((0..2048).flat_map(&mut call).filter(|&y| y != 0.0).count() > 50_000);
    assert_eq!(((gpu.counters() - counters).created(), gpu.memory()), (0, memory));
    assert!(memory.wgpu_buffers > 0);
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
fn skipped_rows_cannot_spoil_a_sparse_product_and_bad_maps_are_errors() {
    let w = gpu().array(&[1.0, f32::NAN, 2.0], [3, 1]).broadcast_to([3, 64]).astype(DType::F16);
    let (x, sparsity) = (gpu().ones([64], DType::F32), Sparsity::new(gpu().array(&[1.0f32, -1.0, 0.0], [3])));
    assert_eq!(values(&x.sparse_matmul(&w, &sparsity)), [64.0, 0.0, 128.0]);
    assert_eq!(values(&gpu().array(&[1.0, f32::NAN, 3.0], [3]).sparse_matmul_down(&w, &sparsity)), [7.0; 64]);
    assert_eq!(
        values(&gpu().full([3], f32::INFINITY, DType::F32).sparse_matmul_down(&w, &sparsity)),
        [f64::INFINITY; 64]
    );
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
