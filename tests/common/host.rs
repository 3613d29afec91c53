//! Plain f64 arrays on the CPU: the reference for the GPU's results.

use lazuli::quant::Format;
use lazuli::{Array, DType, Device, Quantized, bf16, f16};

#[derive(Clone, Debug)]
pub struct Host {
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub data: Vec<f64>,
}

/// `x` as `dtype` holds it. Integers wrap.
pub fn rounded(x: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F32 => f64::from(x as f32),
        DType::F16 => f16::from_f32(x as f32).into(),
        DType::BF16 => bf16::from_f32(x as f32).into(),
        DType::I32 => f64::from(x as i64 as i32),
        DType::U32 => f64::from(x as i64 as u32),
        DType::U8 => f64::from(x as i64 as u8),
        DType::Bool => f64::from(x != 0.0),
        other => unimplemented!("{other}"),
    }
}

impl Host {
    pub fn from_fn(shape: &[usize], dtype: DType, mut element: impl FnMut(&[usize]) -> f64) -> Self {
        let data = (0..shape.iter().product()).map(|mut flat: usize| {
            let mut at = vec![0; shape.len()];
            for (digit, &size) in at.iter_mut().zip(shape).rev() {
                (*digit, flat) = (flat % size, flat / size);
            }
            rounded(element(&at), dtype)
        });
        Self { shape: shape.to_vec(), dtype, data: data.collect() }
    }

    pub fn read(array: &Array) -> Self {
        Self { shape: array.shape().to_vec(), dtype: array.dtype(), data: super::values(array) }
    }

    /// The element at `at`, broadcasting.
    pub fn get(&self, at: &[usize]) -> f64 {
        let at = &at[at.len() - self.shape.len()..];
        self.data[self.shape.iter().zip(at).fold(0, |flat, (&size, &i)| flat * size + if size == 1 { 0 } else { i })]
    }

    /// The element at `at`, but at position `i` of `axis`.
    pub fn along(&self, at: &[usize], axis: usize, i: usize) -> f64 {
        let mut at = at.to_vec();
        at[axis] = i;
        self.get(&at)
    }

    pub fn resized(&self, axis: usize, size: usize) -> Vec<usize> {
        [&self.shape[..axis], &[size], &self.shape[axis + 1..]].concat()
    }

    pub fn upload(&self, device: &Device) -> Array {
        let (data, shape) = (self.data.iter().copied(), &self.shape);
        match self.dtype {
            DType::F32 => device.from_vec(data.map(|x| x as f32).collect(), shape),
            DType::F16 => device.from_vec(data.map(f16::from_f64).collect(), shape),
            DType::BF16 => device.from_vec(data.map(bf16::from_f64).collect(), shape),
            DType::I32 => device.from_vec(data.map(|x| x as i32).collect(), shape),
            DType::U32 => device.from_vec(data.map(|x| x as u32).collect(), shape),
            DType::U8 => device.from_vec(data.map(|x| x as u8).collect(), shape),
            DType::Bool => device.from_vec(data.map(|x| x != 0.0).collect(), shape),
            other => unimplemented!("{other}"),
        }
    }
}

/// `[m, k]` times the transpose of `[n, k]`.
pub fn product(x: &[f64], w: &[f64], k: usize) -> Vec<f64> {
    x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| x.iter().zip(w).map(|(x, w)| x * w).sum())).collect()
}

pub fn magnitudes(x: &[f64]) -> Vec<f64> {
    x.iter().map(|x| x.abs()).collect()
}

const LEVELS: [f64; 16] = [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

fn e4m3(code: u32) -> f64 {
    let (exponent, fraction) = (f64::from(code / 8 % 16), f64::from(code % 8) / 8.0);
    let size = if exponent == 0.0 { fraction / 64.0 } else { (1.0 + fraction) * (exponent - 7.0).exp2() };
    if code < 128 { size } else { -size }
}

/// The values of a quantized array, and the size of the terms of each: `|scale * code| + |bias|`.
///
/// Formats that can be made are decoded here from their arrays. For those that are only read, `tests/reference` ties
/// `dequantize` to GGML, and the terms are bounded by the largest value of the group.
pub fn unpack(packed: &Quantized) -> (Vec<f64>, Vec<f64>) {
    let (format, bits, group) = (packed.format(), packed.format().bits(), packed.format().group_size());
    if format != Format::Mxfp4 && !packed.scales().dtype().is_float() {
        let values = super::values(&packed.dequantize());
        let terms = values
            .chunks(group)
            .flat_map(|group| vec![2.0 * magnitudes(group).into_iter().fold(0.0, f64::max); group.len()])
            .collect();
        return (values, terms);
    }
    let (words, scales) = (packed.codes().to_vec::<u32>().unwrap(), super::values(packed.scales()));
    let zero = f64::from(1 << (bits - 1));
    let biases = packed.biases().map_or_else(|| scales.iter().map(|scale| -zero * scale).collect(), super::values);
    let each = (0..scales.len() * group).map(|i| {
        let code =
            (0..bits).map(|bit| (words[(i * bits + bit) / 32] >> ((i * bits + bit) % 32) & 1) << bit).sum::<u32>();
        let (scaled, bias) = if format == Format::Mxfp4 {
            let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code as usize % 8] * (scales[i / group] - 127.0).exp2();
            (if code < 8 { size } else { -size }, 0.0)
        } else if matches!(format, Format::Fp8 { .. }) {
            (scales[i / group] * e4m3(code), 0.0)
        } else if format == Format::IQ4_NL {
            (scales[i / group] * LEVELS[code as usize], 0.0)
        } else {
            (scales[i / group] * f64::from(code), biases[i / group])
        };
        (scaled + bias, scaled.abs() + bias.abs())
    });
    each.unzip()
}
