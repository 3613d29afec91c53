//! Training the small network that guesses which neurons of a feed-forward block will fire.

use crate::t5::FeedForward;
use lazuli::nn::{AdamW, Linear, Module, Optimizer, SparseFeedForward};
use lazuli::random::Key;
use lazuli::{Array, DType, Result, value_and_grad};

const RANK: usize = 64;
const UPDATES: usize = 300;
const BATCH: usize = 64;
/// Missing a neuron changes the model's output, and computing one in vain only takes time.
const COST_OF_A_MISS: f32 = 20.0;

/// The share of `flags` that are true.
pub fn share(flags: &Array) -> Result<f32> {
    flags.astype(DType::F32).mean(..).item()
}

/// Which neurons of `block` fire for each of `inputs`.
pub fn fires(block: &FeedForward, inputs: &Array) -> Array {
    block.up.forward(inputs).greater(0)
}

/// `block`, with a predictor that has learned from `inputs`, `[tokens, width]`.
pub fn train(key: &Key, block: &FeedForward, inputs: &Array) -> Result<SparseFeedForward> {
    let ([first, second, for_batches], hidden) = (key.split(), block.up.forward(inputs));
    hidden.eval()?;
    let sparse = SparseFeedForward {
        predictor_in: Linear::new(&first, inputs.dim(1), RANK).with_bias(),
        predictor_out: Linear::new(&second, RANK, hidden.dim(1)).with_bias(),
        gate: None,
        up: block.up.weight.clone(),
        down: block.down.clone(),
        threshold: 0.0,
        row_map: None,
    };
    let mut parameters = sparse.trainable();
    parameters.retain(|name, _| name.starts_with("predictor"));
    let adam = AdamW::new(0.01);
    let mut state = adam.init(&parameters);
    for update in 0..UPDATES {
        let rows = for_batches.fold_in(update).randint([3, BATCH], 0..inputs.dim(0) as i32);
        // A short text would be learned by heart, so each token is blended with two others. `up` is linear, so the same
        // blend of its outputs says which neurons fire.
        let blend = |all: &Array| {
            let chosen = all.take(&rows, 0);
            chosen.at(0, 0) + (chosen.at(0, 1) - chosen.at(0, 2)) * 0.5
        };
        let (x, fired) = (blend(inputs), blend(&hidden).greater(0));
        let (loss, gradients) = value_and_grad(parameters.clone(), |parameters| {
            let scores = sparse.with(parameters).scores(&x);
            -fired.select(scores.log_sigmoid() * COST_OF_A_MISS, (-scores).log_sigmoid()).mean(..)
        });
        parameters = adam.step(&mut state, parameters, gradients);
        loss.eval()?;
    }
    Ok(sparse.with(parameters))
}

/// How well a predictor does.
pub struct Quality {
    /// The share of the firing neurons that it finds.
    pub recall: f32,
    /// The share of all neurons that it has computed.
    pub computed: f32,
}

pub fn assess(sparse: &SparseFeedForward, block: &FeedForward, inputs: &Array) -> Result<Quality> {
    let (fired, chosen) = (fires(block, inputs), sparse.scores(inputs).greater_equal(sparse.threshold));
    Ok(Quality { recall: share(&(&fired & &chosen))? / share(&fired)?, computed: share(&chosen)? })
}
