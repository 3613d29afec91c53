//! Work on a short array that a longer one needs for each of its elements: it is repeated only if that costs less than
//! storing it.

use crate::common::*;
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Options, fori_loop, grad, value_and_grad};

/// Checks the `results` of random arrays of these `shapes` against those without fusion. Gives the text of their plan,
/// and the entry point of each of its shaders with the generated functions before it.
fn planned<const N: usize>(shapes: [&[usize]; N], results: fn([Array; N]) -> Vec<Array>) -> (String, Vec<String>) {
    let on = |gpu: &Device| {
        let mut rng = Rng(5);
        let arrays = shapes.map(|shape| rng.array(gpu, shape));
        gpu.eval(&arrays).unwrap();
        results(arrays)
    };
    // With WebGPU's eight bindings, some of these take more kernels.
    let gpu = unrestricted(Options::default());
    let fused = on(&gpu);
    let plan = gpu.plan(&fused).unwrap();
    gpu.eval(&fused).unwrap();
    for (got, want) in fused.iter().zip(on(unfused())) {
        assert_relative(&plan.to_string(), &values(got), &values(&want), 1e-4);
    }
    let generated = |shader: String| shader[..shader.find("fn from_bits").unwrap_or(shader.len())].to_owned();
    (plan.to_string(), plan.shaders().map(generated).collect())
}

fn count(plan: &str, kernel: &str) -> usize {
    plan.matches(&format!("dispatch {kernel}")).count()
}

#[test]
fn each_of_a_chain_of_small_layers_applies_its_activation_once() {
    let layers = |[x, w]: [Array; 2]| vec![(0..5).fold(x, |x, _| (x.matmul(&w) / 8).tanh() + &x)];
    let (plan, shaders) = planned([&[24, 48], &[48, 48]], layers);
    assert_eq!(count(&plan, ""), 5, "{plan}");
    assert!(shaders.iter().all(|shader| shader.matches("tanh(").count() == 1), "{shaders:#?}");
}

#[test]
fn a_sum_of_columns_does_not_repeat_the_work_for_each_row() {
    // The first is summed in runs.
    for rows in [30_000, 6000] {
        let weighted = |[x, weights]: [Array; 2]| vec![(x * weights.tanh()).sum(0)];
        let (plan, shaders) = planned([&[rows, 3_000_000 / rows], &[rows, 1]], weighted);
        assert!(count(&plan, "map") == 1 && !shaders[1].contains("tanh("), "{plan}");
    }
}

#[test]
fn a_large_map_repeats_only_light_work_for_each_row() {
    let shapes: [&[usize]; 2] = [&[2000, 600], &[2000, 1]];
    let (plan, _) = planned(shapes, |[x, scales]| vec![x * (scales + 2).sqrt()]);
    assert_eq!(count(&plan, ""), 1, "{plan}");
    let (plan, shaders) = planned(shapes, |[x, scales]| vec![x * (scales + 2).lgamma().sin()]);
    assert!(count(&plan, "") == 2 && !shaders[1].contains("lgamma("), "{plan}");
}

#[test]
fn a_norm_draws_its_dropout_once() {
    let norm = |[x]: [Array; 1]| {
        let is_kept = Key::new(x.device(), 1).uniform(x.shape()).less(0.9);
        vec![grad(x.clone(), |y| (is_kept.select(y, 0).layer_norm(None, None, 1e-5) * &x).tanh().sum(..))]
    };
    let (plan, shaders) = planned([&[520, 1024]], norm);
    let drawing = Vec::from_iter(shaders.iter().filter(|shader| shader.contains("threefry")));
    assert!(drawing.len() == 1 && !drawing[0].contains("while"), "{plan}");
}

#[test]
fn a_likelihood_and_its_gradients_take_one_pass_over_many_observations() {
    let fit = |[x, mean, scale]: [Array; 3]| {
        let loss = |p: Vec<Array>| ((&x - &p[0]) * p[1].exp()).square().sum(..);
        let (loss, gradients) = value_and_grad(vec![mean, scale], loss);
        [gradients, vec![loss]].concat()
    };
    let (plan, _) = planned([&[700_001], &[], &[]], fit);
    assert!(count(&plan, "") == 2, "{plan}");
}

#[test]
fn gathered_rows_are_not_stored_on_their_way_to_a_scatter() {
    let messages = |[nodes, weights]: [Array; 2]| {
        let [from, to] = [7, 11].map(|factor| nodes.device().arange(weights.dim(0)) * factor % 500);
        let sent = (nodes.take(&from, 0) * weights).astype(DType::F32);
        vec![changed(&nodes, |sums| sums.scatter_add(&to, &sent, 0))]
    };
    let (plan, _) = planned([&[700, 16], &[9000, 1]], messages);
    assert!(!plan.contains(&format!("{} bytes", 9000 * 16 * 4)), "{plan}");
}

#[test]
fn gathers_at_the_same_indices_share_one_sort_in_their_gradients() {
    let gradients = |[a, b, x]: [Array; 3]| {
        let groups = x.device().arange(x.size()) * 7 % 900;
        grad(vec![a, b], |p| (p[0].take(&groups, 0) + p[1].take(&groups, 0) * &x).square().sum(..))
    };
    let (plan, _) = planned([&[900], &[900], &[2000]], gradients);
    assert_eq!(count(&plan, "sort"), 1, "{plan}");
}

#[test]
fn a_small_solve_is_one_kernel_in_a_replayed_loop() {
    let regressions = |[y, x]: [Array; 2]| {
        vec![fori_loop(0..2, y, |_, y| {
            let features = &x * y.cos().expand_dims(1);
            let coefficients = features.t().matmul(&features).solve(&features.t().matmul(&y));
            (y - features.matmul(&coefficients)).flip(0)
        })]
    };
    let (plan, _) = planned([&[REPLAYED], &[REPLAYED, 5]], regressions);
    assert!(plan.contains("replayed") && count(&plan, "loop") == 1 && count(&plan, "") <= 8, "{plan}");
}
