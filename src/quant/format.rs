//! The table of formats.

use crate::{Error, Result};
use std::fmt;

/// How quantized values are stored.
///
/// Affine, mxfp4, Q4_0 and Q8_0 weights can be made from floats. The others are read from checkpoints.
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
    /// 2 bits, with a 4-bit scale and bias for each 16 values, and an f16 unit for those for each 256.
    Q2_K,
    /// 3 bits, with a 6-bit scale for each 16 values, and an f16 unit for those for each 256.
    Q3_K,
    /// 4 bits that pick one of 16 unevenly spaced levels, with an f16 scale for each 32 values.
    IQ4_NL,
    /// The levels of IQ4_NL, with a 6-bit scale for each 32 values, and an f16 unit for those for each 256.
    IQ4_XS,
    /// 8-bit floats (E4M3) times a float scale. The two codes that stand for NaN elsewhere are ±480 here.
    Fp8 {
        /// Values that share a scale: 32, 64 or 128.
        group_size: usize,
    },
}

/// What number a code stands for, before its scale and bias.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    Whole,
    E2M1,
    E4M3,
    /// One of the levels of IQ4_NL, plus 127.
    Levels,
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
    pub codes: Codes,
    /// The code whose value is 0, if that is the same in every group.
    pub zero_code: Option<usize>,
    pub rule: Option<Rule>,
}

impl Spec {
    /// A row's width is a multiple of this.
    pub fn block(&self) -> usize {
        self.parts.iter().fold(32, |block, part| block.max(part.1))
    }

    /// Whether the scales of its groups have a scale of their own, which several groups share.
    pub fn has_nested_scales(&self) -> bool {
        self.parts.iter().any(|part| part.1 != self.group_size)
    }

    /// The fewest values whose codes fill whole words.
    pub fn aligned_values(&self) -> usize {
        32 >> self.bits.trailing_zeros()
    }

    /// The bits of a code in a product kernel's registers. A group of Q3_K is a word and a half, so its codes are
    /// widened as they are loaded.
    pub fn loaded_bits(&self) -> usize {
        if self.aligned_values() > self.group_size { 4 } else { self.bits }
    }
}

impl Format {
    /// The formats that GGUF files hold.
    pub const GGML: &[Self] = {
        use Format::*;
        &[Mxfp4, Q4_0, Q8_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K, IQ4_NL, IQ4_XS]
    };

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
            Self::Q2_K => {
                (2, vec![(U8, 16), (U32, 256)], "unpack2x16float($b) * vec2f(f32($a & 15u), -f32($a >> 4u))", None)
            }
            Self::Q3_K => (3, vec![(U8, 16), (F16, 256)], "$b * f32(i32($a) - 32i) * vec2f(1.0, -4.0)", None),
            Self::IQ4_NL => (4, vec![(F16, 32)], "$a * vec2f(1.0, -127.0)", None),
            Self::IQ4_XS => (4, vec![(U8, 32), (F16, 256)], "$b * f32(i32($a) - 32i) * vec2f(1.0, -127.0)", None),
            Self::Fp8 { group_size } => (8, vec![(Float, group_size)], "vec2f($a, 0.0)", None),
        };
        let codes = match self {
            Self::Mxfp4 => Codes::E2M1,
            Self::Fp8 { .. } => Codes::E4M3,
            Self::IQ4_NL | Self::IQ4_XS => Codes::Levels,
            _ => Codes::Whole,
        };
        let is_centred = matches!(self, Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Q6_K | Self::Q3_K);
        Spec {
            bits,
            group_size: parts[0].1,
            parts,
            decoder,
            codes,
            zero_code: if codes == Codes::Levels { Some(127) } else { is_centred.then(|| 1 << (bits - 1)) },
            rule,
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

    /// The bytes that `values` take in the blocks that [`Quantized::from_ggml`](crate::Quantized::from_ggml) reads, if
    /// this format has such blocks.
    pub fn ggml_bytes(self, values: u64) -> Option<u64> {
        self.check(0).ok()?;
        (values / self.spec().block() as u64).checked_mul(super::ggml::layout(self)?.block_bytes as u64)
    }

    /// Checks that the format exists and can hold rows of `width` values.
    pub fn check(self, width: usize) -> Result<()> {
        let spec = self.spec();
        let cause = match self {
            Self::Affine { bits, .. } if ![2, 3, 4, 5, 6, 8].contains(&bits) => {
                format!("cannot quantize to {bits} bits: use 2, 3, 4, 5, 6 or 8")
            }
            Self::Affine { group_size, .. } | Self::Fp8 { group_size } if ![32, 64, 128].contains(&group_size) => {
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
            Self::Fp8 { group_size } => write!(f, "fp8/{group_size}"),
            Self::Mxfp4 => f.write_str("mxfp4"),
            ggml => write!(f, "{ggml:?}"),
        }
    }
}
