//! Formats and their products.

use crate::Reference;
use crate::common::host::{magnitudes, product, rounded, unpack};
use crate::common::*;
use lazuli::quant::{Format, decode, encode};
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
        for (bits, group_size) in file
            .sizes("bits")
            .into_iter()
            .flat_map(|bits| file.sizes("groups").into_iter().map(move |group| (bits, group)))
        {
            let name = |part: &str| format!("b{bits}_g{group_size}.{part}");
            let packed = w.quantize(Format::Affine { bits, group_size }).unwrap();
            for (part, got) in ["wq", "scales", "biases"].into_iter().zip(packed.arrays()) {
                file.exact(&name(part), got);
            }

            assert_encoded(&w, &packed);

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

/// Checks that the CPU quantizes `w` to `packed` too, and reads that back as the GPU does.
fn assert_encoded(w: &Array, packed: &Quantized) {
    let (format, stored) = (packed.format(), packed.scales().dtype());
    let mut encoded = encode(format, &w.astype(DType::F32).to_vec().unwrap()).unwrap();
    encoded.scales.iter_mut().chain(&mut encoded.biases).for_each(|x| *x = rounded((*x).into(), stored) as f32);
    let wide = |numbers: &[f32]| Vec::from_iter(numbers.iter().map(|&x| f64::from(x)));
    assert_eq!(encoded.codes, packed.codes().to_vec::<u32>().unwrap(), "{format}");
    assert_eq!(
        (wide(&encoded.scales), wide(&encoded.biases)),
        (values(packed.scales()), packed.biases().map(values).unwrap_or_default())
    );
    let (exact, terms) = unpack(packed);
    assert_within("decoded", &wide(&decode(format, &encoded).unwrap()), &exact, |i| 5e-7 * terms[i]);
}

#[test]
fn mxfp4() {
    let file = Reference::open("mxfp4");
    let tiny = file.params["edge_rows"].as_array().unwrap().iter().position(|name| name == "tiny").unwrap();
    for label in ["f32", "f16", "bf16"] {
        let [w, x, codes, scales] = ["w", "x", "wq", "scales"].map(|part| file.get(&format!("{label}.{part}")));
        let theirs = Quantized::from_arrays(Format::Mxfp4, vec![codes, scales]).unwrap();
        file.exact(&format!("{label}.dequant"), &theirs.dequantize());
        check_product(&file, &format!("{label}.y"), &x, &theirs.t(), &unpack(&theirs).1);

        // The README says why MLX's f16 row of subnormals follows no rule.
        let rows = Vec::from_iter((0..w.dim(0) as u32).filter(|&row| label != "f16" || row as usize != tiny));
        let ruly = |array: &Array| array.take(&gpu().array(&rows, [rows.len()]), 0);
        let ours = ruly(&w).quantize(Format::Mxfp4).unwrap();
        ours.arrays()
            .into_iter()
            .zip(theirs.arrays())
            .for_each(|(ours, theirs)| assert_exact(label, &values(ours), &values(&ruly(theirs))));
        assert_encoded(&ruly(&w), &ours);
    }
}

#[test]
fn ggml() {
    use Format::*;
    let file = Reference::open("ggml");
    let w = file.get("w");
    for format in [Q4_0, Q8_0, Q5_0, Q4_1, Q5_1, Q4_K, Q5_K, Q6_K] {
        let bytes = file.get(&format!("{format}.bytes")).to_vec::<u8>().unwrap();
        let theirs = Quantized::from_ggml(gpu(), format, bytes, w.shape()).unwrap();
        let (got, want) = file.pair(&format!("{format}.dequant"), &theirs.dequantize());
        for (got, want) in got.chunks(w.dim(1)).zip(want.chunks(w.dim(1))) {
            assert_relative(
                &format.to_string(),
                got,
                want,
                if matches!(format, Q4_0 | Q8_0 | Q5_0) { 0.0 } else { 1e-6 },
            );
        }
        if matches!(format, Q4_0 | Q8_0) {
            let ours = w.quantize(format).unwrap();
            let bits = |packed: &Quantized| {
                Vec::from_iter(packed.scales().to_vec::<lazuli::f16>().unwrap().iter().map(|scale| scale.to_bits()))
            };
            assert_eq!((values(ours.codes()), bits(&ours)), (values(theirs.codes()), bits(&theirs)));
            assert_encoded(&w, &ours);
        }
    }
}
