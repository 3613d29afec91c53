//! Hamiltonian Monte Carlo on a hierarchical regression, like Gelman and Hill's of radon in homes.
//!
//! Each home looks up the intercept of its county, so the density gathers and its gradient adds into the counties.

use super::hmc;
use super::model::{Model, Problem, Sizes};
use lazuli::random::Key;
use lazuli::{Array, DType};

const HOMES: usize = 919;
const COUNTIES: usize = 85;
const STEP_SIZE: f32 = 0.005;

pub const RADON: Model = Model {
    name: "hmc radon",
    full: Sizes { items: 512, steps: 100 },
    small: Sizes { items: 16, steps: 6 },
    data,
    run: |problem, data| hmc::sample(problem, 4 + COUNTIES, STEP_SIZE, |position| log_density(data, position)),
    batched_by_hand: None,
    summarize: hmc::summarize,
};

fn data(_: &Problem, key: Key) -> Vec<Array> {
    let [for_counties, for_floors, for_intercepts, for_noise] = key.split();
    // Squaring makes a few counties large, as in the survey.
    let counties = (for_counties.uniform([HOMES]).square() * COUNTIES).astype(DType::I32);
    let floors = for_floors.uniform([HOMES]).less(0.2).astype(DType::F32);
    let intercepts = 1.5 + 0.3 * for_intercepts.normal([COUNTIES]);
    let log_radon = intercepts.take(&counties, 0) - 0.7 * &floors + 0.75 * for_noise.normal([HOMES]);
    vec![counties, floors, log_radon]
}

/// A position holds four shared parameters, and then each county's standardized offset. All have unit normal priors.
fn log_density(data: &[Array], position: Array) -> Array {
    let (counties, floors, log_radon) = (&data[0], &data[1], &data[2]);
    let [mean, log_spread, slope, log_noise] = [0, 1, 2, 3].map(|index| position.at(0, index));
    let intercepts = mean + log_spread.exp() * position.slice(0, 4..);
    let residuals = (log_radon - intercepts.take(counties, 0) - slope * floors) / log_noise.exp();
    -0.5 * residuals.square().sum(0) - log_noise * HOMES - 0.5 * position.square().sum(0)
}
