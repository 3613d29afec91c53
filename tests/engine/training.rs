//! Optimizers and losses by their formulas, and training for a long time.

use crate::common::*;
use lazuli::nn::{AdamW, Linear, Module, Optimizer, Sgd, loss};
use lazuli::random::Key;
use lazuli::{Array, DType, fori_loop, grad, value_and_grad};

/// Five steps down `x⁴ / 4` from 2, inside one loop.
fn descend(optimizer: impl Optimizer) -> Vec<f64> {
    let x = gpu().scalar(2.0f32);
    let (x, _) = fori_loop(0..5, (x.clone(), optimizer.init(&x)), |_, (x, mut state)| {
        (optimizer.step(&mut state, x.clone(), grad(x, |x| x.pow(4) / 4)), state)
    });
    values(&x)
}

#[test]
fn optimizers_follow_their_formulas() {
    let (mut plain, mut heavy, mut velocity) = (2f64, 2f64, 0.0);
    let (mut adam, mut mean, mut square) = (2f64, 0.0, 0.0);
    for step in 1..=5 {
        plain -= 0.05 * plain.powi(3);
        velocity = 0.8 * velocity + heavy.powi(3) + 0.1 * heavy;
        heavy -= 0.05 * velocity;
        (mean, square) = (0.9 * mean + 0.1 * adam.powi(3), 0.999 * square + 0.001 * adam.powi(6));
        let direction = mean / (1.0 - 0.9f64.powi(step)) / ((square / (1.0 - 0.999f64.powi(step))).sqrt() + 1e-8);
        adam -= 0.1 * (direction + 0.01 * adam);
    }
    let got =
        [descend(Sgd::new(0.05)), descend(Sgd::new(0.05).momentum(0.8).weight_decay(0.1)), descend(AdamW::new(0.1))];
    assert_within("last", &got.concat(), &[plain, heavy, adam], |_| 2e-6);
}

#[test]
fn losses_follow_their_formulas() {
    let of = |values: &[f32]| gpu().array(values, [values.len()]);
    let (x, t, never) = (of(&[-200.0, 0.5]), of(&[1.0, 0.0]), f32::NEG_INFINITY);
    let table = [
        (loss::squared_error(&x, &t), vec![40_401.0, 0.25]),
        (loss::absolute_error(&x, &t), vec![201.0, 0.5]),
        (loss::huber(&x, &t, 2.0), vec![400.0, 0.125]),
        (loss::binary_cross_entropy(&x, &t), vec![200.0, 0.5f64.exp().ln_1p()]),
        (loss::cross_entropy(&x, &gpu().scalar(0)), vec![200.5]),
        (loss::cross_entropy(&of(&[0.0, 0.0, never]), &of(&[0.5, 0.5, 0.0])), vec![2f64.ln()]),
        (loss::kl_divergence(&of(&[0.25, 0.75]).log(), &t.log()), vec![4f64.ln()]),
    ];
    table.iter().for_each(|(got, want)| assert_within("loss", &values(got), want, |i| 1e-6 * want[i]));
    let message = panic_message(|| loss::squared_error(&x.expand_dims(1), &t));
    assert_eq!(message, "squared_error: f32[2, 1] and f32[2] differ in shape");
    let message = panic_message(|| loss::cross_entropy(&x.expand_dims(1), &t));
    assert_eq!(message, "cross_entropy: f32[2] must be integer classes, or probabilities in the shape of f32[2, 1]");
}

#[test]
fn a_thousand_steps_learn_and_grow_no_memory() {
    let gpu = fresh();
    let key = Key::new(&gpu, 0);
    let mut layers = vec![Linear::new(&key, 2, 16).with_bias(), Linear::new(&key.fold_in(1), 16, 2)];
    let forward = |layers: &[Linear], x: &Array| layers[1].forward(&layers[0].forward(x).tanh());
    let mut adam = AdamW::new(0.0);
    let (mut state, mut history) = (adam.init(&layers.trainable()), Vec::new());
    for step in 0..1010 {
        let x = key.fold_in(2 + step).normal([64, 2]);
        let labels = (x.at(1, 0) * x.at(1, 1)).greater(0).astype(DType::I32);
        let (loss, gradients) = value_and_grad(layers.trainable(), |trained| {
            loss::cross_entropy(&forward(&layers.with(trained), &x), &labels).mean(..)
        });
        adam.learning_rate = (0.05 / (1.0 + step as f32 / 300.0)).into();
        layers = layers.with(adam.step(&mut state, layers.trainable(), gradients));
        history.push((loss.item::<f32>().unwrap(), gpu.memory(), gpu.counters().buffers_created));
    }
    let (early, last) = (history[9], history[1009]);
    assert!(history[0].0 > 0.6 && last.0 < 0.1, "the loss went from {} to {}", history[0].0, last.0);
    assert_eq!((early.1, early.2), (last.1, last.2));
}
