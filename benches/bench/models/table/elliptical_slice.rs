//! Murray, Adams and MacKay's elliptical slice sampler, on classification with a Gaussian process prior.
//!
//! Each transition shrinks a bracket of angles until it finds a point that is likely enough: a `while_loop` in a scan.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::random::Key;
use lazuli::{Array, DType, Result, scan, vmap, while_loop};
use std::f32::consts::TAU;

const POINTS: usize = 64;

pub const CLASSIFICATION: Model = Model {
    name: "elliptical slice",
    full: Sizes { items: 1024, steps: 200 },
    small: Sizes { items: 24, steps: 10 },
    data,
    run,
    batched_by_hand: None,
    summarize,
};

/// The Cholesky factor of the prior's covariance, and labels of 1 or -1.
fn data(problem: &Problem, key: Key) -> Vec<Array> {
    let x = problem.gpu.linspace(-3.0, 3.0, POINTS);
    let covariance = 4 * (-0.5 * (x.expand_dims(1) - &x).square()).exp() + 0.05 * problem.gpu.eye(POINTS, DType::F32);
    let labels = key.uniform([POINTS]).less((3 * (2 * x).sin()).sigmoid()).select(1.0, -1.0);
    vec![covariance.cholesky(), labels]
}

/// The draws, `[chains, draws, POINTS]`, and how many times each shrank its bracket.
fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (gpu, factor, labels) = (&problem.gpu, &data[0], &data[1]);
    let log_likelihood = |latent: &Array| (labels * latent).log_sigmoid().sum(0);
    let transition = |(latent, likelihood): (Array, Array), key: Key| {
        let [for_ellipse, for_level, for_angle, for_retries] = key.split();
        let other = factor.matmul(for_ellipse.normal([POINTS]));
        let on_ellipse = |angle: &Array| &latent * angle.cos() + &other * angle.sin();
        let (level, angle) = (likelihood + for_level.uniform([]).log(), TAU * for_angle.uniform([]));
        let [likelihood, angle, _, _, retries] = while_loop(
            [log_likelihood(&on_ellipse(&angle)), angle.clone(), &angle - TAU, angle, gpu.scalar(0)],
            // The bracket shrinks towards the current point. The limit ends it if rounding puts that below the level.
            |[likelihood, .., retries]| likelihood.less(&level) & retries.less(100),
            |[_, angle, low, high, retries]| {
                let (low, high) = (angle.less(0).select(&angle, low), angle.less(0).select(high, &angle));
                let angle = &low + (&high - &low) * for_retries.fold_in(&retries).uniform([]);
                [log_likelihood(&on_ellipse(&angle)), angle, low, high, retries + 1]
            },
        );
        let latent = on_ellipse(&angle);
        ((latent.clone(), likelihood), vec![latent, retries])
    };
    vmap(problem.key().split_n(problem.sizes.items), |key| {
        let origin = gpu.zeros([POINTS], DType::F32);
        scan((origin.clone(), log_likelihood(&origin)), key.split_n(problem.sizes.steps), transition).1
    })
}

fn summarize(problem: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    let settled = outputs[0].slice(1, problem.sizes.steps / 2..).slice_step(2, .., 16);
    Ok(vec![
        Summary::monte_carlo("posterior means", settled.mean(1))?,
        Summary::monte_carlo("retries", outputs[1].mean(1))?,
    ])
}
