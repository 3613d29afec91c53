//! The layers that families of models share, each built from a [`Config`].
//!
//! Their fields are public, so that a family can start from the usual layer and change what differs.

mod attention;
mod decoder;
mod feed_forward;
mod rotation;

pub use attention::{GroupedAttention, Heads};
pub use decoder::{Block, Decoder, output_layer};
pub use feed_forward::{Activation, GatedMlp, Mixture, activation};
pub use rotation::Rotation;
pub(super) use rotation::rope_settings;

use super::Config;
use crate::Result;
use crate::nn::{Linear, LoraLinear, RmsNorm};

/// A linear map whose parameters are still to be loaded.
pub fn linear(config: &Config, inputs: usize, outputs: usize, has_bias: bool) -> LoraLinear {
    let plain = Linear::new(&config.key(), inputs, outputs);
    if has_bias { plain.with_bias().into() } else { plain.into() }
}

/// A norm of `width` features, with the config's `rms_norm_eps`.
pub fn rms_norm(config: &Config, width: usize) -> Result<RmsNorm> {
    Ok(RmsNorm::new(config.device(), width, config.optional_number("rms_norm_eps")?.unwrap_or(1e-6)))
}

/// The features of a head: `head_dim`, or else the width over the heads.
pub fn head_dim(config: &Config) -> Result<usize> {
    let usual = config.width()? / config.size("num_attention_heads")?;
    Ok(config.optional_size("head_dim")?.unwrap_or(usual))
}
