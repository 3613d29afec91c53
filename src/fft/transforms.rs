//! The discrete Fourier transform and its inverse, of complex and of real arrays, along one axis or several.

use super::Complex;
use crate::array::Spec;
use crate::graph::{Fourier, FourierKind, Op, Rows};
use crate::{Array, DType};

/// The discrete Fourier transform along `axis`: `y[k]` is the sum of `z[n] exp(-2πi nk / len)`. It keeps the shape.
///
/// Any length will do. One with a prime factor above 13 costs several times as much as its neighbours.
///
/// ```
/// # use lazuli::fft::{Complex, fft};
/// # let gpu = lazuli::Device::new()?;
/// let y = fft(&Complex::from_real(gpu.array(&[0.0f32, 1.0, 0.0, 0.0], [4])), -1);
/// assert_eq!(y.re.to_vec::<f32>()?, [1.0, 0.0, -1.0, 0.0]);
/// assert_eq!(y.im.to_vec::<f32>()?, [0.0, -1.0, 0.0, 1.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn fft(z: &Complex, axis: isize) -> Complex {
    of_complex("fft", FourierKind::Forward, z, &[axis])
}

/// The inverse of [`fft`]: `y[n]` is the mean of `z[k] exp(2πi nk / len)`. It keeps the shape.
///
/// ```
/// # use lazuli::fft::{Complex, ifft};
/// # let gpu = lazuli::Device::new()?;
/// let y = ifft(&Complex::from_real(gpu.ones([4], lazuli::DType::F32)), -1);
/// assert_eq!(y.re.to_vec::<f32>()?, [1.0, 0.0, 0.0, 0.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn ifft(z: &Complex, axis: isize) -> Complex {
    of_complex("ifft", FourierKind::Inverse, z, &[axis])
}

/// The [`fft`] of a real array, without the negative frequencies, which are the conjugates of the others. An `axis` of
/// `len` becomes one of `len / 2 + 1`.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let y = lazuli::fft::rfft(&gpu.ones([3, 4], lazuli::DType::F32), -1);
/// assert_eq!(y.shape(), [3, 3]);
/// assert_eq!(y.re.at(0, 0).to_vec::<f32>()?, [4.0, 0.0, 0.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn rfft(x: &Array, axis: isize) -> Complex {
    of_real("rfft", x, &[axis])
}

/// The inverse of [`rfft`]. An `axis` of `len / 2 + 1` becomes one of `len`, which may be even or odd.
///
/// A real signal has no imaginary part in bin 0, nor in the last bin if `len` is even, so those are ignored.
///
/// ```
/// # use lazuli::fft::{Complex, irfft};
/// # let gpu = lazuli::Device::new()?;
/// let spectrum = Complex::from_real(gpu.array(&[0.0f32, 2.0, 0.0], [3]));
/// assert_eq!(irfft(&spectrum, 4, -1).to_vec::<f32>()?, [1.0, 0.0, -1.0, 0.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn irfft(z: &Complex, len: usize, axis: isize) -> Array {
    to_real("irfft", z, len, &[axis])
}

/// The [`fft`] along each of `axes`. It keeps the shape.
///
/// ```
/// # use lazuli::fft::{Complex, fftn};
/// # let gpu = lazuli::Device::new()?;
/// let image = Complex::from_real(gpu.array(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]));
/// assert_eq!(fftn(&image, [-2, -1]).re.to_vec::<f32>()?, [10.0, -2.0, -4.0, 0.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn fftn(z: &Complex, axes: impl AsRef<[isize]>) -> Complex {
    of_complex("fftn", FourierKind::Forward, z, axes.as_ref())
}

/// The inverse of [`fftn`]. It keeps the shape.
///
/// ```
/// # use lazuli::fft::{Complex, ifftn};
/// # let gpu = lazuli::Device::new()?;
/// let spectrum = Complex::from_real(gpu.array(&[10.0f32, -2.0, -4.0, 0.0], [2, 2]));
/// assert_eq!(ifftn(&spectrum, [0, 1]).re.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn ifftn(z: &Complex, axes: impl AsRef<[isize]>) -> Complex {
    of_complex("ifftn", FourierKind::Inverse, z, axes.as_ref())
}

/// The [`rfft`] along the last of `axes`, whose `len` becomes `len / 2 + 1`, and the [`fft`] along the others.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let images = gpu.ones([5, 32, 48], lazuli::DType::F32);
/// assert_eq!(lazuli::fft::rfftn(&images, [1, 2]).shape(), [5, 32, 25]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn rfftn(x: &Array, axes: impl AsRef<[isize]>) -> Complex {
    of_real("rfftn", x, axes.as_ref())
}

/// The inverse of [`rfftn`]. The last of `axes` has `len / 2 + 1` bins, and becomes `len` long.
///
/// ```
/// # use lazuli::fft::{irfftn, rfftn};
/// # let gpu = lazuli::Device::new()?;
/// let image = gpu.array(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]);
/// assert_eq!(irfftn(&rfftn(&image, [0, 1]), 2, [0, 1]).to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn irfftn(z: &Complex, len: usize, axes: impl AsRef<[isize]>) -> Array {
    to_real("irfftn", z, len, axes.as_ref())
}

#[track_caller]
fn of_complex(operation: &str, kind: FourierKind, z: &Complex, axes: &[isize]) -> Complex {
    z.check(operation);
    let mut z = z.map(|part| part.astype(DType::F32));
    for axis in distinct_axes(operation, &z.re, axes) {
        z = complex(transform(operation, kind, &[&z.re, &z.im], axis, z.shape()[axis]));
    }
    z
}

#[track_caller]
fn of_real(operation: &str, x: &Array, axes: &[isize]) -> Complex {
    let (last, others) = split_last(operation, x, axes);
    let half = transform(operation, FourierKind::RealForward, &[&x.astype(DType::F32)], last, x.shape()[last]);
    of_complex(operation, FourierKind::Forward, &complex(half), others)
}

#[track_caller]
fn to_real(operation: &str, z: &Complex, len: usize, axes: &[isize]) -> Array {
    let ((last, others), bins) = (split_last(operation, &z.re, axes), len / 2 + 1);
    assert!(
        z.shape()[last] == bins,
        "{operation}: {len} samples have {bins} bins, but axis {last} of {:?} has {}",
        z.re,
        z.shape()[last]
    );
    let z = of_complex(operation, FourierKind::Inverse, z, others);
    transform(operation, FourierKind::RealInverse, &[&z.re, &z.im], last, len).remove(0)
}

/// The numbers of some `axes` of `x`, none of which may come twice.
#[track_caller]
pub(super) fn distinct_axes(operation: &str, x: &Array, axes: &[isize]) -> Vec<usize> {
    let mut numbers = Vec::new();
    for &axis in axes {
        let number = x.axis(operation, axis);
        assert!(!numbers.contains(&number), "{operation}: {axes:?} names axis {number} of {x:?} twice");
        numbers.push(number);
    }
    numbers
}

/// The number of the last of `axes`, and the others.
#[track_caller]
fn split_last<'a>(operation: &str, x: &Array, axes: &'a [isize]) -> (usize, &'a [isize]) {
    let Some(last) = distinct_axes(operation, x, axes).pop() else { panic!("{operation}: no axis of {x:?} is given") };
    (last, &axes[..axes.len() - 1])
}

fn complex(parts: Vec<Array>) -> Complex {
    let [re, im] = parts.try_into().expect("a complex result has two parts");
    Complex { re, im }
}

/// Adds one transform of the f32 `parts` to the graph. The signal has `len` samples.
#[track_caller]
fn transform(operation: &str, kind: FourierKind, parts: &[&Array], axis: usize, len: usize) -> Vec<Array> {
    let (x, most) = (parts[0], Fourier::MAX_LEN);
    assert!(
        (1..=most).contains(&len),
        "{operation}: the length along axis {axis} of {x:?} is {len}, and must be from 1 to {most}"
    );
    let is_inverse = matches!(kind, FourierKind::Inverse | FourierKind::RealInverse);
    let scale = if is_inverse { (1.0 / len as f64) as f32 } else { 1.0 };
    let fourier = Fourier { kind, rows: Rows { len, ..Rows::along(x.shape(), axis) }, scale: scale.to_bits() };
    let result = Spec::new(DType::F32, &x.shape_with(axis, &[fourier.result_rows().len]));
    x.device().parts(Op::Fourier(fourier), x.device().ids(parts.iter().copied()), &vec![result; fourier.parts()])
}
