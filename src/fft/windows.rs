//! Windows, which taper a frame before it is transformed. They are computed on the CPU, in f64.

use crate::{Array, Device};
use std::f64::consts::TAU;

/// Where a window ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symmetry {
    /// One sample before the end of its period, as spectra need. This is PyTorch's default.
    Periodic,
    /// At the value with which it starts, as filters need. NumPy's windows are like this.
    Symmetric,
}

/// The Hann window, `0.5 - 0.5 cos(x)` over one period, as f32 of `[len]`.
///
/// ```
/// # use lazuli::fft::{Symmetry, hann};
/// # let gpu = lazuli::Device::new()?;
/// assert_eq!(hann(&gpu, 4, Symmetry::Periodic).to_vec::<f32>()?, [0.0, 0.5, 1.0, 0.5]);
/// assert_eq!(hann(&gpu, 4, Symmetry::Symmetric).to_vec::<f32>()?, [0.0, 0.75, 0.75, 0.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
pub fn hann(device: &Device, len: usize, symmetry: Symmetry) -> Array {
    sum_of_cosines(device, len, symmetry, &[0.5, -0.5])
}

/// The Hamming window, `0.54 - 0.46 cos(x)` over one period, as f32 of `[len]`.
///
/// ```
/// # use lazuli::fft::{Symmetry, hamming};
/// # let gpu = lazuli::Device::new()?;
/// assert_eq!(hamming(&gpu, 3, Symmetry::Symmetric).to_vec::<f32>()?, [0.08, 1.0, 0.08]);
/// # Ok::<(), lazuli::Error>(())
/// ```
pub fn hamming(device: &Device, len: usize, symmetry: Symmetry) -> Array {
    sum_of_cosines(device, len, symmetry, &[0.54, -0.46])
}

/// The Blackman window, `0.42 - 0.5 cos(x) + 0.08 cos(2x)` over one period, as f32 of `[len]`.
///
/// ```
/// # use lazuli::fft::{Symmetry, blackman};
/// # let gpu = lazuli::Device::new()?;
/// assert_eq!(blackman(&gpu, 4, Symmetry::Periodic).to_vec::<f32>()?[1..], [0.34, 1.0, 0.34]);
/// # Ok::<(), lazuli::Error>(())
/// ```
pub fn blackman(device: &Device, len: usize, symmetry: Symmetry) -> Array {
    sum_of_cosines(device, len, symmetry, &[0.42, -0.5, 0.08])
}

/// A window of one sample is 1, as in NumPy and PyTorch.
fn sum_of_cosines(device: &Device, len: usize, symmetry: Symmetry, weights: &[f64]) -> Array {
    let period = len as f64 - f64::from(symmetry == Symmetry::Symmetric);
    let sample = |n: usize| {
        let terms = weights.iter().enumerate().map(|(k, weight)| weight * (TAU * (k * n) as f64 / period).cos());
        if len == 1 { 1.0 } else { terms.sum::<f64>() as f32 }
    };
    device.from_vec((0..len).map(sample).collect(), [len])
}
