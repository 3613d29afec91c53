//! The largest and the mean of each window.

use super::{Conv, Pool, convolve, max_pool, with_spatial_axes};
use crate::graph::{Convolution, Factor, Pooling};
use crate::{Array, DType};

impl Array {
    /// [`max_pool2d`](Array::max_pool2d) along the middle axis of `[batch, length, channels]`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[3, 1, 4, 1, 5], [1, 5, 1]);
    /// assert_eq!(x.max_pool1d(&lazuli::Pool::new(2)).to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool1d(&self, pool: &Pool<1>) -> Array {
        with_spatial_axes::<1>(&max_pool(self.pooling("max_pool1d", pool), self))
    }

    /// The largest element of each window of `[batch, height, width, channels]`, or NaN if it has one.
    ///
    /// Padding never counts as largest. Of equal elements, the first gets the whole gradient, as in PyTorch.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.arange(16).reshape([1, 4, 4, 1]);
    /// assert_eq!(x.max_pool2d(&lazuli::Pool::new(2)).to_vec::<i32>()?, [5, 7, 13, 15]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool2d(&self, pool: &Pool<2>) -> Array {
        max_pool(self.pooling("max_pool2d", pool), self)
    }

    /// [`avg_pool2d`](Array::avg_pool2d) along the middle axis of `[batch, length, channels]`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[3, 1, 4], [1, 3, 1]);
    /// assert_eq!(x.avg_pool1d(&lazuli::Pool::new(2).stride(1)).to_vec::<f32>()?, [2.0, 2.5]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn avg_pool1d(&self, pool: &Pool<1>) -> Array {
        with_spatial_axes::<1>(&mean(self, self.pooling("avg_pool1d", pool)))
    }

    /// The mean of each window of `[batch, height, width, channels]`. Padding counts as zeros, as in MLX and PyTorch.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.arange(16).reshape([1, 4, 4, 1]);
    /// assert_eq!(x.avg_pool2d(&lazuli::Pool::new(2)).to_vec::<f32>()?, [2.5, 4.5, 10.5, 12.5]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn avg_pool2d(&self, pool: &Pool<2>) -> Array {
        with_spatial_axes::<2>(&mean(self, self.pooling("avg_pool2d", pool)))
    }

    /// The sizes of `pool` over this array.
    #[track_caller]
    fn pooling<const N: usize>(&self, operation: &str, pool: &Pool<N>) -> Pooling {
        let windows = if self.ndim() != N + 2 {
            Err(format!("it needs {} axes, with the channels last", N + 2))
        } else if self.shape()[1..=N].contains(&0) {
            Err("a spatial axis is empty".into())
        } else if (0..N).any(|axis| pool.padding[axis] > pool.size[axis] / 2) {
            Err("the padding is more than half a window".into())
        } else {
            Conv::new().stride(pool.stride).padding(pool.padding).windows(&self.shape()[1..=N], &pool.size)
        };
        match windows {
            Ok(windows) => Pooling { batch: self.dim(0), channels: self.dim(-1), windows },
            Err(problem) => panic!("{operation}: {self:?} with {pool:?}: {problem}"),
        }
    }
}

/// A depthwise convolution with weights of 1.
fn mean(x: &Array, Pooling { batch, channels, windows }: Pooling) -> Array {
    let (groups, result) = (channels, Factor::Output);
    let convolution = Convolution { batch, groups, inputs: 1, outputs: 1, windows, result, cotangent: None };
    let ones = x.device().ones(convolution.shape(Factor::Weights), DType::F32);
    x.in_f32(|x| convolve(convolution, [x, &ones]) / (windows[0].taps * windows[1].taps))
}
