//! Work whose time is mostly the host's: a training step of a small network, and a long chain of small layers.

use crate::harness::{Bench, Outcome, check, ensure, floats};
use lazuli::nn::loss::cross_entropy;
use lazuli::random::Key;
use lazuli::{Array, compile, value_and_grad};

/// The steps that run before the host waits for them, as they do in a training loop.
const STEPS: usize = 50;

fn training(bench: &Bench) -> Outcome {
    let (key, sizes) = (Key::new(&bench.gpu, 0), [784, 256, 256, 10]);
    let layer = |pair: &[usize]| [key.normal(pair) / (pair[0] as f32).sqrt(), key.normal([pair[1]]) / 100];
    let (start, x) = (Vec::from_iter(sizes.windows(2).map(layer)), key.normal([128, 784]));
    let labels = bench.gpu.arange(128) % 10;
    bench.gpu.eval(start.iter().flatten().chain([&x, &labels]))?;
    let step = compile(move |layers: Vec<[Array; 2]>| {
        let (loss, gradients) = value_and_grad(layers.clone(), |layers| {
            let ([w, b], hidden) = layers.split_last().expect("there are layers");
            let features = hidden.iter().fold(x.clone(), |x, [w, b]| (x.matmul(w) + b).relu());
            cross_entropy(&(features.matmul(w) + b), &labels).mean(..)
        });
        let descend = |([w, b], [dw, db]): ([Array; 2], [Array; 2])| [w - 0.05 * dw, b - 0.05 * db];
        (Vec::from_iter(layers.into_iter().zip(gradients).map(descend)), loss)
    });
    let losses = || {
        let mut layers = start.clone();
        Vec::from_iter((0..STEPS).map(|_| {
            let loss;
            (layers, loss) = step.call(std::mem::take(&mut layers));
            loss.eval_async().expect("it has run before");
            loss
        }))
    };
    step.call(start.clone()).1.eval()?;
    let all = losses();
    let [first, last] = [floats(&all[0])?[0], floats(&all[STEPS - 1])?[0]];
    ensure(last < first / 2.0, || format!("the loss went from {first} to {last}"))?;
    bench.report("training step 784-256-256-10 batch=128", bench.time(losses)? / STEPS as f64, "");
    Ok(())
}

fn chain(bench: &Bench) -> Outcome {
    let (key, width) = (Key::new(&bench.gpu, 0), 64);
    let weights = Vec::from_iter((0..200).map(|layer| key.fold_in(layer).normal([width, width]) / 80));
    let x = key.normal([32, width]);
    bench.gpu.eval(weights.iter().chain([&x]))?;
    let mut want = Vec::from_iter(floats(&x)?[..width].iter().map(|&x| f64::from(x)));
    for w in &weights {
        let w = floats(w)?;
        let product = |j: usize| (0..width).map(|i| want[i] * f64::from(w[i * width + j])).sum::<f64>();
        want = (0..width).map(|j| want[j] + product(j).tanh()).collect();
    }
    let layers = compile(move |x: Array| weights.iter().fold(x, |x, w| x.matmul(w).tanh() + &x));
    check("the chain", &floats(&layers.call(x.clone()).at(0, 0))?, &want, 1e-4)?;
    bench.report("chain of 200 layers 32x64", bench.time(|| vec![layers.call(x.clone())])?, "");
    Ok(())
}

pub fn run(bench: &Bench) -> Outcome {
    training(bench).and_then(|()| chain(bench))
}
