//! Gathered products and mixtures of experts, against MLX.

use crate::Reference;
use lazuli::nn::{SwitchGlu, SwitchLinear};
use lazuli::quant::Format;
use lazuli::{Quantized, Weight};

/// The weight whose tensors start with `prefix`, for a `case` that is `dense` or like `b4_g64`.
fn weight(file: &Reference, case: &str, prefix: &str, codes: &str) -> Weight {
    let part = |part: &str| file.get(&format!("{prefix}.{part}"));
    let Some((bits, group)) = case[1..].split_once("_g") else { return part(codes).into() };
    let format = Format::Affine { bits: bits.parse().unwrap(), group_size: group.parse().unwrap() };
    Quantized::from_arrays(format, [codes, "scales", "biases"].map(part).into()).unwrap().into()
}

#[test]
fn gather() {
    let file = Reference::open("gather");
    let [x, indices, a, lhs, rhs] = ["x", "indices", "a", "lhs", "rhs"].map(|name| file.get(name));
    for case in ["dense", "b3_g32", "b4_g64", "b6_g64", "b8_g32"] {
        let w = if case == "dense" { file.get("w").into() } else { weight(&file, case, case, "wq") };
        file.relative(&format!("{case}.y"), &x.gather_matmul(w.t(), None, Some(&indices)), 1e-5);
        file.relative(&format!("{case}.y_pairs"), &a.gather_matmul(w.t(), Some(&lhs), Some(&rhs)), 1e-5);
    }
}

#[test]
fn switch_glu() {
    let file = Reference::open("switch_glu");
    for case in ["dense", "b4_g64", "b8_g32"] {
        let [gate_proj, up_proj, down_proj] = ["gate", "up", "down"]
            .map(|name| SwitchLinear { weight: weight(&file, case, &format!("{case}.{name}_proj"), "weight") });
        let layer = SwitchGlu { gate_proj, up_proj, down_proj };
        for tokens in ["one", "few", "many"] {
            let y = layer.forward(&file.get(&format!("{tokens}.x")), &file.get(&format!("{tokens}.indices")));
            file.relative(&format!("{tokens}.y_{case}"), &y, 1e-5);
        }
    }
}
