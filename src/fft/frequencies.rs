//! The frequencies of a spectrum's bins, and their order.

use super::transforms::distinct_axes;
use crate::{Array, DType, Device};

/// The frequency of each bin of an [`fft`](super::fft) of `len` samples that are `spacing` apart, as f32 of `[len]`.
/// Zero comes first, then the positive frequencies, and then the negative ones.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// assert_eq!(lazuli::fft::fftfreq(&gpu, 4, 0.125).to_vec::<f32>()?, [0.0, 2.0, -4.0, -2.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn fftfreq(device: &Device, len: usize, spacing: f64) -> Array {
    assert!(len > 0, "fftfreq: the length is 0");
    let bins = device.arange(len);
    bins.less(len.div_ceil(2)).select(&bins, &bins - len).astype(DType::F32) / (len as f64 * spacing)
}

/// The frequency of each bin of an [`rfft`](super::rfft) of `len` samples that are `spacing` apart, as f32 of
/// `[len / 2 + 1]`.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// assert_eq!(lazuli::fft::rfftfreq(&gpu, 4, 0.125).to_vec::<f32>()?, [0.0, 2.0, 4.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn rfftfreq(device: &Device, len: usize, spacing: f64) -> Array {
    assert!(len > 0, "rfftfreq: the length is 0");
    device.arange(len / 2 + 1).astype(DType::F32) / (len as f64 * spacing)
}

/// Moves the frequency zero to the middle of each of `axes`, so that frequencies rise. It keeps the shape. For a
/// complex array, use it in [`Complex::map`](super::Complex::map).
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let frequencies = gpu.array(&[0, 1, 2, -2, -1], [5]);
/// assert_eq!(lazuli::fft::fftshift(&frequencies, [0]).to_vec::<i32>()?, [-2, -1, 0, 1, 2]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn fftshift(x: &Array, axes: impl AsRef<[isize]>) -> Array {
    rolled_by_half("fftshift", x, axes.as_ref(), 1)
}

/// The inverse of [`fftshift`], from which it differs along an axis of odd length.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let rising = gpu.array(&[-2, -1, 0, 1, 2], [5]);
/// assert_eq!(lazuli::fft::ifftshift(&rising, [0]).to_vec::<i32>()?, [0, 1, 2, -2, -1]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn ifftshift(x: &Array, axes: impl AsRef<[isize]>) -> Array {
    rolled_by_half("ifftshift", x, axes.as_ref(), -1)
}

#[track_caller]
fn rolled_by_half(operation: &str, x: &Array, axes: &[isize], direction: isize) -> Array {
    let roll = |x: Array, axis: usize| x.roll(direction * (x.shape()[axis] / 2) as isize, axis as isize);
    distinct_axes(operation, x, axes).into_iter().fold(x.clone(), roll)
}
