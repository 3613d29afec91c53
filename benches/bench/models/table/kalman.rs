//! Kalman filters, each with its own dynamics, sensor, noise levels and covariance.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::random::Key;
use lazuli::{Array, DType, Result, scan, vmap};
use std::f32::consts::TAU;

const STATE: usize = 8;
const OBSERVED: usize = 4;

pub const KALMAN: Model = Model {
    name: "kalman",
    full: Sizes { items: 4096, steps: 200 },
    small: Sizes { items: 24, steps: 10 },
    data,
    run,
    batched_by_hand: Some(batched_by_hand),
    summarize,
};

/// The matrices of the motion and the sensor, the covariances of their noise, and the observations.
fn data(problem: &Problem, key: Key) -> Vec<Array> {
    let Sizes { items: filters, steps } = problem.sizes;
    let [for_motion, for_sensor, for_motion_noise, for_sensor_noise, for_observations] = key.split();
    let eye = |size| problem.gpu.eye(size, DType::F32);
    vec![
        0.7 * eye(STATE) + 0.05 * for_motion.normal([filters, STATE, STATE]),
        0.5 * for_sensor.normal([filters, OBSERVED, STATE]),
        (0.1 + 0.2 * for_motion_noise.uniform([filters, 1, 1])) * eye(STATE),
        (0.5 + for_sensor_noise.uniform([filters, 1, 1])) * eye(OBSERVED),
        for_observations.normal([filters, steps, OBSERVED]),
    ]
}

/// Predicts, and then corrects by `observed`. Gives the new mean and covariance, and the observation's log-likelihood.
///
/// Vectors are columns, and any leading axes are filters.
fn step(system: &[Array], [mean, covariance]: [Array; 2], observed: Array) -> ([Array; 2], Array) {
    let (motion, sensor, motion_noise, sensor_noise) = (&system[0], &system[1], &system[2], &system[3]);
    let mean = motion.matmul(mean);
    let covariance = motion.matmul(covariance).matmul(motion.t()) + motion_noise;
    let (innovation, sensed) = (observed - sensor.matmul(&mean), sensor.matmul(&covariance));
    let spread = sensed.matmul(sensor.t()) + sensor_noise;
    let gain = spread.solve(&sensed).t();
    let log_determinant = 2 * spread.cholesky().diagonal(0, -2, -1).log().sum(-1);
    let distance = (&innovation * spread.solve(&innovation)).sum([-2, -1]);
    let log_likelihood = -0.5 * (distance + log_determinant + OBSERVED as f32 * TAU.ln());
    ([mean + gain.matmul(innovation), covariance - gain.matmul(sensed)], log_likelihood)
}

/// The filtered means, `[filters, steps, STATE]`, and each filter's log-likelihood.
fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let prior = [problem.gpu.zeros([STATE, 1], DType::F32), problem.gpu.eye(STATE, DType::F32)];
    vmap((data[..4].to_vec(), data[4].clone()), |(system, observations)| {
        let (_, (means, log_likelihoods)) = scan(prior, observations, |belief, observed| {
            let (belief, log_likelihood) = step(&system, belief, observed.expand_dims(-1));
            (belief.clone(), (belief[0].squeeze(-1), log_likelihood))
        });
        vec![means, log_likelihoods.sum(0)]
    })
}

fn batched_by_hand(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (gpu, filters) = (&problem.gpu, problem.sizes.items);
    let covariance = gpu.eye(STATE, DType::F32).broadcast_to([filters, STATE, STATE]);
    let prior = [gpu.zeros([filters, STATE, 1], DType::F32), covariance];
    let (_, (means, log_likelihoods)) = scan(prior, data[4].swap_axes(0, 1), |belief, observed| {
        let (belief, log_likelihood) = step(&data[..4], belief, observed.expand_dims(-1));
        (belief.clone(), (belief[0].squeeze(-1), log_likelihood))
    });
    vec![means.swap_axes(0, 1), log_likelihoods.sum(0)]
}

fn summarize(_: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    Ok(vec![
        Summary::relative("mean square of the means", outputs[0].square().mean(..), 1e-4)?,
        Summary::relative("log-likelihood", outputs[1].mean(0), 1e-4)?,
    ])
}
