//! Softmax and norms. They are their plain definitions, which fusion turns into one kernel.

use super::operand::fixed;
use crate::{Array, DType, KeepDims};

impl Array {
    /// `exp(x) / sum(exp(x))` along `axis`, in f32 and without overflow. A row that is all -∞ gives zeros.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Array {
        if self.dim(axis) == 0 {
            return self.astype(self.dtype().floating());
        }
        self.in_f32(|x| {
            let weights = x.below_largest(axis).exp();
            &weights * (x.device().ones([], DType::F32) / weights.total_weight(axis))
        })
    }

    /// The logarithm of [`softmax`](Array::softmax). With a single class it is `x - x`, so NaN unless `x` is finite.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Array {
        if self.dim(axis) <= 1 {
            #[allow(clippy::eq_op, reason = "this is NaN for what is not finite")]
            return self.in_f32(|x| x - x);
        }
        self.in_f32(|x| {
            let shifted = x.below_largest(axis);
            &shifted - shifted.exp().total_weight(axis).log()
        })
    }

    /// Each element less the largest along `axis`. A row that is all -∞ stays so.
    #[track_caller]
    fn below_largest(&self, axis: isize) -> Array {
        self - self.stop_gradient().max(KeepDims(axis)).maximum(fixed(f32::MIN))
    }

    /// The sum of weights whose largest is 1, or a number that is safe to divide by if they are all 0.
    #[track_caller]
    fn total_weight(&self, axis: isize) -> Array {
        self.sum(KeepDims(axis)).maximum(fixed(0.5))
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
