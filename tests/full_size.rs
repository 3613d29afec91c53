//! A model that is timed, against the portable kernels.
#![cfg(feature = "lm")]

mod common;

use common::*;
use lazuli::lm::{LoadOptions, Model};
use lazuli::{DType, Device, Restriction};

/// The logits after each of some pieces, which take the kernels for many tokens, for a few and for one.
fn logits(device: &Device, path: &str, dtype: Option<DType>) -> Vec<Vec<f64>> {
    let model = Model::load(device, path, &LoadOptions { dtype, ..LoadOptions::default() }).unwrap();
    let (mut session, mut rng) = (model.session(), Rng(1));
    let mut after = |len| {
        let tokens = Vec::from_iter((0..len).map(|_| rng.below(model.vocabulary_size()) as u32));
        values(&session.prefill(&tokens).unwrap())
    };
    [300, 40, 16, 4, 1, 1].map(&mut after).into()
}

fn relative_error(got: &[f64], want: &[f64]) -> f64 {
    let distance: f64 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
    (distance / want.iter().map(|want| want * want).sum::<f64>()).sqrt()
}

/// A deep network magnifies the rounding of its activations, by a factor that depends on its weights. So the tuned
/// kernels may be twice as far from f32 as the portable ones are in the same half type.
#[test]
#[ignore = "it needs a GPU, and a model in LAZULI_TEST_MODEL"]
fn tuned_logits_are_as_near_to_f32_as_those_of_the_portable_kernels() {
    let path = std::env::var("LAZULI_TEST_MODEL").expect("LAZULI_TEST_MODEL names a model");
    let (portable, tuned) = (like(Restriction::WebGpu), fresh());
    let [want, portable, tuned] = [(&portable, Some(DType::F32)), (&portable, None), (&tuned, None)]
        .map(|(device, dtype)| logits(device, &path, dtype));
    let errors =
        |all: Vec<Vec<f64>>| Vec::from_iter(all.iter().zip(&want).map(|(got, want)| relative_error(got, want)));
    let (portable, tuned) = (errors(portable), errors(tuned));
    println!("relative errors: portable {portable:.4?}, tuned {tuned:.4?}");
    assert!(tuned.iter().zip(&portable).all(|(tuned, portable)| *tuned <= 2.0 * portable + 1e-4));
}
