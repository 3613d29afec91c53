//! Bringing sound to one channel at Whisper's sample rate, a piece at a time.

use super::Audio;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler, WindowFunction};
use std::ops::RangeInclusive;

/// Wider than what any recorder uses. It keeps a damaged header from taking all memory.
const RATES: RangeInclusive<u32> = 1_000..=768_000;
/// At least this many samples are transformed at once.
const CHUNK: usize = 4096;
const RATE: usize = Audio::SAMPLE_RATE as usize;

/// Takes sound at one rate, and keeps it at [`Audio::SAMPLE_RATE`].
pub struct Converter {
    pub rate: u32,
    /// There is none for sound that has the right rate already.
    resampler: Option<Fft<f32>>,
    /// The samples that do not yet make up a chunk.
    waiting: Vec<f32>,
    taken: u64,
    output: Vec<f32>,
}

fn resampler(rate: usize) -> Result<Fft<f32>, String> {
    // The filter delays the sound by half a chunk, which can be taken off only if it is whole samples at both rates.
    let half = (CHUNK / 2..).find(|half| (half * RATE).is_multiple_of(rate)).expect("a multiple of the rate will do");
    let resampler = Fft::new_custom(rate, RATE, 2 * half, 1, 1, WindowFunction::BlackmanHarris2, FixedSync::Both);
    resampler.map_err(|error| error.to_string())
}

impl Converter {
    pub fn new(rate: u32) -> Result<Self, String> {
        if !RATES.contains(&rate) {
            return Err(format!("its sample rate is {rate} Hz, and must be from {} to {}", RATES.start(), RATES.end()));
        }
        let resampler = (rate != Audio::SAMPLE_RATE).then(|| resampler(rate as usize)).transpose()?;
        Ok(Self { rate, resampler, waiting: Vec::new(), taken: 0, output: Vec::new() })
    }

    /// Adds the mean of the `channels` that are interleaved in `samples`.
    pub fn push(&mut self, samples: &[f32], channels: usize) -> Result<(), String> {
        if channels == 0 || !samples.len().is_multiple_of(channels) {
            return Err(format!("its {} samples do not divide into {channels} channels", samples.len()));
        } else if let Some(sample) = samples.iter().find(|sample| !sample.is_finite()) {
            return Err(format!("one of its samples is {sample}"));
        }
        self.waiting.extend(samples.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
        self.taken += (samples.len() / channels) as u64;
        self.convert_whole_chunks();
        Ok(())
    }

    fn convert_whole_chunks(&mut self) {
        let Some(resampler) = &mut self.resampler else { return self.output.append(&mut self.waiting) };
        let len = resampler.input_frames_next();
        for chunk in self.waiting.chunks_exact(len) {
            let chunk = InterleavedSlice::new(chunk, 1, len).expect("the chunk has that length");
            self.output.extend(resampler.process(&chunk, None).expect("the chunk is whole").take_data());
        }
        self.waiting.drain(..self.waiting.len() / len * len);
    }

    /// All the sound so far. It starts and ends when the input did.
    pub fn finish(mut self) -> Vec<f32> {
        let delay = self.resampler.as_ref().map_or(0, Resampler::output_delay);
        let end = delay + (self.taken * RATE as u64).div_ceil(self.rate.into()) as usize;
        // Silence pushes out what the filter still holds.
        while self.output.len() < end {
            self.waiting.extend([0.0; CHUNK]);
            self.convert_whole_chunks();
        }
        self.output.truncate(end);
        self.output.drain(..delay);
        self.output
    }
}
