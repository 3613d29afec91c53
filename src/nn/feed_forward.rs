//! Feed-forward blocks, dense and sparse.

use super::Linear;
use super::linear::initial;
use crate::random::Key;
use crate::{Array, RowMap, Sparsity, Weight, module};

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct SwiGlu {
    /// From the width to the hidden size.
    pub gate_proj: Linear,
    /// From the width to the hidden size.
    pub up_proj: Linear,
    /// From the hidden size back to the width.
    pub down_proj: Linear,
}
module!(SwiGlu { gate_proj, up_proj, down_proj });

impl SwiGlu {
    /// A block with random weights.
    #[track_caller]
    pub fn new(key: &Key, width: usize, hidden: usize) -> Self {
        let [gate, up, down] = key.split();
        Self {
            gate_proj: Linear::new(&gate, width, hidden),
            up_proj: Linear::new(&up, width, hidden),
            down_proj: Linear::new(&down, hidden, width),
        }
    }

    /// Maps `[..., width]` to `[..., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        self.down_proj.forward(&(self.gate_proj.forward(x).silu() * self.up_proj.forward(x)))
    }
}

/// A ReLU feed-forward block that computes only the neurons which a small predictor expects to fire, as in PowerInfer.
///
/// ```text
/// scores = predictor_out(relu(predictor_in(x)))
/// hidden = relu(gate(x)) * up(x), or relu(up(x)) without a gate
/// result = the sum of hidden[r] * down[r] over the neurons r whose score is not below the threshold
/// ```
#[derive(Clone, Debug)]
pub struct SparseFeedForward {
    /// From the width to the predictor's rank.
    pub predictor_in: Linear,
    /// From the rank to one score for each neuron.
    pub predictor_out: Linear,
    /// `[rows, width]`.
    pub gate: Option<Weight>,
    /// `[rows, width]`.
    pub up: Weight,
    /// `[rows, width]`: one row for each neuron, which is the transpose of a dense block's.
    pub down: Weight,
    /// Neurons that score below this are skipped.
    pub threshold: f32,
    /// Which neuron each row is, if only some are stored.
    pub row_map: Option<RowMap>,
}
module!(SparseFeedForward { predictor_in, predictor_out, gate as "gate.weight", up as "up.weight", down as "down.weight" });

impl SparseFeedForward {
    /// A gated block with random weights that stores all its neurons, and has a threshold of 0.
    #[track_caller]
    pub fn new(key: &Key, width: usize, neurons: usize, rank: usize) -> Self {
        let [first, second, gate, up, down] = key.split();
        Self {
            predictor_in: Linear::new(&first, width, rank),
            predictor_out: Linear::new(&second, rank, neurons),
            gate: Some(initial(&gate, &[neurons, width])),
            up: initial(&up, &[neurons, width]),
            down: initial(&down, &[neurons, width]),
            threshold: 0.0,
            row_map: None,
        }
    }

    /// The predictor's score for each neuron, as `[..., neurons]`.
    #[track_caller]
    pub fn scores(&self, x: &Array) -> Array {
        self.predictor_out.forward(&self.predictor_in.forward(x).relu())
    }

    /// Maps `[..., width]` to `[..., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        let sparsity = self
            .row_map
            .iter()
            .cloned()
            .fold(Sparsity::new(self.scores(x)).threshold(self.threshold), Sparsity::row_map);
        let up = x.sparse_matmul(&self.up, &sparsity);
        let hidden = self.gate.as_ref().map_or_else(|| up.relu(), |gate| x.sparse_matmul(gate, &sparsity).relu() * &up);
        hidden.sparse_matmul_down(&self.down, &sparsity)
    }
}
