//! Speech to text with Whisper, written on the public API alone. `docs/speech.md` is the guide.
//!
//! ```no_run
//! use lazuli::lm::LoadOptions;
//! use lazuli::speech::{Audio, TranscribeOptions, Whisper};
//! # let gpu = lazuli::Device::new()?;
//! let whisper = Whisper::load(&gpu, "whisper-tiny/", &LoadOptions::default())?;
//! let transcript = whisper.transcribe(&Audio::open("interview.mp3")?, &TranscribeOptions::default())?;
//! println!("{}", transcript.text);
//! # Ok::<(), lazuli::Error>(())
//! ```

mod audio;
mod config;
mod decoding;
mod languages;
mod network;
mod resample;
mod rules;
mod segments;
mod spectrogram;
mod tokens;
mod transcript;
mod whisper;

pub use audio::Audio;
pub use transcript::{Segment, Transcript};
pub use whisper::{Task, TranscribeOptions, Whisper};
