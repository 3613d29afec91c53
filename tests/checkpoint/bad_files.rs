//! Damaged files get an error that names the file and the cause.

use crate::common::*;
use crate::saving::write_raw;
use crate::*;
use proptest::prelude::*;
use std::fs;

const SECOND: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[track_caller]
fn assert_refused(path: &Path, file: &str, cause: &str) {
    let message = checkpoint::open(path).unwrap_err().to_string();
    assert!(message.split(": ").next().unwrap().ends_with(file) && message.contains(cause), "{message}");
}

fn edit(path: &Path, from: &str, to: &str) {
    fs::write(path, fs::read_to_string(path).unwrap().replace(from, to)).unwrap();
}

fn cut(path: &Path, len: usize) {
    fs::write(path, &fs::read(path).unwrap()[..len]).unwrap();
}

#[test]
fn safetensors_folders() {
    type Case = (fn(&Path), &'static str, &'static str);
    fn raw(folder: &Path, header: &str) {
        write_raw(&folder.join(SECOND), header, 0, &[], &[]);
    }
    let cases: [Case; 15] = [
        (|at| cut(&at.join(SECOND), 300), SECOND, "cut short: it has 300 bytes"),
        (|at| cut(&at.join(SECOND), 20), SECOND, "cut short, inside its header"),
        (|at| cut(&at.join(SECOND), 0), SECOND, "cut short, at 0 bytes"),
        (|at| fs::remove_file(at.join(SECOND)).unwrap(), SECOND, "No such file"),
        (
            |at| fs::remove_file(at.join(SECOND)).and(fs::remove_file(at.join(INDEX))).unwrap(),
            SECOND,
            "this shard is missing",
        ),
        (|at| edit(&at.join(INDEX), "tensor1", "tensor9"), INDEX, "it puts `tensor9` in model-00001"),
        (|at| edit(&at.join(INDEX), SECOND, "../elsewhere.safetensors"), INDEX, "points outside its folder"),
        (|at| edit(&at.join(INDEX), "weight_map", "weights"), INDEX, "missing field `weight_map`"),
        (
            |at| _ = fs::copy(at.join("model-00001-of-00002.safetensors"), at.join(SECOND)),
            SECOND,
            "`tensor0` is also in",
        ),
        (
            |at| {
                fs::write(at.join(SECOND), "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
                    .unwrap()
            },
            SECOND,
            "Git LFS",
        ),
        (|at| fs::write(at.join(SECOND), [0xff; 64]).unwrap(), SECOND, "a header has at most 100000000 bytes"),
        (|at| raw(at, r#"{"a":{"dtype":"F7","shape":[0],"data_offsets":[0,0]}}"#), SECOND, "unknown variant `F7`"),
        (
            |at| raw(at, r#"{"a":{"dtype":"U8","shape":[0,999999999999999999],"data_offsets":[0,0]}}"#),
            SECOND,
            "absurd shape",
        ),
        (|at| raw(at, r#"{"a":{"dtype":"U8","shape":[9],"data_offsets":[0,0]}}"#), SECOND, "its header is damaged"),
        (
            |at| {
                raw(
                    at,
                    r#"{"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}"#,
                )
            },
            SECOND,
            "duplicate",
        ),
    ];
    for (damage, file, cause) in cases {
        let folder = tempfile::tempdir().unwrap();
        save(&folder, &numbered(3, 0), 800);
        damage(folder.path());
        assert_refused(folder.path(), file, cause);
    }
}

#[test]
fn gguf_files() {
    let (folder, good) = (tempfile::tempdir().unwrap(), fs::read(format!("{DATA}/gguf/tiny_llama-Q8_0.gguf")).unwrap());
    let after =
        |text: &str| good.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len();
    let (path, huge, tensor) = (folder.path().join("bad.gguf"), (1u64 << 60).to_le_bytes(), after("token_embd.weight"));
    let cases: [(usize, &[u8], &str); 10] = [
        (4, &[1], "version 1"),
        (8, &huge, "tensors, and a file may have 1048576"),
        (16, &huge, "values, and a header may have 4194304"),
        (24, &huge, "cut short"),
        (after("tokenizer.ggml.tokens") + 8, &huge, "values, and a header may have"),
        (after("general.architecture"), &[77], "the unknown type 77"),
        (tensor + 4, &huge, "absurd shape"),
        (tensor + 4, &[33], "a multiple of 32 wide"),
        (tensor + 24, &huge, "`token_embd.weight` ends at"),
        (after("blk.1.ffn_up") - 8, b"0", "`blk.0.ffn_up.weight` twice"),
    ];
    for (at, patch, cause) in cases {
        fs::write(&path, [&good[..at], patch, &good[at + patch.len()..]].concat()).unwrap();
        assert_refused(&path, "bad.gguf", cause);
    }
    fs::write(&path, &good[..good.len() - 100]).unwrap();
    assert_refused(&path, "bad.gguf", "cut short: it has");

    let part = folder.path().join("tiny-00001-of-00002.gguf");
    fs::copy(format!("{DATA}/gguf/tiny_llama-Q4_0-00001-of-00002.gguf"), &part).unwrap();
    assert_refused(&part, "tiny-00002-of-00002.gguf", "No such file");
}

#[test]
fn links_as_in_the_hugging_face_cache_and_json_with_a_byte_order_mark_are_read() {
    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    save(&blobs, &numbered(3, 0), 800);
    fs::write(
        blobs.join(INDEX),
        format!("\u{feff}{}", fs::read_to_string(blobs.join(INDEX)).unwrap().replace('\n', "\r\n")),
    )
    .unwrap();
    fs::create_dir(&snapshot).unwrap();
    listing(&blobs)
        .iter()
        .for_each(|name| std::os::unix::fs::symlink(format!("../blobs/{name}"), snapshot.join(name)).unwrap());
    assert_eq!(contents(&checkpoint::open(&snapshot).unwrap()), contents(&numbered(3, 0)));
}

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(1500))]

        /// Whatever is done to a header, the file is refused or every weight of it can be described and read.
        #[test]
        fn mutated_headers_cause_no_panic(
            (name, header) in prop::sample::select(vec![("gguf/tiny_llama-Q4_0-00001-of-00002.gguf", 9000), ("tiny_llama_4bit/model.safetensors", 5000)]),
            changes in prop::collection::vec((0.0..1.0, prop_oneof![any::<u8>(), prop::sample::select(&b"\0\x01\x7f\xff0199-"[..])]), 1..4),
            keep in prop_oneof![9 => Just(1.0), 1 => 0.0..1.0],
        ) {
            let (folder, mut data) = (tempfile::tempdir().unwrap(), fs::read(format!("{DATA}/{name}")).unwrap());
            // So that the first part of the split GGUF stands alone.
            data.windows(11).position(|window| window == b"split.count").into_iter().for_each(|at| data[at] = b'S');
            changes.iter().for_each(|&(place, byte): &(f64, u8)| data[(place * f64::from(header)) as usize] = byte);
            fs::write(folder.path().join("model"), &data[..(keep * data.len() as f64) as usize]).unwrap();
            fs::copy(format!("{DATA}/tiny_llama_4bit/config.json"), folder.path().join("config.json")).unwrap();
            match checkpoint::load(gpu(), folder.path().join("model")) {
                Ok(file) => {
                    prop_assert!(file.files().tensors.values().all(|tensor| bytes(tensor).len() <= data.len()));
                    prop_assert!(file.weights().map_or_else(|error| matches!(error, lazuli::Error::File { .. }), |weights| weights.len() < 100), "weights");
                }
                Err(error) => prop_assert!(error.to_string().contains("model: "), "{error}"),
            }
        }
    }
}
