//! A particle filter tracks a signal through noise with heavy tails, and draws `particle_filter.svg`.

mod plot;

use lazuli::random::Key;
use lazuli::{Device, scan};
use plot::{Panel, Series, over_time};

const PARTICLES: usize = 50_000;
const STEPS: usize = 150;

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    let [for_noise, for_start, for_steps] = Key::new(&gpu, 7).split();
    let time = gpu.arange(STEPS);
    let signal = 3.0 * (&time * 0.07).sin() + (&time * 0.19).sin();
    // Student's t with two degrees of freedom, whose outliers would throw a Kalman filter off.
    let [spread, size] = for_noise.split();
    let observed = &signal + 0.5 * spread.normal([STEPS]) * size.exponential([STEPS]).rsqrt();

    let inputs = (for_steps.split_n(STEPS), observed.clone());
    let (_, (means, deviations)) = scan(2.0 * for_start.normal([PARTICLES]), inputs, |x, (key, seen)| {
        let [for_motion, for_choice] = key.split();
        let x = x + 0.3 * for_motion.normal([PARTICLES]);
        let log_weights = -1.5 * (((seen - &x) / 0.5).square() / 2).log1p();
        let x = x.take(&for_choice.resample(&log_weights), 0);
        (x.clone(), (x.mean(..), x.var(.., 0).sqrt()))
    });

    for (name, estimate) in [("observations", &observed), ("filter", &means)] {
        println!("error of the {name}: {:.2}", (estimate - &signal).square().mean(..).sqrt().item::<f32>()?);
    }
    let line = |array: lazuli::Array| array.to_vec().map(over_time);
    let series = vec![
        Series::Band("estimate ± 2 deviations", line(&means + 2 * &deviations)?, line(&means - 2 * &deviations)?),
        Series::Line("signal", line(signal)?),
        Series::Dots("observations", line(observed)?),
    ];
    plot::draw(
        "particle_filter.svg",
        &[Panel { title: format!("{PARTICLES} particles"), axes: ["step", "state"], series }],
    )
}
