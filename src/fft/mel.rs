//! Mel filters, which sum the bins of a spectrum into bands of equal width in pitch.

use crate::{Array, Device};

/// A formula for the pitch of a frequency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MelScale {
    /// Linear up to 1 kHz, and logarithmic from there. Whisper uses it.
    Slaney,
    /// `2595 log10(1 + hertz / 700)`.
    Htk,
}

impl MelScale {
    /// Slaney's scale is linear up to this frequency, which is this many mels.
    const KNEE: (f64, f64) = (1000.0, 15.0);
    /// From there, a frequency that is this many times higher is this many mels higher.
    const STEP: (f64, f64) = (6.4, 27.0);

    fn mels(self, hertz: f64) -> f64 {
        let ((knee_hertz, knee_mels), (ratio, step)) = (Self::KNEE, Self::STEP);
        match self {
            Self::Slaney if hertz < knee_hertz => hertz / knee_hertz * knee_mels,
            Self::Slaney => knee_mels + step * (hertz / knee_hertz).log(ratio),
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        let ((knee_hertz, knee_mels), (ratio, step)) = (Self::KNEE, Self::STEP);
        match self {
            Self::Slaney if mels < knee_mels => mels / knee_mels * knee_hertz,
            Self::Slaney => knee_hertz * ratio.powf((mels - knee_mels) / step),
            Self::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
        }
    }
}

/// A bank of triangular filters whose peaks are evenly spaced in mels. Each falls to zero at its neighbours' peaks.
///
/// ```
/// # use lazuli::fft::{MelFilters, MelScale};
/// # let gpu = lazuli::Device::new()?;
/// let whisper = MelFilters::new(16_000.0, 400, 80);
/// assert_eq!(whisper.matrix(&gpu).shape(), [201, 80]);
/// let telephone = MelFilters { low: 300.0, high: 3400.0, scale: MelScale::Htk, ..whisper };
/// assert_eq!(telephone.matrix(&gpu).at(0, 0).max(..).item::<f32>()?, 0.0);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MelFilters {
    /// Samples in a second.
    pub sample_rate: f64,
    /// The samples of a frame, whose spectrum has `n_fft / 2 + 1` bins.
    pub n_fft: usize,
    /// How many filters there are.
    pub bands: usize,
    /// Where the first filter starts, in hertz.
    pub low: f64,
    /// Where the last filter ends, in hertz.
    pub high: f64,
    /// The scale on which the peaks are evenly spaced.
    pub scale: MelScale,
    /// Whether each triangle has an area of 1, which is Slaney's normalization. Otherwise its height is 1.
    pub unit_area: bool,
}

impl MelFilters {
    /// Filters of unit area on Slaney's scale, from 0 to half of the sample rate.
    pub fn new(sample_rate: f64, n_fft: usize, bands: usize) -> Self {
        Self { sample_rate, n_fft, bands, low: 0.0, high: sample_rate / 2.0, scale: MelScale::Slaney, unit_area: true }
    }

    /// The weights, as f32 of `[n_fft / 2 + 1, bands]`. A spectrogram's `matmul` with them is its mel spectrogram. They
    /// are computed on the CPU, so keep the array if you need it often.
    #[track_caller]
    pub fn matrix(&self, device: &Device) -> Array {
        let Self { sample_rate, n_fft, bands, low, high, scale, unit_area } = *self;
        assert!(
            sample_rate > 0.0 && n_fft > 0 && 0.0 <= low && low < high && high.is_finite(),
            "MelFilters: {self:?} needs a positive sample rate and n_fft, and 0 <= low < high"
        );
        let (first, step) = (scale.mels(low), (scale.mels(high) - scale.mels(low)) / (bands + 1) as f64);
        let corners = Vec::from_iter((0..bands + 2).map(|corner| scale.hertz(first + step * corner as f64)));
        let weights = (0..=n_fft / 2).flat_map(|bin| {
            let hertz = bin as f64 * sample_rate / n_fft as f64;
            corners.array_windows().map(move |&[start, peak, end]| {
                let triangle = f64::min((hertz - start) / (peak - start), (end - hertz) / (end - peak)).max(0.0);
                (triangle * if unit_area { 2.0 / (end - start) } else { 1.0 }) as f32
            })
        });
        device.from_vec(weights.collect(), [n_fft / 2 + 1, bands])
    }
}
