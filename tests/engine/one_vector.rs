//! The matvec of one vector: its integer arithmetic, and the norm and the rotation that it absorbs.

use crate::common::*;
use crate::weights::{assert_product, formats, random_weight};
use lazuli::quant::Format;
use lazuli::{Array, DType, Device, INFER, Options, Restriction, Rope, Sparsity, Weight, fori_loop};

#[test]
fn one_half_vector_by_every_format_over_several_passes() {
    for (number, format) in formats().into_iter().enumerate() {
        let (mut rng, dtype) = (Rng(2), FLOATS[1 + number % 2]);
        let [n, k] = [[9001, 256], [70, 4352], [2100, 768]][number % 3];
        let weight = random_weight(&mut rng, gpu(), format, dtype, &[n, k]);
        let mut x = rng.array(gpu(), &[1, k]).astype(dtype);
        assert_product(&(&x * (gpu().arange(k) / 32 % 5 - 2).floor().exp()).astype(dtype), &weight);
        for bad in [f32::NAN, f32::INFINITY] {
            x.update(1, k - 3, &gpu().full([1, 1], bad, dtype));
            assert!(values(&x.matmul(weight.t())).iter().all(|y| !y.is_finite()), "{bad} by {format:?}");
        }
    }
}

#[test]
fn a_matvec_does_the_norm_before_it_and_keeps_what_else_is_needed() {
    /// The sum of two vectors, its norm, and two matrices.
    type Case = fn(Array, Array, &[Weight; 2]) -> Vec<Array>;
    let cases: [(Case, u64); 12] = [
        (|_, y, [a, _]| vec![y.astype(DType::BF16).matmul(a.t())], 1),
        (|_, y, [a, b]| vec![y.matmul(a.t()), y.matmul(b.t())], 1),
        (|x, _, [a, _]| vec![x.layer_norm(None, None, 1e-5).matmul(a.t())], 1),
        (|x, y, [a, _]| vec![y.matmul(a.t()) + &x, x], 1),
        (|_, y, [a, _]| vec![y.matmul(a.t()) * &y], 1),
        (|_, y, _| vec![y.matmul(y.t())], 2),
        (|_, y, [a, _]| vec![y.sparse_matmul(a, &Sparsity::new(y.abs()).threshold(0.4))], 2),
        (
            |_, y, [_, b]| {
                let chosen = y.flatten().slice(0, ..9).greater(0.1).astype(DType::I32);
                vec![y.gather_matmul(b.to_dense().reshape([2, 640, 1280]).t(), None, Some(&chosen))]
            },
            2,
        ),
        // The norm waits for the mask, unless that needs it.
        (|_, y, [a, b]| vec![y.sparse_matmul(a, &Sparsity::new(b.to_dense().slice(0, ..1).matmul_to_f32(b.t())))], 2),
        (|_, y, [a, b]| vec![y.sparse_matmul(a, &Sparsity::new(y.abs().matmul(b.t())))], 2),
        (|_, y, [a, _]| vec![y.sparse_matmul(a, &Sparsity::new(y.cumsum(1)))], 3),
        (|_, y, [a, _]| vec![changed(&y, |y| y.update(0, 0, &y.matmul(a.t())))], 2),
    ];
    let device = unrestricted(Options::default());
    for (number, (case, dispatches)) in cases.into_iter().enumerate() {
        let [got, want] = [&device, unfused()].map(|device| {
            let mut rng = Rng(3);
            let [x, gain] = [&[1, 1280][..], &[1280]].map(|shape| rng.array(device, shape));
            let weights =
                [Some(Format::Q4_0), None].map(|it| random_weight(&mut rng, device, it, DType::F16, &[1280; 2]));
            device.eval(weights.iter().flat_map(Weight::arrays)).unwrap();
            let sum = x + &gain;
            case(sum.clone(), sum.rms_norm(Some(&gain), 1e-5), &weights)
        });
        let plan = device.plan(&got).unwrap();
        assert_eq!(plan.dispatches(), dispatches, "case {number}: {plan}");
        device.eval(&got).unwrap();
        for (got, want) in got.iter().zip(want) {
            let tolerance = if got.dtype() == DType::F32 { 2e-6 } else { 0.5f64.powi(7) };
            assert_relative(&format!("case {number}"), &values(got), &values(&want), tolerance);
        }
    }
}

#[test]
fn a_matvec_rotates_its_own_results() {
    let small_bindings = unrestricted(Options { max_binding_bytes: Some(1 << 17), ..Options::default() });
    let device = unrestricted(Options::default());
    // The last has several passes, and the one before has more rows than a small binding holds.
    let shapes = [[1, 2], [3, 6], [2, 64], [5, 96], [9, 128], [101, 80]];
    for (number, [heads, dim]) in shapes.into_iter().enumerate() {
        for pairs in [false, true] {
            let [got, windowed, want] = [&device, &small_bindings, unfused()].map(|device| {
                let (mut rng, format) = (Rng(3), [None, Some(Format::Q4_0)][number % 2]);
                let [x, bias] = [&[1, 256][..], &[heads * dim]].map(|shape| rng.array(device, shape));
                let [keys, values, other] = [heads * dim, heads * dim, 7]
                    .map(|rows| random_weight(&mut rng, device, format, DType::F16, &[rows, 256]));
                let rope = Rope::new(device, dim, 100.0, 1.0);
                let rope = if pairs { rope.pairs() } else { rope };
                let mut cache = rng.array(device, &[heads, 3, dim]);
                let arrays = [&keys, &values, &other].into_iter().flat_map(Weight::arrays);
                device.eval(arrays.chain([&x, &bias, &cache])).unwrap();
                let rotated = (x.matmul(keys.t()) + bias).reshape([heads, 1, dim]).rope(&rope, 2);
                cache.update(1, 2, &rotated);
                [cache, x.matmul(values.t()), x.matmul(other.t())]
            });
            let plan = device.plan(&got).unwrap().to_string();
            assert!(plan.matches("matvec").count() == 1 && !plan.contains("update"), "{heads} of {dim}: {plan}");
            for got in [got, windowed] {
                got[0].device().eval(&got).unwrap();
                for (got, want) in got.iter().zip(&want) {
                    assert_relative(&format!("{heads} of {dim}"), &values(got), &values(want), 2e-6);
                }
            }
        }
    }
}

#[test]
fn results_that_meet_their_partners_in_any_way_are_right() {
    fn swapped(y: &Array, gap: usize) -> Array {
        y.reshape([INFER, 2, gap]).flip(1).reshape(y.shape())
    }
    /// Two products of one vector.
    type Case = fn(Array, Array) -> Vec<Array>;
    let cases: [Case; 9] = [
        |a, _| vec![swapped(&a, 4)],
        |a, _| vec![swapped(&a, 3) - &a, a],
        |a, _| vec![swapped(&a, 1) * &a, a.cumsum(1)],
        |a, _| vec![swapped(&a, 1) - swapped(&a, 6)],
        |a, _| vec![swapped(&swapped(&a, 2).tanh(), 2) + a],
        |a, _| vec![(swapped(&a, 8) * a).softmax(1)],
        |a, b| vec![swapped(&a, 4) * a + b],
        |a, b| vec![swapped(&(&a * &b), 24) - a],
        |a, b| vec![swapped(&a, 2) - a, swapped(&b, 12) - b],
    ];
    let devices = [unrestricted(Options::default()), like(Restriction::Metal)];
    for (number, case) in cases.into_iter().enumerate() {
        let (dtype, format) = (FLOATS[number % 3], [None, Some(Format::Q4_0)][number % 2]);
        let results = |device: &Device| {
            let mut rng = Rng(5);
            let x = (rng.array(device, &[1, 512]) / 8).astype(dtype);
            let [a, b] = [(); 2].map(|()| random_weight(&mut rng, device, format, dtype, &[48, 512]));
            device.eval(a.arrays().into_iter().chain(b.arrays()).chain([&x])).unwrap();
            let results = case(x.matmul(a.t()), x.matmul(b.t()));
            device.eval(&results).unwrap();
            Vec::from_iter(results.iter().flat_map(values))
        };
        let (want, tolerance) = (results(unfused()), if dtype == DType::F32 { 2e-6 } else { 0.5f64.powi(7) });
        for device in &devices {
            assert_relative(&format!("case {number}"), &results(device), &want, tolerance);
        }
    }
}

#[test]
fn a_loop_that_norms_one_row_and_writes_the_next_copies_nothing() {
    let (gpu, mut rng) = (fresh(), Rng(2));
    let w = rng.array(&gpu, &[256, 256]);
    let step = |i: Array, mut states: Array| {
        let next = states.take(&i, 0).reshape([1, 256]).rms_norm(None, 1e-5).matmul(w.t());
        states.update(0, &i + 1, &next);
        states
    };
    fori_loop(0..20, rng.array(&gpu, &[100, 256]), step).eval().unwrap();
    assert_eq!(gpu.counters().copied_bytes, 0);
}

#[test]
fn small_bindings_get_the_kernel_with_fewer_rows() {
    let mut rng = Rng(4);
    let (x, w) = (rng.array(windowed(), &[1, 1024]), rng.array(windowed(), &[4096, 1024]));
    windowed().plan([&x.rms_norm(None, 1e-5).matmul(w.t())]).unwrap();
}
