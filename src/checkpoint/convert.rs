//! Tensors that are computed from others on the CPU, a piece at a time, as they are read.

use super::{Tensor, TensorType};
use crate::quant::{self, Encoded, Format};
use crate::{DType, Error, Result, Source, bf16, f16};
use half::slice::HalfFloatSliceExt;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// The values in one piece: a whole number of groups of any format.
const PIECE: usize = 1 << 20;

/// A source that makes whole pieces, of `piece_bytes` each, given the range of values that each stands for.
struct Pieces<F> {
    values: usize,
    piece_bytes: usize,
    make: F,
}

impl<F: Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync> Source for Pieces<F> {
    fn read(&self, offset: u64, mut into: &mut [u8]) -> Result<()> {
        let mut at = offset as usize;
        while !into.is_empty() {
            let (piece, skip) = (at / self.piece_bytes, at % self.piece_bytes);
            let part;
            (part, into) = into.split_at_mut(into.len().min(self.piece_bytes - skip));
            (self.make)(piece * PIECE..self.values.min((piece + 1) * PIECE))?.read(skip as u64, part)?;
            at += part.len();
        }
        Ok(())
    }
}

/// A tensor that stands for `values` values, and whose bytes are `make`'s.
pub(super) fn derived(
    values: usize,
    shape: Vec<usize>,
    dtype: DType,
    make: impl Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> Tensor {
    let bytes = shape.iter().product::<usize>() as u128 * dtype.size() as u128;
    Tensor::new(
        Pieces { values, piece_bytes: (bytes * PIECE as u128 / values.max(1) as u128) as usize, make },
        shape,
        dtype,
    )
}

/// The bytes of `values` in `dtype`. It is an error if a finite one would become infinite.
fn narrow(values: &[f32], dtype: DType) -> Result<Vec<u8>> {
    fn halves<T: bytemuck::Pod>(values: &[f32]) -> Vec<u8>
    where
        [T]: HalfFloatSliceExt,
    {
        let mut halves = vec![T::zeroed(); values.len()];
        halves.convert_from_f32_slice(values);
        bytemuck::cast_slice(&halves).to_vec()
    }
    // From halfway between the largest value and the next power of two.
    let overflows_from = match dtype {
        DType::F16 => 65_520.0,
        DType::BF16 => f32::from_bits(0x7f7f_8000),
        _ => f32::INFINITY,
    };
    let largest = largest_finite(values);
    if largest >= overflows_from {
        return Err(Error::Invalid(format!("it has a value of size {largest:e}, which is too large for {dtype}")));
    }
    Ok(match dtype {
        DType::F16 => halves::<f16>(values),
        DType::BF16 => halves::<bf16>(values),
        DType::U8 => values.iter().map(|&x| x as u8).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    })
}

fn largest_finite(values: &[f32]) -> f32 {
    let sizes = values.iter().map(|x| if x.is_finite() { x.abs().to_bits() } else { 0 });
    f32::from_bits(sizes.max().unwrap_or(0))
}

fn require_finite(values: &[f32], cause: &str) -> Result<()> {
    if values.iter().fold(true, |all, x| all & x.is_finite()) { Ok(()) } else { Err(Error::Invalid(cause.into())) }
}

impl Tensor {
    /// Its dtype, if that is f16, bf16 or f32.
    pub fn float_dtype(&self) -> Option<DType> {
        if let TensorType::Dense(dtype) = *self.dtype() { Some(dtype).filter(|dtype| dtype.is_float()) } else { None }
    }

    fn floats_only(&self, verb: &str) -> Result<DType> {
        self.float_dtype().ok_or_else(|| Error::Invalid(format!("cannot {verb} {self:?}: it is not floats")))
    }

    pub(super) fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// This shape, with the last axis scaled by a fraction.
    fn scaled_shape(&self, times: usize, over: usize) -> Vec<usize> {
        let mut shape = self.shape().to_vec();
        shape.last_mut().into_iter().for_each(|width| *width = *width * times / over);
        shape
    }

    pub(super) fn elements<T: bytemuck::Pod>(&self, range: Range<usize>) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); range.len()];
        self.read((range.start * size_of::<T>()) as u64, bytemuck::cast_slice_mut(&mut elements)).map(|()| elements)
    }

    /// Some elements of a tensor of floats or of u8.
    pub(super) fn numbers(&self, range: Range<usize>) -> Result<Vec<f32>> {
        match self.dtype() {
            TensorType::Dense(DType::F16) => Ok(self.elements::<f16>(range)?.to_f32_vec()),
            TensorType::Dense(DType::BF16) => Ok(self.elements::<bf16>(range)?.to_f32_vec()),
            TensorType::Dense(DType::U8) => Ok(self.elements::<u8>(range)?.into_iter().map(f32::from).collect()),
            _ => self.elements(range),
        }
    }

    /// Whether some of these floats is at least `size` in magnitude, and finite. It reads no further than the first.
    pub fn reaches(&self, size: f32) -> Result<bool> {
        for start in (0..self.len()).step_by(PIECE) {
            if largest_finite(&self.numbers(start..self.len().min(start + PIECE))?) >= size {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// These floats in another float dtype.
    ///
    /// Reading the result is an error if a value would overflow.
    pub fn astype(&self, dtype: DType) -> Result<Self> {
        let (from, source) = (self.floats_only("convert")?, self.clone());
        if !dtype.is_float() {
            return Err(Error::Invalid(format!("cannot convert {self:?} to {dtype}: that is not a float")));
        }
        let converted =
            derived(self.len(), self.shape().to_vec(), dtype, move |range| narrow(&source.numbers(range)?, dtype));
        Ok(if dtype == from { self.clone() } else { converted })
    }

    /// The codes, scales and, for an affine format, biases of these floats, as MLX stores them.
    ///
    /// Reading them is an error if a value is not finite.
    pub fn quantize(&self, format: Format) -> Result<Vec<Self>> {
        let float = self.floats_only("quantize")?;
        format.check(self.shape().last().copied().unwrap_or(1))?;
        let dtypes = match format {
            Format::Affine { .. } => vec![DType::U32, float, float],
            Format::Mxfp4 => vec![DType::U32, DType::U8],
            _ => return Err(Error::Invalid(format!("MLX's layout has no {format}"))),
        };
        // Making any part of a piece makes all of them. The small ones are kept until they are asked for.
        let spare = Arc::new(Mutex::new(HashMap::new()));
        let parts = dtypes.iter().enumerate().map(|(part, &dtype)| {
            let (source, spare, dtypes) = (self.clone(), spare.clone(), dtypes.clone());
            let shape = if part == 0 {
                self.scaled_shape(format.bits(), 32)
            } else {
                self.scaled_shape(1, format.group_size())
            };
            derived(self.len(), shape, dtype, move |range| {
                let mut spare = spare.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
                if let Some(bytes) = spare.remove(&(part, range.start)) {
                    return Ok(bytes);
                }
                let values = source.numbers(range.clone())?;
                require_finite(&values, "it has a value that is infinite or NaN, which cannot be quantized")?;
                let Encoded { codes, scales, biases } = quant::encode(format, &values)?;
                require_finite(&scales, "its values are too far apart to be quantized")?;
                for ((numbers, &dtype), part) in [scales, biases].iter().zip(&dtypes[1..]).zip(1..) {
                    spare.insert((part, range.start), narrow(numbers, dtype)?);
                }
                Ok(spare.remove(&(part, range.start)).unwrap_or_else(|| bytemuck::cast_slice(&codes).to_vec()))
            })
        });
        Ok(parts.collect())
    }

    /// Undoes [`Tensor::quantize`], giving floats of `dtype`.
    pub fn dequantize(format: Format, parts: &[Self], dtype: DType) -> Result<Self> {
        format.check(0)?;
        let (bits, group) = (format.bits(), format.group_size());
        let is_numbers = |part: &Self| part.float_dtype().is_some() || *part.dtype() == TensorType::Dense(DType::U8);
        let fits = matches!(parts, [codes, scales, rest @ ..] if *codes.dtype() == TensorType::Dense(DType::U32)
            && codes.shape() == scales.scaled_shape(group * bits, 32) && !codes.shape().is_empty()
            && is_numbers(scales) && rest.iter().all(|biases| is_numbers(biases) && biases.shape() == scales.shape()));
        if !fits || !dtype.is_float() {
            return Err(Error::Invalid(format!(
                "the tensors {parts:?} are not the codes, scales and biases of {format}"
            )));
        }
        let (values, shape, parts) = (parts[1].len() * group, parts[1].scaled_shape(group, 1), parts.to_vec());
        Ok(derived(values, shape, dtype, move |Range { start, end }| {
            let numbers =
                |part: usize| parts.get(part).map_or(Ok(Vec::new()), |part| part.numbers(start / group..end / group));
            let encoded = Encoded {
                codes: parts[0].elements(start / 32 * bits..end / 32 * bits)?,
                scales: numbers(1)?,
                biases: numbers(2)?,
            };
            narrow(&quant::decode(format, &encoded)?, dtype)
        }))
    }
}
