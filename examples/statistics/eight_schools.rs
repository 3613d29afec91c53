//! Rubin's eight schools: the effects of coaching on test scores, each measured with a known standard error.
//!
//! ```text
//! mu ~ Normal(0, 5)
//! tau ~ HalfCauchy(5)
//! z[j] ~ Normal(0, 1)
//! effect[j] ~ Normal(mu + tau * z[j], error[j])
//! ```
//!
//! This is the non-centred form, which spares a sampler the funnel between `tau` and the schools' true effects.

use lazuli::{Array, Device};

/// A position holds `mu`, the logarithm of `tau`, and each `z`.
pub const DIMENSIONS: usize = 10;

/// The logarithm of the posterior density at one position, up to a constant.
pub fn log_density(gpu: &Device) -> impl Fn(Array) -> Array + use<> {
    let effects = gpu.array(&[28f32, 8., -3., 7., -1., 1., 18., 12.], [8]);
    let errors = gpu.array(&[15f32, 10., 16., 11., 9., 11., 10., 18.], [8]);
    move |position| {
        let (mu, log_tau, z) = (position.at(0, 0), position.at(0, 1), position.slice(0, 2..));
        let tau = log_tau.exp();
        // Adding `log_tau` accounts for the change of variable from `tau`.
        let prior = -0.5 * (&mu / 5).square() - (&tau / 5).square().log1p() + log_tau - 0.5 * z.square().sum(0);
        prior - 0.5 * ((&effects - mu - tau * z) / &errors).square().sum(0)
    }
}
