//! One type for dense and quantized weights.

use super::operand::common_dtype;
use crate::quant::Format;
use crate::{Array, DType, Quantized, Result};

/// A matrix, or a stack of them, that is either dense or quantized. Every product takes one.
#[derive(Clone, Debug)]
pub enum Weight {
    /// An ordinary array.
    Dense(Array),
    /// Values that stay packed on the GPU.
    Quantized(Quantized),
}

macro_rules! weights {
    ($($type:ty: $make:expr),*) => {$(
        impl From<$type> for Weight {
            fn from(weight: $type) -> Self {
                $make(weight)
            }
        }
    )*};
}

weights! {
    Array: Self::Dense, &Array: |array: &Array| Self::Dense(array.clone()), &Weight: Self::clone,
    Quantized: Self::Quantized, &Quantized: |packed: &Quantized| Self::Quantized(packed.clone())
}

impl Weight {
    /// The shape of its values.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Dense(array) => array.shape().to_vec(),
            Self::Quantized(packed) => packed.shape(),
        }
    }

    /// How it is packed, if it is.
    pub fn format(&self) -> Option<Format> {
        if let Self::Quantized(packed) = self { Some(packed.format()) } else { None }
    }

    /// Whether it is floats, or is quantized along its last axis.
    pub(crate) fn is_stored_by_rows(&self) -> bool {
        match self {
            Self::Dense(array) => array.dtype().is_float(),
            Self::Quantized(packed) => !packed.is_transposed(),
        }
    }

    /// The dtype of its product with `x`.
    #[track_caller]
    pub(crate) fn result_dtype(&self, operation: &str, x: &Array) -> DType {
        if let Self::Dense(array) = self {
            common_dtype(operation, &[x.into(), array.into()])
        } else {
            x.dtype().floating()
        }
    }

    /// Transposes each matrix. It costs nothing.
    #[track_caller]
    pub fn t(&self) -> Self {
        match self {
            Self::Dense(array) => array.t().into(),
            Self::Quantized(packed) => packed.t().into(),
        }
    }

    /// The arrays that hold it, for [`Device::eval`](crate::Device::eval).
    pub fn arrays(&self) -> Vec<&Array> {
        match self {
            Self::Dense(array) => vec![array],
            Self::Quantized(packed) => packed.arrays(),
        }
    }

    /// Its values as an ordinary array.
    pub fn to_dense(&self) -> Array {
        match self {
            Self::Dense(array) => array.clone(),
            Self::Quantized(packed) => packed.dequantize(),
        }
    }

    /// The same values in `format`.
    pub fn quantize(&self, format: Format) -> Result<Self> {
        match self {
            Self::Quantized(packed) if packed.format() == format => Ok(self.clone()),
            _ => self.to_dense().quantize(format).map(Self::Quantized),
        }
    }

    /// The rows that `indices` name, as `dtype`: an embedding lookup. Only those rows are unpacked.
    #[track_caller]
    pub fn rows(&self, indices: &Array, dtype: DType) -> Array {
        match self {
            Self::Dense(array) => array.take(indices, 0).astype(dtype),
            Self::Quantized(packed) => packed.rows(indices, dtype),
        }
    }
}
