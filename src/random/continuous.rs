//! Draws of floats.

use super::Key;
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

    /// Standard normal f32 values. They have 23 random bits, so none is beyond ±5.5.
    #[track_caller]
    pub fn normal(&self, shape: impl AsRef<[usize]>) -> Array {
        // The point in -1..1 is made in integers. A compiler could rearrange a float sum, and lose the tails' last bits.
        let point = ((self.bits(shape) >> fixed(9)) << fixed(2)).astype(DType::I32) + fixed(1 - (1 << 24));
        (point * fixed(0.5f32.powi(24))).erfinv() * fixed(std::f32::consts::SQRT_2)
    }

    /// Exponential f32 values with mean 1.
    #[track_caller]
    pub fn exponential(&self, shape: impl AsRef<[usize]>) -> Array {
        -(-self.uniform(shape)).log1p()
    }

    /// Standard Gumbel f32 values.
    #[track_caller]
    pub fn gumbel(&self, shape: impl AsRef<[usize]>) -> Array {
        -(-self.uniform(shape).maximum(fixed(f32::MIN_POSITIVE)).log()).log()
    }
}
