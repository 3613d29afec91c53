//! The short-time Fourier transform and its inverse.

use super::{Complex, irfft, rfft};
use crate::ops::operand::fixed;
use crate::{Array, DType, custom_vjp};

/// A sample cannot be recovered if the squares of the windows over it add up to less than this, which is PyTorch's
/// bound.
const LEAST_COVER: f64 = 1e-11;

/// How [`stft`] and [`istft`] cut a signal into frames.
///
/// ```
/// # use lazuli::fft::{Stft, Symmetry, hann, stft};
/// # let gpu = lazuli::Device::new()?;
/// let (signal, window) = (gpu.linspace(0.0, 1.0, 1600), hann(&gpu, 400, Symmetry::Periodic));
/// assert_eq!(stft(&signal, &Stft::new(&window, 160)).shape(), [11, 201]);
/// assert_eq!(stft(&signal, &Stft::new(&window, 160).n_fft(512).uncentered()).shape(), [7, 257]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Stft {
    window: Array,
    hop: usize,
    is_centered: bool,
}

impl Stft {
    /// Frames as long as the vector `window`, which multiplies each, and `hop` samples apart.
    ///
    /// Frame `t` is centered on sample `t * hop`. To that end the signal is reflected at both ends, as in PyTorch.
    #[track_caller]
    pub fn new(window: &Array, hop: usize) -> Self {
        assert!(window.ndim() == 1 && window.size() > 0, "Stft: the window {window:?} must be a vector, and not empty");
        assert!(hop > 0, "Stft: the hop is 0");
        Self { window: window.astype(DType::F32), hop, is_centered: true }
    }

    /// Makes the frames `n_fft` long, by padding the window with zeros on both sides.
    #[track_caller]
    pub fn n_fft(self, n_fft: usize) -> Self {
        let Some(padding) = n_fft.checked_sub(self.window.size()) else {
            panic!("Stft: the window {:?} is longer than n_fft, which is {n_fft}", self.window)
        };
        Self { window: self.window.pad(0, padding / 2, padding - padding / 2, fixed(0)), ..self }
    }

    /// Makes frame `t` start at sample `t * hop`, so that the signal is not padded.
    pub fn uncentered(self) -> Self {
        Self { is_centered: false, ..self }
    }

    /// The samples that are added at each end of the signal.
    fn margin(&self) -> usize {
        if self.is_centered { self.window.size() / 2 } else { 0 }
    }
}

/// The [`rfft`] of each frame of a real signal: `[..., samples]` gives `[..., frames, n_fft / 2 + 1]`. PyTorch has
/// those two axes the other way round.
///
/// There are `1 + samples / hop` centered frames of an even length, and `1 + (samples - n_fft) / hop` uncentered ones.
/// The frames are never stored.
///
/// ```
/// # use lazuli::fft::{Stft, stft};
/// # let gpu = lazuli::Device::new()?;
/// let pairs = Stft::new(&gpu.ones([2], lazuli::DType::F32), 1).uncentered();
/// let spectra = stft(&gpu.array(&[1.0f32, 2.0, 4.0], [3]), &pairs);
/// assert_eq!(spectra.re.to_vec::<f32>()?, [3.0, -1.0, 6.0, -2.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn stft(signal: &Array, settings: &Stft) -> Complex {
    let (n_fft, hop, margin) = (settings.window.size(), settings.hop, settings.margin());
    let least = if settings.is_centered { margin + 1 } else { n_fft };
    assert!(
        signal.shape()[signal.axis("stft", -1)] >= least,
        "stft: frames of {n_fft} need at least {least} samples along the last axis of {signal:?}"
    );
    let padded = signal.astype(DType::F32).pad_reflect(-1, margin, margin);
    // The gradient of a gather would have to sort its indices.
    let frames = custom_vjp(padded, |x| frames(&x, n_fft, hop), |x, _, g| resized(&overlap_add(&g, hop), x.dim(-1)));
    rfft(&(frames * &settings.window), -1)
}

/// The inverse of [`stft`]: `[..., frames, n_fft / 2 + 1]` gives `[..., samples]`. If no signal has these spectra, it
/// gives the one that comes nearest, by least squares.
///
/// A sample that no window covers is 0. Such are those past the last frame, and the first under an uncentered Hann
/// window.
///
/// ```
/// # use lazuli::fft::{Stft, Symmetry, hann, istft, stft};
/// # let gpu = lazuli::Device::new()?;
/// let (signal, settings) = (gpu.linspace(0.0, 1.0, 100), Stft::new(&hann(&gpu, 16, Symmetry::Periodic), 4));
/// let again = istft(&stft(&signal, &settings), 100, &settings);
/// assert!((again - signal).abs().max(..).item::<f32>()? < 1e-6);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn istft(spectra: &Complex, samples: usize, settings: &Stft) -> Array {
    spectra.check("istft");
    let (Stft { window, hop, .. }, n_fft, margin) = (settings, settings.window.size(), settings.margin());
    assert!(
        matches!(*spectra.shape(), [.., frames, bins] if frames > 0 && bins == n_fft / 2 + 1),
        "istft: {:?} must end in one or more frames of {} bins, since n_fft is {n_fft}",
        spectra.re,
        n_fft / 2 + 1
    );
    let frames = irfft(spectra, n_fft, -1) * window;
    let squares = window.square().broadcast_to([frames.dim(-2), n_fft]);
    let [sum, cover] = [frames, squares].map(|x| resized(&overlap_add(&x, *hop), margin + samples).slice(-1, margin..));
    let is_covered = cover.greater(fixed(LEAST_COVER));
    is_covered.select(sum / is_covered.select(cover, fixed(1)), fixed(0))
}

/// `x`, cut off or padded with zeros to have `len` samples.
fn resized(x: &Array, len: usize) -> Array {
    let kept = x.dim(-1).min(len);
    x.slice(-1, ..kept).pad(-1, 0, len - kept, fixed(0))
}

/// `[..., samples]` as `[..., frames, len]`.
fn frames(x: &Array, len: usize, hop: usize) -> Array {
    let starts = x.device().iota(1 + (x.dim(-1) - len) / hop) * hop.min(x.dim(-1));
    x.take_trusted(&(starts.expand_dims(1) + x.device().iota(len)), x.ndim() - 1)
}

/// The sum of `[..., frames, len]`, each `hop` samples after the one before. Zeros make it a whole number of hops long.
fn overlap_add(frames: &Array, hop: usize) -> Array {
    let (batch, count, pieces) = (&frames.shape()[..frames.ndim() - 2], frames.dim(-2), frames.dim(-1).div_ceil(hop));
    let shape = |sizes: &[usize]| [batch, sizes].concat();
    // Row `p` gets piece `p` of every frame, and then zeros. Read as rows that are one hop shorter, each starts one hop
    // later than the one above.
    let rows = resized(frames, pieces * hop).reshape(shape(&[count, pieces, hop])).swap_axes(-3, -2);
    let flat = rows.pad(-2, 0, pieces, fixed(0)).reshape(shape(&[pieces * (count + pieces) * hop]));
    let len = (count + pieces - 1) * hop;
    flat.slice(-1, ..pieces * len).reshape(shape(&[pieces, len])).sum(-2)
}
