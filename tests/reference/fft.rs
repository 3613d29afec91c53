//! `lazuli::fft` against the tables that `fft_tables.py` and `mel_tables.py` write.

use crate::common::{assert_relative, gpu, values};
use lazuli::fft::{self, Complex, MelFilters, MelScale, Stft, Symmetry};
use lazuli::{Array, grad};
use serde_json::Value;

fn tables(name: &str) -> Value {
    serde_json::from_str(&std::fs::read_to_string(crate::folder().join(name)).unwrap()).unwrap()
}

fn list<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &Value) -> Vec<T> {
    text.as_str().unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

fn array(stored: &Value) -> Array {
    gpu().from_vec(list::<f32>(&stored["values"]), list::<usize>(&stored["shape"]))
}

fn complex(stored: &Value) -> Complex {
    Complex::new(array(&stored["re"]), array(&stored["im"]))
}

#[track_caller]
fn check_within(table: &Value, name: &str, got: &Array, tolerance: f64) {
    assert_eq!(got.shape(), list::<usize>(&table[name]["shape"]), "{name}");
    assert_relative(name, &values(got), &list(&table[name]["values"]), tolerance);
}

#[track_caller]
fn check(table: &Value, name: &str, got: &Array) {
    check_within(table, name, got, 1e-6);
}

#[track_caller]
fn check_complex(table: &Value, name: &str, got: &Complex) {
    check(&table[name], "re", &got.re);
    check(&table[name], "im", &got.im);
}

#[test]
fn transforms_over_several_axes_are_numpys() {
    let table = &tables("fft.json")["transforms"];
    let z = complex(&table["z"]);
    check_complex(table, "fftn", &fft::fftn(&z, [2, 0]));
    check_complex(table, "ifftn", &fft::ifftn(&z, [-1, 0]));
    check_complex(table, "rfftn", &fft::rfftn(&z.re, [2, 0]));
    check(table, "irfftn", &fft::irfftn(&z, 6, [0, 2]));
}

#[test]
fn frequencies_shifts_and_arithmetic_are_numpys() {
    let table = &tables("fft.json")["transforms"];
    let z = complex(&table["z"]);
    check(table, "fftshift", &fft::fftshift(&z.re, [0, 2]));
    check(table, "ifftshift", &fft::ifftshift(&z.re, [0, 2]));
    for len in [1, 6, 7] {
        check(table, &format!("fftfreq{len}"), &fft::fftfreq(gpu(), len, 0.3));
        check(table, &format!("rfftfreq{len}"), &fft::rfftfreq(gpu(), len, 0.3));
    }
    let sum = &(&z * &z.map(|part| part.slice(0, ..1)).conj()) + &z;
    check_complex(table, "arithmetic", &(&(&sum * &z.re) - &z.conj()));
}

#[test]
fn windows_are_pytorchs() {
    let table = &tables("fft.json")["windows"];
    for (len, symmetry) in [1, 8, 9].into_iter().flat_map(|len| [(len, Symmetry::Periodic), (len, Symmetry::Symmetric)])
    {
        check(table, &format!("hann {len} {symmetry:?}"), &fft::hann(gpu(), len, symmetry));
        check(table, &format!("hamming {len} {symmetry:?}"), &fft::hamming(gpu(), len, symmetry));
        check(table, &format!("blackman {len} {symmetry:?}"), &fft::blackman(gpu(), len, symmetry));
    }
}

#[test]
fn the_stft_its_gradient_and_its_inverse_are_pytorchs() {
    for table in tables("fft.json")["stft"].as_array().unwrap() {
        let [n_fft, window, hop] = ["n_fft", "window", "hop"].map(|name| table[name].as_u64().unwrap() as usize);
        let centered = Stft::new(&fft::hamming(gpu(), window, Symmetry::Periodic), hop).n_fft(n_fft);
        let settings = if table["center"] == true { centered } else { centered.uncentered() };
        let signal = array(&table["signal"]);
        check_complex(table, "spectra", &fft::stft(&signal, &settings));
        check(table, "inverse", &fft::istft(&complex(&table["changed"]), 23, &settings));
        // The direction of a small bin is less accurate than the bin.
        check_within(table, "gradient", &grad(signal, |x| fft::stft(&x, &settings).abs().sum(..)), 1e-5);
    }
}

#[test]
fn mel_filters_and_whispers_spectrogram_are_those_of_transformers() {
    let table = &tables("mel.json");
    let slaney = MelFilters::new(16_000.0, 64, 6);
    check(table, "slaney", &slaney.matrix(gpu()));
    let htk = MelFilters { low: 300.0, high: 3400.0, scale: MelScale::Htk, unit_area: false, ..slaney };
    check(table, "htk", &htk.matrix(gpu()));

    let settings = Stft::new(&fft::hann(gpu(), 400, Symmetry::Periodic), 160);
    let power = fft::stft(&array(&table["signal"]), &settings).abs_squared();
    let mel = power.slice(0, ..power.dim(0) - 1).matmul(MelFilters::new(16_000.0, 400, 80).matrix(gpu()));
    let level = mel.maximum(1e-10).log() * std::f32::consts::LOG10_E;
    check_within(table, "whisper", &((level.maximum(level.max(..) - 8.0) + 4.0) / 4.0), 1e-5);
}
