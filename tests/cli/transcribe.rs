//! `lazuli transcribe`

use crate::{assert_fails, command, json, reference, stdout};
use std::fs::File;

const WHISPER: &str = "tests/reference/data/speech/whisper";
const FRENCH: &str = "tests/reference/data/speech/french.flac";

#[test]
fn a_file_or_standard_input_gives_text_json_or_subtitles() {
    let cases = &reference("speech/whisper")["cases"];
    let translated = json(&["transcribe", WHISPER, FRENCH, "--language", "de", "--translate"]);
    assert_eq!(translated, cases[1]["expected"]);

    let (expected, from_input) = (&cases[0]["expected"], File::open(FRENCH).unwrap());
    let output = command(&["transcribe", WHISPER, "-"]).stdin(from_input).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{}\n", expected["text"].as_str().unwrap()));

    let subtitles = stdout(&["transcribe", WHISPER, FRENCH, "--srt"]);
    let texts = expected["segments"].as_array().unwrap().iter().filter(|segment| segment["text"] != "");
    assert!(subtitles.starts_with("1\n00:00:0") && subtitles.matches(" --> ").count() == texts.count(), "{subtitles}");
}

#[test]
fn bad_audio_languages_and_models_are_failures() {
    assert_fails(&mut command(&["transcribe", WHISPER, "nowhere.wav"]), 1, "nowhere.wav");
    assert_fails(&mut command(&["transcribe", WHISPER, "Cargo.toml"]), 1, "no known audio format");
    assert_fails(&mut command(&["transcribe", WHISPER, FRENCH, "--language", "elvish"]), 1, "de, en, fr");
    assert_fails(&mut command(&["transcribe", crate::TINY, FRENCH]), 1, "\"llama\" is not supported for speech");
    assert_fails(&mut command(&["transcribe", WHISPER, FRENCH, "--srt", "--json"]), 2, "--srt");
}

#[test]
#[ignore = "downloads 150 MB"]
fn whisper_tiny_gives_the_tokens_of_transformers_for_short_and_long_speech() {
    for case in reference("speech/whisper_tiny")["cases"].as_array().unwrap() {
        let audio = format!("tests/reference/data/speech/{}", case["audio"].as_str().unwrap());
        let mut arguments = vec!["transcribe", "openai/whisper-tiny", &audio];
        arguments.extend(case["language"].as_str().into_iter().flat_map(|language| ["--language", language]));
        assert_eq!(json(&arguments), case["expected"]);
    }
}
