//! Sparse products against f64.

use crate::common::host::product;
use crate::common::{Rng, *};
use crate::weights::*;
use lazuli::quant::Format;
use lazuli::{Array, DType, Error, Options, Restriction, Sparsity, fori_loop};
use proptest::prelude::*;
use proptest::sample::select;

/// The rows of `w` times `x`, for the results that are `kept`.
fn kept_products(x: &[f64], w: &[f64], kept: &[f64], width: usize) -> Vec<f64> {
    product(x, w, width).iter().zip(kept).map(|(y, kept)| y * kept).collect()
}

/// The sum of the rows of `w`, each times its factor in `h` if that is `kept`.
fn kept_sum(h: &[f64], w: &[f64], kept: &[f64], width: usize) -> Vec<f64> {
    let factors = Vec::from_iter(h.iter().zip(kept).map(|(h, kept)| h * kept));
    product(&factors, &transposed(w, width), w.len() / width)
}

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(32))]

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
            assert_defined(got, &x, weight, |x, w| kept_products(x, w, &kept, 256));
        }
    }
}

#[test]
fn kept_rows_are_found_however_few_or_bunched_they_are() {
    let (device, mut rng, rows) = (unrestricted(Options::default()), Rng(15), 20_011);
    let weight = random_weight(&mut rng, &device, Some(Format::Q4_0), DType::F16, &[rows, 64]);
    let (raw, noise) = (rng.array(&device, &[1, 64]), rng.array(&device, &[1, rows]));
    let waves = (device.arange(rows) / 23).sin().expand_dims(0);
    for scores in [&noise - 0.99, &noise - 0.8, &noise + 0.9, waves] {
        let kept = values(&scores.greater_equal(0));
        device.eval(weight.arrays().into_iter().chain([&scores])).unwrap();
        // With a norm to do, it is the kernel for one vector on an adapter without byte products too.
        let x = raw.rms_norm(None, 1e-5).astype(DType::F16);
        let got = x.sparse_matmul(&weight, &Sparsity::new(scores));
        assert_eq!(device.plan([&got]).unwrap().dispatches(), 1);
        let tolerance = tolerance(&got, &weight);
        got.eval().unwrap();
        assert_defined_within(tolerance, &got, &x, &weight, |x, w| kept_products(x, w, &kept, 64));
    }
}

#[test]
fn transposed_products_of_the_same_vectors_share_a_dispatch() {
    let few = with(Options { max_workgroups: Some(7), ..Options::default() });
    let whole = unrestricted(Options::default());
    // The last has so many columns that each slice takes several long rounds.
    for (device, tokens, rows, widest, masked) in [
        (&whole, 1, 1028, 288, true),
        (&whole, 3, 701, 32, false),
        (&few, 2, 400, 96, true),
        (portable(), 1, 2050, 96, true),
        (&whole, 16, 2300, 2080, true),
    ] {
        let mut rng = Rng(16);
        let h = rng.array(device, &[tokens, rows]).astype(DType::F16);
        let matrices =
            [(Some(Format::Q4_0), widest), (Some(Format::Q5_0).filter(|_| !masked), 96), (Some(Format::Q8_0), 160)];
        let cases = matrices.map(|(format, width)| {
            (random_weight(&mut rng, device, format, DType::F16, &[rows, width]), rng.array(device, &[tokens, rows]))
        });
        device.eval(cases.iter().flat_map(|case| case.0.arrays()).chain([&h])).unwrap();
        let got = cases.each_ref().map(|(weight, scores)| match masked {
            true => h.sparse_matmul_down(weight, &Sparsity::new(scores.clone())),
            false => h.matmul(weight),
        });
        let plan = device.plan(&got).unwrap();
        assert_eq!(plan.dispatches() == 1, std::ptr::eq(device, &whole), "{plan}");
        device.eval(&got).unwrap();
        for (got, (weight, scores)) in got.iter().zip(&cases) {
            let kept = values(&scores.greater_equal(if masked { 0 } else { -2 }));
            assert_defined(got, &h, weight, |h, w| kept_sum(h, w, &kept, got.dim(1)));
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
            kept_sum(h, w, &kept, 32)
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
        assert_defined(&down(), &wide.at(1, 0), &w.clone().into(), |h, w| kept_sum(h, w, &kept, 8));
        // This epilogue reads the weights at a second width, and checks indices.
        let with_more = |y: Array| values(&(y + w.at(0, 0) + c.take(&places, 0)));
        assert_exact("fused", &with_more(down()), &with_more(device.from_vec(down().to_vec::<f32>().unwrap(), [8])));
        assert_eq!(device.plan([&down()]).unwrap().to_string().contains("scratch"), std::ptr::eq(device, portable()));
    }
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
    // Runs that find the GPU busy end their batches at other dispatches.
    let run_behind_other_work = |_| {
        let busy = fori_loop(0..2000, gpu.arange(4096) * 0.5, |_, x| x.sin());
        busy.eval_async().unwrap();
        gpu.eval(&Vec::from_iter(inputs.iter().map(down))).unwrap();
    };
    (0..2).for_each(run_behind_other_work);
    let counters = gpu.counters();
    (0..4).for_each(run_behind_other_work);
    assert_eq!((gpu.counters() - counters).created(), 0);
    let held = gpu.memory().wgpu_buffers - gpu.memory().pooled_buffers;
    gpu.trim().unwrap();
    assert!(gpu.memory().wgpu_buffers <= held - 32);
    round();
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
fn many_tokens_take_the_matrix_units_where_skipped_rows_spoil_nothing_either() {
    let (gpu, mut rng) = (gpu(), Rng(8));
    let (x, mut w) = (rng.array(gpu, &[70, 256]).astype(DType::F16), rng.floats(300 * 256));
    let mut scores = rng.floats(70 * 300);
    let clean = gpu.array(&w, [300, 256]).astype(DType::F16).into();
    for (row, poison) in [(5, f32::NAN), (170, f32::INFINITY)] {
        w[row * 256 + 9] = poison;
        scores.iter_mut().skip(row).step_by(300).for_each(|score| *score = -1.0);
    }
    let (w, scores) = (gpu.from_vec(w, [300, 256]).astype(DType::F16), gpu.from_vec(scores, [70, 300]));
    let (got, kept) = (x.sparse_matmul(&w, &Sparsity::new(scores.clone())), values(&scores.greater_equal(0)));
    let is_tiled = |y: &Array| gpu.plan([y]).unwrap().shaders().any(|shader| shader.contains("coopMultiplyAdd"));
    assert_eq!(is_tiled(&got), is_tiled(&x.matmul(w.t())));
    assert_defined(&got, &x, &clean, |x, w| kept_products(x, w, &kept, 256));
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
