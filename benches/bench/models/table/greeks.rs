//! The price of an Asian call option and its pathwise gradient, through Euler-Maruyama paths that share parameters.
//!
//! The logarithm of the volatility reverts to a level, with noise that is correlated with the price's.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::{Array, Result, scan, value_and_grad, vmap};

const STRIKE: f32 = 1.0;
/// The spot price, the interest rate, and the log-volatility's level, rate of reversion, noise and correlation.
const PARAMETERS: [f32; 6] = [1.0, 0.03, -1.6, 2.0, 0.5, -0.6];

pub const GREEKS: Model = Model {
    name: "sde greeks",
    full: Sizes { items: 100_000, steps: 250 },
    small: Sizes { items: 500, steps: 16 },
    data: |problem, _| vec![problem.gpu.array(&PARAMETERS, [PARAMETERS.len()])],
    run,
    batched_by_hand: None,
    summarize,
};

/// The mean discounted payoff after one year.
fn price(problem: &Problem, parameters: Array) -> Array {
    let Sizes { items: paths, steps } = problem.sizes;
    let [spot, rate, level, reversion, noise, correlation] = [0, 1, 2, 3, 4, 5].map(|index| parameters.at(0, index));
    let dt = 1.0 / steps as f32;
    let payoffs = vmap(problem.key().split_n(paths), |key| {
        let start = [spot, level.clone(), problem.gpu.scalar(0f32)];
        let ([_, _, average], ()) = scan(start, key.split_n(steps), |[price, log_volatility, average], key| {
            let shocks = dt.sqrt() * key.normal([2]);
            let correlated = &correlation * shocks.at(0, 0) + (1 - correlation.square()).sqrt() * shocks.at(0, 1);
            let price = price * (1 + &rate * dt + log_volatility.exp() * shocks.at(0, 0));
            let log_volatility = &log_volatility + &reversion * (&level - &log_volatility) * dt + &noise * correlated;
            ([price.clone(), log_volatility, average + price * dt], ())
        });
        (average - STRIKE).relu()
    });
    (-rate).exp() * payoffs.mean(0)
}

fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (price, greeks) = value_and_grad(data[0].clone(), |parameters| price(problem, parameters));
    vec![price, greeks]
}

fn summarize(_: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    Ok(vec![
        Summary::relative("price", outputs[0].clone(), 1e-3)?,
        Summary::relative("slopes by spot, rate and level", outputs[1].slice(0, ..3), 1e-3)?,
        Summary::relative("other slopes", outputs[1].slice(0, 3..), 0.01)?,
    ])
}
