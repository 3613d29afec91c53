//! Poisson and binomial draws.
//!
//! Small means count arrivals, whose waiting times are exponential. Large ones use Hörmann's transformed rejection:
//! "The transformed rejection method for generating Poisson random variables" and "The generation of binomial random
//! variates" (both 1993). Counts reach 2³¹, where f32 has steps of 128, so floats hold only distances from the mean.

use super::Key;
use super::fixed_point::{U64, WORD};
use super::one_node::in_one_node;
use super::repeat::repeat_while;
use super::series::log1p_remainder;
use super::streams::Streams;
use crate::ops::operand::{Kind, fixed};
use crate::{Array, DType, Operand};
use std::f64::consts::TAU;

/// The least mean for which transformed rejection is valid.
const LARGE_MEAN: f64 = 10.0;
/// Below that mean, the chance of more arrivals is less than 10⁻¹⁹.
const MOST_ARRIVALS: usize = 50;
/// A try fails less than 30% of the time.
const MOST_TRIES: usize = 36;
/// The largest rate whose draws are sure to fit in i32.
const MAX_RATE: f64 = 2e9;

/// A mean, as a whole i32 and an f32 rest that is at most 1 in size.
struct Mean {
    whole: Array,
    rest: Array,
}

impl Mean {
    fn value(&self) -> Array {
        self.whole.astype(DType::F32) + &self.rest
    }

    /// The logarithm of the Poisson probability of the i32 `count`.
    ///
    /// It is Stirling's formula in Loader's form, in which no large terms cancel. That is taken at `count + 1`, where
    /// it is accurate from a count of 1 on, and the recurrence leads back.
    fn log_poisson(&self, count: &Array) -> Array {
        let (mean, next) = (self.value(), count.astype(DType::F32) + fixed(1));
        let shortfall = (&self.whole - count).astype(DType::F32) + (&self.rest - fixed(1));
        let r = fixed(1) / &next;
        let correction = r.square().polynomial(&[1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0]) * &r;
        let height = ((&next * fixed(1.0 / TAU)).sqrt() / &mean).log();
        count.equal(fixed(0)).select(-mean, log1p_remainder(&(shortfall * r)) * next + height - correction)
    }
}

/// The function that bounds a distribution from above. With `u` uniform in -0.5..0.5, a candidate is
/// `mean + shift + (2 * tail / (0.5 - |u|) + width) * u`, rounded down.
struct Hat {
    tail: Array,
    width: Array,
    shift: f64,
    /// By how much the hat exceeds the distribution.
    area: Array,
}

impl Hat {
    /// Draws i32 counts wherever one `is_wanted`. `log_probability` must be -∞ for a count that is too large.
    fn sample(
        &self,
        key: &Key,
        shape: &[usize],
        is_wanted: &Array,
        mean: &Mean,
        log_probability: impl FnOnce(&Array) -> Array,
    ) -> Array {
        let streams = Streams::new(key, shape);
        streams.first_accepted(MOST_TRIES, is_wanted, DType::I32, |[first, second]| {
            let (offset, slope) = self.invert(&streams.fraction(&first), &mean.rest);
            // A sum that wraps is negative, and is rejected with the counts that really are.
            let count = &mean.whole + offset;
            let log_hat = (&self.area / slope).log();
            let is_under = (log_hat - streams.exponential(&second)).less_equal(log_probability(&count));
            (count.clone(), is_under & count.greater_equal(fixed(0)))
        })
    }

    /// For uniform `bits`, each candidate's i32 distance from the mean's whole part, and the transform's slope.
    fn invert(&self, bits: &U64, rest: &Array) -> (Array, Array) {
        let is_upper = bits.high.greater_equal(fixed(1u32 << 31));
        let margin = bits.map(|word| is_upper.select(!word, word)).to_positive_fraction();
        let u = is_upper.select(fixed(0.5) - &margin, &margin - fixed(0.5));
        let offset = ((&self.tail * fixed(2) / &margin + &self.width) * u + (rest + fixed(self.shift))).floor();
        (offset.astype(DType::I32), &self.tail / margin.square() + &self.width)
    }
}

/// How many arrivals come before the time `limit`. After `count` of them, the next comes at the rate `rate(count)`.
fn count_arrivals(key: &Key, shape: &[usize], limit: &Array, rate: impl FnOnce(&Array) -> Array) -> Array {
    let streams = Streams::new(key, shape);
    let init = (streams.full(0, DType::I32), limit.broadcast_to(streams.shape()));
    let wait = |step: Array, (count, time_left): (Array, Array)| {
        let time_left = time_left - streams.exponential(&step) / rate(&count);
        (count + time_left.greater(fixed(0)), time_left)
    };
    repeat_while(MOST_ARRIVALS, init, |(_, time_left)| time_left.greater(fixed(0)), wait).0
}

/// [`Key::poisson`], with a key for small rates and one for large ones.
fn count_events([for_small, for_large]: [Key; 2], shape: &[usize], rate: &Array) -> Array {
    let is_valid = rate.greater_equal(fixed(0)) & rate.less_equal(fixed(MAX_RATE));
    let is_small = rate.less(fixed(LARGE_MEAN));
    let limit = is_small.select(rate, fixed(0));
    let small = count_arrivals(&for_small, shape, &limit, |_| rate.device().full([], fixed(1), DType::F32));

    let mean = Mean { whole: rate.astype(DType::I32), rest: rate - rate.floor() };
    let width = rate.sqrt() * fixed(2.53) + fixed(0.931);
    let hat = Hat {
        tail: &width * fixed(0.02483) - fixed(0.059),
        // The paper's hat is up to 0.6% too low at some counts.
        area: (fixed(1.1328) / (&width - fixed(3.4)) + fixed(1.1239)) * fixed(1.01),
        shift: 0.43,
        width,
    };
    let large = hat.sample(&for_large, shape, &(&is_valid & !&is_small), &mean, |count| mean.log_poisson(count));
    is_valid.select(is_small.select(small, large), fixed(-1))
}

/// [`Key::binomial`] for a `p` of at most 1/2.
fn count_successes([for_small, for_large]: [Key; 2], shape: &[usize], n: &Array, p: &Array) -> Array {
    let (trials, share) = (n.astype(DType::U32), U64::from_fraction(p));
    let product = U64::product(&share.high, &trials).add(&U64::from_low(U64::product(&share.low, &trials).high));
    let successes = Mean { whole: product.high.astype(DType::I32), rest: product.low * fixed(1.0 / WORD) };
    let is_small = successes.whole.less(fixed(LARGE_MEAN));

    // A trial succeeds if an exponential clock of its own rings before this time.
    let limit = is_small.select(-(-p).log1p(), fixed(0));
    let small = count_arrivals(&for_small, shape, &limit, |count| (n - count).astype(DType::F32));

    // A binomial count is a Poisson count, given that it and another add up to `n`.
    let failures = Mean { whole: n - &successes.whole, rest: -&successes.rest };
    let log_total = Mean { whole: n.clone(), rest: p.zeros_like() }.log_poisson(n);
    let log_probability = |count: &Array| {
        let both = successes.log_poisson(count) + failures.log_poisson(&(n - count));
        count.less_equal(n).select(both - &log_total, fixed(f32::NEG_INFINITY))
    };
    let deviation = (successes.value() * (fixed(1) - p)).sqrt();
    let width = &deviation * fixed(2.53) + fixed(1.15);
    let mode = &successes.whole + (&successes.rest + p).astype(DType::I32);
    let hat = Hat {
        tail: &width * fixed(0.0248) + p * fixed(0.01) - fixed(0.0873),
        area: (fixed(5.1) / &width + fixed(2.83)) * deviation * log_probability(&mode).exp(),
        shift: 0.5,
        width,
    };
    let large = hat.sample(&for_large, shape, &!&is_small, &successes, log_probability);
    is_small.select(small, large)
}

impl Key {
    /// Poisson i32 counts with the mean `rate`.
    ///
    /// The rate broadcasts to `shape`, and is rounded to f32. One that is negative, NaN or above 2 × 10⁹ gives -1.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let counts = lazuli::random::Key::new(&gpu, 0).poisson([10_000], 3.0);
    /// assert!((counts.mean(..).item::<f32>()? - 3.0).abs() < 0.1);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn poisson(&self, shape: impl AsRef<[usize]>, rate: impl Into<Operand>) -> Array {
        let shape = shape.as_ref();
        let rate = self.parameter("poisson", shape, rate).stop_gradient();
        let [counts] =
            in_one_node("poisson", shape, (self.split(), rate), |(keys, rate)| [count_events(keys, shape, &rate)]);
        counts
    }

    /// Binomial i32 counts: the successes in `n` trials that each succeed with probability `p`.
    ///
    /// Both broadcast to `shape`. The smaller of `p` and `1 - p` is rounded to f32. The count is -1 unless `n` is a
    /// whole number from 0 to `i32::MAX` and `p` is from 0 to 1.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let heads = lazuli::random::Key::new(&gpu, 0).binomial([10_000], 100, 0.5);
    /// assert!((heads.mean(..).item::<f32>()? - 50.0).abs() < 0.25);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn binomial(&self, shape: impl AsRef<[usize]>, n: impl Into<Operand>, p: impl Into<Operand>) -> Array {
        let (shape, p) = (shape.as_ref(), p.into());
        let n = self.trials(shape, &n.into());
        let q = match p.0 {
            // A number keeps the bits that f32 would lose, which matter near 1.
            Kind::Number(p) => self.parameter("binomial", shape, 1.0 - p.to_f64()),
            _ => fixed(1) - self.parameter("binomial", shape, p.clone()),
        };
        let p = self.parameter("binomial", shape, p);
        let is_valid = n.greater_equal(fixed(0)) & p.minimum(&q).greater_equal(fixed(0));
        let inputs = (self.split(), n.clone(), is_valid.select(p.minimum(&q), fixed(0)).stop_gradient());
        let [rarer] = in_one_node("binomial", shape, inputs, |(keys, n, p)| [count_successes(keys, shape, &n, &p)]);
        is_valid.select(p.less_equal(q).select(&rarer, n - &rarer), fixed(-1))
    }

    /// The numbers of trials `n` as i32. Invalid ones are negative.
    #[track_caller]
    fn trials(&self, shape: &[usize], n: &Operand) -> Array {
        let rounded = self.parameter("binomial", shape, n.clone());
        match &n.0 {
            Kind::Array(n) if !n.dtype().is_float() => n.astype(DType::I32),
            Kind::Array(_) => {
                let is_whole = rounded.equal(rounded.floor()) & rounded.less(fixed(WORD / 2.0));
                is_whole.select(rounded.astype(DType::I32), fixed(-1))
            }
            Kind::Number(n) | Kind::Fixed(n) => {
                let whole = n.to_f64() as i32;
                self.device().scalar(if f64::from(whole) == n.to_f64() { whole } else { -1 })
            }
        }
    }
}
