//! Random weights in every format, and checking their products against f64.

use crate::common::host::{magnitudes, product, unpack};
use crate::common::{Rng, *};
use lazuli::quant::Format;
use lazuli::{Array, DType, Device, Quantized, Weight};
use proptest::prelude::*;
use proptest::sample::select;

/// The formats that floats can be quantized to.
pub fn makeable() -> Vec<Format> {
    let affine = [2, 3, 4, 5, 6, 8]
        .into_iter()
        .flat_map(|bits| [32, 64, 128].map(|group_size| Format::Affine { bits, group_size }));
    affine.chain([Format::Mxfp4, Format::Q4_0, Format::Q8_0]).collect()
}

/// Each way of storing weights, with one group size for each affine width. `None` is dense.
pub fn formats() -> Vec<Option<Format>> {
    let affine = [(2, 64), (3, 32), (4, 64), (5, 128), (6, 64), (8, 32)]
        .map(|(bits, group_size)| Format::Affine { bits, group_size });
    let others = Format::GGML.iter().copied().chain([Format::Fp8 { group_size: 128 }]);
    affine.into_iter().chain(others).map(Some).chain([None]).collect()
}

/// `width`, rounded up to what `format` can hold.
pub fn fitted(format: Option<Format>, width: usize) -> usize {
    (width..).find(|&width| format.is_none_or(|format| format.check(width).is_ok())).unwrap()
}

/// Random weights: floats of `dtype` that are quantized if that is possible, and otherwise random blocks.
pub fn random_weight(rng: &mut Rng, device: &Device, format: Option<Format>, dtype: DType, shape: &[usize]) -> Weight {
    // The bytes and values of a block, and where its f16 numbers are.
    let (bytes, block, halves): (usize, usize, &[usize]) = match format {
        Some(Format::Q4_1) => (20, 32, &[0, 2]),
        Some(Format::Q5_0) => (22, 32, &[0]),
        Some(Format::Q5_1) => (24, 32, &[0, 2]),
        Some(Format::Q4_K) => (144, 256, &[0, 2]),
        Some(Format::Q5_K) => (176, 256, &[0, 2]),
        Some(Format::Q6_K) => (210, 256, &[208]),
        Some(Format::Q2_K) => (84, 256, &[80, 82]),
        Some(Format::Q3_K) => (110, 256, &[108]),
        Some(Format::IQ4_NL) => (18, 32, &[0]),
        Some(Format::IQ4_XS) => (136, 256, &[0]),
        Some(format @ Format::Fp8 { group_size }) => {
            let (&width, rows) = shape.split_last().unwrap();
            let words = Vec::from_iter((0..shape.iter().product::<usize>() / 4).map(|_| rng.bits() as u32));
            let scales = (rng.array(device, &[rows, &[width / group_size]].concat()) / 256).astype(dtype);
            let codes = device.from_vec(words, [rows, &[width / 4]].concat());
            return Quantized::from_arrays(format, vec![codes, scales]).unwrap().into();
        }
        Some(format) => return rng.array(device, shape).astype(dtype).quantize(format).unwrap().into(),
        None => return rng.array(device, shape).astype(dtype).into(),
    };
    let mut blocks: Vec<u8> = (0..shape.iter().product::<usize>() / block * bytes).map(|_| rng.bits() as u8).collect();
    for (block, &at) in (0..blocks.len()).step_by(bytes).flat_map(|block| halves.iter().map(move |at| (block, at))) {
        blocks[block + at..][..2].copy_from_slice(&lazuli::f16::from_f32(rng.floats(1)[0] * 1e-3).to_le_bytes());
    }
    Quantized::from_ggml(device, format.unwrap(), blocks, shape).unwrap().into()
}

/// The values of `weight`, and the size of the terms of each.
fn reference(weight: &Weight) -> (Vec<f64>, Vec<f64>) {
    match weight {
        Weight::Dense(array) => (values(array), magnitudes(&values(array))),
        Weight::Quantized(packed) => unpack(packed),
    }
}

/// The error of a product for each unit of its terms. Matrix units take quantized weights rounded to f16.
pub fn tolerance(got: &Array, weight: &Weight) -> f64 {
    let on_matrix_units = got.device().plan([got]).unwrap().shaders().any(|shader| shader.contains("coopMultiplyAdd"));
    3e-6 + if on_matrix_units && weight.format().is_some() { 0.5f64.powi(11) } else { 0.0 }
}

/// Checks `got` against `define(x, weights)`, where rounding error grows with the terms of each sum.
#[track_caller]
pub fn assert_defined(got: &Array, x: &Array, weight: &Weight, define: impl Fn(&[f64], &[f64]) -> Vec<f64>) {
    assert_defined_within(tolerance(got, weight), got, x, weight, define);
}

#[track_caller]
pub fn assert_defined_within(
    tolerance: f64,
    got: &Array,
    x: &Array,
    weight: &Weight,
    define: impl Fn(&[f64], &[f64]) -> Vec<f64>,
) {
    let (x, (w, terms)) = (values(x), reference(weight));
    let (want, sizes) = (define(&x, &w), define(&magnitudes(&x), &terms));
    assert_within(&format!("{got:?} by {weight:?}"), &values(got), &want, |i| {
        tolerance * sizes[i] + last_place(want[i], got.dtype())
    });
}

/// Checks `x @ weight.t()`.
#[track_caller]
pub fn assert_product(x: &Array, weight: &Weight) {
    assert_defined(&x.matmul(weight.t()), x, weight, |values, w| product(values, w, x.dim(-1)));
}

pub fn transposed(w: &[f64], width: usize) -> Vec<f64> {
    let rows = w.len() / width;
    (0..w.len()).map(|i| w[i % rows * width + i / rows]).collect()
}

pub fn devices() -> impl Strategy<Value = &'static Device> {
    select(vec![gpu(), gpu(), gpu(), portable()])
}

pub fn dtypes() -> impl Strategy<Value = [DType; 2]> {
    prop::array::uniform2(select(&FLOATS[..]))
}
