//! Gradients against JAX's.

use crate::Reference;
use lazuli::nn::loss::{cross_entropy, squared_error};
use lazuli::{Array, Scan, value_and_grad};

/// Checks the loss of the tensors `names` under `inputs`, and its gradient, against those under `outputs`.
fn check(inputs: &str, outputs: &str, names: [&str; 5], loss: impl FnOnce(&Reference, [Array; 5]) -> Array) {
    let file = Reference::open("grad");
    let (loss, gradients) = value_and_grad(names.map(|name| file.get(&format!("{inputs}.{name}"))), |x| loss(&file, x));
    file.relative(&format!("{outputs}.loss"), &loss, 2e-5);
    for (name, gradient) in names.iter().zip(&gradients) {
        file.relative(&format!("{outputs}.grad.{name}"), gradient, 2e-5);
    }
}

#[test]
fn a_recurrent_network_in_both_directions() {
    for (case, settings) in [("rnn.forward", Scan::new()), ("rnn.reverse", Scan::new().reverse())] {
        check("rnn", case, ["wx", "wh", "b", "h0", "xs"], |file, [wx, wh, b, h0, xs]| {
            let (last, states) = settings.run(h0, xs, |h, x| {
                let h = (x.matmul(&wx) + h.matmul(&wh) + &b).tanh();
                (h.clone(), h)
            });
            squared_error(&states, &file.get("rnn.target")).mean(..) + last.square().mean(..)
        });
    }
}

#[test]
fn a_classifier() {
    check("mlp", "mlp", ["x", "w1", "b1", "w2", "b2"], |file, [x, w1, b1, w2, b2]| {
        cross_entropy(&((x.matmul(w1) + b1).relu().matmul(w2) + b2), &file.get("mlp.labels")).mean(..)
    });
}
