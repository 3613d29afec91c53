//! Decoding audio files, and bringing them to Whisper's rate.

use crate::common::*;
use crate::{assert_refused, data};
use lazuli::speech::Audio;
use std::f64::consts::TAU;

/// Sample `number` of the tone that is in each of the files.
fn tone(number: usize, rate: u32) -> f64 {
    0.5 * (TAU * 440.0 * number as f64 / f64::from(rate)).sin()
}

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(data(&format!("speech/tones/{name}"))).unwrap()
}

/// A tone starts and ends abruptly, so its edges are left out.
#[track_caller]
fn assert_tone(what: &str, samples: &[f32], tolerance: f64) {
    let middle = 400..4400;
    let got = Vec::from_iter(samples[middle.clone()].iter().copied().map(f64::from));
    assert_within(what, &got, &Vec::from_iter(middle.map(|number| tone(number, 16_000))), |_| tolerance);
}

#[test]
fn the_usual_formats_rates_and_channel_counts_give_the_same_sound() {
    let lossless = ["s24.wav", "s16.aiff", "six_channels.flac", "alac.m4a"].map(|name| (name, 1e-3));
    let lossy = ["u8.wav", "alaw.wav", "layer3.mp3", "vorbis.ogg"].map(|name| (name, 0.04));
    for (name, tolerance) in lossless.into_iter().chain(lossy) {
        let audio = Audio::open(data(&format!("speech/tones/{name}"))).unwrap();
        assert!((audio.seconds() - 0.3).abs() < 1e-3, "{name} lasts {}", audio.seconds());
        assert_tone(name, audio.samples(), tolerance);
        assert_eq!(Audio::decode(&bytes(name)), Ok(audio));
    }
    // These keep the few milliseconds of silence that their encoders put first.
    for name in ["aac.m4a", "vorbis.webm"] {
        let audio = Audio::decode(&bytes(name)).unwrap();
        assert!((audio.seconds() - 0.3).abs() < 0.05, "{name} lasts {}", audio.seconds());
        let error =
            |delay: usize| (400..4400).map(|i| (f64::from(audio.samples()[i + delay]) - tone(i, 16_000)).abs()).sum();
        let delay = (0..400).min_by(|&a, &b| f64::total_cmp(&error(a), &error(b))).unwrap();
        assert_tone(name, &audio.samples()[delay..], 0.04);
    }
}

#[test]
fn resampling_keeps_the_time_and_removes_what_is_too_high() {
    for rate in [8_000, 11_025, 16_000, 16_001, 22_050, 44_100, 48_000, 192_000] {
        let high = |number: usize| if rate > 20_000 { 0.4 * tone(number * 22, rate) } else { 0.0 };
        let samples = Vec::from_iter((0..rate as usize).map(|i| (tone(i, rate) + high(i)) as f32));
        let audio = Audio::from_samples(&samples, rate, 1).unwrap();
        assert_eq!(audio.samples().len(), 16_000);
        assert_tone(&format!("{rate} Hz"), audio.samples(), 1e-3);
    }
    assert_eq!(Audio::from_samples(&[0.1; 4], 48_000, 1).unwrap().samples().len(), 2);
}

#[test]
fn a_recording_that_was_cut_short_or_chained_gives_what_it_has() {
    let wave = bytes("u8.wav");
    assert_eq!(Audio::decode(&wave[..wave.len() - 800]).unwrap().seconds(), 0.2);
    // A program that writes to a pipe cannot go back to fill in the sizes.
    let mut piped = wave.clone();
    piped[4..8].fill(0xff);
    piped[40..44].fill(0xff);
    assert_eq!(Audio::decode(&piped), Audio::decode(&wave));

    let streams = [bytes("vorbis.ogg"), std::fs::read(data("speech/english.ogg")).unwrap()];
    let apart = streams.each_ref().map(|stream| Audio::decode(stream).unwrap().samples().to_vec());
    assert!(Audio::decode(&streams.concat()).unwrap().samples() == apart.concat());

    // The first header states the length of the first file alone.
    let joined = Audio::decode(&bytes("layer3.mp3").repeat(3)).unwrap();
    assert!((0.9..1.2).contains(&joined.seconds()), "{joined:?}");
}

#[test]
fn what_is_not_sound_is_refused() {
    assert_refused(Audio::open("README.md"), "README.md: it is damaged, or in no known audio format");
    assert_refused(Audio::open("src"), "it is a folder");
    assert_refused(Audio::decode(&[]), "no known audio format");
    assert_refused(Audio::decode(&bytes("opus.ogg")), "Opus");
    assert_refused(Audio::decode(&bytes("u8.wav")[..44]), "no samples");
    assert_refused(Audio::from_samples(&[0.0], 1, 1), "sample rate is 1 Hz");
    assert_refused(Audio::from_samples(&[0.0; 3], 8_000, 2), "2 channels");
    assert_refused(Audio::from_samples(&[], 8_000, 0), "0 channels");
    assert_refused(Audio::from_samples(&[f32::NAN], 8_000, 1), "NaN");
}

#[test]
fn no_damaged_header_causes_a_panic() {
    let (mut rng, mut refused) = (Rng(1), 0);
    let mut files = Vec::from_iter(data("speech/tones").read_dir().unwrap().map(|file| file.unwrap().path()));
    files.sort();
    for file in files {
        let whole = std::fs::read(file).unwrap();
        for _ in 0..cases(30).cases {
            let mut damaged = whole.clone();
            for _ in 0..=rng.below(3) {
                let (reach, byte) = (rng.pick(&[64, 512, whole.len()]), rng.bits() as u8);
                damaged[rng.below(reach)] = rng.pick(&[0, 0xff, byte]);
            }
            refused += usize::from(Audio::decode(&damaged).is_err());
        }
    }
    assert!(refused > 0);

    // In a build with overflow checks, this one makes symphonia panic.
    let mut many_channels = bytes("s16.aiff");
    many_channels[20..22].fill(0xff);
    assert_refused(Audio::decode(&many_channels), "cannot be used");
}
