//! Convolution and pooling, with channels last. `docs/convolution.md` describes how they run.

mod definition;
mod largest;
mod pool;
mod settings;
mod windows;

pub(crate) use definition::convolve;
pub(crate) use largest::{Winners, max_pool};
pub use settings::{Conv, PerAxis, Pool};

use super::operand::common_dtype;
use crate::Array;
use crate::graph::{Convolution, Factor};

impl Array {
    /// [`conv2d`](Array::conv2d) along one axis: `[batch, length, inputs]` and `[outputs, taps, inputs / groups]` give
    /// `[batch, windows, outputs]`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (x, w) = (gpu.array(&[1f32, 2.0, 4.0], [1, 3, 1]), gpu.array(&[-1f32, 1.0], [1, 2, 1]));
    /// let causal = lazuli::Conv::new().uneven_padding(1, 0);
    /// assert_eq!(x.conv1d(&w, &causal).to_vec::<f32>()?, [1.0, 1.0, 2.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn conv1d(&self, weights: &Array, settings: &Conv<1>) -> Array {
        self.convolution("conv1d", weights, settings, Factor::Output)
    }

    /// Slides `weights` of `[outputs, taps down, taps across, inputs / groups]` over `[batch, height, width, inputs]`,
    /// giving `[batch, rows, columns, outputs]`. As in MLX and PyTorch, the weights are not flipped:
    ///
    /// ```text
    /// y[n, i, j, o] = sum over a, b, c of
    ///     padded[n, i * stride + a * dilation, j * stride + b * dilation, c] * weights[o, a, b, c]
    /// ```
    ///
    /// Sums accumulate in f32, and integers give f32. Padding costs one copy of the input.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (x, w) = (gpu.arange(9).reshape([1, 3, 3, 1]), gpu.ones([1, 2, 2, 1], lazuli::DType::F32));
    /// assert_eq!(x.conv2d(&w, &lazuli::Conv::new()).to_vec::<f32>()?, [8.0, 12.0, 20.0, 24.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn conv2d(&self, weights: &Array, settings: &Conv<2>) -> Array {
        self.convolution("conv2d", weights, settings, Factor::Output)
    }

    /// [`conv_transpose2d`](Array::conv_transpose2d) along one axis, for `[batch, length, inputs]` and
    /// `[outputs, taps, inputs / groups]`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (x, w) = (gpu.array(&[1f32, 10.0], [1, 2, 1]), gpu.array(&[1f32, 2.0, 3.0], [1, 3, 1]));
    /// let y = x.conv_transpose1d(&w, &lazuli::Conv::new().stride(2));
    /// assert_eq!(y.to_vec::<f32>()?, [1.0, 2.0, 13.0, 20.0, 30.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn conv_transpose1d(&self, weights: &Array, settings: &Conv<1>) -> Array {
        self.convolution("conv_transpose1d", weights, settings, Factor::Input)
    }

    /// The transpose of [`conv2d`](Array::conv2d): each position of `[batch, height, width, inputs]` adds a window of
    /// `weights`, which are `[outputs, taps down, taps across, inputs / groups]`, to the result.
    ///
    /// An axis of `size` becomes `(size - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + output_padding`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// # let ones = |shape: [usize; 4]| gpu.ones(shape, lazuli::DType::F32);
    /// let doubling = lazuli::Conv::new().stride(2).padding(1);
    /// assert_eq!(ones([1, 5, 7, 8]).conv_transpose2d(&ones([3, 4, 4, 8]), &doubling).shape(), [1, 10, 14, 3]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn conv_transpose2d(&self, weights: &Array, settings: &Conv<2>) -> Array {
        self.convolution("conv_transpose2d", weights, settings, Factor::Input)
    }

    /// A convolution if the `result` is its output, and its transpose if that is its input.
    #[track_caller]
    fn convolution<const N: usize>(
        &self,
        operation: &str,
        weights: &Array,
        settings: &Conv<N>,
        result: Factor,
    ) -> Array {
        let convolution = match describe(self.shape(), weights.shape(), settings, result) {
            Ok(convolution) => convolution,
            Err(problem) => panic!("{operation}: {self:?} with the weights {weights:?}: {problem}"),
        };
        let dtype = common_dtype(operation, &[self.into(), weights.into()]).floating();
        let [x, mut weights] = [self, weights].map(|x| if x.dtype().is_float() { x.clone() } else { x.astype(dtype) });
        if result == Factor::Input {
            let [groups, outputs, down, across, inputs] = convolution.shape(Factor::Weights);
            weights = weights.shaped(&[groups, inputs, down, across, outputs]).swap_axes(1, 4);
        }
        with_spatial_axes::<N>(&convolve(convolution, [&x, &weights]))
    }
}

/// The operation on an input and weights of these shapes, or what is wrong with them.
fn describe<const N: usize>(
    input: &[usize],
    weights: &[usize],
    settings: &Conv<N>,
    result: Factor,
) -> Result<Convolution, String> {
    if input.len() != N + 2 || weights.len() != N + 2 {
        return Err(format!("both need {} axes, with the channels last", N + 2));
    }
    let (groups, given, made) = (settings.groups, weights[N + 1], weights[0]);
    if groups == 0 || !made.is_multiple_of(groups) {
        return Err(format!("{made} output channels do not divide into {groups} groups"));
    }
    if given.checked_mul(groups) != Some(input[N + 1]) {
        let channels = if groups == 1 { given.to_string() } else { format!("{groups} × {given}") };
        return Err(format!("the input's last axis should hold {channels} channels"));
    }
    let (sizes, taps) = (&input[1..=N], &weights[1..=N]);
    let (windows, inputs, outputs) = match result {
        Factor::Input => (settings.transposed_windows(sizes, taps)?, made / groups, given),
        _ => (settings.windows(sizes, taps)?, given, made / groups),
    };
    Ok(Convolution { batch: input[0], groups, inputs, outputs, windows, result, cotangent: None })
}

/// `[batch, height, width, ...]` with one axis of channels, and without the height if `N` is 1.
fn with_spatial_axes<const N: usize>(x: &Array) -> Array {
    let shape = x.shape();
    x.shaped(&[&shape[..1], &shape[3 - N..3], &[shape[3..].iter().product()]].concat())
}
