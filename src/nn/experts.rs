//! Mixtures of experts.

use super::linear::initial;
use crate::random::Key;
use crate::{Array, DType, KeepDims, Weight, module};

/// So few weights need no dispatch of their own: the kernel that uses them can work them out, if it has the bindings.
const FEW_WEIGHTS: usize = 16;
/// For that, all of a token's logits are sorted. Up to so many, `top_k` would sort them anyway.
const MAX_SORTED: usize = 1024;

/// The `k` experts with the largest `logits` for each token: their weights and their i32 numbers, both `[..., k]`.
///
/// The weights are the softmax over all experts or, if they are to be `renormalized`, over the chosen ones.
#[track_caller]
pub fn top_k_router(logits: &Array, k: usize, renormalized: bool) -> (Array, Array) {
    let (best, experts) = logits.top_k(k, -1);
    let are_few = renormalized && (1..=FEW_WEIGHTS).contains(&best.size()) && logits.dim(-1) <= MAX_SORTED;
    let (best, experts) = if are_few { top_k_by_sorting(logits, k) } else { (best, experts) };
    // The first is the largest, which saves the reduction that a softmax would start with.
    let largest = best.slice(-1, ..k.min(1)).stop_gradient().astype(DType::F32).maximum(f32::MIN);
    let exp = |x: &Array| (x.astype(DType::F32) - &largest).exp();
    let term = |place: usize| exp(&best.slice(-1, place..place + 1));
    let total = match are_few {
        // Unlike a reduction, this is elementwise work, which fuses.
        true => (1..k).fold(term(0), |total, place| total + term(place)),
        false => exp(if renormalized || k == 0 { &best } else { logits }).sum(KeepDims(-1)),
    };
    // The total is at least 1, unless every expert is masked.
    let weights = exp(&best) / total.maximum(0.5);
    (if logits.dtype().is_float() { weights.astype(logits.dtype()) } else { weights }, experts)
}

/// As [`Array::top_k`] of the last axis. It puts all of `logits` in order, since the sort's own kernel can store those.
#[track_caller]
fn top_k_by_sorting(logits: &Array, k: usize) -> (Array, Array) {
    let (_, order) = logits.top_k(logits.dim(-1), -1);
    // Taken by way of `order`, they join the kernel that stores that.
    let sorted = logits.take_distinct(&order.astype(DType::U32), logits.ndim() - 1);
    (sorted.slice(-1, ..k), order.slice(-1, ..k))
}

/// One linear map for each expert.
#[derive(Clone, Debug)]
pub struct SwitchLinear {
    /// `[experts, outputs, inputs]`.
    pub weight: Weight,
}
module!(SwitchLinear { weight });

impl SwitchLinear {
    /// A layer with random weights.
    #[track_caller]
    pub fn new(key: &Key, inputs: usize, outputs: usize, experts: usize) -> Self {
        Self { weight: initial(key, &[experts, outputs, inputs]) }
    }

    /// Maps each vector of `[..., inputs]` by the expert that `experts` names for it. The two broadcast.
    #[track_caller]
    pub fn forward(&self, x: &Array, experts: &Array) -> Array {
        x.expand_dims(-2).gather_matmul(self.weight.t(), None, Some(experts)).squeeze(-2)
    }
}

/// One [`SwiGlu`](super::SwiGlu) for each expert.
///
/// ```
/// # use lazuli::nn::{SwitchGlu, top_k_router};
/// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
/// let (layer, x) = (SwitchGlu::new(&key, 64, 32, 8), key.normal([5, 64]));
/// let (weights, experts) = top_k_router(&key.normal([5, 8]), 2, true);
/// let y = (layer.forward(&x, &experts) * weights.expand_dims(-1)).sum(-2);
/// assert_eq!(y.shape(), [5, 64]);
/// # y.eval()?;
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SwitchGlu {
    /// From the width to the hidden size.
    pub gate_proj: SwitchLinear,
    /// From the width to the hidden size.
    pub up_proj: SwitchLinear,
    /// From the hidden size back to the width.
    pub down_proj: SwitchLinear,
}
module!(SwitchGlu { gate_proj, up_proj, down_proj });

impl SwitchGlu {
    /// A block with random weights.
    #[track_caller]
    pub fn new(key: &Key, width: usize, hidden: usize, experts: usize) -> Self {
        let [gate, up, down] = key.split();
        let layer = |key, inputs, outputs| SwitchLinear::new(key, inputs, outputs, experts);
        Self {
            gate_proj: layer(&gate, width, hidden),
            up_proj: layer(&up, width, hidden),
            down_proj: layer(&down, hidden, width),
        }
    }

    /// What each of a token's `experts`, `[..., k]`, makes of its `x`, `[..., width]`. The result is `[..., k, width]`,
    /// neither weighted nor summed.
    #[track_caller]
    pub fn forward(&self, x: &Array, experts: &Array) -> Array {
        self.forward_with(x, experts, Array::silu)
    }

    /// As [`SwitchGlu::forward`], with another `activation` than SiLU.
    #[track_caller]
    pub fn forward_with(&self, x: &Array, experts: &Array, activation: impl FnOnce(&Array) -> Array) -> Array {
        let x = x.expand_dims(-2);
        let hidden = activation(&self.gate_proj.forward(&x, experts)) * self.up_proj.forward(&x, experts);
        self.down_proj.forward(&hidden, experts)
    }
}
