//! Particle filters for stochastic volatility: one with many particles, and many with few.

use super::model::{Model, Problem, Sizes, Summary};
use super::volatility::Volatility;
use lazuli::random::Key;
use lazuli::{Array, Result, vmap};

const NOISE: f32 = 0.25;
const FEW_PARTICLES: usize = 256;

pub const ONE_LARGE: Model = Model {
    name: "volatility filter",
    full: Sizes { items: 100_000, steps: 1000 },
    small: Sizes { items: 5000, steps: 40 },
    data,
    run: run_one,
    batched_by_hand: None,
    summarize: summarize_one,
};

/// Each filter tries its own level of noise, as in a search for the likeliest.
pub const MANY_SMALL: Model = Model {
    name: "small particle filters",
    full: Sizes { items: 1024, steps: 200 },
    small: Sizes { items: 16, steps: 30 },
    data,
    run: run_many,
    batched_by_hand: None,
    summarize: summarize_many,
};

fn with_noise(noise: Array) -> Volatility {
    Volatility { mean: noise.device().scalar(-1f32), persistence: noise.device().scalar(0.95f32), noise }
}

fn data(problem: &Problem, key: Key) -> Vec<Array> {
    vec![with_noise(problem.gpu.scalar(NOISE)).simulate(&key, problem.sizes.steps)]
}

fn run_one(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let model = with_noise(problem.gpu.scalar(NOISE));
    let (log_likelihood, means) = model.filter(&data[0], problem.sizes.items, &problem.key());
    vec![log_likelihood, means]
}

fn run_many(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let filters = problem.sizes.items;
    let noises = problem.gpu.linspace(0.8 * NOISE, 1.2 * NOISE, filters);
    vmap((noises, problem.key().split_n(filters)), |(noise, key)| {
        vec![with_noise(noise).filter(&data[0], FEW_PARTICLES, &key).0]
    })
}

/// One run has no standard error to go by. The variance that each step adds is of the order of `1 / particles`.
fn summarize_one(problem: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    let (particles, steps) = (problem.sizes.items as f32, problem.sizes.steps as f32);
    Ok(vec![
        Summary::within("log-likelihood", outputs[0].clone(), 4.0 * (steps / particles).sqrt())?,
        Summary::within("mean log-variance", outputs[1].mean(0), 4.0 / particles.sqrt())?,
    ])
}

fn summarize_many(_: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    Ok(vec![Summary::monte_carlo("log-likelihood", outputs[0].clone())?])
}
