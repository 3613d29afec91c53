//! Activations, with PyTorch's values and its slopes at their kinks. Each works in f32, and rounds once.

use super::operand::fixed;
use crate::Array;
use std::f64::consts::PI;

impl Array {
    /// `x` times the standard normal distribution function of `x`, for each element. It is accurate in the lower tail.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert!((gpu.scalar(1f32).gelu().item::<f32>()? - 0.8413).abs() < 1e-4);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn gelu(&self) -> Array {
        self.in_f32(|x| x * x.ndtr())
    }

    /// GPT-2's approximation of [`gelu`](Array::gelu): `x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 * x³)))`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert!((gpu.scalar(1f32).gelu_tanh().item::<f32>()? - 0.8412).abs() < 1e-4);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "gelu_approx")]
    #[track_caller]
    pub fn gelu_tanh(&self) -> Array {
        // As a sigmoid, it does not cancel for negative `x`.
        let gain = 2.0 * (2.0 / PI).sqrt();
        self.in_f32(|x| x * (x * x.square().polynomial(&[gain, gain * 0.044_715])).sigmoid())
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[-2f32, 3.0], [2]);
    /// assert_eq!(x.leaky_relu(0.25).to_vec::<f32>()?, [-0.5, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn leaky_relu(&self, slope: f32) -> Array {
        self.in_f32(|x| x.greater(fixed(0)).select(x, x * slope))
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert!((gpu.scalar(-1f32).elu(1.0).item::<f32>()? + 0.6321).abs() < 1e-4);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn elu(&self, alpha: f32) -> Array {
        self.in_f32(|x| x.greater(fixed(0)).select(x, x.expm1() * alpha))
    }

    /// [`elu`](Array::elu) with the `alpha` and the scale that keep a mean of 0 and a variance of 1.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert!((gpu.scalar(1f32).selu().item::<f32>()? - 1.0507).abs() < 1e-4);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn selu(&self) -> Array {
        self.in_f32(|x| x.elu(1.673_263_2) * fixed(1.050_701))
    }

    /// `x * tanh(softplus(x))`, for each element.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert!((gpu.scalar(1f32).mish().item::<f32>()? - 0.8651).abs() < 1e-4);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn mish(&self) -> Array {
        self.in_f32(|x| x * x.softplus().tanh())
    }

    /// Each element moved into `0..=6`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[-1f32, 2.0, 7.0], [3]);
    /// assert_eq!(x.relu6().to_vec::<f32>()?, [0.0, 2.0, 6.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn relu6(&self) -> Array {
        self.clip(fixed(0), fixed(6))
    }

    /// `relu6(x + 3) / 6`, for each element.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[-4f32, 0.0, 4.0], [3]);
    /// assert_eq!(x.hard_sigmoid().to_vec::<f32>()?, [0.0, 0.5, 1.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "hardsigmoid")]
    #[track_caller]
    pub fn hard_sigmoid(&self) -> Array {
        self.in_f32(|x| (x + fixed(3)).relu6() / fixed(6))
    }

    /// `x * hard_sigmoid(x)`, for each element.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1.5f32, 4.0], [2]);
    /// assert_eq!(x.hard_swish().to_vec::<f32>()?, [1.125, 4.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "hardswish")]
    #[track_caller]
    pub fn hard_swish(&self) -> Array {
        self.in_f32(|x| x * x.hard_sigmoid())
    }

    /// `x / (1 + |x|)`, for each element.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[-1f32, 3.0], [2]);
    /// assert_eq!(x.softsign().to_vec::<f32>()?, [-0.5, 0.75]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn softsign(&self) -> Array {
        self.in_f32(|x| x / (x.abs() + fixed(1)))
    }

    /// The first half of `axis` times the sigmoid of its second half. That axis is halved.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[2f32, 6.0, 0.0, 0.0], [4]);
    /// assert_eq!(x.glu(0).to_vec::<f32>()?, [1.0, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn glu(&self, axis: isize) -> Array {
        let len = self.shape()[self.axis("glu", axis)];
        assert!(len.is_multiple_of(2), "glu: axis {axis} of {self:?} does not divide into 2");
        self.in_f32(|x| x.slice(axis, ..len / 2) * x.slice(axis, len / 2..).sigmoid())
    }
}
