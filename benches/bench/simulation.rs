//! A recurrent network, Metropolis chains and a particle filter: the algorithms and sizes of the JAX peer.

use crate::harness::{Bench, Outcome, check, ensure, floats, resident_mib};
use lazuli::random::Key;
use lazuli::{Array, DType, Side, scan};

/// Times `stack` of `steps` steps, and of ten times as many if that fits, where a step must cost no more.
fn measure(bench: &Bench, name: &str, steps: usize, stack: impl Fn(usize) -> Array) -> Outcome {
    let micros = bench.time(|| vec![stack(steps)])?;
    bench.report(&format!("{name} T={steps}"), micros, &format!("{:.2} µs a step", micros / steps as f64));
    if 40 * stack(steps).size() as u64 > bench.gpu.adapter().max_array_bytes {
        return Ok(());
    }
    let before = resident_mib();
    let long = bench.time(|| vec![stack(10 * steps)])?;
    let grown = resident_mib()
        .zip(before)
        .map_or(String::new(), |(now, before)| format!(", host memory {:+.1} MiB", now - before));
    bench.report(
        &format!("{name} T={}", 10 * steps),
        long,
        &format!("{:.2} µs a step{grown}", long / (10 * steps) as f64),
    );
    ensure(long <= 13.0 * micros || bench.gpu.adapter().software, || format!("{name} is not linear in its steps"))
}

fn rnn(bench: &Bench) -> Outcome {
    let (key, steps) = (Key::new(&bench.gpu, 0), bench.sized(1000, 2));
    let (w, inputs) = (key.normal([256, 256]) / 16, [steps, 10 * steps].map(|steps| key.normal([steps, 32, 256])));
    bench.gpu.eval(inputs.iter().chain([&w]))?;
    let stack = |count: usize| {
        let cell = |h: Array, x: Array| {
            let h = (h.matmul(&w) + x).tanh();
            (h.clone(), h)
        };
        scan(bench.gpu.zeros([32, 256], DType::F32), inputs[usize::from(count != steps)].clone(), cell).1
    };
    let rows = stack(steps);
    let (before, x, w_host) = (floats(&rows.at(0, -2))?, floats(&inputs[0].at(0, -1))?, floats(&w)?);
    let dot = |i: usize| {
        (0..256).map(|k| f64::from(before[i / 256 * 256 + k]) * f64::from(w_host[k * 256 + i % 256])).sum::<f64>()
    };
    check(
        "the last state",
        &floats(&rows.at(0, -1))?,
        &Vec::from_iter((0..32 * 256).map(|i| (dot(i) + f64::from(x[i])).tanh())),
        1e-5,
    )?;
    measure(bench, "rnn f32 batch=32 hidden=256", steps, stack)
}

fn metropolis(bench: &Bench) -> Outcome {
    let (chains, steps) = bench.sized((16_384, 2000), (1024, 200));
    let stack = |steps: usize| {
        let step = |x: Array, key: Key| {
            let [jump, accept] = key.split();
            let y = &x + 0.5 * jump.normal([chains]);
            let x = accept.uniform([chains]).log().less(0.5 * (&x * &x - &y * &y)).select(y, x);
            (x.clone(), x)
        };
        scan(bench.gpu.zeros([chains], DType::F32), Key::new(&bench.gpu, 0).split_n(steps), step).1
    };
    check(
        "the variance of the samples",
        &floats(&stack(steps).slice(0, steps / 2..).square().mean(..))?,
        &[1.0],
        0.06,
    )?;
    measure(bench, &format!("metropolis chains={chains}"), steps, stack)
}

fn particle_filter(bench: &Bench) -> Outcome {
    let (gpu, (particles, steps)) = (&bench.gpu, bench.sized((1_000_000, 200), (20_000, 10)));
    let seen = Key::new(gpu, 0).normal([10 * steps]);
    let stack = |steps: usize| {
        let advance = |x: Array, (key, observed): (Key, Array)| {
            let [jump, pick] = key.split();
            let x = 0.9 * x + 0.5 * jump.normal([particles]);
            let weights = (-0.5 * (observed - &x).square()).softmax(0);
            let points = (gpu.arange(particles) + pick.uniform([])) / particles;
            // JAX clamps an index that rounding has put past the end. Here it would be an error.
            let x = x.take(&weights.cumsum(0).searchsorted(&points, Side::Left).minimum(particles - 1), 0);
            (x.clone(), x)
        };
        scan(gpu.zeros([particles], DType::F32), (Key::new(gpu, 0).split_n(steps), seen.slice(0, ..steps)), advance).1
    };
    let kalman = floats(&seen)?.into_iter().take(steps).scan((0.0, 0.0), |(mean, variance): &mut (f64, f64), z| {
        let predicted = 0.81 * *variance + 0.25;
        *variance = predicted / (predicted + 1.0);
        *mean = 0.9 * *mean + *variance * (f64::from(z) - 0.9 * *mean);
        Some(*mean)
    });
    check("the filtered means", &floats(&stack(steps).mean(1))?, &kalman.collect::<Vec<_>>(), 0.03)?;
    measure(bench, &format!("particle filter N={particles}"), steps, stack)
}

pub fn run(bench: &Bench) -> Outcome {
    rnn(bench)?;
    metropolis(bench)?;
    particle_filter(bench)
}
