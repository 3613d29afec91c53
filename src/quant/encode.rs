//! Quantizing and dequantizing on the CPU, bit for bit as MLX and GGML do, on all cores.

use super::{Format, Rule};
use crate::{Error, Result, parallel};
use rayon::prelude::*;

/// The magnitudes of the E2M1 codes.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Quantized values on the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoded {
    /// The codes as one little-endian bit stream. Those of Q8_0 are 128 more than GGML's.
    pub codes: Vec<u32>,
    /// One for each group, not yet rounded to the dtype that stores it. For mxfp4 it is the exponent byte.
    pub scales: Vec<f32>,
    /// One for each group of an affine format, and otherwise none.
    pub biases: Vec<f32>,
}

/// Packs `code(0)`, `code(1)`, ... of `bits` each into `words`.
#[inline(always)]
fn pack(bits: usize, words: &mut [u32], code: impl Fn(usize) -> u32) {
    let (mut pending, mut filled, mut next) = (0u64, 0, 0);
    for word in words {
        while filled < 32 {
            pending |= u64::from(code(next)) << filled;
            (filled, next) = (filled + bits, next + 1);
        }
        *word = pending as u32;
        (pending, filled) = (pending >> 32, filled - 32);
    }
}

/// Rounds to the nearest whole number, ties to even, for magnitudes below 2²². It needs no call, so it vectorises.
fn nearest(x: f32) -> f32 {
    (x + 12_582_912.0) - 12_582_912.0
}

/// Writes the codes of one group, and gives its scale and bias.
fn encode_group(rule: Rule, bits: usize, w: &[f32], words: &mut [u32]) -> (f32, f32) {
    let (top, mut codes) = (((1 << bits) - 1) as f32, [0; 128]);
    let mut fill = |code: &dyn Fn(f32) -> f32| codes.iter_mut().zip(w).for_each(|(to, &x)| *to = code(x) as u32);
    let extreme = || w.iter().fold(0.0, |extreme: f32, &x| if x.abs() > extreme.abs() { x } else { extreme });
    let inverse = |scale: f32| if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let parameters = match rule {
        Rule::Affine => {
            let (low, high) = w
                .iter()
                .fold((w[0], w[0]), |(low, high), &x| (if x < low { x } else { low }, if x > high { x } else { high }));
            let spacing = ((high - low) / top).max(1e-7);
            let (edge, scale) = if low.abs() > high.abs() { (low, spacing) } else { (high, -spacing) };
            let steps = (edge / scale).round_ties_even();
            let (scale, bias) = if steps == 0.0 { (scale, 0.0) } else { (edge / steps, edge) };
            codes.iter_mut().zip(w).for_each(|(to, &x)| *to = nearest(((x - bias) / scale).clamp(0.0, top)) as u32);
            (scale, bias)
        }
        Rule::Extreme => {
            let scale = extreme() / -8.0;
            fill(&|x| (x * inverse(scale) + 8.5).min(top));
            (scale, 0.0)
        }
        Rule::Symmetric => {
            let scale = extreme().abs() / 127.0;
            fill(&|x| (x * inverse(scale)).round() + 128.0);
            (scale, 0.0)
        }
        Rule::Exponent => {
            let exponent = (extreme().abs() / 6.0).to_bits().div_ceil(1 << 23).min(253);
            fill(&|x| {
                let size = x.abs() * f32::from_bits((254 - exponent) << 23);
                let passes =
                    |&code: &usize| size.total_cmp(&E2M1[code - 1].midpoint(E2M1[code])) as i32 >= code as i32 % 2;
                ((1..8).filter(passes).count() + 8 * usize::from(x.is_sign_negative())) as f32
            });
            (exponent as f32, 0.0)
        }
    };
    pack(bits, words, |i| codes[i]);
    parameters
}

/// Quantizes whole groups of `values` on the CPU.
///
/// ```
/// # use lazuli::quant::{Format, encode};
/// let ramp: Vec<f32> = (0..32).map(|i| (i % 16) as f32).collect();
/// let encoded = encode(Format::Affine { bits: 4, group_size: 32 }, &ramp)?;
/// assert_eq!((encoded.codes[0], encoded.scales[0], encoded.biases[0]), (0x89ab_cdef, -1.0, 15.0));
/// # Ok::<(), lazuli::Error>(())
/// ```
pub fn encode(format: Format, values: &[f32]) -> Result<Encoded> {
    let (rule, bits, group) = (format.rule(values.len())?, format.bits(), format.group_size());
    let mut codes = vec![0; values.len() / 32 * bits];
    let groups = values.par_chunks(group).zip(codes.par_chunks_mut(group / 32 * bits)).with_min_len(256);
    let (scales, mut biases): (Vec<f32>, Vec<f32>) =
        parallel::run(|| groups.map(|(w, words)| encode_group(rule, bits, w, words)).unzip());
    biases.truncate(if rule == Rule::Affine { usize::MAX } else { 0 });
    Ok(Encoded { codes, scales, biases })
}

/// The values that [`encode`] stands for.
pub fn decode(format: Format, encoded: &Encoded) -> Result<Vec<f32>> {
    let Encoded { codes, scales, biases } = encoded;
    let (rule, bits, group) = (format.rule(0)?, format.bits(), format.group_size());
    if codes.len() * 32 != scales.len() * group * bits
        || biases.len() != if rule == Rule::Affine { scales.len() } else { 0 }
    {
        return Err(Error::Invalid(format!(
            "{} words, {} scales and {} biases are not {format}",
            codes.len(),
            scales.len(),
            biases.len()
        )));
    }
    let value = |i: usize| {
        let (word, scale) = (i * bits / 32, scales[i / group]);
        let pair = u64::from(codes[word]) | u64::from(codes.get(word + 1).copied().unwrap_or(0)) << 32;
        let code = (pair >> (i * bits % 32)) as usize & ((1 << bits) - 1);
        match rule {
            Rule::Affine => scale * code as f32 + biases[i / group],
            Rule::Extreme | Rule::Symmetric => scale * (code as f32 - (1 << (bits - 1)) as f32),
            Rule::Exponent => (scale - 127.0).exp2() * if code < 8 { E2M1[code] } else { -E2M1[code - 8] },
        }
    };
    Ok(parallel::run(|| (0..scales.len() * group).into_par_iter().with_min_len(1 << 14).map(value).collect()))
}
