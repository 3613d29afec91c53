//! The sizes of a Whisper model, from `config.json` and `preprocessor_config.json`.

use super::Audio;
use super::spectrogram::{FRAMES_PER_SECOND, HOP, N_FFT};
use crate::lm::pretrained::Stack;
use crate::lm::settings::{Parsed, require, size};
use serde_json::{Value, json};

/// The encoder has one position, and Whisper one timestamp, for this many frames of the spectrogram.
pub const FRAMES_PER_POSITION: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub encoder: Stack,
    pub decoder: Stack,
    pub bands: usize,
    /// The frames that the encoder takes at once. Every released model takes 3,000, which are 30 seconds.
    pub window: usize,
    /// The most tokens of a window, with its prompt.
    pub context: usize,
    pub vocabulary: usize,
    pub tied: bool,
}

impl Config {
    pub fn parse(json: &Value) -> Parsed<Self> {
        if json["model_type"] != "whisper" {
            return Err(format!(
                "the architecture {} is not supported for speech. Only whisper is",
                json["model_type"]
            ));
        }
        require("setting scale_embedding =", &json["scale_embedding"], &[json!(false)])?;
        let stack = |[layers, heads, hidden]: [&str; 3]| {
            Stack::parse(json, [layers, "d_model", heads, hidden, "activation_function"])
        };
        Ok(Self {
            encoder: stack(["encoder_layers", "encoder_attention_heads", "encoder_ffn_dim"])?,
            decoder: stack(["decoder_layers", "decoder_attention_heads", "decoder_ffn_dim"])?,
            bands: size(json, &["num_mel_bins"], Some(80))?,
            window: size(json, &["max_source_positions"], Some(1500))? * FRAMES_PER_POSITION,
            context: size(json, &["max_target_positions"], Some(448))?,
            vocabulary: size(json, &["vocab_size"], None)?,
            tied: json["tie_word_embeddings"] != false,
        })
    }

    /// Refuses a feature extractor that makes another spectrogram than Whisper's, or one of another size.
    pub fn check_preprocessor(&self, json: &Value) -> Parsed<()> {
        let expected = json!({
            "sampling_rate": Audio::SAMPLE_RATE, "n_fft": N_FFT, "hop_length": HOP, "feature_size": self.bands,
            "chunk_length": self.window as f64 / FRAMES_PER_SECOND, "dither": 0, "padding_value": 0,
            "padding_side": "right", "do_normalize": false,
        });
        let mut expected = expected.as_object().into_iter().flatten();
        expected.try_for_each(|(key, value)| require(key, &json[key], std::slice::from_ref(value)))
    }
}
