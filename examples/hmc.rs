//! Hamiltonian Monte Carlo on a curved density in four dimensions: a gradient, inside a leapfrog loop, inside a scan,
//! all in one kernel. It draws `hmc.svg`.

mod plot;

use lazuli::random::Key;
use lazuli::{Array, DType, Device, fori_loop, grad, scan};
use plot::{Panel, Series};

const CHAINS: usize = 1024;
const SAMPLES: usize = 200;
const LEAPFROG_STEPS: i32 = 10;
const STEP_SIZE: f32 = 0.15;

/// A banana: the first coordinate is a unit normal, and each other is one around half of its square.
fn log_density(x: &Array) -> Array {
    let first = x.slice(1, ..1).square();
    -0.5 * (first.squeeze(1) + (x.slice(1, 1..) - 0.5 * &first).square().sum(1))
}

/// `[SAMPLES, CHAINS, 4]`.
fn sample(gpu: &Device) -> Array {
    let transition = |x: Array, key: Key| {
        let [for_push, for_choice] = key.split();
        let start = for_push.normal(x.shape());
        let (y, end) = fori_loop(0..LEAPFROG_STEPS, (x.clone(), start.clone()), |_, (y, momentum)| {
            let y = y + 0.5 * STEP_SIZE * &momentum;
            // The chains are independent, so the gradient of their sum is each one's own.
            let momentum = momentum + STEP_SIZE * grad(y.clone(), |y| log_density(&y).sum(..));
            (y + 0.5 * STEP_SIZE * &momentum, momentum)
        });
        let gain = log_density(&y) - log_density(&x) + 0.5 * (start.square() - end.square()).sum(1);
        let x = for_choice.uniform([CHAINS]).log().less(gain).expand_dims(1).select(y, x);
        (x.clone(), x)
    };
    scan(gpu.zeros([CHAINS, 4], DType::F32), Key::new(gpu, 1).split_n(SAMPLES), transition).1
}

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    let samples = sample(&gpu);
    println!("the loop runs as {}", gpu.plan([&samples])?.loops()[0]);
    let settled = samples.slice(0, SAMPLES / 4..);
    println!("means     {:.2}, which should be [0.  0.5 0.5 0.5]", settled.mean([0, 1]));
    println!("variances {:.2}, which should be [1.  1.5 1.5 1.5]", settled.var([0, 1], 0));

    let last = samples.at(0, -1).to_vec::<f32>()?.chunks(4).map(|x| (x[0], x[1])).collect();
    let ridge = (-30..=30).map(|i| i as f32 / 10.0).map(|x| (x, 0.5 * x * x)).collect();
    let series = vec![Series::Dots("last sample of each chain", last), Series::Line("ridge", ridge)];
    plot::draw("hmc.svg", &[Panel { title: format!("{CHAINS} chains"), axes: ["x0", "x1"], series }])
}

#[test]
fn it_converges_in_one_kernel() -> lazuli::Result<()> {
    let samples = sample(&Device::new()?);
    assert_eq!(samples.device().plan([&samples])?.loops(), [lazuli::LoopPath::Kernel { lanes: CHAINS }]);
    let settled = samples.slice(0, SAMPLES / 4..);
    let moments = [settled.mean([0, 1]).to_vec::<f32>()?, settled.var([0, 1], 0).to_vec()?].concat();
    let exact = [0.0, 0.5, 0.5, 0.5, 1.0, 1.5, 1.5, 1.5];
    assert!(moments.iter().zip(exact).all(|(moment, exact)| (moment - exact).abs() < 0.06), "{moments:?}");
    Ok(())
}
