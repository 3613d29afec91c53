//! Hamiltonian Monte Carlo, and with it a Bayesian logistic regression.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::random::Key;
use lazuli::{Array, DType, Result, fori_loop, grad, scan, tree, tree_zip, value_and_grad, vmap};

const OBSERVATIONS: usize = 1000;
const FEATURES: usize = 25;
const LEAPFROG_STEPS: i32 = 10;
const STEP_SIZE: f32 = 0.02;

pub const LOGISTIC: Model = Model {
    name: "hmc logistic",
    full: Sizes { items: 256, steps: 200 },
    small: Sizes { items: 16, steps: 10 },
    data,
    run: |problem, data| sample(problem, FEATURES, STEP_SIZE, |weights| log_density(data, weights)),
    batched_by_hand: Some(batched_by_hand),
    summarize,
};

fn data(_: &Problem, key: Key) -> Vec<Array> {
    let [for_features, for_weights, for_labels] = key.split();
    let features = for_features.normal([OBSERVATIONS, FEATURES]);
    let chances = features.matmul(0.3 * for_weights.normal([FEATURES])).sigmoid();
    vec![features, for_labels.uniform([OBSERVATIONS]).less(chances).astype(DType::F32)]
}

/// The log-posterior of each row of `weights`, under a standard normal prior.
fn log_density(data: &[Array], weights: Array) -> Array {
    let (features, labels) = (&data[0], &data[1]);
    let logits = weights.matmul(features.t());
    (labels * &logits - logits.softplus()).sum(-1) - 0.5 * weights.square().sum(-1)
}

#[derive(Clone)]
struct State {
    position: Array,
    log_density: Array,
    gradient: Array,
}
tree!(State { position, log_density, gradient });

/// Runs chains from the origin. Gives their draws, `[chains, draws, dimensions]`, and their acceptance probabilities.
pub fn sample(problem: &Problem, dimensions: usize, step: f32, log_density: impl Fn(Array) -> Array) -> Vec<Array> {
    let state_at = |position: Array| {
        let (log_density, gradient) = value_and_grad(position.clone(), &log_density);
        State { position, log_density, gradient }
    };
    let transition = |state: State, key: Key| {
        let [for_momentum, for_choice] = key.split();
        let pushed = for_momentum.normal([dimensions]);
        let (end, momentum) = fori_loop(0..LEAPFROG_STEPS, (state.clone(), pushed.clone()), |_, (state, momentum)| {
            let momentum = momentum + 0.5 * step * state.gradient;
            let state = state_at(state.position + step * &momentum);
            (state.clone(), momentum + 0.5 * step * state.gradient)
        });
        let gain = &end.log_density - &state.log_density + 0.5 * (pushed.square() - momentum.square()).sum(0);
        let accepted = for_choice.uniform([]).log().less(&gain);
        let state = tree_zip(end, state, |new, old| accepted.select(new, old));
        (state.clone(), vec![state.position, gain.exp().minimum(1)])
    };
    vmap(problem.key().split_n(problem.sizes.items), |key| {
        let start = state_at(problem.gpu.zeros([dimensions], DType::F32));
        scan(start, key.split_n(problem.sizes.steps), transition).1
    })
}

fn batched_by_hand(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let Sizes { items: chains, steps: draws } = problem.sizes;
    // The chains are independent, so the gradient of their sum is each one's own.
    let gradient_at = |position: &Array| grad(position.clone(), |position| log_density(data, position).sum(0));
    let transition = |[position, density, gradient]: [Array; 3], key: Key| {
        let [for_momentum, for_choice] = key.split();
        let pushed = for_momentum.normal([chains, FEATURES]);
        let start = [position.clone(), gradient.clone(), pushed.clone()];
        let [end, end_gradient, momentum] = fori_loop(0..LEAPFROG_STEPS, start, |_, [position, gradient, momentum]| {
            let momentum = momentum + 0.5 * STEP_SIZE * gradient;
            let position = position + STEP_SIZE * &momentum;
            let gradient = gradient_at(&position);
            [position, gradient.clone(), momentum + 0.5 * STEP_SIZE * gradient]
        });
        let end_density = log_density(data, end.clone());
        let gain = &end_density - &density + 0.5 * (pushed.square() - momentum.square()).sum(1);
        let accepted = for_choice.uniform([chains]).log().less(&gain);
        let position = accepted.expand_dims(1).select(end, position);
        let gradient = accepted.expand_dims(1).select(end_gradient, gradient);
        ([position.clone(), accepted.select(end_density, density), gradient], [position, gain.exp().minimum(1)])
    };
    let origin = problem.gpu.zeros([chains, FEATURES], DType::F32);
    let start = [origin.clone(), log_density(data, origin.clone()), gradient_at(&origin)];
    let (_, outputs) = scan(start, problem.key().split_n(draws), transition);
    outputs.map(|rows| rows.swap_axes(0, 1)).into()
}

/// The means of the first four coordinates over the second half of the draws, and the acceptance rate.
pub fn summarize(problem: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    let settled = outputs[0].slice(1, problem.sizes.steps / 2..).slice(2, ..4);
    Ok(vec![
        Summary::monte_carlo("posterior means", settled.mean(1))?,
        Summary::monte_carlo("acceptance", outputs[1].mean(1))?,
    ])
}
