//! Whisper, against transformers.

use crate::common::*;
use crate::{assert_refused, copy_of, data, edit};
use lazuli::checkpoint::{self, SaveOptions, Tensor, read_json};
use lazuli::lm::{Embedder, LoadOptions, ModelKind};
use lazuli::quant::Format;
use lazuli::speech::{Audio, Task, TranscribeOptions, Transcript, Whisper};
use lazuli::{DType, Device, Result};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::path::Path;

const TINY: &str = "speech/whisper";

/// The first `samples` of a recording of speech, or all of it.
fn speech(samples: Option<u64>) -> Audio {
    let whole = Audio::open(data("speech/french.flac")).unwrap();
    samples.map_or(whole.clone(), |len| Audio::from_samples(&whole.samples()[..len as usize], 16_000, 1).unwrap())
}

fn load(device: &Device, path: impl AsRef<Path>) -> Result<Whisper> {
    Whisper::load(device, path, &LoadOptions::default())
}

fn transcribe(whisper: &Whisper, audio: &Audio) -> Result<Transcript> {
    whisper.transcribe(audio, &TranscribeOptions::default())
}

/// The tiny model, with `changes` to its `generation_config.json`.
fn changed(device: &Device, changes: Value) -> Whisper {
    let folder = copy_of(TINY);
    edit(&folder, "generation_config.json", changes, &[]);
    load(device, &folder).unwrap()
}

#[test]
fn short_and_long_recordings_give_the_segments_of_transformers() {
    let reference: Value = read_json(&data("speech/whisper.json")).unwrap();
    for case in reference["cases"].as_array().unwrap() {
        let whisper = changed(gpu(), case.get("generation_config").cloned().unwrap_or(json!({})));
        let options = TranscribeOptions {
            language: case["language"].as_str(),
            task: (case["task"] == "translate").then_some(Task::Translate),
            timestamps: case["timestamps"] == true,
            ..TranscribeOptions::default()
        };
        let (audio, mut expected) = (speech(case["samples"].as_u64()), case["expected"].clone());
        let transcript = whisper.transcribe(&audio, &options).unwrap();
        assert_eq!(serde_json::to_value(transcript).unwrap(), expected.take(), "{case}");
    }
}

#[test]
fn progress_rises_to_the_length_and_a_language_may_be_named() {
    let (whisper, audio, told) = (load(gpu(), data(TINY)).unwrap(), speech(None), RefCell::new(Vec::new()));
    let progress = &|done, total| told.borrow_mut().push((done, total));
    let options = TranscribeOptions { language: Some("German"), progress, ..TranscribeOptions::default() };
    assert_eq!(whisper.transcribe(&audio, &options).unwrap().language, "de");
    let told = told.take();
    assert!(told.len() > 2 && told.is_sorted() && told.ends_with(&[(audio.seconds(), audio.seconds())]), "{told:?}");
    assert_eq!((whisper.languages(), ModelKind::of(data(TINY))), (vec!["de", "en", "fr"], Ok(ModelKind::Speech)));
}

#[test]
fn the_language_that_a_fine_tuned_model_sets_replaces_detection() {
    let settings = [
        ("generation_config.json", json!({}), "fr"),
        ("generation_config.json", json!({ "language": "german" }), "de"),
        ("config.json", json!({ "forced_decoder_ids": [[1, 29], [2, 33], [3, 34]] }), "en"),
    ];
    for (file, changes, language) in settings {
        let folder = copy_of(TINY);
        edit(&folder, file, changes, &[]);
        edit(&folder, "generation_config.json", json!({}), &["forced_decoder_ids"]);
        assert_eq!(transcribe(&load(gpu(), &folder).unwrap(), &speech(Some(100))).unwrap().language, language);
    }
}

#[test]
fn a_token_takes_few_dispatches_and_a_second_recording_creates_nothing() {
    let (gpu, audio) = (unrestricted(Default::default()), speech(Some(32_000)));
    let dispatches = [4, 14].map(|limit| {
        // Without its end token or timestamps, the model writes as many tokens as it may.
        let suppressed = Vec::from_iter([27].into_iter().chain(35..136));
        let whisper = changed(&gpu, json!({ "max_new_tokens": limit, "suppress_tokens": suppressed }));
        let options = TranscribeOptions { timestamps: false, ..TranscribeOptions::default() };
        (0..3).for_each(|_| drop(whisper.transcribe(&audio, &options).unwrap()));
        let (before, plans) = (gpu.counters(), gpu.memory().plans);
        assert_eq!(whisper.transcribe(&audio, &options).unwrap().segments[0].tokens.len(), limit);
        let work = gpu.counters() - before;
        assert_eq!((work.buffers_created, work.pipelines_created, work.copied_bytes), (0, 0, 0));
        assert_eq!(gpu.memory().plans, plans);
        work.dispatches
    });
    // Each of the two layers has six products, three norms and two attentions, one of which is merged from parts.
    assert!(dispatches[1] - dispatches[0] <= 10 * (2 * 12 + 6), "{dispatches:?}");
}

#[test]
fn gpu_memory_does_not_grow_with_the_recording_and_is_all_given_back() {
    let gpu = fresh();
    let whisper = load(&gpu, data(TINY)).unwrap();
    let peaks = [1, 4].map(|times| {
        let audio = Audio::from_samples(&speech(None).samples().repeat(times), 16_000, 1).unwrap();
        gpu.reset_peak();
        transcribe(&whisper, &audio).unwrap();
        gpu.memory().peak_bytes
    });
    assert!(peaks[1] <= peaks[0], "{peaks:?}");
    drop(whisper);
    assert_eq!((gpu.memory().nodes, gpu.memory().live_bytes), (0, 0));
}

#[test]
fn half_precision_and_8_bits_start_with_the_same_tokens() {
    let audio = speech(Some(32_000));
    let start = |options: LoadOptions| {
        let transcript = transcribe(&Whisper::load(gpu(), data(TINY), &options).unwrap(), &audio).unwrap();
        (transcript.segments[0].tokens[..2].to_vec(), transcript.language)
    };
    let small = LoadOptions { dtype: Some(DType::F16), format: Some(Format::Q8_0), ..LoadOptions::default() };
    assert_eq!(start(small), start(LoadOptions::default()));
}

#[test]
fn what_would_be_ignored_or_cannot_work_is_refused() {
    let cases = [
        ("config.json", json!({ "model_type": "wav2vec2" }), "\"wav2vec2\" is not supported"),
        ("config.json", json!({ "scale_embedding": true }), "scale_embedding"),
        ("config.json", json!({ "tie_word_embeddings": false }), "Missing: proj_out.weight"),
        ("config.json", json!({ "max_target_positions": 4 }), "no room"),
        (
            "config.json",
            json!({ "d_model": 1 << 24, "encoder_attention_heads": 1 << 20, "decoder_attention_heads": 1 << 20 }),
            "Misshapen",
        ),
        ("preprocessor_config.json", json!({ "hop_length": 320 }), "hop_length 320"),
        ("preprocessor_config.json", json!({ "chunk_length": 30 }), "chunk_length 30"),
        ("generation_config.json", json!({ "num_beams": 5 }), "num_beams"),
        ("generation_config.json", json!({ "no_speech_threshold": 0.6 }), "no_speech_threshold"),
        ("generation_config.json", json!({ "suppress_tokens": [136] }), "suppress_tokens has 136"),
        ("generation_config.json", json!({ "no_timestamps_token_id": null }), "no_timestamps_token_id"),
        ("generation_config.json", json!({ "forced_decoder_ids": [[1, 5]] }), "forced_decoder_ids"),
        ("generation_config.json", json!({ "language": "welsh" }), "\"welsh\""),
    ];
    for (file, changes, cause) in cases {
        let folder = copy_of(TINY);
        edit(&folder, file, changes, &[]);
        assert_refused(load(gpu(), &folder), cause);
    }

    let (english, audio) =
        (changed(gpu(), json!({ "is_multilingual": false, "forced_decoder_ids": null })), speech(None));
    let usual = TranscribeOptions::default;
    assert_refused(english.transcribe(&audio, &TranscribeOptions { language: Some("fr"), ..usual() }), "model's: en");
    assert_refused(
        english.transcribe(&audio, &TranscribeOptions { task: Some(Task::Translate), ..usual() }),
        "translate",
    );
    assert_refused(english.transcribe(&audio, &TranscribeOptions { timestamps: false, ..usual() }), "need timestamps");
    assert_refused(transcribe(&english, &speech(Some(0))), "no samples");
}

#[test]
fn damaged_weights_are_an_error() {
    let folder = copy_of(TINY);
    let mut files = checkpoint::open(&folder).unwrap();
    // Only the steps after the prompt meet these.
    let positions = Vec::from_iter((0..20 * 32).map(|place| if place < 3 * 32 { 0.0 } else { f32::NAN }));
    files.tensors["model.decoder.embed_positions.weight"] = Tensor::new(positions, [20, 32], DType::F32);
    checkpoint::save(&folder, &files, &SaveOptions::default()).unwrap();
    assert_refused(transcribe(&load(gpu(), &folder).unwrap(), &speech(Some(100))), "not finite");
}

#[test]
fn threads_can_share_a_model() {
    fn share(_: &(impl Send + Sync)) {}
    share(&Embedder::load(gpu(), data("embeddings/bert"), &LoadOptions::default()).unwrap());
    let (whisper, audio) = (load(gpu(), data(TINY)).unwrap(), speech(None));
    let together = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| transcribe(&whisper, &audio))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, [(); 2].map(|()| Ok(transcribe(&whisper, &audio).unwrap())));
}
