//! A model that is timed, against the portable kernels in f32.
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

#[test]
#[ignore = "it needs a GPU, and a model in LAZULI_TEST_MODEL"]
fn tuned_logits_are_those_of_the_portable_kernels() {
    let path = std::env::var("LAZULI_TEST_MODEL").expect("LAZULI_TEST_MODEL names a model");
    let want = logits(&like(Restriction::WebGpu), &path, Some(DType::F32));
    for (piece, (got, want)) in logits(&fresh(), &path, None).iter().zip(&want).enumerate() {
        let squares = |terms: &mut dyn Iterator<Item = f64>| terms.map(|x| x * x).sum::<f64>();
        let distance = squares(&mut got.iter().zip(want).map(|(got, want)| got - want));
        let error = (distance / squares(&mut want.iter().copied())).sqrt();
        println!("piece {piece}: the relative error is {error:.1e}");
        assert!(error < 0.05, "piece {piece}");
    }
}
