//! A loaded Whisper model, and its way through a recording.

use super::config::Config;
use super::decoding::Decoding;
use super::network::{Encoded, Network, move_channels_last};
use super::rules::Rules;
use super::segments::{Span, split};
use super::spectrogram::{Analyzer, FRAMES_PER_SECOND};
use super::tokens::Tokens;
use super::{Audio, Segment, Transcript};
use crate::lm::{LoadOptions, Tokenizer, pretrained};
use crate::{Device, Error, Result};
use std::path::Path;

/// What Whisper writes down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// What is said, in its own language.
    Transcribe,
    /// What is said, in English.
    Translate,
}

/// Choices for [`Whisper::transcribe`]. Fill in the rest with `..TranscribeOptions::default()`.
pub struct TranscribeOptions<'a> {
    /// The spoken language, as a code such as `fr` or a name such as `French`. By default it is the one that the
    /// model's files set or, if they set none, it is detected in the first window.
    pub language: Option<&'a str>,
    /// By default it is the one that the model's files set, which is nearly always to transcribe.
    pub task: Option<Task>,
    /// Whether the model times its segments, as it does by default. If not, the recording must fit in one window.
    pub timestamps: bool,
    /// Told after each window the seconds that are done, and the seconds in all.
    pub progress: &'a dyn Fn(f64, f64),
}

impl Default for TranscribeOptions<'_> {
    fn default() -> Self {
        Self { language: None, task: None, timestamps: true, progress: &|_, _| {} }
    }
}

/// A Whisper model on a device.
pub struct Whisper {
    config: Config,
    tokens: Tokens,
    tokenizer: Tokenizer,
    analyzer: Analyzer,
    decoding: Decoding,
}

impl Whisper {
    /// Loads a Hugging Face folder, and puts its weights on the GPU.
    ///
    /// Activations have the dtype of the weights, unless `options` has another. Any other architecture, or a setting
    /// that it would have to ignore, is an error that names it.
    pub fn load(device: &Device, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let (path, folder) = (path.as_ref(), pretrained::folder(path.as_ref())?);
        let (config, forced) = pretrained::parse(folder, "config.json", |json| {
            Ok((Config::parse(json)?, json["forced_decoder_ids"].clone()))
        })?;
        pretrained::parse_optional(folder, "preprocessor_config.json", |json| config.check_preprocessor(json))?;
        pretrained::parse_optional(folder, "processor_config.json", |json| {
            config.check_preprocessor(&json["feature_extractor"])
        })?;
        let tokens = pretrained::parse(folder, "generation_config.json", |json| Tokens::parse(json, &config, &forced))?;
        let tokenizer = Tokenizer::load(folder)?;

        let mut weights = pretrained::weights(device, path, |name| Some(name.trim_start_matches("model.").into()))?;
        move_channels_last(&mut weights);
        // As in transformers, an output layer that is stored is used, even if the config ties it to the embedding.
        let tied = config.tied && !weights.contains_key("proj_out.weight");
        let mut network = Network::new(device, &Config { tied, ..config });
        let dtype = pretrained::load(device, &mut network, weights, path, options)?;
        let decoding = Decoding::new(device, network, Rules::new(device, &tokens, config.vocabulary)?, dtype);
        Ok(Self { analyzer: Analyzer::new(device, &config)?, config, tokens, tokenizer, decoding })
    }

    /// The codes of the languages that it knows, such as `en`.
    pub fn languages(&self) -> Vec<&str> {
        self.tokens.codes()
    }

    /// Writes down what is said in `audio`, of any length.
    ///
    /// It goes through the recording in windows of 30 seconds, each from the end of the last whole segment, and always
    /// takes the likeliest token. Its GPU memory does not depend on the length.
    pub fn transcribe(&self, audio: &Audio, options: &TranscribeOptions) -> Result<Transcript> {
        let mut language = self.tokens.language(options.language).map_err(Error::Invalid)?;
        let task = self.tokens.task(options.task).map_err(Error::Invalid)?;
        let (seconds, window) = (audio.seconds(), self.config.window);
        if audio.samples().is_empty() {
            return Err(Error::Invalid("the audio has no samples".into()));
        } else if !options.timestamps && seconds > to_seconds(window) {
            let limit = to_seconds(window);
            return Err(Error::Invalid(format!(
                "the audio lasts {seconds:.2} s, and more than {limit} s need timestamps"
            )));
        }

        let (spectrogram, mut segments, mut start) = (self.analyzer.analyze(audio)?, Vec::new(), 0);
        while start < spectrogram.frames {
            let encoded = self.decoding.encode(spectrogram.window(start))?;
            if language.is_none() {
                language = self.detect_language(&encoded)?;
            }
            let no_timestamps = (!options.timestamps).then_some(self.tokens.no_timestamps);
            let prompt = Vec::from_iter([Some(self.tokens.start), language, task, no_timestamps].into_iter().flatten());
            let limit = self.tokens.max_new.min(self.config.context - prompt.len());
            let tokens = self.decoding.generate(&encoded, &prompt, options.timestamps, self.tokens.end, limit)?;

            let (spans, resume) = split(&tokens, self.tokens.first_timestamp());
            for span in spans {
                segments.push(self.segment(span, start, seconds)?);
            }
            start += resume.unwrap_or(window);
            (options.progress)(
                if start < spectrogram.frames { to_seconds(start).min(seconds) } else { seconds },
                seconds,
            );
        }
        let text = self.text(segments.iter().flat_map(|segment| &segment.tokens))?;
        Ok(Transcript { text, segments, language: self.tokens.code(language).to_owned() })
    }

    /// The token of the likeliest language, unless the model knows only English.
    fn detect_language(&self, encoded: &Encoded) -> Result<Option<u32>> {
        let candidates = Vec::from_iter(self.tokens.languages.values().copied());
        let detect = || self.decoding.choose_among(encoded, &[self.tokens.start], &candidates);
        (!candidates.is_empty()).then(detect).transpose()
    }

    /// A span of the window from frame `offset` on, in a recording of so many `seconds`.
    fn segment(&self, span: Span, offset: usize, seconds: f64) -> Result<Segment> {
        let start = to_seconds(offset + span.start);
        let window_end = to_seconds(offset + self.config.window).min(seconds).max(start);
        let end = span.end.map_or(window_end, |frame| to_seconds(offset + frame));
        Ok(Segment { start, end, text: self.text(span.tokens)?, tokens: span.tokens.to_vec() })
    }

    /// The text of `tokens`, without the special ones and the timestamps.
    fn text<'a>(&self, tokens: impl IntoIterator<Item = &'a u32>) -> Result<String> {
        let spoken = Vec::from_iter(tokens.into_iter().copied().filter(|&token| token < self.tokens.end));
        Ok(self.tokenizer.decode(&spoken)?.trim().to_owned())
    }
}

fn to_seconds(frames: usize) -> f64 {
    frames as f64 / FRAMES_PER_SECOND
}
