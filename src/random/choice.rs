//! Draws of integers, bools and positions.

use super::Key;
use super::continuous::gumbel_at;
use super::fixed_point::{U64, WORD};
use crate::ops::operand::{Kind, Number, fixed};
use crate::{Array, DType, KeepDims, Operand};
use std::ops::Range;

/// Rows of log-weights, made safe to draw from.
struct LogWeights {
    /// In f32, less the largest of their row. NaN has become -∞, and so has everything that is beside a +∞.
    relative: Array,
    /// Whether each row has any weight, as `[..., 1]`.
    is_alive: Array,
}

impl LogWeights {
    #[track_caller]
    fn new(operation: &str, logits: &Array) -> Self {
        assert!(
            logits.shape().last().is_some_and(|&choices| choices > 0),
            "{operation}: {logits:?} has nothing to choose from"
        );
        let logits = logits.isnan().select(fixed(f32::NEG_INFINITY), logits.astype(DType::F32));
        let largest = logits.max(KeepDims(-1));
        Self {
            relative: logits.equal(&largest).select(fixed(0), &logits - &largest),
            is_alive: largest.greater(fixed(f32::NEG_INFINITY)),
        }
    }

    /// Each row's distribution function, and its total, which is near 2⁶². Integers add up exactly, so every weight
    /// keeps its share however many there are.
    fn distribution(&self) -> (U64, U64) {
        let weights = self.relative.exp();
        let quarter = weights.device().full([], fixed(0.25), DType::F32);
        let sums = U64::from_fraction(&(&weights * (quarter / weights.sum(KeepDims(-1))))).cumsum();
        let total = sums.map(|word| word.slice(-1, weights.dim(-1) - 1..));
        (sums, total)
    }

    /// The positions `chosen` for each row, but -1 for a row without weight. If that is the only row, it fails with
    /// `message`.
    #[track_caller]
    fn unless_dead(&self, chosen: &Array, message: &'static str) -> Array {
        let marked = self.is_alive.select(chosen, fixed(-1));
        if self.is_alive.size() > 1 {
            return marked;
        }
        marked.checked(self.relative.dim(-1), false, message).astype(DType::I32)
    }
}

impl Key {
    /// Uniform i32 values in `range`. Each takes 64 random bits, so no value is measurably favoured.
    #[track_caller]
    pub fn randint(&self, shape: impl AsRef<[usize]>, range: Range<i32>) -> Array {
        assert!(!range.is_empty(), "randint: the range {range:?} is empty");
        let (span, [high, low]) = (range.end.abs_diff(range.start), self.split().map(|key| key.bits(&shape)));
        // The top word of a 96-bit product: the 64-bit fraction times the span.
        let times_span = |bits: &Array| U64::product(bits, &self.device().scalar(span));
        times_span(&high).add(&U64::from_low(times_span(&low).high)).high.astype(DType::I32) + range.start
    }

    /// Bools that are true with probability `p`, which broadcasts to `shape`.
    ///
    /// Each takes 64 random bits, so a probability as small as 10⁻¹⁸ is right.
    #[track_caller]
    pub fn bernoulli(&self, shape: impl AsRef<[usize]>, p: impl Into<Operand>) -> Array {
        let (draws, p, device) = (self.wide_bits(shape.as_ref()), p.into(), self.device());
        let (threshold, is_certain) = match p.0 {
            // A number keeps the bits that f32 would lose, which matter near 1.
            Kind::Number(Number::Float(p)) => (U64::scalar(device, (p * WORD * WORD) as u64), device.scalar(p >= 1.0)),
            _ => {
                let p = p.resolve("bernoulli", device, DType::F32);
                (U64::from_fraction(&p.relu()), p.greater_equal(fixed(1)))
            }
        };
        let outcomes = draws.less(&threshold) | is_certain;
        assert!(
            outcomes.shape() == draws.high.shape(),
            "bernoulli: the probabilities do not broadcast to {:?}",
            shape.as_ref()
        );
        outcomes
    }

    /// One i32 position along the last axis of `logits` for each of its rows, with probabilities `softmax(logits)`.
    ///
    /// A logit of -∞ or NaN is never chosen. A row that has no other gives -1, and the other rows are unaffected. If it
    /// is the only row, the result is an [`Error::Index`](crate::Error::Index).
    #[track_caller]
    pub fn categorical(&self, logits: &Array) -> Array {
        let weights = LogWeights::new("categorical", logits);
        let scores = &weights.relative + gumbel_at(&self.wide_bits(self.own_axes("categorical", logits)));
        let chosen = scores.argmax(KeepDims(-1));
        weights.unless_dead(&chosen, "categorical: every weight of a row is zero or NaN").squeeze(-1)
    }

    /// `count` independent draws like [`Key::categorical`]'s from each row, as `[..., count]`.
    ///
    /// It inverts the distribution function, so `count` draws from `n` weights cost `n + count * log n`. That function
    /// has 62 bits, so weights count down to about 10⁻¹⁸ of their total.
    #[track_caller]
    pub fn categorical_n(&self, logits: &Array, count: usize) -> Array {
        let weights = LogWeights::new("categorical_n", logits);
        let (sums, total) = weights.distribution();
        let points = total.scaled(&self.fractions_per_row("categorical_n", logits, count));
        weights.unless_dead(&sums.count_at_most(&points), "categorical_n: every weight of a row is zero or NaN")
    }

    /// Systematic resampling: as many sorted i32 positions as each row of `log_weights` has weights.
    ///
    /// It takes evenly spaced points with one random shift, so a particle of weight `w` in `n` gets `n * w` copies,
    /// rounded up or down. Zero, NaN and tiny weights, and rows without any, are as in [`Key::categorical_n`].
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
        let weights = LogWeights::new("resample", log_weights);
        let ((sums, total), count) = (weights.distribution(), log_weights.dim(-1));
        // Point `i` is `(i + shift) / count` of the total. Dividing by a power of two only takes shifts, so the total
        // is stretched by as much as that power exceeds the count.
        let bits = count.next_power_of_two().ilog2();
        let excess = (((1u128 << bits) - count as u128) << 64) / count as u128;
        let stretched = total.add(&total.scaled(&U64::scalar(self.device(), excess as u64)));
        let shift = self.fractions_per_row("resample", log_weights, 1);
        let fractions = U64 {
            high: self.device().iota(count) << (32 - bits) | &shift.high >> bits,
            low: shift.high << (32 - bits) | shift.low >> bits,
        };
        let chosen = sums.count_at_most(&stretched.scaled(&fractions));
        weights.unless_dead(&chosen, "resample: every weight of a row is zero or NaN")
    }

    /// `count` uniform fractions of 2⁶⁴ for each row of `logits`.
    #[track_caller]
    fn fractions_per_row(&self, operation: &str, logits: &Array, count: usize) -> U64 {
        let Some((_, rows)) = self.own_axes(operation, logits).split_last() else {
            panic!("{operation}: {logits:?} has no row for each key")
        };
        self.wide_bits(&[rows, &[count]].concat())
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
