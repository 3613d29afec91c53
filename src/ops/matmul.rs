//! Matrix products, for dense and quantized weights alike.

use super::operand::common_shape;
use crate::graph::{Matmul, Op};
use crate::{Array, DType, Weight};

impl Array {
    /// The matrix product, as in NumPy: leading axes broadcast, and a vector counts as one row or one column.
    ///
    /// Sums accumulate in f32. With quantized weights, the result has this array's dtype. Multiplying a few rows by
    /// `weights.t()`, where the weights are stored `[outputs, inputs]`, takes the tuned matrix-vector kernel.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.ones([3, 64], lazuli::DType::F32);
    /// let w = gpu.ones([10, 64], lazuli::DType::F32);
    /// let packed = w.quantize(lazuli::quant::Format::Q4_0)?;
    /// assert_eq!(x.matmul(w.t()).to_vec::<f32>()?, x.matmul(packed.t()).to_vec::<f32>()?);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn matmul(&self, other: impl Into<Weight>) -> Array {
        let other = other.into();
        self.matmul_as(other.result_dtype("matmul", self), other)
    }

    /// [`Array::matmul`] with a result in f32. Half types are multiplied as they are, so they may use matrix units, but
    /// their sums are not rounded to a half type. It is JAX's `preferred_element_type=float32`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.ones([1, 3001], lazuli::DType::BF16);
    /// assert_eq!(x.matmul_to_f32(x.t()).item::<f32>()?, 3001.0);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn matmul_to_f32(&self, other: impl Into<Weight>) -> Array {
        self.matmul_as(DType::F32, other.into())
    }

    #[track_caller]
    fn matmul_as(&self, dtype: DType, other: Weight) -> Array {
        let shape = other.shape();
        let inner = shape.get(shape.len().saturating_sub(2));
        assert!(inner.is_some() && self.shape().last() == inner, "matmul: {self:?} cannot be multiplied by {shape:?}");
        match other {
            Weight::Dense(vector) if vector.ndim() == 1 => {
                self.matmul_as(dtype, vector.expand_dims(1).into()).squeeze(-1)
            }
            Weight::Quantized(vector) if shape.len() == 1 => self.matmul_to_f32(vector.dequantize()).astype(dtype),
            _ if self.ndim() == 1 => self.expand_dims(0).matmul_as(dtype, other).squeeze(-2),
            _ => self.product_as(dtype, "matmul", &other.t(), None, false),
        }
    }

    /// [`Array::matmul`] of matrices, for a cotangent: its zeros contribute zero, whatever `other` holds.
    #[track_caller]
    pub(crate) fn cotangent_matmul(&self, other: &Array) -> Array {
        self.product("matmul", &other.t().into(), None, true)
    }

    /// `[..., m, k]` times the transpose of `[..., n, k]`. Only the outputs where `keep` is true are computed.
    #[track_caller]
    pub(crate) fn product(&self, operation: &str, weights: &Weight, keep: Option<&Array>, skips_zeros: bool) -> Array {
        self.product_as(weights.result_dtype(operation, self), operation, weights, keep, skips_zeros)
    }

    #[track_caller]
    fn product_as(
        &self,
        dtype: DType,
        operation: &str,
        weights: &Weight,
        keep: Option<&Array>,
        skips_zeros: bool,
    ) -> Array {
        let format = weights.format();
        let transposed = matches!(weights, Weight::Quantized(packed) if packed.is_transposed());
        let weight_shape = weights.shape();
        let ((own_batch, &[m, k]), (other_batch, &[n, _])) = (split_matrix(self.shape()), split_matrix(&weight_shape));
        let batch = common_shape(operation, &[own_batch, other_batch]);
        let shape = [&batch[..], &[m, n]].concat();
        if k == 0 {
            return self.device().zeros(shape, dtype);
        }
        if let Weight::Dense(array) = weights
            && !dtype.is_float()
        {
            return (self.astype(dtype).expand_dims(-2) * array.expand_dims(-3)).sum(-1).astype(dtype);
        }

        // Weights that every matrix shares make it one taller product.
        let (count, shared) = (batch.iter().product(), other_batch.iter().all(|&size| size == 1));
        let mut inputs = Vec::new();
        for (number, array) in [self].into_iter().chain(weights.arrays()).enumerate() {
            let array = if array.dtype().is_float() || number > 0 && format.is_some() {
                array.clone()
            } else {
                array.astype(dtype)
            };
            inputs.push(if shared {
                array
            } else {
                array.broadcast_to([&batch[..], split_matrix(array.shape()).1].concat())
            });
        }
        inputs.extend(keep.cloned());
        let (batch, m) = if shared { (1, count * m) } else { (count, m) };
        let op = Op::Matmul(Matmul {
            batch,
            m,
            n,
            k,
            format,
            transposed,
            masked: keep.is_some(),
            routing: None,
            skips_zeros,
        });
        self.device().node(op, &inputs.iter().collect::<Vec<_>>(), dtype, &shape)
    }
}

fn split_matrix(shape: &[usize]) -> (&[usize], &[usize; 2]) {
    shape.split_last_chunk().expect("vectors have been made matrices")
}
