//! Dormand and Prince's adaptive Runge-Kutta method on Lorenz systems, each with its own Rayleigh number.
//!
//! The `steps` of its sizes are units of time. How many steps a system takes to cross them is up to its controller.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::{Array, DType, Result, stack, vmap, while_loop};

/// The error allowed in a step, both absolute and relative.
const TOLERANCE: f32 = 1e-5;
const FIRST_STEP: f32 = 0.01;

/// The weights of the earlier slopes in each stage. The last stage is the solution, whose slope starts the next step.
const STAGES: [&[f32]; 6] = [
    &[1. / 5.],
    &[3. / 40., 9. / 40.],
    &[44. / 45., -56. / 15., 32. / 9.],
    &[19372. / 6561., -25360. / 2187., 64448. / 6561., -212. / 729.],
    &[9017. / 3168., -355. / 33., 46732. / 5247., 49. / 176., -5103. / 18656.],
    &[35. / 384., 0., 500. / 1113., 125. / 192., -2187. / 6784., 11. / 84.],
];
/// The weights in the difference between the solutions of orders five and four.
const ERROR: [f32; 7] = [71. / 57600., 0., -71. / 16695., 71. / 1920., -17253. / 339200., 22. / 525., -1. / 40.];

pub const RUNGE_KUTTA: Model = Model {
    name: "runge-kutta lorenz",
    full: Sizes { items: 65_536, steps: 5 },
    small: Sizes { items: 200, steps: 1 },
    data: |problem, key| vec![10 + 30 * key.uniform([problem.sizes.items])],
    run,
    batched_by_hand: Some(batched_by_hand),
    summarize,
};

/// The slope at each state, whose coordinates are the last axis.
fn lorenz(state: &Array, rayleigh: &Array) -> Array {
    let [x, y, z] = [0, 1, 2].map(|index| state.at(-1, index));
    stack(&[10 * (&y - &x), &x * (rayleigh - &z) - &y, x * y - 8.0 / 3.0 * z], -1)
}

fn weighted_sum(weights: &[f32], slopes: &[Array]) -> Array {
    let terms = weights.iter().zip(slopes).filter(|(weight, _)| **weight != 0.0).map(|(&weight, slope)| weight * slope);
    terms.reduce(|sum, term| sum + term).expect("each row has a weight")
}

/// Tries one step. Gives the new state, its slope, and the error as a multiple of what is allowed.
fn attempt(state: &Array, slope: &Array, step: &Array, rayleigh: &Array) -> [Array; 3] {
    let (mut next, mut slopes) = (state.clone(), vec![slope.clone()]);
    for weights in STAGES {
        next = state + step * weighted_sum(weights, &slopes);
        slopes.push(lorenz(&next, rayleigh));
    }
    let allowed = TOLERANCE * (1 + state.abs().maximum(next.abs()));
    let error = (step * weighted_sum(&ERROR, &slopes) / allowed).square().mean(-1).sqrt();
    [next, slopes[STAGES.len()].clone(), error]
}

/// What to multiply the step size by.
fn growth(error: &Array) -> Array {
    (0.9 * error.pow(-0.2)).clip(0.2, 10)
}

fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (gpu, duration) = (&problem.gpu, problem.sizes.steps as f32);
    vmap(data[0].clone(), |rayleigh| {
        let start = gpu.ones([3], DType::F32);
        let [_, _, _, state, attempts] = while_loop(
            [gpu.scalar(duration), gpu.scalar(FIRST_STEP), lorenz(&start, &rayleigh), start, gpu.scalar(0)],
            |[remaining, ..]| remaining.greater(0),
            |[remaining, step, slope, state, attempts]| {
                let step = step.minimum(&remaining);
                let [next, next_slope, error] = attempt(&state, &slope, &step, &rayleigh);
                let accepted = error.less_equal(1);
                let remaining = accepted.select(&remaining - &step, &remaining);
                let (slope, state) = (accepted.select(next_slope, slope), accepted.select(next, state));
                [remaining, step * growth(&error), slope, state, attempts + 1]
            },
        );
        vec![state, attempts]
    })
}

fn batched_by_hand(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (gpu, rayleigh, Sizes { items: systems, steps: duration }) = (&problem.gpu, &data[0], problem.sizes);
    let start = gpu.ones([systems, 3], DType::F32);
    let [remaining, step] = [duration as f32, FIRST_STEP].map(|time| gpu.full([systems], time, DType::F32));
    let [_, _, _, state, attempts] = while_loop(
        [remaining, step, lorenz(&start, rayleigh), start, gpu.zeros([systems], DType::I32)],
        |[remaining, ..]| remaining.greater(0),
        |[remaining, step, slope, state, attempts]| {
            let step = step.minimum(&remaining);
            let [next, next_slope, error] = attempt(&state, &slope, &step.expand_dims(1), rayleigh);
            let accepted = error.less_equal(1);
            let remaining = accepted.select(&remaining - &step, &remaining);
            let accepted = accepted.expand_dims(1);
            let (slope, state) = (accepted.select(next_slope, slope), accepted.select(next, state));
            [remaining, step * growth(&error), slope, state, attempts + 1]
        },
    );
    vec![state, attempts]
}

fn summarize(_: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    Ok(vec![
        Summary::relative("last state", outputs[0].mean(0), 1e-3)?,
        Summary::relative("attempted steps", outputs[1].mean(0), 0.01)?,
    ])
}
