//! Products with weights in GGML's smaller formats and in FP8, each of which is decoded in its own way.

use super::*;
use lazuli::quant::Format;
use lazuli::{Array, Quantized, f16};
use std::ops::Range;

const FP8: Format = Format::Fp8 { group_size: 128 };
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Some `vectors`, and the arrays of weights in `format`.
fn inputs(draw: &mut Draw, format: Format, vectors: Range<usize>) -> Vec<Input> {
    let m = draw.size(vectors.start.min(20)..vectors.end.min(60), vectors);
    let (n, k) = (draw.size(32..200, 2000..8000), 256 * draw.size(1..4, 4..32));
    let bytes = |limit| of([n, k / format.group_size()], Values::Bytes(limit));
    let halves = |values: usize, size: f32| of([n, k / values], Values::Halves(size / 2.0, size));
    let parts = match format {
        Format::Q2_K => vec![bytes(256), of([n, k / 256], Values::Masked(0x23ff_23ff))],
        Format::Q3_K => vec![bytes(64), halves(256, 1.0 / 128.0)],
        Format::IQ4_NL => vec![halves(32, 1.0 / 128.0)],
        Format::IQ4_XS => vec![bytes(64), halves(256, 1.0 / 4096.0)],
        _ => vec![between([n, k / format.group_size()], 1.0 / 512.0, 1.0 / 256.0)],
    };
    [vec![signed([m, k]), of([n, k * format.bits() / 32], Values::Bits)], parts].concat()
}

fn product(x: &[Array], format: Format) -> Array {
    x[0].matmul(Quantized::from_arrays(format, x[1..].to_vec()).unwrap().t())
}

fn weight(x: &[Host], format: Format, row: usize, k: usize) -> f64 {
    let bit = |at: usize| (x[1].at(&[row, at / 32]) as usize >> (at % 32)) & 1;
    let code: usize = (0..format.bits()).map(|i| bit(k * format.bits() + i) << i).sum();
    let (scale, unit) = (x[2].at(&[row, k / format.group_size()]), || x[3].at(&[row, k / 256]));
    match format {
        Format::Q2_K => {
            let [of_scales, of_biases] = [0, 16].map(|shift| f16::from_bits((unit() as u32 >> shift) as u16).to_f64());
            of_scales * (scale % 16.0) * code as f64 - of_biases * (scale / 16.0).floor()
        }
        Format::Q3_K => unit() * (scale - 32.0) * (code as f64 - 4.0),
        Format::IQ4_NL => scale * f64::from(LEVELS[code]),
        Format::IQ4_XS => unit() * (scale - 32.0) * f64::from(LEVELS[code]),
        _ => scale * 256.0 * f16::from_bits((code % 128 * 128 + code / 128 * 0x8000) as u16).to_f64(),
    }
}

pub fn formats() -> Vec<Row> {
    macro_rules! by {
        ($name:literal, $format:expr, $vectors:expr) => {{
            let want = |x: &[Host], at: &[usize]| {
                dot(x[0].row(&at[..1]), (0..x[0].dim(1)).map(|k| weight(x, $format, at[1], k)).collect())
            };
            row($name, FLOATS, |d| inputs(d, $format, $vectors), |x| product(x, $format), want).without_gradient()
        }};
    }
    vec![
        by!("Q2_K in 2 bits, one vector", Format::Q2_K, 1..2),
        by!("Q3_K in 3 bits, one vector", Format::Q3_K, 1..2),
        by!("Q3_K in 3 bits, many vectors", Format::Q3_K, 100..2000),
        by!("IQ4_NL in 4 bits, one vector", Format::IQ4_NL, 1..2),
        by!("IQ4_XS in 4 bits, one vector", Format::IQ4_XS, 1..2),
        by!("IQ4_XS in 4 bits, many vectors", Format::IQ4_XS, 100..2000),
        by!("FP8 in 8 bits, one vector", FP8, 1..2),
        by!("FP8 in 8 bits, many vectors", FP8, 100..2000),
    ]
}
