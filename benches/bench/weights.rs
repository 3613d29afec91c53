//! Random operands, and checking their products.

use crate::harness::{Outcome, check, floats};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Quantized, Source, Weight};

pub const FOUR_BITS: Format = Format::Affine { bits: 4, group_size: 64 };

pub fn normal(gpu: &Device, seed: usize, shape: &[usize], dtype: DType) -> Array {
    Key::new(gpu, seed as u64).normal(shape).astype(dtype)
}

/// Random bytes, each small enough to be the top of an f16 below 1.
struct Noise(u64);

impl Source for Noise {
    fn read(&self, offset: u64, into: &mut [u8]) -> lazuli::Result<()> {
        for (bytes, at) in into.chunks_mut(8).zip((offset..).step_by(8)) {
            let mixed = (at ^ self.0 << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let word = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) & 0xafaf_afaf_afaf_afaf;
            bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
        }
        Ok(())
    }
}

/// Weights on the GPU. Formats that cannot be made from floats get random blocks.
pub fn weight(gpu: &Device, seed: usize, shape: &[usize], dtype: DType, format: Option<Format>) -> Outcome<Weight> {
    let dense =
        Weight::from((normal(gpu, seed, shape, DType::F32) / (shape[shape.len() - 1] as f32).sqrt()).astype(dtype));
    let weight = match format {
        Some(format) => dense
            .quantize(format)
            .or_else(|_| Quantized::from_ggml(gpu, format, Noise(seed as u64), shape).map(Weight::from))?,
        None => dense.clone(),
    };
    drop(dense);
    gpu.eval(weight.arrays())?;
    Ok(weight)
}

pub fn bytes(weight: &Weight) -> f64 {
    weight.arrays().iter().map(|array| array.bytes()).sum::<u64>() as f64
}

/// What rounding to `dtype` may cost.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 4e-3,
        DType::F16 => 1e-3,
        _ => 1e-5,
    }
}

/// Checks a spread of the rows and columns of `y`, which should be `x @ weight.t()`.
pub fn check_product(y: &Array, x: &Array, weight: &Weight) -> Outcome {
    y.eval()?;
    let spread = |len: usize, most: usize| y.device().arange(len.min(most)) * ((len - 1) / (len.min(most).max(2) - 1));
    let (rows, columns, k) = (spread(y.dim(0), 8), spread(y.dim(1), 64), x.dim(1));
    let (x, w) = (floats(&x.take(&rows, 0))?, floats(&weight.rows(&columns, DType::F32))?);
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
    let want: Vec<f64> = x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| dot(x, w))).collect();
    check("the product", &floats(&y.take(&rows, 0).take(&columns, 1))?, &want, tolerance(y.dtype()))
}
