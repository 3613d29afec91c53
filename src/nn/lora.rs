//! Low-rank adapters (LoRA).

use super::{Linear, Module, Parameter, Parameters};
use crate::random::Key;
use crate::{Array, DType, module};

/// A low-rank change to a linear map: `scale * (x @ lora_a.t()) @ lora_b.t()`.
#[derive(Clone, Debug)]
pub struct Lora {
    /// `[rank, inputs]`.
    pub lora_a: Array,
    /// `[outputs, rank]`.
    pub lora_b: Array,
    /// PEFT's `lora_alpha / r`.
    pub scale: f32,
}
module!(Lora { lora_a, lora_b });

impl Lora {
    /// An adapter that changes nothing until it is trained: `lora_a` is random, and `lora_b` is zero.
    #[track_caller]
    pub fn new(key: &Key, inputs: usize, outputs: usize, rank: usize, scale: f32) -> Self {
        let lora_a = Linear::new(key, inputs, rank).weight.to_dense();
        Self { lora_b: lora_a.device().zeros([outputs, rank], DType::F32), lora_a, scale }
    }
}

/// A [`Linear`] that can take an adapter. [`Module::add_lora`] gives it one.
///
/// Its parameters are `weight` and `bias`, and then also `lora_a` and `lora_b`.
///
/// ```
/// # use lazuli::nn::{Linear, LoraLinear, Module};
/// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
/// let mut layer = LoraLinear::from(Linear::new(&key, 64, 32));
/// layer.add_lora(&key, 4, 2.0, |_| true);
/// assert_eq!(Vec::from_iter(layer.lora_parameters().into_keys()), ["lora_a", "lora_b"]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LoraLinear {
    /// The map that is adapted. It may be quantized.
    pub base: Linear,
    /// What is added to it.
    pub lora: Option<Lora>,
}

impl From<Linear> for LoraLinear {
    fn from(base: Linear) -> Self {
        Self { base, lora: None }
    }
}

impl LoraLinear {
    /// Maps `[..., inputs]` to `[..., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        let y = self.base.forward(x);
        let Some(Lora { lora_a, lora_b, scale }) = &self.lora else { return y };
        (&y + (x.matmul(lora_a.t()) * *scale).matmul(lora_b.t())).astype(y.dtype())
    }
}

impl Module for LoraLinear {}

impl Parameters for LoraLinear {
    fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter)) {
        self.base.visit(path, each);
        self.lora.visit(path, each);
    }

    fn visit_adaptable(&mut self, path: &str, each: &mut dyn FnMut(&str, &mut LoraLinear)) {
        each(path, self);
    }
}
