//! The table of formats.

use crate::{Error, Result};
use std::fmt;

/// How quantized values are stored.
///
/// Affine, mxfp4, Q4_0 and Q8_0 weights can be made from floats. The others are read from GGML's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "these are GGML's names")]
pub enum Format {
    /// MLX's format: `scale * code + bias`, with scales and biases in the dtype of the original.
    Affine {
        /// Bits in a code: 2, 3, 4, 5, 6 or 8.
        bits: usize,
        /// Values that share a scale and a bias: 32, 64 or 128.
        group_size: usize,
    },
    /// 4-bit floats (E2M1), with a power of two for each 32.
    Mxfp4,
    /// `scale * (code - 8)`, with an f16 scale for each 32 values.
    Q4_0,
    /// `scale * code + bias`, with both in f16 for each 32 values.
    Q4_1,
    /// Like Q4_0, with 5 bits.
    Q5_0,
    /// Like Q4_1, with 5 bits.
    Q5_1,
    /// Like Q4_0, with 8 bits.
    Q8_0,
    /// 4 bits, with a 6-bit scale and bias for each 32 values, and an f16 unit for those for each 256.
    Q4_K,
    /// Like Q4_K, with 5 bits.
    Q5_K,
    /// 6 bits, with an 8-bit scale for each 16 values, and an f16 unit for those for each 256.
    Q6_K,
}

/// The element type of one of a format's arrays.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    /// The dtype of the values that were quantized.
    Float,
    F16,
    U8,
    U32,
}

/// How a group of floats is turned into codes. `tests/reference/README.md` has the exact rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Affine,
    /// The value of largest magnitude gets code 0.
    Extreme,
    /// The largest magnitude gets code 127 or -127.
    Symmetric,
    Exponent,
}

/// A row of the table.
pub struct Spec {
    pub bits: usize,
    pub group_size: usize,
    /// The arrays after the codes, each with the number of values that share one of its elements.
    pub parts: Vec<(Stored, usize)>,
    /// WGSL for a group's `vec2f(scale, bias)`, over its element of each part: $a, $b and $c.
    pub decoder: &'static str,
    /// Whether codes are E2M1 floats, not whole numbers.
    pub float_codes: bool,
    pub rule: Option<Rule>,
}

impl Spec {
    /// A row's width is a multiple of this.
    pub fn block(&self) -> usize {
        self.parts.iter().fold(32, |block, part| block.max(part.1))
    }

    /// The fewest values whose codes fill whole words.
    pub fn aligned_values(&self) -> usize {
        32 >> self.bits.trailing_zeros()
    }
}

impl Format {
    pub(crate) fn spec(self) -> Spec {
        use Stored::{F16, Float, U8, U32};
        const TWO_LEVELS: &str = "unpack2x16float($c) * vec2f(f32($a), -f32($b))";
        let (bits, parts, decoder, rule) = match self {
            Self::Affine { bits, group_size } => {
                (bits, vec![(Float, group_size); 2], "vec2f($a, $b)", Some(Rule::Affine))
            }
            Self::Mxfp4 => (4, vec![(U8, 32)], "vec2f(from_bits($a << 23u), 0.0)", Some(Rule::Exponent)),
            Self::Q4_0 => (4, vec![(F16, 32)], "$a * vec2f(1.0, -8.0)", Some(Rule::Extreme)),
            Self::Q5_0 => (5, vec![(F16, 32)], "$a * vec2f(1.0, -16.0)", None),
            Self::Q8_0 => (8, vec![(F16, 32)], "$a * vec2f(1.0, -128.0)", Some(Rule::Symmetric)),
            Self::Q4_1 => (4, vec![(F16, 32); 2], "vec2f($a, $b)", None),
            Self::Q5_1 => (5, vec![(F16, 32); 2], "vec2f($a, $b)", None),
            Self::Q4_K => (4, vec![(U8, 32), (U8, 32), (U32, 256)], TWO_LEVELS, None),
            Self::Q5_K => (5, vec![(U8, 32), (U8, 32), (U32, 256)], TWO_LEVELS, None),
            Self::Q6_K => {
                (6, vec![(U8, 16), (F16, 256)], "$b * f32(bitcast<i32>($a << 24u) >> 24u) * vec2f(1.0, -32.0)", None)
            }
        };
        Spec { bits, group_size: parts[0].1, parts, decoder, float_codes: self == Self::Mxfp4, rule }
    }

    /// Bits in one code.
    pub fn bits(self) -> usize {
        self.spec().bits
    }

    /// How many consecutive values share a scale.
    pub fn group_size(self) -> usize {
        self.spec().group_size
    }

    /// The bytes that GGML takes for `values`, if it has this format.
    pub fn ggml_bytes(self, values: u64) -> Option<u64> {
        (values / self.spec().block() as u64).checked_mul(super::ggml::layout(self)?.block_bytes as u64)
    }

    /// Checks that the format exists and can hold rows of `width` values.
    pub fn check(self, width: usize) -> Result<()> {
        let spec = self.spec();
        let cause = match self {
            Self::Affine { bits, .. } if ![2, 3, 4, 5, 6, 8].contains(&bits) => {
                format!("cannot quantize to {bits} bits: use 2, 3, 4, 5, 6 or 8")
            }
            Self::Affine { group_size, .. } if ![32, 64, 128].contains(&group_size) => {
                format!("cannot quantize in groups of {group_size}: use 32, 64 or 128")
            }
            _ if !width.is_multiple_of(spec.block()) => {
                format!("{self} needs rows that are a multiple of {} wide, not {width}", spec.block())
            }
            _ => return Ok(()),
        };
        Err(Error::Invalid(cause))
    }

    /// Like [`Format::check`], and that floats can be turned into the format.
    pub(crate) fn rule(self, width: usize) -> Result<Rule> {
        self.check(width)?;
        self.spec().rule.ok_or_else(|| {
            Error::Invalid(format!("{self} can be read but not made: use an affine format, mxfp4, Q4_0 or Q8_0"))
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Affine { bits, group_size } => write!(f, "affine{bits}/{group_size}"),
            Self::Mxfp4 => f.write_str("mxfp4"),
            ggml => write!(f, "{ggml:?}"),
        }
    }
}
