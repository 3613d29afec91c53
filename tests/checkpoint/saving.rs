//! Shards, streaming, and files that change after they are opened.

use crate::common::{Rng, *};
use crate::*;
use lazuli::checkpoint::read_json;
use lazuli::quant::Format;
use proptest::prelude::*;
use serde_json::{Value, json};
use std::fs;
use std::io::Write;

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(60))]

        #[test]
        fn shards_keep_every_tensor_once_and_in_order(tensors in prop::collection::vec((0..40usize, 0..7usize), 0..12), limit in 0..150u64) {
            let tensor = |(number, &(len, dtype)): (usize, &(usize, usize))| {
                let (dtype, mut rng) = (DTYPES[dtype], Rng(number as u64));
                (format!("“{}”.weight", 99 - number), Tensor::new(Vec::from_iter((0..len * dtype.size()).map(|_| rng.bits() as u8)), [len], dtype))
            };
            let (folder, files) = (tempfile::tempdir().unwrap(), Files { tensors: tensors.iter().enumerate().map(tensor).collect(), ..Files::default() });
            save(&folder, &files, limit);
            let saved = checkpoint::open(&folder).unwrap();
            prop_assert_eq!(contents(&saved), contents(&files));

            let homes: Vec<&Path> = files.tensors.keys().map(|name| saved.tensors[name].file().unwrap()).collect();
            prop_assert!(homes.is_sorted());
            for name in listing(&folder).iter().filter(|name| name.ends_with(".safetensors")) {
                // The format's own crate must accept the file, with each tensor aligned.
                let file = fs::read(folder.path().join(name)).unwrap();
                let shard = safetensors::SafeTensors::deserialize(&file).unwrap().tensors();
                let size: usize = shard.iter().map(|(_, view)| view.data().len()).sum();
                prop_assert!(!shard.is_empty() && (size as u64 <= limit || shard.len() == 1));
                prop_assert!(shard.iter().all(|(_, view)| (view.data().as_ptr() as usize - file.as_ptr() as usize).is_multiple_of(view.dtype().bitsize() / 8)));
            }
        }
    }
}

#[test]
fn files_are_named_and_indexed_as_other_readers_expect() {
    let folder = tempfile::tempdir().unwrap();
    save(&folder, &numbered(3, 0), 800);
    assert_eq!(
        listing(&folder),
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    );
    let index: Value = read_json(&folder.path().join("model.safetensors.index.json")).unwrap();
    assert_eq!(index["metadata"], json!({ "total_size": 1200, "total_parameters": 300 }));
    assert_eq!(index["weight_map"]["tensor2"], "model-00002-of-00002.safetensors");
    assert_eq!(checkpoint::open(&folder).unwrap().metadata["format"], "pt");
    save(&folder, &numbered(3, 0), 1200);
    assert_eq!(listing(&folder), ["model.safetensors", "model.safetensors.index.json"]);
}

/// Writes a safetensors file of this header, whose data is a hole of `len` bytes but for `start` and `end`.
pub fn write_raw(path: &Path, header: &str, len: u64, start: &[u8], end: &[u8]) {
    let mut file = fs::File::create(path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes(), start].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + len - end.len() as u64).unwrap();
    fs::File::options().append(true).open(path).unwrap().write_all(end).unwrap();
}

#[test]
fn a_first_tensor_past_the_limit_streams_into_its_own_shard_and_other_dtypes_pass_through() {
    const BIG: u64 = (5 << 30) + 2;
    alone("export VK_DRIVER_FILES=/none.json", || {
        let folder = tempfile::tempdir().unwrap();
        let header = json!({
            "big": { "dtype": "BF16", "shape": [BIG / 2], "data_offsets": [0, BIG] },
            "wide": { "dtype": "F64", "shape": [1], "data_offsets": [BIG, BIG + 8] },
        });
        write_raw(&folder.path().join("in.safetensors"), &header.to_string(), BIG + 8, b"first", b"last01234567");
        let out = folder.path().join("out");
        checkpoint::save(&out, &checkpoint::open(&folder).unwrap(), &SaveOptions::default()).unwrap();

        let (saved, mut ends) = (checkpoint::open(&out).unwrap(), [0; 9]);
        let (big, wide) = (&saved.tensors["big"], &saved.tensors["wide"]);
        big.read(0, &mut ends[..5]).and(big.read(BIG - 4, &mut ends[5..])).unwrap();
        assert_eq!((&ends, format!("{wide:?}"), bytes(wide)), (b"firstlast", "f64[1]".into(), b"01234567".into()));
        assert!(big.file().unwrap().ends_with("model-00001-of-00002.safetensors") && wide.file() != big.file());
        assert!(heap::peak() < 128 << 20, "{} bytes of heap", heap::peak());
    });
}

#[test]
fn opening_reads_headers_only_and_loading_streams() {
    alone("", || {
        let (folder, gpu) = (tempfile::tempdir().unwrap(), fresh());
        let header = json!({ "w": { "dtype": "U8", "shape": [200_000_000], "data_offsets": [0, 200_000_000] } });
        write_raw(&folder.path().join("model.safetensors"), &header.to_string(), 200_000_000, &[1], &[2]);
        let (w, before) = (checkpoint::load(&gpu, &folder).unwrap().array("w").unwrap(), heap::live());
        assert_eq!(gpu.counters().uploaded_bytes, 0);
        assert_eq!(values(&w.slice_step(0, .., 199_999_999)), [1.0, 2.0]);
        assert!(
            heap::peak() < before + (32 << 20) && gpu.memory().wgpu_bytes < 300_000_000,
            "{} bytes, {:?}",
            heap::peak(),
            gpu.memory()
        );
    });
}

#[test]
fn saving_over_the_files_that_arrays_came_from_is_safe() {
    let folder = tempfile::tempdir().unwrap();
    save(&folder, &numbered(3, 1), 400);
    let file = checkpoint::load(gpu(), &folder).unwrap();
    let (unread, doubled) = (file.array("tensor2").unwrap(), file.array("tensor0").unwrap() * 2);
    let mut files = file.files().clone();
    files.tensors.insert("tensor0".into(), Tensor::from(&doubled));
    save(&folder, &files, 800);

    let again = checkpoint::load(gpu(), &folder).unwrap();
    let firsts =
        [unread, again.array("tensor0").unwrap(), again.array("tensor1").unwrap()].map(|array| values(&array)[1]);
    assert_eq!(firsts, [10_201.0, 20_002.0, 10_101.0]);
}

#[test]
fn a_file_that_changes_gives_the_original_values_or_an_error() {
    type Change = fn(&Path) -> std::io::Result<()>;
    let changes: [(Change, bool); 4] = [
        (|path| fs::File::options().write(true).open(path)?.set_len(100), false),
        (|path| fs::write(path, fs::read(path)?.into_iter().rev().collect::<Vec<_>>()), false),
        (
            |path| {
                fs::write(path.with_extension("new"), "other")
                    .and_then(|()| fs::rename(path.with_extension("new"), path))
            },
            true,
        ),
        (|path| fs::remove_file(path), true),
    ];
    for (change, survives) in changes {
        let folder = tempfile::tempdir().unwrap();
        save(&folder, &numbered(1, 1), 400);
        let (array, path) = (
            checkpoint::load(gpu(), &folder).unwrap().array("tensor0").unwrap(),
            folder.path().join("model.safetensors"),
        );
        change(&path).unwrap();
        let changed = lazuli::Error::file(&path, "it has changed since it was opened");
        assert_eq!(array.to_vec::<u32>(), if survives { Ok(Vec::from_iter(10_000..10_100)) } else { Err(changed) });
    }
}

#[test]
fn someone_elses_note_on_quantization_is_kept() {
    for note in ["4", "true", "awq"] {
        let (folder, mut files) = (tempfile::tempdir().unwrap(), numbered(1, 0));
        files.metadata.insert("quantization".into(), note.into());
        save(&folder, &files, 400);
        let mut opened = checkpoint::open(&folder).unwrap();
        assert_eq!((opened.metadata.get("quantization"), &opened.quantization), (Some(&json!(note)), &Value::Null));
        let parts = Tensor::new(Rng(1).floats(32), [1, 32], DType::F32).quantize(Format::Mxfp4).unwrap();
        opened.insert("packed", Some(Format::Mxfp4), parts).unwrap();
    }
}

#[test]
fn a_tensor_that_is_only_named_like_a_part_of_a_quantized_weight_is_a_weight() {
    let mut files = numbered(1, 0);
    files.tensors.insert("tensor0.units".into(), Tensor::new(vec![2.5f32], [1], DType::F32));
    assert_eq!(Vec::from_iter(files.weight_names()), ["tensor0", "tensor0.units"]);
}

#[test]
fn an_absurd_group_size_is_copied_without_a_panic() {
    let (folder, mut files) = (tempfile::tempdir().unwrap(), numbered(1, 0));
    files.tensors.insert("tensor0.scales".into(), Tensor::new(vec![2.5f32; 4], [4], DType::F32));
    files.quantization = json!({ "bits": 4, "group_size": 1u64 << 63 });
    save(&folder, &files, 800);
    assert_eq!(contents(&checkpoint::open(&folder).unwrap()), contents(&files));
}
