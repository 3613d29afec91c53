//! Stochastic volatility, and a bootstrap particle filter for it.
//!
//! ```text
//! x[t] ~ Normal(mean + persistence * (x[t - 1] - mean), noise)
//! returns[t] ~ Normal(0, exp(x[t] / 2))
//! ```
//!
//! The log-variance `x` is hidden, and starts in its stationary distribution.

use lazuli::random::Key;
use lazuli::{Array, cond, scan};
use std::f32::consts::TAU;

/// The parameters of the model, each one number.
pub struct Volatility {
    pub mean: Array,
    pub persistence: Array,
    pub noise: Array,
}

impl Volatility {
    fn stationary(&self, key: &Key, shape: &[usize]) -> Array {
        &self.mean + &self.noise * (1 - self.persistence.square()).rsqrt() * key.normal(shape)
    }

    fn advance(&self, x: Array, key: &Key) -> Array {
        &self.mean + &self.persistence * (&x - &self.mean) + &self.noise * key.normal(x.shape())
    }

    /// A series of returns.
    pub fn simulate(&self, key: &Key, steps: usize) -> Array {
        let [for_start, for_steps, for_returns] = key.split();
        let (_, path) = scan(self.stationary(&for_start, &[]), for_steps.split_n(steps), |x, key| {
            let x = self.advance(x, &key);
            (x.clone(), x)
        });
        (path / 2).exp() * for_returns.normal([steps])
    }

    /// The logarithm of an unbiased estimate of the likelihood of `returns`, and the filtered mean of each `x[t]`.
    ///
    /// It resamples whenever the effective number of particles has fallen below half.
    pub fn filter(&self, returns: &Array, particles: usize, key: &Key) -> (Array, Array) {
        let [for_start, for_steps] = key.split();
        let x = self.stationary(&for_start, &[particles]);
        let even = x.zeros_like() - (particles as f32).ln();
        let inputs = (returns.clone(), for_steps.split_n(returns.size()));
        let (_, (increments, means)) = scan((x, even.clone()), inputs, |(x, log_weights), (observed, key)| {
            let [for_parents, for_motion] = key.split();
            let effective_size = 1 / (2 * &log_weights).exp().sum(0);
            let (x, log_weights) = cond(
                &effective_size.less(particles as f32 / 2.0),
                || (x.take(&for_parents.resample(&log_weights), 0), even),
                || (x.clone(), log_weights.clone()),
            );
            let x = self.advance(x, &for_motion);
            let log_weights = log_weights - 0.5 * (TAU.ln() + &x + observed.square() * (-&x).exp());
            let increment = log_weights.logsumexp(0);
            let log_weights = log_weights - &increment;
            let mean = (log_weights.exp() * &x).sum(0);
            ((x, log_weights), (increment, mean))
        });
        (increments.sum(0), means)
    }
}
