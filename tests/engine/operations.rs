//! Reductions and softmax at the sizes where their kernels change.

use crate::common::host::Host;
use crate::common::*;
use lazuli::{Array, DType, Options, concatenate};

#[test]
fn reductions_of_every_layout() {
    let mut rng = Rng(1);
    for shape in
        [[1, 1_000_003, 1], [3, 9001, 2], [200, 9000, 1], [5000, 7, 1], [3, 300, 77], [70_000, 33, 1], [2, 5, 40_000]]
    {
        let x = rng.array(gpu(), &shape);
        let h = Host::read(&x);
        let over = |f: &dyn Fn(Vec<f64>) -> f64| {
            Host::from_fn(&h.resized(1, 1), DType::F32, |at| {
                f((0..shape[1]).map(|i| h.get(&[at[0], i, at[2]])).collect())
            })
            .data
        };
        let largest = |row: &[f64]| row.iter().copied().fold(f64::MIN, f64::max);
        let what = format!("{shape:?}");
        assert_within(&what, &values(&x.sum(1)), &over(&|row| row.iter().sum()), |_| 1e-7 * shape[1] as f64);
        assert_exact(&what, &values(&x.max(1)), &over(&|row| largest(&row)));
        let first_largest = |row: Vec<f64>| {
            let largest = largest(&row);
            row.iter().position(|&x| x == largest).unwrap() as f64
        };
        assert_exact(&what, &values(&x.argmax(1)), &over(&first_largest));
        let totals =
            Host { shape: h.resized(1, 1), dtype: DType::F32, data: over(&|row| row.iter().map(|x| x.exp()).sum()) };
        assert_relative(
            &what,
            &values(&x.softmax(1)),
            &Host::from_fn(&shape, DType::F32, |at| h.get(at).exp() / totals.get(at)).data,
            2e-6,
        );
    }
}

#[test]
fn the_first_extreme_of_a_long_row_is_found_in_two_dispatches() {
    let (gpu, len) = (unrestricted(Options::default()), 32_000);
    let mut rows = vec![vec![f32::NEG_INFINITY; len]; 3];
    for (row, place, value) in [(1, 30_001, 2.0), (1, 7777, 2.0), (1, 3, 1.0), (2, 9, 5.0), (2, 20_000, f32::NAN)] {
        rows[row][place] = value;
    }
    rows[2][31_999] = f32::NAN;
    let x = gpu.array(&rows.concat(), [3, len]);
    assert_eq!(gpu.plan([&x.argmax(1)]).unwrap().dispatches(), 2);
    assert_eq!(values(&x.argmax(1)), [0.0, 7777.0, 20_000.0]);
    assert_eq!(values(&(-x).argmin(1)), [0.0, 7777.0, 20_000.0]);
}

#[test]
fn reductions_of_special_values_and_other_dtypes() {
    let x = gpu().array(&[1.0, f32::NAN, 3.0, f32::NAN, 2.0, 5.0, 5.0, f32::NEG_INFINITY], [2, 4]);
    assert_exact("max", &values(&x.max(1)), &[f64::NAN, 5.0]);
    assert_eq!(values(&x.argmax(1)), [1.0, 1.0]);
    assert_eq!(values(&x.argmin(1)), [1.0, 3.0]);
    let n = gpu().arange(6).reshape([2, 3]);
    assert_eq!(values(&(&n + 1).prod(..)), [720.0]);
    assert_eq!(values(&n.mean(0)), [1.5, 2.5, 3.5]);
    assert_eq!(values(&(-&n).min(1)), [-2.0, -5.0]);
    assert_eq!((values(&n.all(1)), values(&n.greater(4).any(1))), (vec![0.0, 1.0], vec![0.0, 1.0]));
    let empty = gpu().zeros([2, 0], DType::F32);
    assert_eq!((values(&empty.sum(1)), values(&empty.prod(1))), (vec![0.0; 2], vec![1.0; 2]));
    assert_eq!(empty.softmax(1).shape(), [2, 0]);
    assert_eq!(values(&gpu().full([70_000], 200, DType::U8).sum(..)), [14e6]);
    assert_eq!(values(&gpu().ones([5000], DType::BF16).mean(..)), [1.0]);
}

#[test]
fn a_router_weighs_its_choices_by_either_softmax() {
    let logits = gpu().array(&[1.0f32, 4.0, 2.0, 3.0], [4]).log() + 200;
    for (renormalized, total) in [(true, 7.0), (false, 10.0)] {
        let (weights, experts) = lazuli::nn::top_k_router(&logits, 2, renormalized);
        assert_relative("weights", &values(&weights), &[4.0 / total, 3.0 / total], 2e-5);
        assert_eq!(values(&experts), [1.0, 3.0]);
    }
}

#[test]
fn a_reversed_view_fuses_rightly() {
    assert_eq!((gpu().arange(8).flip(0) * 2).to_vec::<i32>().unwrap(), [14, 12, 10, 8, 6, 4, 2, 0]);
}

#[test]
fn a_small_network_is_the_same_fused_and_unfused() {
    let run = |device| {
        let mut rng = Rng(2);
        let x = rng.array(device, &[5, 36]);
        let layer = |x: Array, width: usize| {
            (x.matmul(rng.array(device, &[x.dim(1), width])) + rng.array(device, &[width])).tanh()
        };
        values(&[64, 9, 1].into_iter().fold(x, layer))
    };
    assert_relative("mlp", &run(gpu()), &run(unfused()), 1e-5);
}

#[test]
fn forty_arrays_pass_the_limit_on_bindings() {
    for device in [gpu(), portable()] {
        let arrays: Vec<Array> = (0..40).map(|i| device.array(&[i, 2 * i, 1], [3])).collect();
        let sum = arrays[1..].iter().fold(arrays[0].clone(), |sum, x| sum + x);
        assert_eq!(sum.to_vec::<i32>().unwrap(), [780, 1560, 40]);
        assert_eq!(
            concatenate(&arrays, 0).to_vec::<i32>().unwrap(),
            Vec::from_iter((0..40).flat_map(|i| [i, 2 * i, 1]))
        );
    }
}

#[test]
fn views_and_joins() {
    let x = gpu().arange(6).reshape([2, 3]);
    let read = |x: &Array| x.to_vec::<i32>().unwrap();
    assert_eq!(x.split(3, 1).iter().map(read).collect::<Vec<_>>(), [[0, 3], [1, 4], [2, 5]]);
    assert_eq!(x.split_at([1], -1).iter().map(read).collect::<Vec<_>>(), [vec![0, 3], vec![1, 2, 4, 5]]);
    assert_eq!(read(&x.at(1, -1)), [2, 5]);
    assert_eq!(read(&x.repeat(2, 1)), [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]);
    assert_eq!(read(&x.pad(1, 1, 2, -1)), [-1, 0, 1, 2, -1, -1, -1, 3, 4, 5, -1, -1]);
    assert_eq!(read(&lazuli::stack(&[&x, &(&x * 10)], -1)), [0, 0, 1, 10, 2, 20, 3, 30, 4, 40, 5, 50]);
    assert_eq!(x.expand_dims(0).move_axis(0, -1).shape(), [2, 3, 1]);
    assert_eq!(read(&gpu().eye(2, DType::I32)), [1, 0, 0, 1]);
    assert_eq!(x.take(&gpu().zeros([0], DType::I32), 1).to_vec::<i32>(), Ok(vec![]));
    assert_eq!(read(&x.take(&gpu().array(&[2u8, 0, 1, 1], [2, 2]), 1)), [2, 0, 1, 1, 5, 3, 4, 4]);
}
