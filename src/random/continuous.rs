//! Draws of floats.

use super::Key;
use super::fixed_point::U64;
use crate::graph::Prim;
use crate::ops::operand::fixed;
use crate::{Array, DType};

impl Key {
    /// Uniform f32 values from 0 up to, but never, 1.
    #[track_caller]
    pub fn uniform(&self, shape: impl AsRef<[usize]>) -> Array {
        self.uniform_as(shape, DType::F32)
    }

    /// [`Key::uniform`] in any float dtype. Casting f32 draws instead would round some of them up to 1.
    #[track_caller]
    pub fn uniform_as(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Array {
        // The mantissa is the top of the low 32, 16 or 8 bits, as in JAX.
        let (width, mantissa) = match dtype {
            DType::F32 => (32, 23),
            DType::F16 => (16, 10),
            DType::BF16 => (8, 7),
            _ => panic!("uniform: {dtype} is not a float, so use `randint`"),
        };
        let steps = (self.bits(shape) >> fixed(width - mantissa)) & fixed((1 << mantissa) - 1);
        (steps.astype(DType::F32) * fixed(0.5f32.powi(mantissa))).astype(dtype)
    }

    /// Standard normal f32 values. They are JAX's within rounding up to ±4.3. Beyond, where JAX's 23 random bits are
    /// too few, they take 64, and so reach ±9.
    #[track_caller]
    pub fn normal(&self, shape: impl AsRef<[usize]>) -> Array {
        self.hash_positions(Prim::ThreefryNormal, shape.as_ref())
    }

    /// Exponential f32 values with mean 1. Like [`Key::normal`]'s, both of their tails take 64 random bits.
    #[track_caller]
    pub fn exponential(&self, shape: impl AsRef<[usize]>) -> Array {
        negative_log(&self.quantiles(shape.as_ref()).map(|word| !word))
    }

    /// Standard Gumbel f32 values. Like [`Key::normal`]'s, both of their tails take 64 random bits.
    #[track_caller]
    pub fn gumbel(&self, shape: impl AsRef<[usize]>) -> Array {
        gumbel_at(&self.quantiles(shape.as_ref()))
    }

    /// The values of [`Key::uniform`] as fractions of 2⁶⁴, with all 64 bits random within 2⁻¹⁷ of either end.
    #[track_caller]
    fn quantiles(&self, shape: &[usize]) -> U64 {
        const TAIL: u32 = 1 << 15;
        let U64 { high, low } = self.wide_bits(shape);
        let is_in_tail = (&high + fixed(TAIL)).less(fixed(2 * TAIL));
        U64 { high: is_in_tail.select(&high, &high & fixed(u32::MAX << 9)), low: is_in_tail.select(low, fixed(0)) }
    }
}

/// `-log(u)` for fractions `u` of 2⁶⁴. It is accurate at both ends, and neither 0 nor infinite.
pub(super) fn negative_log(u: &U64) -> Array {
    let is_upper = u.high.greater_equal(fixed(1u32 << 31));
    let from_end = u.map(|word| is_upper.select(!word, word)).to_positive_fraction();
    -is_upper.select((-&from_end).log1p(), from_end.log())
}

/// The standard Gumbel distribution's quantiles at fractions of 2⁶⁴.
pub(super) fn gumbel_at(quantiles: &U64) -> Array {
    -negative_log(quantiles).log()
}
