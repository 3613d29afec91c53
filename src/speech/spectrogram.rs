//! Whisper's log-mel spectrogram, one window at a time, so that its memory does not grow with the recording.

use super::Audio;
use super::config::Config;
use crate::fft::{MelFilters, Stft, Symmetry, hann, stft};
use crate::{Array, Compiled, Device, Result, compile};

/// The samples of a frame, and those from one frame to the next.
pub const N_FFT: usize = 400;
pub const HOP: usize = 160;
pub const FRAMES_PER_SECOND: f64 = Audio::SAMPLE_RATE as f64 / HOP as f64;
/// Levels are powers of ten. None is below this one, or further below the loudest of the recording than the range.
const SILENCE: f32 = -10.0;
const DYNAMIC_RANGE: f32 = 8.0;

/// Makes the spectrograms of one model.
pub struct Analyzer {
    device: Device,
    window: usize,
    /// From the samples of a window to its levels, as `[frames, bands]`.
    levels: Compiled<Array, Array>,
}

/// The spectrogram of a recording. One that is shorter than a window is filled up with silence.
pub struct Spectrogram<'a> {
    analyzer: &'a Analyzer,
    samples: &'a [f32],
    /// The greatest level in all its windows.
    loudest: Array,
    pub frames: usize,
}

impl Analyzer {
    pub fn new(device: &Device, config: &Config) -> Result<Self> {
        let filters = MelFilters::new(Audio::SAMPLE_RATE.into(), N_FFT, config.bands).matrix(device);
        let taper = hann(device, N_FFT, Symmetry::Periodic);
        device.eval([&filters, &taper])?;
        let levels = compile(move |samples: Array| {
            let power = stft(&samples, &Stft::new(&taper, HOP).uncentered()).abs_squared();
            power.matmul(&filters).log10().maximum(SILENCE)
        });
        Ok(Self { device: device.clone(), window: config.window, levels })
    }

    /// Goes through `audio` once, to find how loud it gets.
    pub fn analyze<'a>(&'a self, audio: &'a Audio) -> Result<Spectrogram<'a>> {
        let (samples, frames) = (audio.samples(), (audio.samples().len() / HOP).max(self.window));
        let mut spectrogram = Spectrogram { analyzer: self, samples, loudest: self.device.scalar(SILENCE), frames };
        for start in (0..frames).step_by(self.window) {
            let loudest = spectrogram.is_frame(start).select(spectrogram.levels(start), SILENCE).max(..);
            spectrogram.loudest = spectrogram.loudest.maximum(loudest);
            spectrogram.loudest.eval_async()?;
        }
        Ok(spectrogram)
    }
}

impl Spectrogram<'_> {
    /// What the encoder takes for the window from frame `start` on, as `[frames, bands]`. Past the end, it is 0.
    pub fn window(&self, start: usize) -> Array {
        let levels = self.levels(start).maximum(&self.loudest - DYNAMIC_RANGE);
        self.is_frame(start).select((levels + 4.0) / 4.0, 0)
    }

    /// Which frames of the window from `start` on exist, as `[frames, 1]`.
    fn is_frame(&self, start: usize) -> Array {
        let Analyzer { device, window, .. } = self.analyzer;
        device.arange(*window).less((self.frames - start).min(*window)).expand_dims(1)
    }

    /// Frames are centered on their sample, and the recording is reflected at both of its ends.
    fn levels(&self, start: usize) -> Array {
        let Analyzer { device, window, levels } = self.analyzer;
        let (last, len) = (self.samples.len().max(window * HOP) - 1, (window - 1) * HOP + N_FFT);
        let samples = (start * HOP..start * HOP + len).map(|place| {
            let place = place.abs_diff(N_FFT / 2);
            self.samples.get(last.abs_diff(last.abs_diff(place))).copied().unwrap_or(0.0)
        });
        levels.call(device.from_vec(samples.collect(), [len]))
    }
}
