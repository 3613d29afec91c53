//! Softmax and norms. They are their plain definitions, which fusion turns into one kernel.

use super::operand::fixed;
use crate::{Array, DType, KeepDims};

impl Array {
    /// `exp(x) / sum(exp(x))` along `axis`, in f32 and without overflow.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Array {
        if self.dim(axis) == 0 {
            return self.astype(self.dtype().floating());
        }
        self.in_f32(|x| {
            let weights = (x - x.stop_gradient().max(KeepDims(axis))).exp();
            &weights / weights.sum(KeepDims(axis))
        })
    }

    /// The logarithm of [`softmax`](Array::softmax).
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Array {
        if self.dim(axis) == 0 {
            return self.astype(self.dtype().floating());
        }
        self.in_f32(|x| {
            let shifted = x - x.stop_gradient().max(KeepDims(axis));
            &shifted - shifted.exp().sum(KeepDims(axis)).log()
        })
    }

    /// `x / sqrt(mean(x²) + eps) * weight` along the last axis, in f32. The result has this array's dtype.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let y = gpu.array(&[2.0f32, -2.0], [2]).rms_norm(None, 0.0);
    /// assert_eq!(y.round().to_vec::<f32>()?, [1.0, -1.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn rms_norm(&self, weight: Option<&Array>, eps: f32) -> Array {
        let width = self.shape()[self.axis("rms_norm", -1)];
        assert!(
            weight.is_none_or(|weight| weight.shape() == [width]),
            "rms_norm: the weight {weight:?} does not fit {self:?}"
        );
        self.in_f32(|x| {
            let normal = x * (x.square().sum(KeepDims(-1)) * fixed(1.0 / width as f64) + eps).rsqrt();
            weight.map_or(normal.clone(), |weight| normal * weight.astype(DType::F32))
        })
    }

    /// `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, in f32. The result has this array's dtype.
    #[track_caller]
    pub fn layer_norm(&self, weight: Option<&Array>, bias: Option<&Array>, eps: f32) -> Array {
        let width = self.shape()[self.axis("layer_norm", -1)];
        let fits = [weight, bias].iter().flatten().all(|vector| vector.shape() == [width]);
        assert!(fits, "layer_norm: the weight {weight:?} and bias {bias:?} do not fit {self:?}");
        self.in_f32(|x| {
            let scaled = (x - x.mean(KeepDims(-1))).rms_norm(weight, eps);
            bias.map_or(scaled.clone(), |bias| scaled + bias.astype(DType::F32))
        })
    }
}
