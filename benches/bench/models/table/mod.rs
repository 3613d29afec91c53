//! The models. Each has a twin of the same name in `benches/peers/models_table.py`, which splits its keys alike.

#[path = "../../../../examples/statistics/eight_schools.rs"]
mod eight_schools;
mod elliptical_slice;
mod filters;
mod greeks;
mod gru;
mod hidden_markov;
mod hmc;
mod kalman;
mod lorenz;
pub mod model;
mod n_body;
#[path = "../../../../examples/statistics/nuts.rs"]
mod nuts;
mod radon;
mod schools;
#[path = "../../../../examples/statistics/volatility.rs"]
mod volatility;

pub const MODELS: &[model::Model] = &[
    hmc::LOGISTIC,
    schools::NUTS,
    lorenz::RUNGE_KUTTA,
    kalman::KALMAN,
    filters::ONE_LARGE,
    gru::FORWARD,
    gru::GRADIENT,
    radon::RADON,
    hidden_markov::FORWARD,
    n_body::GRAVITY,
    greeks::GREEKS,
    elliptical_slice::CLASSIFICATION,
    filters::MANY_SMALL,
];
