//! Work that should be one pass over memory: a chain of elementwise operations, and a softmax.

use crate::harness::{Bench, Outcome, check, floats};
use crate::weights::normal;
use lazuli::{Array, DType};

pub fn run(bench: &Bench) -> Outcome {
    const COUNT: usize = 10;
    let size = bench.sized(4096, 192);
    // Each has inputs of its own, or the compiler would merge them.
    let inputs = Vec::from_iter((0..=COUNT).map(|seed| normal(&bench.gpu, seed, &[size, size], DType::F32)));
    bench.gpu.eval(&inputs)?;
    let (a, b) = (floats(&inputs[0].at(0, -1))?, floats(&inputs[1].at(0, -1))?);
    let pairs = || a.iter().zip(&b).map(|(&a, &b)| (f64::from(a), f64::from(b)));
    let total: f64 = pairs().map(|(a, _)| a.exp()).sum();

    let measure = |name: &str, arrays: usize, work: fn(&[Array]) -> Array, want: Vec<f64>| {
        check(name, &floats(&work(&inputs).at(0, -1))?, &want, 1e-5)?;
        let micros = bench.time(|| inputs.windows(2).map(work).collect())? / COUNT as f64;
        let speed = (arrays * 4 * size * size) as f64 / micros / 1e3;
        bench.report(&format!("{name} {size}x{size}"), micros, &format!("{speed:.0} GB/s"));
        Ok(())
    };
    let chain = |x: &[Array]| (&x[0] * &x[1] + 1.0).tanh() * &x[0] - (&x[1] * 0.5).exp();
    measure("elementwise chain", 3, chain, pairs().map(|(a, b)| (a * b + 1.0).tanh() * a - (b * 0.5).exp()).collect())
        .and_then(|()| measure("softmax", 2, |x| x[0].softmax(1), pairs().map(|(a, _)| a.exp() / total).collect()))
}
