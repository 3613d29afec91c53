//! Draws with parameters: moments and their gradients, rare events, invalid parameters, and what an element depends on.
//! `tests/reference/scipy` compares their distribution functions with SciPy's.

use crate::common::*;
use lazuli::random::Key;
use lazuli::{Array, DType, grad, scan, stack};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

fn key() -> Key {
    Key::new(gpu(), 11)
}

fn floats(values: &[f32]) -> Array {
    gpu().array(values, [values.len()])
}

/// The mean of each column is within 4.5 standard errors of `want`.
#[track_caller]
fn assert_means(what: &str, samples: &Array, want: &[f64]) {
    let (all, count) = (values(samples), samples.dim(0) as f64);
    let mean = |column: usize, of: &dyn Fn(f64) -> f64| {
        all.iter().skip(column).step_by(want.len()).map(|&x| of(x)).sum::<f64>() / count
    };
    let means = Vec::from_iter((0..want.len()).map(|column| mean(column, &|x| x)));
    assert_within(what, &means, want, |column| 4.5 * (mean(column, &|x| (x - means[column]).powi(2)) / count).sqrt());
}

/// The gradient of each of many draws of `statistic`, at `parameters`.
fn slopes(parameters: &[f32], statistic: impl Fn(&[usize], &Array) -> Array) -> Array {
    let shape = [4000, parameters.len()];
    grad(floats(parameters).broadcast_to(shape), |parameters| statistic(&shape, &parameters).sum(..))
}

#[test]
fn gradients_of_draws_average_to_those_of_the_moments() {
    assert_means("gamma", &slopes(&[0.05, 1.0, 30.0], |shape, alpha| key().gamma(shape, alpha)), &[1.0; 3]);
    // The mean logarithm is `digamma(alpha)`.
    let curvature =
        slopes(&[1.0, 3.0], |shape, alpha| grad(alpha.clone(), |alpha| key().log_gamma(shape, alpha).sum(..)));
    assert_means("curvature", &curvature, &[-2.404_114, -0.154_114]);
    let beta = slopes(&[0.05, 2.0, 1e5], |shape, a| key().beta(shape, a, 3.0));
    assert_means("beta", &beta, &[0.05f64, 2.0, 1e5].map(|a| 3.0 / (a + 3.0).powi(2)));
    let dirichlet = slopes(&[0.5, 1.5, 2.0], |shape, alpha| key().dirichlet(&shape[..1], alpha).at(1, 0));
    assert_means("dirichlet", &dirichlet, &[3.5 / 16.0, -0.5 / 16.0, -0.5 / 16.0]);
    // The mean of `log |t|` has the derivative `1 / (2 df) - trigamma(df / 2) / 4`.
    let student = slopes(&[1.0, 2.0, 4.0], |shape, df| key().student_t(shape, df).abs().log());
    assert_means("student_t", &student, &[-0.733_700_6, -0.161_233_5, -0.036_233_5]);
}

#[test]
fn multivariate_normal_has_its_moments_and_their_gradients() {
    let (mean, covariance) = (floats(&[1.0, -2.0]), floats(&[4.0, -1.2, -1.2, 1.0]).reshape([2, 2]));
    let products = |x: Array| (&x - &mean).expand_dims(-1) * (&x - &mean).expand_dims(-2);
    let x = key().multivariate_normal([4000], &mean, &covariance);
    assert_means("mean", &x, &[1.0, -2.0]);
    assert_means("covariance", &products(x.clone()), &[4.0, -1.2, -1.2, 1.0]);

    let each = covariance.broadcast_to([4000, 2, 2]);
    assert_relative("a batch", &values(&key().multivariate_normal([4000], &mean, &each)), &values(&x), 1e-6);
    let slope = grad(each, |each| products(key().multivariate_normal([4000], &mean, &each)).at(1, 1).sum(..));
    assert_means("slope", &slope, &[0.0, 0.0, 1.0, 1.0]);
    assert_eq!(values(&grad(mean, |mean| key().multivariate_normal([3], mean, &covariance).sum(..))), [3.0; 2]);
}

#[test]
fn huge_counts_reach_every_whole_number_and_rare_ones_keep_their_rate() {
    let counts = stack(&[key().poisson([4000], 1e9), key().binomial([4000], 2_000_000_001, 0.5)], 1);
    assert_means("odd counts", &(counts % 2), &[0.5; 2]);
    assert_means("rare events", &key().poisson([200_000], 2e-4), &[2e-4]);
    let failures = 1_000_000_000 - key().binomial([4000], 1_000_000_000, 1.0 - 2e-9);
    assert_means("rare failures", &failures, &[2.0]);
}

#[test]
fn invalid_parameters_mark_only_their_own_draws() {
    let alpha = floats(&[2.0, 0.0, -1.0, NAN, INF]);
    let are_nan = |draws: Array| values(&draws.isnan());
    assert_eq!(are_nan(key().gamma([5], &alpha)), [0.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(are_nan(key().beta([5], 1.0, &alpha)), [0.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(are_nan(key().student_t([5], &alpha)), [0.0, 1.0, 1.0, 1.0, 0.0]);
    assert_eq!(are_nan(key().dirichlet([2], &floats(&[1.0, 2.0, 1.0, -2.0]).reshape([2, 2]))), [0.0, 0.0, 1.0, 1.0]);
    assert_eq!(are_nan(key().multivariate_normal([], 0.0, &-gpu().eye(2, DType::F32))), [1.0; 2]);
    assert_eq!(values(&grad(alpha, |alpha| key().gamma([5], alpha).at(0, 0)))[1..], [0.0; 4]);

    let truncated = key().truncated_normal([4], floats(&[2.0, NAN, 3.0, 1e30]), floats(&[1.0, 1.0, 3.0, INF]));
    assert_exact("truncated", &values(&truncated), &[NAN, NAN, 3.0, 1e30].map(f64::from));
    assert_eq!(values(&key().poisson([5], floats(&[0.0, -1.0, NAN, INF, 3e9]))), [0.0, -1.0, -1.0, -1.0, -1.0]);
    let (n, p) =
        (floats(&[0.0, 50.0, 50.0, -1.0, 2.5, 3e9, 5.0, 5.0]), floats(&[0.5, 0.0, 1.0, 0.5, 0.5, 0.5, 1.5, NAN]));
    assert_eq!(values(&key().binomial([8], n, p)), [0.0, 0.0, 50.0, -1.0, -1.0, -1.0, -1.0, -1.0]);
    assert!(panic_message(|| key().gamma([3], floats(&[1.0; 2]))).contains("gamma: the parameter"));
}

/// One draw of each kind that repeats or branches, from a positive parameter.
fn draws(key: &Key, shape: &[usize], size: &Array) -> Array {
    let counts = [key.poisson(shape, size), key.binomial(shape, 100, size / 50)].map(|count| count.astype(DType::F32));
    stack(&[&counts[..], &[key.gamma(shape, size), key.truncated_normal(shape, size, INF)]].concat(), -1)
}

#[test]
fn an_element_depends_only_on_its_key_its_position_and_its_parameters() {
    let (sizes, keys) = (floats(&[0.5, 3.0, 20.0]), key().split_n(2));
    let together = draws(&keys, &[3], &sizes);
    let alone = draws(&key().split::<2>()[1], &[4], &floats(&[0.5, 40.0, 20.0, 1.0]));
    assert_eq!(values(&together.at(0, 1).slice_step(0, .., 2)), values(&alone.slice_step(0, .., 2)));
    assert_ne!(values(&together.at(0, 0)), values(&together.at(0, 1)));
    let (_, scanned) = scan((), keys, |(), key| ((), draws(&key, &[3], &sizes)));
    assert_relative("in a loop", &values(&scanned), &values(&together), 1e-6);
    assert!(values(&draws(&key(), &[0, 3], &sizes)).is_empty());
}

#[test]
fn a_long_definition_adds_few_nodes_and_draws_the_same_in_a_traced_function() {
    type Draw = fn(&Key, &Array) -> Array;
    let draws: [Draw; 4] = [
        |key, x| key.poisson([40, 3], x),
        |key, x| key.binomial([40, 3], 50, x / 100.0),
        |key, x| key.gamma([40, 3], x),
        |key, x| key.truncated_normal([40, 3], -x, x),
    ];
    let device = fresh();
    let (key, parameters) = (Key::new(&device, 5), device.array(&[0.5f32, 4.0, 60.0], [3]));
    for draw in draws {
        let before = device.memory().nodes;
        let drawn = draw(&key, &parameters);
        assert!(device.memory().nodes - before < 50, "{:?}", device.memory());
        let traced = lazuli::compile(move |(key, x): (Key, Array)| draw(&key, &x));
        assert_exact("draws", &values(&drawn), &values(&traced.call((key.clone(), parameters.clone()))));
    }
}
