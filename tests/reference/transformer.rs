//! Norms, rotary embeddings and attention.

use crate::Reference;
use crate::common::*;
use lazuli::{Attention, Rope};

#[test]
fn rms_norm() {
    let file = Reference::open("norms");
    file.relative(
        "rms_norm",
        &file.get("x").rms_norm(Some(&file.get("weight")), file.params["eps"].as_f64().unwrap() as f32),
        1e-5,
    );
}

#[test]
fn layer_norm() {
    let file = Reference::open("norms");
    let ([x, weight, bias], eps) =
        (["x", "weight", "bias"].map(|name| file.get(name)), file.params["eps"].as_f64().unwrap() as f32);
    for (name, got) in [
        ("layer_norm", x.layer_norm(Some(&weight), Some(&bias), eps)),
        ("layer_norm_plain", x.layer_norm(None, None, eps)),
    ] {
        let (got, want) = file.pair(name, &got);
        let largest = want.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
        assert_within(name, &got, &want, |i| largest * if i / x.dim(1) == 3 { 1e-4 } else { 1e-5 });
    }
}

#[test]
fn rope() {
    let file = Reference::open("rope");
    for (name, case) in file.params.as_object().unwrap() {
        let number = |key: &str| case[key].as_f64().unwrap();
        let rope = Rope::new(gpu(), number("dims") as usize, number("base"), number("scale"));
        let rope = if case["traditional"] == true { rope.pairs() } else { rope };
        file.relative(
            name,
            &file.get("x").rope(&rope, number("offset") as usize),
            if name.ends_with("far") { 1e-3 } else { 5e-5 },
        );
    }
}

#[test]
fn attention() {
    let file = Reference::open("attention");
    let settings = Attention::new().scale(file.params["scale"].as_f64().unwrap() as f32);
    for case in ["prefill", "decode", "chunk", "mha", "sharp"] {
        let [q, k, v] = ["q", "k", "v"].map(|part| file.get(&format!("{case}.{part}")));
        for (mask, settings) in [("full", settings.clone()), ("causal", settings.clone().causal())] {
            file.relative(
                &format!("{case}.{mask}"),
                &q.attention(&k, &v, &settings),
                if case == "sharp" { 1e-4 } else { 1e-5 },
            );
        }
    }
}
