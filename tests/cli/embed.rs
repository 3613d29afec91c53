//! `lazuli embed`

use crate::{assert_fails, command, json, reference};
use serde_json::Value;
use std::fs::File;

const BERT: &str = "tests/reference/data/embeddings/bert";

fn vectors(list: &Value) -> Vec<Vec<f32>> {
    serde_json::from_value(list.clone()).unwrap()
}

fn lines(expected: &Value) -> Vec<&str> {
    expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

#[track_caller]
fn assert_close(got: &[Vec<f32>], expected: &Value, tolerance: f32) {
    let (got, want) = (got.concat(), vectors(&expected["embeddings"]).concat());
    assert_eq!(got.len(), want.len());
    let worst = got.iter().zip(want).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max);
    println!("the largest difference is {worst:e}");
    assert!(worst <= tolerance);
}

#[test]
fn each_line_of_a_file_or_of_standard_input_gives_a_vector() {
    let (file, expected) = (tempfile::NamedTempFile::new().unwrap(), reference("embeddings/bert"));
    std::fs::write(&file, lines(&expected).join("\n")).unwrap();
    let embeddings = vectors(&json(&["embed", BERT, file.path().to_str().unwrap()])["embeddings"]);
    assert_close(&embeddings, &expected, 2e-5);

    let from_windows = format!("\u{feff}{}\r\n", lines(&expected).join("\r\n"));
    std::fs::write(&file, Vec::from_iter(from_windows.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    let output = command(&["embed", BERT]).stdin(File::open(&file).unwrap()).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let printed = stdout.lines().map(|line| Vec::from_iter(line.split(' ').map(|x| x.parse::<f32>().unwrap())));
    assert_eq!(Vec::from_iter(printed), embeddings);
    assert!(stderr.contains("only 40 tokens"), "{stderr}");
}

#[test]
fn a_missing_file_or_another_kind_of_model_is_a_failure() {
    assert_fails(&mut command(&["embed", BERT, "nowhere.txt"]), 1, "nowhere.txt");
    assert_fails(&mut command(&["embed", crate::TINY]), 1, "\"llama\" is not supported for embeddings");
}

#[test]
#[ignore = "downloads 90 MB"]
fn minilm_gives_the_vectors_of_sentence_transformers() {
    let (file, expected) = (tempfile::NamedTempFile::new().unwrap(), reference("embeddings/minilm"));
    std::fs::write(&file, lines(&expected).join("\n")).unwrap();
    let result = json(&["embed", expected["model"].as_str().unwrap(), file.path().to_str().unwrap()]);
    assert_close(&vectors(&result["embeddings"]), &expected, 1e-4);
}
