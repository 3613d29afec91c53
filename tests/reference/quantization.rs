//! Formats and their products.

use crate::Reference;
use crate::common::host::{magnitudes, product, unpack};
use crate::common::*;
use lazuli::quant::Format;
use lazuli::{Array, DType, Quantized};

/// Checks `x @ weights` within the README's "sum 3e-6", and one unit in the last place for half types.
fn check_product(file: &Reference, name: &str, x: &Array, weights: &Quantized, terms: &[f64]) {
    let (got, want) = file.pair(name, &x.matmul(weights));
    let sizes = product(&magnitudes(&values(x)), terms, x.dim(-1));
    assert_within(name, &got, &want, |i| 3e-6 * sizes[i] + last_place(want[i], x.dtype()));
}

#[test]
fn mlx_affine() {
    for (label, suffix) in [("f32", ""), ("f16", "_f32"), ("bf16", "_f32")] {
        let file = Reference::open(&format!("affine_{label}"));
        let (w, x, xn) = (file.get("w"), file.get("x"), file.get("xn"));
        for (bits, group_size) in
            [4, 8].into_iter().flat_map(|bits| file.sizes("groups").into_iter().map(move |group| (bits, group)))
        {
            let name = |part: &str| format!("b{bits}_g{group_size}.{part}");
            let packed = w.quantize(Format::Affine { bits, group_size }).unwrap();
            for (part, got) in ["wq", "scales", "biases"].into_iter().zip(packed.arrays()) {
                file.exact(&name(part), got);
            }

            let terms = unpack(&packed).1;
            let rows = lazuli::Weight::from(&packed).rows(&gpu().arange(w.dim(0)), DType::F32);
            let (got, want) = file.pair(&name(&format!("dequant{suffix}")), &rows);
            assert_within(&name("dequant"), &got, &want, |i| 5e-7 * terms[i]);
            let columns: Vec<f64> = (0..w.size()).map(|i| terms[i % w.dim(0) * w.dim(1) + i / w.dim(0)]).collect();
            check_product(&file, &name("y"), &x, &packed.t(), &terms);
            check_product(&file, &name("yn"), &xn, &packed, &columns);
            check_product(&file, &name(&format!("y{suffix}")), &x.astype(DType::F32), &packed.t(), &terms);
        }
    }
}

#[test]
fn ggml_q4_0() {
    let file = Reference::open("ggml");
    let w = file.get("w");
    let theirs =
        Quantized::from_ggml(gpu(), Format::Q4_0, &file.get("Q4_0.bytes").to_vec::<u8>().unwrap(), w.shape()).unwrap();
    let ours = w.quantize(Format::Q4_0).unwrap();
    assert_eq!(values(ours.codes()), values(theirs.codes()));
    let bits = |packed: &Quantized| {
        Vec::from_iter(packed.scales().to_vec::<lazuli::f16>().unwrap().iter().map(|scale| scale.to_bits()))
    };
    assert_eq!(bits(&ours), bits(&theirs));
    file.exact("Q4_0.dequant", &theirs.dequantize());
}
