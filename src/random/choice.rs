//! Draws of integers, bools and positions.

use super::Key;
use crate::graph::Prim;
use crate::ops::elementwise::apply;
use crate::ops::operand::fixed;
use crate::{Array, DType, KeepDims, Operand, Side};
use std::ops::Range;

/// Log-weights as f32, in which NaN is a weight of zero.
#[track_caller]
fn cleaned(operation: &str, logits: &Array) -> Array {
    assert!(
        logits.shape().last().is_some_and(|&choices| choices > 0),
        "{operation}: {logits:?} has nothing to choose from"
    );
    logits.isnan().select(fixed(f32::NEG_INFINITY), logits.astype(DType::F32))
}

/// The choices at `points` in 0..=1 of the distribution function of each row of `logits`.
#[track_caller]
fn invert(operation: &str, logits: &Array, points: &Array, message: &'static str) -> Array {
    let logits = cleaned(operation, logits);
    let largest = logits.max(KeepDims(-1));
    let weights = (logits.equal(&largest) & largest.greater(0))
        .select(fixed(1), (&logits - largest.maximum(fixed(f32::MIN))).exp());
    let sums = weights.cumsum(-1);
    // The first sum past a point that is below the total belongs to a positive weight. With no weight there is none.
    let total = sums.slice(-1, logits.dim(-1) - 1..);
    let below_total = (total.bitcast(DType::U32).maximum(fixed(1)) - fixed(1)).bitcast(DType::F32);
    let chosen = sums.searchsorted(&(points * total).minimum(below_total), Side::Right);
    chosen.checked(logits.dim(-1), false, message).astype(DType::I32)
}

impl Key {
    /// Uniform i32 values in `range`. Each takes 64 random bits, so no value is measurably favoured.
    #[track_caller]
    pub fn randint(&self, shape: impl AsRef<[usize]>, range: Range<i32>) -> Array {
        assert!(!range.is_empty(), "randint: the range {range:?} is empty");
        let (span, [high, low]) = (range.end.abs_diff(range.start), self.split().map(|key| key.bits(&shape)));
        // The top word of a 96-bit product: the 64-bit fraction times the span.
        let high_product =
            |bits: &Array| apply("randint", Prim::HighProduct, self.device(), &[bits.into(), span.into()]);
        let middle = &high * span;
        let carry = (&middle + high_product(&low)).less(middle);
        (high_product(&high) + carry).astype(DType::I32) + range.start
    }

    /// Bools that are true with probability `p`, which broadcasts to `shape`.
    #[track_caller]
    pub fn bernoulli(&self, shape: impl AsRef<[usize]>, p: impl Into<Operand>) -> Array {
        let draws = self.uniform(&shape);
        let outcomes = draws.less(p);
        assert!(
            outcomes.shape() == draws.shape(),
            "bernoulli: the probabilities do not broadcast to {:?}",
            shape.as_ref()
        );
        outcomes
    }

    /// One i32 position along the last axis of `logits` for each of its rows, with probabilities `softmax(logits)`.
    ///
    /// A logit of -∞ or NaN is never chosen. A row that has no other is an [`Error::Index`](crate::Error::Index).
    #[track_caller]
    pub fn categorical(&self, logits: &Array) -> Array {
        let scores = cleaned("categorical", logits) + self.gumbel(self.own_axes("categorical", logits));
        let choices = logits.dim(-1);
        let chosen = scores.max(-1).greater(fixed(f32::NEG_INFINITY)).select(scores.argmax(-1), choices);
        chosen.checked(choices, false, "categorical: every weight of a row is zero or NaN").astype(DType::I32)
    }

    /// `count` independent draws like [`Key::categorical`]'s from each row, as `[..., count]`.
    ///
    /// It inverts the distribution function, so `count` draws from `n` weights cost `n + count * log n`. That function
    /// is f32: a weight below about 10⁻⁷ of the total may never be drawn.
    #[track_caller]
    pub fn categorical_n(&self, logits: &Array, count: usize) -> Array {
        let points = self.uniform_per_row("categorical_n", logits, count);
        invert("categorical_n", logits, &points, "categorical_n: every weight of a row is zero or NaN")
    }

    /// Systematic resampling: as many sorted i32 positions as each row of `log_weights` has weights.
    ///
    /// It takes evenly spaced points with one random shift, so a particle of weight `w` in `n` gets `n * w` copies,
    /// rounded up or down. Zero, NaN and tiny weights are as in [`Key::categorical_n`].
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let log_weights = gpu.array(&[0.5f32, 0.0, 0.0, 0.5], [4]).log();
    /// let parents = lazuli::random::Key::new(&gpu, 1).resample(&log_weights);
    /// assert_eq!(parents.to_vec::<i32>()?, [0, 0, 3, 3]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn resample(&self, log_weights: &Array) -> Array {
        let (shift, count) = (self.uniform_per_row("resample", log_weights, 1), log_weights.dim(-1));
        let points = (self.device().iota(count) + shift) * (1.0 / count as f64);
        invert("resample", log_weights, &points, "resample: every weight of a row is zero or NaN")
    }

    /// `count` values in 0..=1 for each row of `logits`, with all the bits that f32 can hold.
    #[track_caller]
    fn uniform_per_row(&self, operation: &str, logits: &Array, count: usize) -> Array {
        let Some((_, rows)) = self.own_axes(operation, logits).split_last() else {
            panic!("{operation}: {logits:?} has no row for each key")
        };
        self.bits([rows, &[count]].concat()).astype(DType::F32) * fixed(0.5f32.powi(32))
    }

    /// The i32 numbers below `len` in a random order.
    #[track_caller]
    pub fn permutation(&self, len: usize) -> Array {
        // Sorting by random keys leaves ties in order, so long arrays are sorted again.
        let rounds = (3.0 * (len.max(1) as f64).ln() / f64::from(u32::MAX).ln()).ceil() as usize;
        let axis = self.shape().len();
        let (mut key, mut order) =
            (self.clone(), self.device().arange(len).broadcast_to([self.shape(), &[len]].concat()));
        for _ in 0..rounds {
            let [next, own] = key.split();
            (key, order) = (next, order.take_along_trusted(&own.bits([len]).order(axis), axis));
        }
        order
    }
}
