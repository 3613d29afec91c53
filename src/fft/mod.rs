//! Fourier transforms of any length along any axes, and the short-time transform with its windows and mel filters.
//!
//! ```
//! use lazuli::fft;
//! # let gpu = lazuli::Device::new()?;
//! let x = gpu.array(&[1.0f32, 2.0, 3.0, 4.0], [4]);
//! let spectrum = fft::rfft(&x, -1);
//! assert_eq!(spectrum.re.to_vec::<f32>()?, [10.0, -2.0, -2.0]);
//! assert_eq!(spectrum.im.to_vec::<f32>()?, [0.0, 2.0, 0.0]);
//! assert_eq!(fft::irfft(&spectrum, 4, -1).to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), lazuli::Error>(())
//! ```
//!
//! Signs and scales are NumPy's: an inverse divides by the length. Inputs may have any dtype, and results are f32.
//! `docs/fft.md` says what a transform costs, and how accurate it is.

mod complex;
mod frequencies;
mod mel;
mod stft;
mod transforms;
mod windows;

pub use complex::Complex;
pub use frequencies::{fftfreq, fftshift, ifftshift, rfftfreq};
pub use mel::{MelFilters, MelScale};
pub use stft::{Stft, istft, stft};
pub use transforms::{fft, fftn, ifft, ifftn, irfft, irfftn, rfft, rfftn};
pub use windows::{Symmetry, blackman, hamming, hann};
