//! A gated recurrent unit over a batch of sequences, and the gradient of a loss with respect to its weights.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::random::Key;
use lazuli::{Array, DType, Result, grad, scan, stack, vmap};

/// The size of the inputs and of the hidden state.
const WIDTH: usize = 256;

pub const FORWARD: Model = Model {
    name: "gru",
    full: Sizes { items: 64, steps: 200 },
    small: Sizes { items: 4, steps: 4 },
    data,
    run: |_, data| vec![states(&data[..3], &data[3])],
    batched_by_hand: None,
    summarize: |_, outputs| Ok(vec![Summary::relative("mean square", outputs[0].square().mean(..), 1e-4)?]),
};

pub const GRADIENT: Model = Model {
    name: "gru gradient",
    run: |_, data| grad(data[..3].to_vec(), |weights| states(&weights, &data[3]).square().mean(..)),
    summarize: summarize_gradient,
    ..FORWARD
};

/// The weights of the input and of the state, the biases, and the sequences.
fn data(problem: &Problem, key: Key) -> Vec<Array> {
    let [for_input, for_state, for_bias, for_sequences] = key.split();
    let scale = (WIDTH as f32).sqrt().recip();
    vec![
        scale * for_input.normal([WIDTH, 3 * WIDTH]),
        scale * for_state.normal([WIDTH, 3 * WIDTH]),
        0.1 * for_bias.normal([3 * WIDTH]),
        for_sequences.normal([problem.sizes.items, problem.sizes.steps, WIDTH]),
    ]
}

/// Every hidden state, `[sequences, steps, WIDTH]`.
fn states(weights: &[Array], sequences: &Array) -> Array {
    let (of_input, of_state, bias) = (&weights[0], &weights[1], &weights[2]);
    vmap(sequences.clone(), |sequence| {
        let cell = |state: Array, projected: Array| {
            let (x, h) = (projected.split(3, 0), state.matmul(of_state).split(3, 0));
            let (reset, update) = ((&x[0] + &h[0]).sigmoid(), (&x[1] + &h[1]).sigmoid());
            let candidate = (&x[2] + reset * &h[2]).tanh();
            let state = (1 - &update) * candidate + update * state;
            (state.clone(), state)
        };
        scan(bias.device().zeros([WIDTH], DType::F32), sequence.matmul(of_input) + bias, cell).1
    })
}

fn summarize_gradient(_: &Problem, gradients: &[Array]) -> Result<Vec<Summary>> {
    let norms = Vec::from_iter(gradients.iter().map(|gradient| gradient.square().sum(..).sqrt()));
    Ok(vec![Summary::relative("gradient norms", stack(&norms, 0), 1e-4)?])
}
