//! Block formats for quantized weights, and their codecs on the CPU.
//!
//! On the GPU every format is a few word-aligned arrays: the codes of a row as one little-endian bit stream, and the
//! numbers that give each group of values its scale and bias.

mod encode;
mod format;
pub(crate) mod ggml;

pub use encode::{Encoded, decode, encode};
pub use format::Format;
pub(crate) use format::{Codes, Rule, Spec, Stored};
