//! How the windows of a convolution or of pooling move.

use crate::graph::Window;

/// A setting for each of `N` spatial axes: one number for all, or a list such as `[2, 1]` with the height first.
///
/// ```
/// # use lazuli::Conv;
/// assert_eq!(Conv::new().stride(2), Conv::new().stride([2, 2]));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PerAxis<const N: usize>(pub(crate) [usize; N]);

impl<const N: usize> From<usize> for PerAxis<N> {
    fn from(all: usize) -> Self {
        Self([all; N])
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis<N> {
    fn from(each: [usize; N]) -> Self {
        Self(each)
    }
}

/// The settings of a convolution over `N` spatial axes, such as [`conv2d`](crate::Array::conv2d).
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// # let ones = |shape: [usize; 4]| gpu.ones(shape, lazuli::DType::F32);
/// let settings = lazuli::Conv::new().stride([2, 1]).padding(1).groups(2);
/// assert_eq!(ones([1, 8, 8, 4]).conv2d(&ones([6, 3, 3, 2]), &settings).shape(), [1, 4, 8, 6]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv<const N: usize> {
    pub(super) stride: [usize; N],
    pub(super) before: [usize; N],
    pub(super) after: [usize; N],
    pub(super) dilation: [usize; N],
    pub(super) output_padding: [usize; N],
    pub(crate) groups: usize,
}

impl<const N: usize> Default for Conv<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize> Conv<N> {
    /// A stride and a dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        Self { stride: [1; N], before: [0; N], after: [0; N], dilation: [1; N], output_padding: [0; N], groups: 1 }
    }

    /// The distance from one window to the next.
    pub fn stride(self, stride: impl Into<PerAxis<N>>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// This many zeros at both ends of each axis. A transposed convolution removes as many from its result.
    pub fn padding(self, padding: impl Into<PerAxis<N>>) -> Self {
        let padding = padding.into();
        self.uneven_padding(padding, padding)
    }

    /// Like [`padding`](Conv::padding), with a count for each end. A causal convolution has none `after`.
    pub fn uneven_padding(self, before: impl Into<PerAxis<N>>, after: impl Into<PerAxis<N>>) -> Self {
        Self { before: before.into().0, after: after.into().0, ..self }
    }

    /// The distance from one tap of a window to the next.
    pub fn dilation(self, dilation: impl Into<PerAxis<N>>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    /// Splits the input and output channels into `groups` that do not mix. One for each input channel is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Lengthens the result of a transposed convolution at its end. It must be less than the stride or the dilation.
    pub fn output_padding(self, padding: impl Into<PerAxis<N>>) -> Self {
        Self { output_padding: padding.into().0, ..self }
    }

    /// The windows of `taps` over an input of `sizes`, or what is wrong with them.
    pub(super) fn windows(&self, sizes: &[usize], taps: &[usize]) -> Result<[Window; 2], String> {
        if self.output_padding != [0; N] {
            return Err("only a transposed convolution has output padding".into());
        }
        self.each_axis(taps, |axis, window, span| {
            let padded = sizes[axis].checked_add(window.before).and_then(|size| size.checked_add(self.after[axis]));
            let padded = padded.ok_or("the padding is too large")?;
            let room = padded.checked_sub(span).ok_or(format!("a window of {span} does not fit in {padded}"))?;
            Ok(Window { input: sizes[axis], output: room / window.stride + 1, ..window })
        })
    }

    /// The windows of the convolution whose transpose takes an input of `sizes`, or what is wrong with them.
    pub(super) fn transposed_windows(&self, sizes: &[usize], taps: &[usize]) -> Result<[Window; 2], String> {
        self.each_axis(taps, |axis, window, span| {
            let (output, extra) = (sizes[axis], self.output_padding[axis]);
            if extra >= window.stride.max(window.dilation) {
                return Err(format!("the output padding {extra} is not less than the stride or the dilation"));
            }
            let last = output.checked_sub(1).ok_or("a spatial axis is empty")?.checked_mul(window.stride);
            let whole = last.and_then(|last| last.checked_add(span)?.checked_add(extra));
            let whole = whole.ok_or("the stride is too large")?;
            match whole.saturating_sub(window.before).saturating_sub(self.after[axis]) {
                0 => Err(format!("the padding removes all {whole} positions")),
                input => Ok(Window { input, output, ..window }),
            }
        })
    }

    /// Has `complete` fill in the sizes of each axis, given its number, its window and the positions that one spans.
    fn each_axis(
        &self,
        taps: &[usize],
        complete: impl Fn(usize, Window, usize) -> Result<Window, String>,
    ) -> Result<[Window; 2], String> {
        let mut windows = [Window::SINGLE; 2];
        for (axis, &taps) in taps.iter().enumerate() {
            let (stride, dilation, before) = (self.stride[axis], self.dilation[axis], self.before[axis]);
            if [taps, stride, dilation].contains(&0) {
                return Err("a window's size, stride and dilation must be at least 1".into());
            }
            let span = (taps - 1).saturating_mul(dilation).saturating_add(1);
            windows[2 - N + axis] = complete(axis, Window { taps, stride, dilation, before, ..Window::SINGLE }, span)?;
        }
        Ok(windows)
    }
}

/// The windows of pooling over `N` spatial axes, such as [`max_pool2d`](crate::Array::max_pool2d).
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let x = gpu.ones([1, 8, 8, 4], lazuli::DType::F32);
/// assert_eq!(x.max_pool2d(&lazuli::Pool::new(3).stride(2).padding(1)).shape(), [1, 4, 4, 4]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool<const N: usize> {
    pub(super) size: [usize; N],
    pub(super) stride: [usize; N],
    pub(super) padding: [usize; N],
}

impl<const N: usize> Pool<N> {
    /// Windows of `size` that lie side by side, without padding.
    pub fn new(size: impl Into<PerAxis<N>>) -> Self {
        let size = size.into().0;
        Self { size, stride: size, padding: [0; N] }
    }

    /// The distance from one window to the next.
    pub fn stride(self, stride: impl Into<PerAxis<N>>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// Padding at both ends of each axis, of at most half a window.
    pub fn padding(self, padding: impl Into<PerAxis<N>>) -> Self {
        Self { padding: padding.into().0, ..self }
    }
}
