//! The forward algorithm of a hidden Markov model, in logarithms, over many sequences of symbols.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::random::Key;
use lazuli::{Array, DType, Result, scan, vmap};

const STATES: usize = 16;
const SYMBOLS: usize = 32;

pub const FORWARD: Model = Model {
    name: "hidden markov",
    full: Sizes { items: 4096, steps: 500 },
    small: Sizes { items: 40, steps: 20 },
    data,
    run,
    batched_by_hand: None,
    summarize,
};

/// The log-probabilities of the transitions and of the emissions from each state, and the sequences.
fn data(problem: &Problem, key: Key) -> Vec<Array> {
    let [for_transitions, for_emissions, for_sequences] = key.split();
    vec![
        for_transitions.normal([STATES, STATES]).log_softmax(1),
        for_emissions.normal([STATES, SYMBOLS]).log_softmax(1),
        (for_sequences.uniform([problem.sizes.items, problem.sizes.steps]) * SYMBOLS).astype(DType::I32),
    ]
}

/// The log-likelihood of each sequence.
fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let (transitions, emissions, sequences) = (&data[0], &data[1], &data[2]);
    let even = problem.gpu.full([STATES], -(STATES as f32).ln(), DType::F32);
    vmap(sequences.clone(), |sequence| {
        let (forward, ()) = scan(even, sequence, |forward, symbol| {
            ((forward.expand_dims(1) + transitions).logsumexp(0) + emissions.take(&symbol, 1), ())
        });
        vec![forward.logsumexp(0)]
    })
}

fn summarize(_: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    Ok(vec![
        Summary::relative("log-likelihood", outputs[0].mean(0), 1e-4)?,
        Summary::relative("first log-likelihoods", outputs[0].slice(0, ..2), 1e-4)?,
    ])
}
