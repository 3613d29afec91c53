//! Work on large arrays that several results need: it is shared by one kernel, or repeated by several where that moves
//! fewer bytes.

use crate::common::*;
use lazuli::nn::loss::cross_entropy;
use lazuli::{Array, DType, Device, KeepDims, Options, value_and_grad, vjp};

const SHAPE: [usize; 2] = [601, 1002];

/// Checks the `results` of three arrays against those without fusion. Gives their dispatches, and how many arrays of
/// [`SHAPE`] those store that are not results.
fn costs(dtype: DType, results: fn([Array; 3]) -> Vec<Array>) -> (u64, usize) {
    let on = |gpu: &Device| {
        let arrays = [1, 2, 3].map(|seed| (Rng(seed).array(gpu, &SHAPE) * 8).round().astype(dtype));
        gpu.eval(&arrays).unwrap();
        results(arrays)
    };
    // With WebGPU's eight bindings, some of these take more kernels.
    let gpu = unrestricted(Options::default());
    let (fused, plain) = (on(&gpu), on(unfused()));
    let plan = gpu.plan(&fused).unwrap();
    for results in [&fused, &on(portable())] {
        results[0].device().eval(results).unwrap();
        for (got, want) in results.iter().zip(&plain) {
            assert_relative(&plan.to_string(), &values(got), &values(want), 1e-5);
        }
    }

    let text = plan.to_string();
    let sizes = text.lines().filter_map(|line| line.strip_prefix("acquire ")?.split(' ').nth(1)?.parse().ok());
    let is_large = |bytes: &u64| *bytes >= (SHAPE[0] * SHAPE[1]) as u64;
    (plan.dispatches(), sizes.filter(is_large).count() - fused.iter().map(Array::bytes).filter(is_large).count())
}

#[test]
fn the_gradients_of_elementwise_work_are_one_kernel() {
    for dtype in [DType::F32, DType::BF16] {
        let product = |[a, b, g]: [Array; 3]| vjp(vec![a, b], |x| &x[0] * &x[1]).1.call(g);
        assert_eq!(costs(dtype, product), (1, 0), "{dtype}");
        let chain = |[a, b, g]: [Array; 3]| vjp(vec![a, b], |x| (&x[0] * &x[1] + 1).relu() * &x[0]).1.call(g);
        assert_eq!(costs(dtype, chain), (1, 0), "{dtype}");
    }
}

#[test]
fn a_shared_value_is_stored_if_it_is_read_out_of_step() {
    let results = |[a, b, c]: [Array; 3]| {
        let shared = (a * b + c).sign();
        vec![&shared + 1, shared.flip(1) + &shared]
    };
    assert_eq!(costs(DType::F32, results), (2, 1));
}

#[test]
fn each_kernel_widens_a_half_type_for_itself() {
    let results = |[a, ..]: [Array; 3]| {
        let wide = a.astype(DType::F32) * 3;
        vec![wide.sum(1), wide.max(0)]
    };
    assert_eq!(costs(DType::BF16, results).1, 0);
}

#[test]
fn a_value_of_many_arrays_is_computed_once() {
    let results = |[a, b, c]: [Array; 3]| {
        let shared = a * b + c;
        vec![shared.sum(1), shared.max(0)]
    };
    assert_eq!(costs(DType::F32, results).1, 1);
}

#[test]
fn statistics_of_the_same_rows_or_columns_take_one_pass() {
    let of_rows = |[a, b, _]: [Array; 3]| vec![a.mean(1), a.var(1, 0), a.min(1), (&a * b).sum(1), a.less(0).sum(1)];
    assert_eq!(costs(DType::F32, of_rows), (1, 0));
    let of_columns = |[a, b, _]: [Array; 3]| vec![a.sum(0), (&a * b).sum(0), a.max(0), a.greater(7).sum(0)];
    assert_eq!(costs(DType::F16, of_columns), (1, 0));
}

#[test]
fn one_kernel_stores_results_for_each_row_and_for_each_element() {
    let after_all_totals = |[a, ..]: [Array; 3]| {
        let largest = a.max(KeepDims(1));
        vec![&a - &largest, largest]
    };
    assert_eq!(costs(DType::BF16, after_all_totals), (1, 0));
    let before_the_last = |[a, ..]: [Array; 3]| {
        let largest = a.max(KeepDims(1));
        let below = &a - &largest;
        vec![below.square().sum(1), below.less(-3), largest]
    };
    assert_eq!(costs(DType::F32, before_the_last), (1, 0));
}

#[test]
fn totals_that_are_read_for_other_rows_get_a_kernel_of_their_own() {
    let results = |[a, ..]: [Array; 3]| vec![&a - a.sum(KeepDims(1)).flip(0), a.sum(1)];
    assert_eq!(costs(DType::F32, results), (2, 0));
}

#[test]
fn a_norm_or_a_cross_entropy_shares_a_kernel_with_its_gradient() {
    let norm = |[a, _, g]: [Array; 3]| {
        let (y, pullback) = vjp(a, |a| a.layer_norm(None, None, 1e-5));
        vec![y, pullback.call(g)]
    };
    assert_eq!(costs(DType::F32, norm), (1, 0));
    let loss = |[a, ..]: [Array; 3]| {
        let targets = a.device().arange(SHAPE[0]);
        <[Array; 2]>::from(value_and_grad(a, |a| cross_entropy(&a, &targets).mean(..))).into()
    };
    assert_eq!(costs(DType::F32, loss).1, 0);
}

#[test]
fn work_on_one_repeated_number_is_done_once() {
    let descent = |[a, ..]: [Array; 3]| {
        let loss = |p: Array| ((&a - &p).square() * 0.5 + p).sum(..);
        vec![lazuli::fori_loop(0..2, a.device().scalar(1f32), |_, p| &p - lazuli::grad(p.clone(), loss).sign())]
    };
    assert_eq!(costs(DType::F32, descent).1, 0);
    let totals = [gpu().full([5000, 3], 0.5, DType::F16).sum(0), gpu().full([5000, 3], -3, DType::I32).abs().sum(0)];
    assert!(!gpu().plan(&totals).unwrap().to_string().contains("reduce"));
    assert_eq!(totals.each_ref().map(values), [[2500.0; 3], [15_000.0; 3]]);
}

#[test]
fn a_kernel_waits_for_positions_that_too_many_views_have_had_stored() {
    let results = |[a, ..]: [Array; 3]| {
        let (total, positions) = (a.sum(1), a.device().arange(a.size()).reshape(SHAPE));
        let shuffled = (0..20).fold(positions, |positions, _| positions.t().reshape(SHAPE));
        vec![total, (a * shuffled).max(1)]
    };
    assert_eq!(costs(DType::F32, results).1, 1);
}
