//! What the draws of several chains say of one quantity, and how far to trust it.
//!
//! Each chain counts as two halves, so that one which is still drifting disagrees with itself.

use lazuli::{Array, Result};

#[derive(Debug)]
pub struct Estimate {
    pub mean: f64,
    pub deviation: f64,
    /// Gelman and Rubin's ratio of the spread of all the draws to that within a half. It is near 1 if they have mixed.
    pub r_hat: f64,
    /// How many independent draws would give the mean as precisely.
    pub effective_size: f64,
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn autocovariance(values: &[f64], lag: usize) -> f64 {
    let centre = mean(values);
    values.iter().zip(&values[lag..]).map(|(a, b)| (a - centre) * (b - centre)).sum::<f64>() / values.len() as f64
}

impl Estimate {
    /// From `[chains, draws]`, with at least four draws. Of an odd number, the first is left out.
    pub fn new(draws: &Array) -> Result<Self> {
        let values = Vec::from_iter(draws.slice(1, draws.dim(1) % 2..).to_vec::<f32>()?.into_iter().map(f64::from));
        let len = draws.dim(1) / 2;
        let of_halves = |statistic: &dyn Fn(&[f64]) -> f64| Vec::from_iter(values.chunks(len).map(statistic));
        let covariance = |lag| mean(&of_halves(&|half| autocovariance(half, lag)));
        let unbiased = |variance: f64, count: usize| variance * count as f64 / (count - 1) as f64;
        let means = of_halves(&mean);
        let within = unbiased(covariance(0), len);
        let total = covariance(0) + unbiased(autocovariance(&means, 0), means.len());

        // Geyer's rule: sums of neighbouring autocorrelations are positive and falling, and the rest is noise.
        let correlation = |lag| if lag == 0 { 1.0 } else { 1.0 - (within - covariance(lag)) / total };
        let pairs = (0..len / 2).map(|pair| correlation(2 * pair) + correlation(2 * pair + 1));
        let (mut correlation_time, mut least) = (-1.0, f64::INFINITY);
        for pair in pairs.take_while(|&pair| pair > 0.0) {
            least = least.min(pair);
            correlation_time += 2.0 * least;
        }
        Ok(Self {
            mean: mean(&values),
            deviation: autocovariance(&values, 0).sqrt(),
            r_hat: (total / within).sqrt(),
            effective_size: values.len() as f64 / correlation_time,
        })
    }

    /// One for each quantity of `[chains, draws, quantities]`.
    pub fn of_each(draws: &Array) -> Result<Vec<Self>> {
        (0..draws.dim(2)).map(|quantity| Self::new(&draws.at(2, quantity as isize))).collect()
    }
}

pub fn print_table(names: &[&str], estimates: &[Estimate]) {
    println!("{:12} {:>8} {:>10} {:>7} {:>15}", "", "mean", "deviation", "R-hat", "effective size");
    for (name, Estimate { mean, deviation, r_hat, effective_size }) in names.iter().zip(estimates) {
        println!("{name:12} {mean:8.3} {deviation:10.3} {r_hat:7.3} {effective_size:15.0}");
    }
}
