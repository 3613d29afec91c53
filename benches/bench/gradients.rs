//! Hamiltonian Monte Carlo, and the gradient of a recurrent network: the algorithms and sizes of the JAX peer.

use crate::harness::{Bench, Outcome, check, floats};
use lazuli::random::Key;
use lazuli::{Array, DType, fori_loop, grad, scan};

fn log_density(x: &Array) -> Array {
    let square = x.square().sum(-1);
    -0.5 * &square - 0.25 * square.square()
}

fn hmc(bench: &Bench) -> Outcome {
    let (gpu, (chains, steps)) = (&bench.gpu, bench.sized((16_384, 500), (512, 100)));
    let sample = |x: Array, key: Key| {
        let [push, accept] = key.split();
        let start = push.normal([chains, 4]);
        let (y, end) = fori_loop(0..10, (x.clone(), start.clone()), |_, (y, p)| {
            let y = y + 0.05 * &p;
            let p = p + 0.1 * grad(y.clone(), |y| log_density(&y).sum(..));
            (y + 0.05 * &p, p)
        });
        let gain = log_density(&y) - log_density(&x) + 0.5 * (start.square() - end.square()).sum(-1);
        let x = accept.uniform([chains]).log().less(gain).expand_dims(1).select(y, x);
        (x.clone(), x)
    };
    let samples = || scan(gpu.zeros([chains, 4], DType::F32), Key::new(gpu, 0).split_n(steps), sample).1;
    // Integrating by parts, the mean of `-x · ∇ log p` is the number of dimensions.
    let square = samples().slice(0, steps / 2..).square().sum(-1);
    check("the samples' moments", &floats(&(square.square() + square).mean(..))?, &[4.0], 0.03)?;
    let (micros, path) = (bench.time(|| vec![samples()])?, gpu.plan([&samples()])?.loops()[0].to_string());
    bench.report(&format!("hmc chains={chains} leapfrog=10 T={steps}"), micros, &path);
    Ok(())
}

fn rnn(bench: &Bench) -> Outcome {
    let (key, steps) = (Key::new(&bench.gpu, 0), bench.sized(1000, 3));
    let inputs = [key.normal([256, 256]) / 16, key.normal([steps, 32, 256])];
    bench.gpu.eval(&inputs)?;
    let loss = |[w, xs]: [Array; 2]| {
        let cell = |h: Array, x: Array| {
            let h = (h.matmul(&w) + x).tanh();
            (h.clone(), h)
        };
        scan(bench.gpu.zeros([32, 256], DType::F32), xs, cell).1.square().mean(..)
    };
    for (varied, gradient) in grad(inputs.clone(), loss).into_iter().enumerate() {
        // The slope along the gradient is its norm.
        let norm = gradient.square().sum(..).sqrt();
        let step = 0.01 * inputs[varied].square().sum(..).sqrt();
        let [ahead, behind] = [1, -1].map(|sign| {
            let mut moved = inputs.clone();
            moved[varied] += sign * &step * &gradient / &norm;
            loss(moved)
        });
        check("the gradient", &floats(&norm)?, &[floats(&((ahead - behind) / (2 * step)))?[0].into()], 0.02)?;
    }
    let micros = bench.time(|| grad(inputs.clone(), loss).into())?;
    let note = format!("{:.2} µs a step", micros / steps as f64);
    bench.report(&format!("rnn gradient f32 batch=32 hidden=256 T={steps}"), micros, &note);
    Ok(())
}

pub fn run(bench: &Bench) -> Outcome {
    hmc(bench).and_then(|()| rnn(bench))
}
