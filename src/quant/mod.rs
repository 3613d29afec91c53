//! Block formats for quantized weights.
//!
//! On the GPU every format is a few word-aligned arrays: the codes of a row as one little-endian bit stream, one
//! scale for each group of values, and for some formats one bias for each group.

pub(crate) mod ggml;

use crate::{Error, Result};
use std::fmt;

/// How quantized values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// MLX's format: `value = scale * code + bias`, with scales and biases in the dtype of the original.
    Affine {
        /// Bits in a code: 4 or 8.
        bits: usize,
        /// Values that share a scale and a bias: 32, 64 or 128.
        group_size: usize,
    },
    /// GGML's 4-bit format: `value = scale * (code - 8)`, with an f16 scale for each 32 values.
    Q4_0,
}

/// What kernels need to know of a format.
pub(crate) struct Spec {
    pub bits: usize,
    pub group_size: usize,
    /// The code that means zero, in a format that stores no bias.
    pub zero: Option<u32>,
}

impl Spec {
    pub fn codes_per_word(&self) -> usize {
        32 / self.bits
    }
}

impl Format {
    pub(crate) fn spec(self) -> Spec {
        match self {
            Self::Affine { bits, group_size } => Spec { bits, group_size, zero: None },
            Self::Q4_0 => Spec { bits: 4, group_size: 32, zero: Some(8) },
        }
    }

    /// Bits in one code.
    pub fn bits(self) -> usize {
        self.spec().bits
    }

    /// How many consecutive values share a scale.
    pub fn group_size(self) -> usize {
        self.spec().group_size
    }

    /// Checks that the format exists and can hold rows of `width` values.
    pub fn check(self, width: usize) -> Result<()> {
        let Spec { bits, group_size, .. } = self.spec();
        let cause = if ![4, 8].contains(&bits) {
            format!("cannot quantize to {bits} bits: use 4 or 8")
        } else if ![32, 64, 128].contains(&group_size) {
            format!("cannot quantize in groups of {group_size}: use 32, 64 or 128")
        } else if !width.is_multiple_of(group_size) {
            format!("{self} needs rows that are a multiple of {group_size} wide, not {width}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Affine { bits, group_size } => write!(f, "affine{bits}/{group_size}"),
            Self::Q4_0 => f.write_str("Q4_0"),
        }
    }
}
