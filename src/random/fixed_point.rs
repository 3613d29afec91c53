//! Arrays of 64-bit unsigned integers, as two words. Draws use them as fractions of 2⁶⁴, where f32 is too coarse.

use super::Key;
use crate::graph::Prim;
use crate::ops::elementwise::apply;
use crate::ops::operand::fixed;
use crate::{Array, DType, Device, Side};

/// 2³², the unit of the high word.
pub const WORD: f64 = 4_294_967_296.0;

/// Two u32 arrays that broadcast together. Arithmetic wraps.
#[derive(Clone)]
pub struct U64 {
    pub high: Array,
    pub low: Array,
}

impl U64 {
    pub fn scalar(device: &Device, value: u64) -> Self {
        Self { high: device.scalar((value >> 32) as u32), low: device.scalar(value as u32) }
    }

    /// The u32 values of `low`.
    pub fn from_low(low: Array) -> Self {
        Self { high: low.device().zeros([], DType::U32), low }
    }

    /// f32 values from 0 to below 1, as fractions of 2⁶⁴, rounded down.
    pub fn from_fraction(fraction: &Array) -> Self {
        let words = fraction * fixed(WORD);
        Self { high: words.astype(DType::U32), low: ((&words - words.floor()) * fixed(WORD)).astype(DType::U32) }
    }

    /// The f32 nearest to each fraction of 2⁶⁴.
    pub fn to_fraction(&self) -> Array {
        (self.high.astype(DType::F32) + self.low.astype(DType::F32) * fixed(1.0 / WORD)) * fixed(1.0 / WORD)
    }

    /// [`U64::to_fraction`] for the middle of each step of 2⁻⁶⁴, which is never 0.
    pub fn to_positive_fraction(&self) -> Array {
        self.to_fraction() + fixed(0.5f32.powi(65))
    }

    /// Does the same to both words, such as a view.
    pub fn map(&self, change: impl Fn(&Array) -> Array) -> Self {
        Self { high: change(&self.high), low: change(&self.low) }
    }

    pub fn add(&self, other: &Self) -> Self {
        let low = &self.low + &other.low;
        Self { high: &self.high + &other.high + low.less(&self.low), low }
    }

    pub fn less(&self, other: &Self) -> Array {
        self.high.less(&other.high) | self.high.equal(&other.high) & self.low.less(&other.low)
    }

    /// The whole product of u32 values.
    pub fn product(a: &Array, b: &Array) -> Self {
        Self { high: apply("random", Prim::HighProduct, a.device(), &[a.into(), b.into()]), low: a * b }
    }

    /// These values times a `fraction` of 2⁶⁴. The result is never too large, and less than 3 too small.
    pub fn scaled(&self, fraction: &Self) -> Self {
        let crossed = |a: &Array, b: &Array| Self::from_low(Self::product(a, b).high);
        let leading = Self::product(&self.high, &fraction.high);
        leading.add(&crossed(&self.high, &fraction.low)).add(&crossed(&self.low, &fraction.high))
    }

    /// The exact running sums along the last axis. A sum of low words has carried where it is below its last term.
    pub fn cumsum(&self) -> Self {
        let low = self.low.cumsum(-1);
        Self { high: (&self.high + low.less(&self.low)).cumsum(-1), low }
    }

    /// For each of `values`, how many elements of its row, which is sorted, are at most that.
    pub fn count_at_most(&self, values: &Self) -> Array {
        Array::search_words(&[[&self.high, &values.high], [&self.low, &values.low]], Side::Right)
    }
}

impl Key {
    /// Uniform 64-bit values, whose high words are [`Key::bits`].
    #[track_caller]
    pub(super) fn wide_bits(&self, shape: &[usize]) -> U64 {
        U64 { high: self.bits(shape), low: self.hash_positions(Prim::ThreefrySecond, shape) }
    }
}
