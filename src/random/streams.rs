//! Random numbers for draws that do not know beforehand how many they need.

use super::Key;
use super::continuous::negative_log;
use super::fixed_point::U64;
use super::repeat::repeat_while;
use crate::array::count;
use crate::graph::Prim;
use crate::ops::operand::fixed;
use crate::{Array, DType, Operand};

/// A stream of random numbers for each element of a draw, so that no element depends on how many another takes.
///
/// Methods take a position in the streams, as an integer array with no axes, and give an array of the draw's shape.
/// Use each position once.
pub(super) struct Streams {
    keys: Key,
}

impl Streams {
    #[track_caller]
    pub fn new(key: &Key, shape: &[usize]) -> Self {
        Self { keys: key.fold_in(key.device().iota(count(shape)).shaped(shape)) }
    }

    /// The draw's shape, which starts with the axes of the keys.
    pub fn shape(&self) -> &[usize] {
        self.keys.shape()
    }

    /// An array of the draw's shape with `value` everywhere.
    pub fn full(&self, value: i32, dtype: DType) -> Array {
        self.keys.device().full(self.shape(), fixed(value), dtype)
    }

    pub fn normal(&self, position: &Array) -> Array {
        self.keys.hash(Prim::ThreefryNormal, &position.astype(DType::U32))
    }

    /// Uniform fractions of 2⁶⁴.
    pub fn fraction(&self, position: &Array) -> U64 {
        let word = |prim| self.keys.hash(prim, &position.astype(DType::U32));
        U64 { high: word(Prim::ThreefryFirst), low: word(Prim::ThreefrySecond) }
    }

    /// Exponential values with mean 1, from 64 random bits each.
    pub fn exponential(&self, position: &Array) -> Array {
        negative_log(&self.fraction(position))
    }

    /// Rejection sampling: the first candidate that is accepted within `most` tries, for each element that `is_wanted`.
    /// The others get 0.
    ///
    /// `propose` gets two positions that are its own, and gives candidates of `dtype` and whether each is accepted.
    pub fn first_accepted(
        &self,
        most: usize,
        is_wanted: &Array,
        dtype: DType,
        propose: impl FnOnce([Array; 2]) -> (Array, Array),
    ) -> Array {
        let init = (self.full(0, dtype), is_wanted.broadcast_to(self.shape()));
        let try_again = |step: Array, _| {
            let (candidate, is_accepted) = propose([0, 1].map(|own| &step * fixed(2) + fixed(own)));
            (candidate, !is_accepted)
        };
        repeat_while(most, init, |(_, is_pending)| is_pending.clone(), try_again).0
    }
}

impl Key {
    /// A distribution's parameter as f32. It must broadcast to the axes of the keys followed by `shape`.
    #[track_caller]
    pub(super) fn parameter(&self, operation: &str, shape: &[usize], value: impl Into<Operand>) -> Array {
        let (value, whole) =
            (value.into().resolve(operation, self.device(), DType::F32), [self.shape(), shape].concat());
        let fits = value.ndim() <= whole.len()
            && value.shape().iter().rev().zip(whole.iter().rev()).all(|(own, size)| own == size || *own == 1);
        assert!(fits, "{operation}: the parameter {value:?} does not broadcast to {whole:?}");
        value
    }
}
