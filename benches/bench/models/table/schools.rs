//! The No-U-Turn sampler on eight schools, with a fixed step size. Trajectories differ in length from chain to chain.

use super::eight_schools::{self, DIMENSIONS};
use super::model::{Model, Problem, Sizes, Summary};
use super::nuts::{Nuts, State};
use lazuli::{Array, DType, Result, scan, vmap};

pub const NUTS: Model = Model {
    name: "nuts eight schools",
    full: Sizes { items: 1024, steps: 100 },
    small: Sizes { items: 32, steps: 8 },
    data: |problem, key| vec![key.normal([problem.sizes.items, DIMENSIONS])],
    run,
    batched_by_hand: None,
    summarize,
};

fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (gpu, starts) = (&problem.gpu, data[0].clone());
    let nuts = Nuts {
        log_density: eight_schools::log_density(gpu),
        step_size: gpu.scalar(0.3f32),
        inverse_mass: gpu.ones([DIMENSIONS], DType::F32),
    };
    let (draws, diagnostics) = vmap((starts, problem.key().split_n(problem.sizes.items)), |(start, key)| {
        let transition = |state, key| {
            let (state, diagnostics) = nuts.transition(state, &key);
            (state.clone(), (state.position, diagnostics))
        };
        scan(State::new(start, &nuts.log_density), key.split_n(problem.sizes.steps), transition).1
    });
    vec![draws, diagnostics.acceptance, diagnostics.leapfrog_steps]
}

fn summarize(problem: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    let mut summaries = super::hmc::summarize(problem, outputs)?;
    summaries.push(Summary::monte_carlo("leapfrog steps", outputs[2].mean(1))?);
    Ok(summaries)
}
