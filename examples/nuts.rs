//! The No-U-Turn sampler on eight schools. It is written for one chain, which tunes its own step size and masses, and
//! `vmap` runs all the chains in one kernel. It draws `nuts.svg`.

#[path = "statistics/adaptation.rs"]
mod adaptation;
#[path = "statistics/convergence.rs"]
mod convergence;
#[path = "statistics/eight_schools.rs"]
mod eight_schools;
#[path = "statistics/nuts.rs"]
mod nuts;
mod plot;

use adaptation::{Adaptation, WARM_UP};
use convergence::Estimate;
use eight_schools::DIMENSIONS;
use lazuli::random::Key;
use lazuli::{Array, Device, concatenate, scan, tree, tree_map, vmap};
use nuts::{Diagnostics, Nuts, State};
use plot::{Panel, Series, over_time};

const DRAWS: usize = 500;
const NAMES: [&str; DIMENSIONS] =
    ["mu", "tau", "school A", "school B", "school C", "school D", "school E", "school F", "school G", "school H"];

/// What is recorded of a transition.
struct Record {
    /// The quantities in [`NAMES`].
    draw: Array,
    step_size: Array,
    inverse_mass: Array,
    diagnostics: Diagnostics,
}
tree!(Record { draw, step_size, inverse_mass, diagnostics });

/// From a position to `mu`, `tau` and each school's true effect.
fn constrain(position: &Array) -> Array {
    let (mu, tau) = (position.slice(0, ..1), position.slice(0, 1..2).exp());
    let effects = &mu + &tau * position.slice(0, 2..);
    concatenate(&[mu, tau, effects], 0)
}

/// Every transition of one chain, warm-up included.
fn run_chain(gpu: &Device, key: Key) -> Record {
    let ([for_start, for_transitions], log_density) = (key.split(), eight_schools::log_density(gpu));
    let start = State::new(4 * for_start.uniform([DIMENSIONS]) - 2, &log_density);
    let inputs = (gpu.arange(WARM_UP + DRAWS), for_transitions.split_n(WARM_UP + DRAWS));
    let (_, records) = scan((start, Adaptation::new(gpu, DIMENSIONS)), inputs, |(state, adaptation), (index, key)| {
        let (step_size, inverse_mass) = (adaptation.step_size(&index), adaptation.inverse_mass.clone());
        let nuts = Nuts { log_density, step_size, inverse_mass };
        let (state, diagnostics) = nuts.transition(state, &key);
        let adaptation = adaptation.update(&index, &state.position, &diagnostics.acceptance);
        let draw = constrain(&state.position);
        ((state, adaptation), Record { draw, step_size: nuts.step_size, inverse_mass: nuts.inverse_mass, diagnostics })
    });
    records
}

/// The records of all the chains, evaluated, and how the loop ran. Their first axes are `[chains, transitions]`.
fn sample(gpu: &Device, chains: usize) -> lazuli::Result<(Record, Vec<lazuli::LoopPath>)> {
    let records = vmap(Key::new(gpu, 8).split_n(chains), |key| run_chain(gpu, key));
    let Diagnostics { acceptance, leapfrog_steps, diverged } = &records.diagnostics;
    // Evaluating them together runs the chains only once.
    let arrays = [&records.draw, &records.step_size, &records.inverse_mass, acceptance, leapfrog_steps, diverged];
    let loops = gpu.plan(arrays)?.loops().to_vec();
    gpu.eval(arrays)?;
    Ok((records, loops))
}

fn after_warm_up(records: Record) -> Record {
    tree_map(records, |array| array.slice(1, WARM_UP..))
}

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    let chains = if gpu.adapter().software { 16 } else { 1024 };
    let (records, loops) = sample(&gpu, chains)?;
    println!("{chains} chains run as {}", loops[0]);
    let step_sizes = records.step_size.slice(1, ..WARM_UP + 50).log();
    let Record { draw, inverse_mass, diagnostics, .. } = after_warm_up(records);
    convergence::print_table(&NAMES, &Estimate::of_each(&draw)?);
    println!(
        "acceptance {:.2}, {:.1} leapfrog steps a draw, and {:.2}% of the draws diverged",
        diagnostics.acceptance.mean(..).item::<f32>()?,
        diagnostics.leapfrog_steps.mean(..).item::<f32>()?,
        100.0 * diagnostics.diverged.mean(..).item::<f32>()?,
    );
    println!("mean inverse masses {:.2}", inverse_mass.mean([0, 1]));

    let dots = draw.slice(0, ..4).to_vec::<f32>()?.chunks(DIMENSIONS).map(|draw| (draw[0], draw[1])).collect();
    let quantile = |q: f32| step_sizes.quantile(q, 0).to_vec().map(over_time);
    let tuning = vec![
        Series::Band("middle 80% of the chains", quantile(0.9)?, quantile(0.1)?),
        Series::Line("median", quantile(0.5)?),
    ];
    plot::draw(
        "nuts.svg",
        &[
            Panel { title: "Draws of four chains".into(), axes: ["mu", "tau"], series: vec![Series::Dots("", dots)] },
            Panel { title: "Warm-up".into(), axes: ["transition", "logarithm of the step size"], series: tuning },
        ],
    )
}

#[test]
fn it_matches_numpyro_in_one_kernel() -> lazuli::Result<()> {
    // From NumPyro 0.22.0's NUTS on the same model, with `target_accept_prob=0.95` and key 0: four chains of 250,000
    // draws after 2,000 of warm-up. Each effective size is over 790,000, so their own error is negligible here.
    let means: [f64; DIMENSIONS] = [4.393, 3.602, 6.213, 4.941, 3.929, 4.756, 3.610, 4.040, 6.294, 4.849];
    let deviations: [f64; DIMENSIONS] = [3.315, 3.221, 5.588, 4.668, 5.261, 4.781, 4.663, 4.822, 5.073, 5.288];

    let (records, loops) = sample(&Device::new()?, 16)?;
    assert_eq!(loops, [lazuli::LoopPath::Kernel { lanes: 16 }]);
    let Record { draw, inverse_mass, diagnostics, .. } = after_warm_up(records);
    for (index, estimate) in Estimate::of_each(&draw)?.iter().enumerate() {
        assert!(estimate.r_hat < 1.01 && estimate.effective_size > 3000.0, "{}: {estimate:?}", NAMES[index]);
        // A variance is the mean of squared deviations, so its Monte Carlo error is found in the same way.
        let squares = Estimate::new(&(draw.at(2, index as isize) - means[index]).square())?;
        for (got, want) in [(estimate, means[index]), (&squares, deviations[index].powi(2))] {
            let standard_error = got.deviation / got.effective_size.sqrt();
            assert!((got.mean - want).abs() < 4.0 * standard_error, "{}: {got:?}, not {want}", NAMES[index]);
        }
    }
    // The averaged step size is a little cautious, so chains accept more than the target of 0.8.
    let acceptance = diagnostics.acceptance.mean(..).item::<f32>()?;
    assert!((0.78..0.93).contains(&acceptance), "{acceptance}");
    let learnt_variance = f64::from(inverse_mass.at(2, 0).mean(..).item::<f32>()?);
    assert!((learnt_variance / deviations[0].powi(2) - 1.0).abs() < 0.25, "{learnt_variance}");
    Ok(())
}

#[test]
fn r_hat_and_the_effective_size_are_numpyros() -> lazuli::Result<()> {
    let wave = |chain: f32, t: f32| (0.3 * (chain + 1.0) * t).sin() + (0.9 * t + chain).sin() + 0.3 * chain;
    let draws = Vec::from_iter((0..600).map(|index| wave((index / 200) as f32, (index % 200) as f32)));
    let estimate = Estimate::new(&Device::new()?.array(&draws, [3, 200]))?;
    // From `split_gelman_rubin` of the chains, and `effective_sample_size` of their halves.
    assert!((estimate.r_hat - 1.03196).abs() < 1e-4 && (estimate.effective_size - 243.03).abs() < 0.1, "{estimate:?}");
    Ok(())
}
