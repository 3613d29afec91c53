//! Attention from one sequence to another, or to the whole of itself.

use super::Linear;
use crate::random::Key;
use crate::{Array, Attention, INFER, module};

/// The attention of an encoder, and the cross-attention of a decoder. A decoder's own tokens take
/// [`SelfAttention`](super::SelfAttention), which is causal and has a cache.
///
/// ```
/// # use lazuli::{Attention, nn::MultiHeadAttention};
/// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
/// let (layer, source) = (MultiHeadAttention::new(&key, 32, 4, 8), key.normal([1, 50, 32]));
/// let keys_and_values = layer.keys_and_values(&source); // computed once, for any number of queries
/// let attended = layer.attend(&key.normal([1, 3, 32]), &keys_and_values, &Attention::new());
/// assert_eq!(attended.shape(), [1, 3, 32]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MultiHeadAttention {
    /// From the width to `heads * head_dim`.
    pub q_proj: Linear,
    /// From the width to `heads * head_dim`.
    pub k_proj: Linear,
    /// From the width to `heads * head_dim`.
    pub v_proj: Linear,
    /// From `heads * head_dim` back to the width.
    pub out_proj: Linear,
    /// The features of one head.
    pub head_dim: usize,
}
module!(MultiHeadAttention { q_proj, k_proj, v_proj, out_proj });

impl MultiHeadAttention {
    /// A layer with random weights and no biases.
    #[track_caller]
    pub fn new(key: &Key, width: usize, heads: usize, head_dim: usize) -> Self {
        let [q, k, v, out] = key.split();
        let [q_proj, k_proj, v_proj] = [q, k, v].map(|key| Linear::new(&key, width, heads * head_dim));
        Self { q_proj, k_proj, v_proj, out_proj: Linear::new(&out, heads * head_dim, width), head_dim }
    }

    /// Adds a bias of zeros to each projection.
    pub fn with_bias(self) -> Self {
        let [q_proj, k_proj, v_proj, out_proj] =
            [self.q_proj, self.k_proj, self.v_proj, self.out_proj].map(Linear::with_bias);
        Self { q_proj, k_proj, v_proj, out_proj, ..self }
    }

    /// Lets each token of `[batch, tokens, width]` attend to its own sequence. The result has the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Array, settings: &Attention) -> Array {
        self.attend(x, &self.keys_and_values(x), settings)
    }

    /// The keys and the values of `[batch, tokens, width]`, each `[batch, heads, tokens, head_dim]`.
    #[track_caller]
    pub fn keys_and_values(&self, source: &Array) -> (Array, Array) {
        (self.heads(&self.k_proj, source), self.heads(&self.v_proj, source))
    }

    /// Lets each token of `[batch, tokens, width]` attend to `keys_and_values`. The result has the shape of `x`.
    #[track_caller]
    pub fn attend(&self, x: &Array, keys_and_values: &(Array, Array), settings: &Attention) -> Array {
        let attended = self.heads(&self.q_proj, x).attention(&keys_and_values.0, &keys_and_values.1, settings);
        self.out_proj.forward(&attended.swap_axes(1, 2).reshape([x.dim(0), x.dim(1), INFER]))
    }

    #[track_caller]
    fn heads(&self, projection: &Linear, x: &Array) -> Array {
        let &[batch, tokens, _] = x.shape() else { panic!("attention: {x:?} is not [batch, tokens, width]") };
        projection.forward(x).reshape([batch, tokens, INFER, self.head_dim]).swap_axes(1, 2)
    }
}
