//! Values and derivatives against the cases that `torch_tables.py` writes.

mod convolutions;
mod functions;

use crate::common::*;
use lazuli::{Array, jvp, stack, vjp, vmap};
use serde_json::Value;
use std::sync::LazyLock;

static TABLES: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(&std::fs::read_to_string(crate::folder().join("torch.json")).unwrap()).unwrap()
});

/// The name of a case, and its function of the case's inputs.
type Case = (&'static str, fn(&[Array]) -> Array);

fn arrays(list: &Value) -> Vec<Array> {
    let array = |text: &Value| {
        let (shape, numbers) = text.as_str().unwrap().split_once(':').unwrap();
        let shape = Vec::from_iter(shape.split_whitespace().map(|size| size.parse().unwrap()));
        gpu().from_vec(numbers.split_whitespace().map(|number| number.parse::<f32>().unwrap()).collect(), shape)
    };
    list.as_array().unwrap().iter().map(array).collect()
}

/// Each element is within `2e-6` of the expected one, relatively, or absolutely if that is below `floor`.
#[track_caller]
fn compare(what: &str, got: &Array, want: &Array, floor: f64) {
    assert_eq!(got.shape(), want.shape(), "{what}");
    let want = values(want);
    assert_within(what, &values(got), &want, |at| 2e-6 * want[at].abs().max(floor));
}

/// Checks every case of a `part` of the file: its result, also under `vmap`, and both kinds of derivative.
fn check(part: &str, floor: f64, cases: &[Case]) {
    assert_eq!(TABLES[part].as_object().unwrap().len(), cases.len(), "each case of the file is checked");
    for &(name, function) in cases {
        let table = &TABLES[part][name];
        let (inputs, result) = (arrays(&table["inputs"]), arrays(&table["result"]).remove(0));
        compare(name, &function(&inputs), &result, floor);

        let lanes = Vec::from_iter(inputs.iter().map(|x| stack(&[&x.zeros_like(), x], 0)));
        compare(&format!("vmap of {name}"), &vmap(lanes, |lane| function(&lane)).at(0, 1), &result, floor);

        if table.get("gradients").is_none() {
            continue;
        }
        let (cotangent, gradients) = (arrays(&table["cotangent"]).remove(0), arrays(&table["gradients"]));
        let got = vjp(inputs.clone(), |inputs| function(&inputs)).1.call(cotangent.clone());
        for (got, want) in got.iter().zip(&gradients) {
            compare(&format!("a gradient of {name}"), got, want, floor.max(1.0));
        }

        // The cotangent times the result's tangent is the gradients times the inputs' tangents.
        if inputs.iter().chain(&gradients).flat_map(values).all(f64::is_finite) {
            let dot = |a: &Array, b: &Array| values(a).iter().zip(values(b)).map(|(a, b)| a * b).sum::<f64>();
            let tangents = Vec::from_iter(inputs.iter().map(|x| Rng(3).array(gpu(), x.shape())));
            let want: f64 = gradients.iter().zip(&tangents).map(|(gradient, tangent)| dot(gradient, tangent)).sum();
            let got = dot(&jvp(inputs, tangents, |inputs| function(&inputs)).1, &cotangent);
            assert_within(&format!("jvp of {name}"), &[got], &[want], |_| 2e-5 * want.abs().max(1.0));
        }
    }
}
