//! What a family of models implements.

use super::Context;
use crate::Array;
use crate::nn::{LoraLinear, Module, Parameter, Parameters};
use dyn_clone::DynClone;

/// The computation of a language model, with its parameters. `Box<dyn Network>` is a [`Module`].
///
/// It holds no state of a sequence. Its layers keep theirs in the [`Context`], so the same code reads one prompt,
/// decodes a batch and is trained.
pub trait Network: Parameters + DynClone + Send + Sync {
    /// Maps u32 `tokens` of `[batch, tokens]` to the last hidden states, `[batch, tokens, width]`, after any last norm.
    fn hidden(&self, tokens: &Array, context: &mut Context) -> Array;

    /// Maps hidden states of `[..., width]`, in any float dtype, to f32 logits of `[..., vocabulary]`.
    fn logits(&self, hidden: &Array) -> Array;
}

/// A part of a network that maps `[batch, tokens, width]` to the same shape: a block, its attention or its MLP.
pub trait Layer: Parameters + DynClone + Send + Sync {
    /// The layer's result for `x`.
    fn forward(&self, x: &Array, context: &mut Context) -> Array;
}

macro_rules! boxed_modules {
    ($($name:ident),*) => {$(
        dyn_clone::clone_trait_object!($name);

        impl Module for Box<dyn $name> {}

        impl Parameters for Box<dyn $name> {
            fn visit(&mut self, path: &str, each: &mut dyn FnMut(&str, Parameter)) {
                (**self).visit(path, each);
            }

            fn visit_adaptable(&mut self, path: &str, each: &mut dyn FnMut(&str, &mut LoraLinear)) {
                (**self).visit_adaptable(path, each);
            }
        }
    )*};
}

boxed_modules!(Network, Layer);
