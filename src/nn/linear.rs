//! Linear maps and embeddings.

use crate::random::Key;
use crate::{Array, DType, Weight, module};

/// Uniform values within `±1 / sqrt(inputs)`, where `inputs` is the last of `shape`.
#[track_caller]
pub(super) fn initial(key: &Key, shape: &[usize]) -> Weight {
    ((key.uniform(shape) * 2 - 1) * (shape[shape.len() - 1] as f32).sqrt().recip()).into()
}

/// `x @ weight.t() + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Weight,
    /// `[outputs]`.
    pub bias: Option<Array>,
}
module!(Linear { weight, bias });

impl Linear {
    /// A layer with random weights and no bias.
    #[track_caller]
    pub fn new(key: &Key, inputs: usize, outputs: usize) -> Self {
        Self { weight: initial(key, &[outputs, inputs]), bias: None }
    }

    /// Adds a bias of zeros.
    pub fn with_bias(self) -> Self {
        Self { bias: Some(self.weight.arrays()[0].device().zeros([self.weight.shape()[0]], DType::F32)), ..self }
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        let y = x.matmul(self.weight.t());
        self.bias.as_ref().map_or(y.clone(), |bias| (&y + bias).astype(y.dtype()))
    }
}

/// A table of one vector for each token.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// `[tokens, width]`.
    pub weight: Weight,
}
module!(Embedding { weight });

impl Embedding {
    /// A table of random vectors.
    #[track_caller]
    pub fn new(key: &Key, tokens: usize, width: usize) -> Self {
        Self { weight: initial(key, &[tokens, width]) }
    }

    /// The vector of each of `tokens`, as `dtype`.
    #[track_caller]
    pub fn forward(&self, tokens: &Array, dtype: DType) -> Array {
        self.weight.rows(tokens, dtype)
    }

    /// Each token's dot product with `x`: the output layer of a model whose embeddings are tied.
    #[track_caller]
    pub fn logits(&self, x: &Array) -> Array {
        x.matmul(self.weight.t())
    }
}
