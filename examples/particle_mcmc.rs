//! Particle marginal Metropolis-Hastings finds the parameters of stochastic volatility from simulated returns, and
//! draws `particle_mcmc.svg`.
//!
//! The likelihood has no formula, so each proposal runs a particle filter to estimate it. The estimate is unbiased, and
//! a chain keeps the one that it accepted, which makes the posterior exact however few the particles are. A chain is a
//! scan around the filter's scan, and `vmap` runs all the chains in one kernel.

#[path = "statistics/convergence.rs"]
mod convergence;
mod plot;
#[path = "statistics/volatility.rs"]
mod volatility;

use convergence::Estimate;
use lazuli::random::Key;
use lazuli::{Array, Device, scan, stack, tree_zip, vmap};
use plot::{Panel, Series, over_time};
use volatility::Volatility;

const NAMES: [&str; 3] = ["mean", "persistence", "noise"];
const TRUTH: [f32; 3] = [-1.0, 0.9, 0.5];
const RETURNS: usize = 200;
const PARTICLES: usize = 64;
const WARM_UP: usize = 100;
const DRAWS: usize = 500;

/// A position is the mean, the logit of the persistence and the logarithm of the noise. Each has a normal prior with
/// one of these means, and a standard deviation of 1.
const PRIOR_MEANS: [f32; 3] = [0.0, 1.5, -1.5];
/// The standard deviations of a proposal's jump.
const JUMPS: [f32; 3] = [0.35, 0.5, 0.25];

/// From a position to the parameters in [`NAMES`].
fn constrain(position: &Array) -> Array {
    stack(&[position.at(0, 0), position.at(0, 1).sigmoid(), position.at(0, 2).exp()], 0)
}

fn model(parameters: &Array) -> Volatility {
    Volatility { mean: parameters.at(0, 0), persistence: parameters.at(0, 1), noise: parameters.at(0, 2) }
}

/// One chain's parameters after each transition, and whether it moved.
fn run_chain(returns: &Array, key: Key) -> (Array, Array) {
    let (gpu, [for_start, for_transitions]) = (returns.device(), key.split());
    let (prior_means, jumps) = (gpu.array(&PRIOR_MEANS, [3]), gpu.array(&JUMPS, [3]));
    // With no density at the start, a chain accepts its first proposal.
    let start = (&prior_means + 0.5 * for_start.normal([3]), gpu.scalar(f32::NEG_INFINITY));
    let (_, outputs) = scan(start, for_transitions.split_n(WARM_UP + DRAWS), |(position, log_density), key| {
        let [for_jump, for_filter, for_choice] = key.split();
        let proposal = &position + jumps * for_jump.normal([3]);
        let (log_likelihood, _) = model(&constrain(&proposal)).filter(returns, PARTICLES, &for_filter);
        let proposed_density = log_likelihood - 0.5 * (&proposal - prior_means).square().sum(0);
        let accepted = for_choice.uniform([]).log().less(&proposed_density - &log_density);
        let next =
            tree_zip((proposal, proposed_density), (position, log_density), |new, old| accepted.select(new, old));
        let parameters = constrain(&next.0);
        (next, (parameters, accepted))
    });
    outputs
}

/// Simulates returns, and gives each chain's parameters, `[chains, transitions, 3]`, and whether it moved.
fn sample(gpu: &Device, chains: usize) -> lazuli::Result<(Array, Array)> {
    let [for_returns, for_chains] = Key::new(gpu, 3).split();
    let returns = model(&gpu.array(&TRUTH, [3])).simulate(&for_returns, RETURNS);
    returns.eval()?;
    Ok(vmap(for_chains.split_n(chains), |key| run_chain(&returns, key)))
}

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    let chains = if gpu.adapter().software { 12 } else { 1024 };
    let (parameters, accepted) = sample(&gpu, chains)?;
    println!("{chains} chains run as {}", gpu.plan([&parameters, &accepted])?.loops()[0]);
    gpu.eval([&parameters, &accepted])?;
    convergence::print_table(&NAMES, &Estimate::of_each(&parameters.slice(1, WARM_UP..))?);
    println!("the truth is {TRUTH:?}, and the acceptance rate {:.2}", accepted.mean(..).item::<f32>()?);

    let panel = |index: usize| -> lazuli::Result<Panel> {
        let quantile = |q: f32| parameters.at(2, index as isize).quantile(q, 0).to_vec().map(over_time);
        let series = vec![
            Series::Band("middle 90% of the chains", quantile(0.95)?, quantile(0.05)?),
            Series::Line("truth", over_time([TRUTH[index]; WARM_UP + DRAWS])),
            Series::Line("median", quantile(0.5)?),
        ];
        Ok(Panel { title: format!("The {}", NAMES[index]), axes: ["transition", NAMES[index]], series })
    };
    plot::draw("particle_mcmc.svg", &[panel(0)?, panel(1)?, panel(2)?])
}

#[test]
fn it_recovers_the_parameters_in_one_kernel() -> lazuli::Result<()> {
    let (parameters, _) = sample(&Device::new()?, 12)?;
    assert_eq!(parameters.device().plan([&parameters])?.loops(), [lazuli::LoopPath::Kernel { lanes: 12 }]);
    parameters.eval()?;
    // The prior's standard deviations are 1, 0.15 and 0.48, so a chain that ignored the returns would fail.
    let widest = [0.5, 0.1, 0.2];
    for (index, estimate) in Estimate::of_each(&parameters.slice(1, WARM_UP..))?.iter().enumerate() {
        let is_near = (estimate.mean - f64::from(TRUTH[index])).abs() < 2.5 * estimate.deviation;
        assert!(
            is_near && estimate.deviation < widest[index] && estimate.r_hat < 1.2,
            "{}: {estimate:?}",
            NAMES[index]
        );
    }
    Ok(())
}
