//! Elementwise work on large arrays that several results need: it is shared by one kernel, or repeated by several where
//! that moves fewer bytes.

use crate::common::*;
use lazuli::{Array, DType, Device, vjp};

const SHAPE: [usize; 2] = [601, 1002];

/// Checks the `results` of three arrays against those without fusion. Gives their dispatches, and how many arrays of
/// [`SHAPE`] those store that are not results.
fn costs(dtype: DType, results: fn([Array; 3]) -> Vec<Array>) -> (u64, usize) {
    let on = |gpu: &Device| {
        let arrays = [1, 2, 3].map(|seed| (Rng(seed).array(gpu, &SHAPE) * 8).round().astype(dtype));
        gpu.eval(&arrays).unwrap();
        results(arrays)
    };
    let (fused, plain) = (on(gpu()), on(unfused()));
    let plan = gpu().plan(&fused).unwrap();
    gpu().eval(&fused).unwrap();
    fused.iter().zip(&plain).for_each(|(got, want)| assert_exact(&plan.to_string(), &values(got), &values(want)));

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
