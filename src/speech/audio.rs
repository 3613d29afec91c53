//! Sound as Whisper hears it, and the decoding of audio files.

use super::resample::Converter;
use crate::{Error, Result};
use std::io::{Cursor, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3, CODEC_ID_OPUS,
};
use symphonia::core::errors::Error as Failure;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::units::Duration;

const ADVICE: &str = "Convert it to FLAC or WAV, as with `ffmpeg -i INPUT output.flac`";

/// A recording in memory, as one channel of 16,000 samples a second. An hour takes 230 MB.
///
/// ```
/// let stereo = vec![0.0; 2 * 44_100];
/// let audio = lazuli::speech::Audio::from_samples(&stereo, 44_100, 2)?;
/// assert_eq!((audio.samples().len(), audio.seconds()), (16_000, 1.0));
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Audio(Vec<f32>);

impl std::fmt::Debug for Audio {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Audio({} s)", self.seconds())
    }
}

impl Audio {
    /// The samples in a second.
    pub const SAMPLE_RATE: u32 = 16_000;

    /// Decodes the sound in a file. Its contents give its format, whatever its name.
    ///
    /// It takes WAV, AIFF, CAF, FLAC, MP3, Ogg, MP4 and Matroska, with any codec of theirs that symphonia decodes. Opus
    /// is not among those.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            return Err(Error::file(path, "it is a folder, not an audio file"));
        }
        let file = std::fs::File::open(path).map_err(|error| Error::file(path, error))?;
        decode(Box::new(file)).map(Self).map_err(|cause| Error::file(path, cause))
    }

    /// As [`Audio::open`], for the bytes of a file.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        decode(Box::new(Cursor::new(bytes))).map(Self).map_err(unusable)
    }

    /// Takes `samples` from -1 to 1 of any number of interleaved `channels`, at a `rate` from 1,000 to 768,000 Hz.
    pub fn from_samples(samples: &[f32], rate: u32, channels: usize) -> Result<Self> {
        let mut converter = Converter::new(rate).map_err(unusable)?;
        converter.push(samples, channels).map_err(unusable)?;
        Ok(Self(converter.finish()))
    }

    /// The mean of the channels, at [`Audio::SAMPLE_RATE`].
    pub fn samples(&self) -> &[f32] {
        &self.0
    }

    /// How long it lasts.
    pub fn seconds(&self) -> f64 {
        self.0.len() as f64 / f64::from(Self::SAMPLE_RATE)
    }
}

fn unusable(cause: String) -> Error {
    Error::Invalid(format!("the audio cannot be used: {cause}"))
}

/// The audio track of a file.
struct Track {
    id: u32,
    decoder: Box<dyn AudioDecoder>,
    /// The most that may be cut from its end.
    padding: Duration,
}

fn track(file: &dyn FormatReader) -> Result<Track, String> {
    let track =
        file.default_track(TrackType::Audio).ok_or_else(|| format!("it has no sound in a known codec. {ADVICE}"))?;
    let codec = track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or("its track names no codec")?;
    if codec.codec == CODEC_ID_OPUS {
        return Err(format!("its codec is Opus, which is not supported. {ADVICE}"));
    }
    let decoder = symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default());
    let decoder = decoder.map_err(|error| match codec.codec {
        CODEC_ID_AAC => format!("only AAC-LC of one or two channels is supported ({error}). {ADVICE}"),
        _ => format!("its sound cannot be decoded ({error}). {ADVICE}"),
    })?;
    // symphonia cuts off all that follows the length which an MP3 file states, or which it guesses from the bit rate.
    // That length is too short if files were joined, or if the rate varies.
    let is_mpeg = [CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3].contains(&codec.codec);
    let padding = Duration::new(if is_mpeg { track.padding.unwrap_or(0).into() } else { u64::MAX });
    Ok(Track { id: track.id, decoder, padding })
}

/// Some damaged headers make symphonia panic. Nothing that it has touched is used afterwards.
fn decode(source: Box<dyn MediaSource + '_>) -> Result<Vec<f32>, String> {
    catch_unwind(AssertUnwindSafe(|| decode_packets(source))).unwrap_or_else(|_| Err("it is damaged".into()))
}

fn decode_packets(source: Box<dyn MediaSource + '_>) -> Result<Vec<f32>, String> {
    let stream = MediaSourceStream::new(source, Default::default());
    let mut file = symphonia::default::get_probe()
        .probe(&Default::default(), stream, Default::default(), Default::default())
        .map_err(|error| format!("it is damaged, or in no known audio format ({error}). {ADVICE}"))?;
    let mut sound = track(&*file)?;
    let (mut converter, mut samples, mut piece) = (Converter::new(Audio::SAMPLE_RATE)?, Vec::new(), Vec::new());
    let mut seconds = 0.0;
    loop {
        let damaged = move |error| format!("it is damaged after {seconds:.1} seconds ({error})");
        let mut packet = match file.next_packet() {
            Ok(Some(packet)) if packet.track_id == sound.id => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            // A recorder that writes to a pipe, or is stopped, leaves a header that promises more than there is.
            Err(Failure::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            // Another Ogg stream follows.
            Err(Failure::ResetRequired) => {
                sound = track(&*file)?;
                continue;
            }
            Err(error) => return Err(damaged(error)),
        };
        if packet.trim_end > sound.padding {
            packet.trim_end = Duration::ZERO;
        }
        let decoded = sound.decoder.decode(&packet).map_err(damaged)?;
        let (rate, channels) = (decoded.spec().rate(), decoded.spec().channels().count());
        if rate != converter.rate {
            samples.extend(std::mem::replace(&mut converter, Converter::new(rate)?).finish());
        }
        decoded.copy_to_vec_interleaved(&mut piece);
        converter.push(&piece, channels)?;
        seconds += decoded.frames() as f64 / f64::from(rate);
    }
    let mut last = converter.finish();
    last.splice(..0, samples);
    if last.is_empty() { Err("it has no samples".into()) } else { Ok(last) }
}
