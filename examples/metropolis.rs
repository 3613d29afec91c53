//! Thousands of Metropolis chains sample a density with two peaks, in one kernel, and draw `metropolis.svg`.

mod plot;

use lazuli::random::Key;
use lazuli::{Array, DType, Device, Scan};
use plot::{Panel, Series};

const CHAINS: usize = 4096;
const STEPS: usize = 2000;
const THIN: usize = 10;
const BINS: usize = 60;

/// Unit normals at -2 and 3, with weights 0.3 and 0.7.
fn log_density(x: &Array) -> Array {
    let peak = |at: f32, weight: f32| -0.5 * (x - at).square() + (weight / std::f32::consts::TAU.sqrt()).ln();
    peak(-2.0, 0.3).logaddexp(peak(3.0, 0.7))
}

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    let keys = Key::new(&gpu, 1).split_n(STEPS);
    let (_, samples) = Scan::new().thin(THIN).run(gpu.zeros([CHAINS], DType::F32), keys, |x, key| {
        let [for_jump, for_choice] = key.split();
        let proposal = &x + for_jump.normal([CHAINS]);
        let accepted = for_choice.uniform([CHAINS]).log().less(log_density(&proposal) - log_density(&x));
        let x = accepted.select(proposal, x);
        (x.clone(), x)
    });
    println!("the loop runs as {}", gpu.plan([&samples])?.loops()[0]);

    let (settled, centres) = (samples.slice_step(0, STEPS / THIN / 2.., 5), gpu.linspace(-5.4, 6.4, BINS));
    let mut density = gpu.zeros([BINS], DType::F32);
    let bins = ((&settled + 5.5) / 0.2).astype(DType::I32).clip(0, BINS - 1);
    density.scatter_add(&bins, &gpu.scalar(1.0 / (0.2 * settled.size() as f32)), 0);
    println!("mean {:.3}, which should be 1.5", settled.mean(..).item::<f32>()?);

    let pairs = |x: &Array, y: Array| -> lazuli::Result<plot::Points> {
        Ok(x.astype(DType::F32).to_vec()?.into_iter().zip(y.to_vec()?).collect())
    };
    let steps = (gpu.arange(STEPS / THIN) + 1) * THIN;
    let chains = vec![
        Series::Line("chain 0", pairs(&steps, samples.at(1, 0))?),
        Series::Line("chain 1", pairs(&steps, samples.at(1, 1))?),
    ];
    let histogram = vec![
        Series::Line("target", pairs(&centres, log_density(&centres).exp())?),
        Series::Dots("samples", pairs(&centres, density)?),
    ];
    plot::draw(
        "metropolis.svg",
        &[
            Panel { title: format!("Two of {CHAINS} chains"), axes: ["step", "x"], series: chains },
            Panel { title: "All of them".into(), axes: ["x", "density"], series: histogram },
        ],
    )
}
