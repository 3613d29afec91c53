//! Tensors whose types arrays do not have.

use crate::common::*;
use crate::saving::write_raw;
use lazuli::checkpoint::{self, Checkpoint, Files, SaveOptions};
use lazuli::quant::Format;
use lazuli::{DType, Weight};
use serde_json::{Map, json};
use tempfile::TempDir;

/// A checkpoint of tensors that are given by name, dtype, shape and bytes.
fn stored(tensors: &[(&str, &str, &[usize], &[u8])]) -> (Checkpoint, TempDir) {
    let (mut header, mut data, folder) = (Map::new(), Vec::new(), tempfile::tempdir().unwrap());
    for &(name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name.into(), json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }));
        data.extend(bytes);
    }
    write_raw(&folder.path().join("model.safetensors"), &json!(header).to_string(), data.len() as u64, &data, &[]);
    (checkpoint::load(gpu(), &folder).unwrap(), folder)
}

#[test]
fn numbers_of_other_widths_load_if_they_fit() {
    let cases: [(&str, &[u8], DType, [f64; 2]); 6] = [
        ("I64", bytemuck::cast_slice(&[-1i64 << 31, 7]), DType::I32, [-2_147_483_648.0, 7.0]),
        ("U64", bytemuck::cast_slice(&[4_294_967_295u64, 0]), DType::U32, [4_294_967_295.0, 0.0]),
        ("F64", bytemuck::cast_slice(&[0.1, f64::NEG_INFINITY]), DType::F32, [0.1f32.into(), f64::NEG_INFINITY]),
        ("I16", bytemuck::cast_slice(&[-300i16, 1]), DType::I32, [-300.0, 1.0]),
        ("U16", bytemuck::cast_slice(&[65_535u16, 1]), DType::U32, [65_535.0, 1.0]),
        ("I8", &[0x80, 1], DType::I32, [-128.0, 1.0]),
    ];
    for (stored_as, bytes, dtype, want) in cases {
        let array = stored(&[("x", stored_as, &[2], bytes)]).0.array("x").unwrap();
        assert_eq!((array.dtype(), values(&array)), (dtype, want.into()), "{stored_as}");
    }
}

#[test]
fn a_number_that_does_not_fit_is_an_error_that_names_it() {
    let cases = [
        ("I64", (1i64 << 31).to_le_bytes(), "`x` has the value 2147483648, which does not fit in i32"),
        ("U64", (1u64 << 32).to_le_bytes(), "`x` has the value 4294967296, which does not fit in u32"),
        ("F64", 1e39f64.to_le_bytes(), "`x` has the value 1e39, which does not fit in f32"),
    ];
    for (dtype, bytes, cause) in cases {
        let error = stored(&[("x", dtype, &[1], &bytes)]).0.array("x").unwrap().eval().unwrap_err().to_string();
        assert!(error.contains(&format!("model.safetensors: {cause}")), "{error}");
    }
}

#[test]
fn fp8_whose_values_are_not_known_is_an_error() {
    let refusal = |code: u8, name: &str, dtype: &str, shape: &[usize]| {
        let scales = vec![0; 4 * shape.iter().product::<usize>()];
        let (file, _folder) = stored(&[("w", "F8_E4M3", &[6, 64], &[code; 384]), (name, dtype, shape, &scales)]);
        file.weights().and_then(|weights| weights["w"].to_dense().eval()).unwrap_err().to_string()
    };
    let cases = [
        (refusal(1, "other", "F32", &[1]), "`w` is FP8, and there is no `w_scale_inv`"),
        (refusal(1, "w_scale_inv", "F32", &[2, 2]), "config.json has no weight_block_size"),
        (refusal(1, "w_scale_inv", "F32", &[4, 1]), "the scales f32[4, 1] do not fit it"),
        (refusal(1, "w_scale_inv", "F32", &[0, 1]), "the scales f32[0, 1] do not fit it"),
        (refusal(1, "w_scale", "I32", &[6]), "which are not floats"),
        (refusal(0xff, "w_scale", "F32", &[6]), "`w` has a value that is NaN"),
    ];
    for (error, cause) in cases {
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn fp8_and_every_format_of_ggml_can_be_saved_and_loaded() {
    let ggml = checkpoint::load(gpu(), format!("{}/formats/types.gguf", crate::DATA)).unwrap();
    let mut weights = checkpoint::load(gpu(), format!("{}/formats/fp8", crate::DATA)).unwrap().weights().unwrap();
    weights
        .extend(Format::GGML.iter().map(|it| (it.to_string(), ggml.weight(&it.to_string().to_uppercase()).unwrap())));
    let folder = tempfile::tempdir().unwrap();
    checkpoint::save(&folder, &Files::from_weights(weights.clone()).unwrap(), &SaveOptions::default()).unwrap();
    let loaded = checkpoint::load(gpu(), &folder).unwrap().weights().unwrap();
    let contents = |weight: &Weight| {
        (weight.format(), Vec::from_iter(weight.arrays().into_iter().map(|array| crate::bytes(&array.into()))))
    };
    assert!(loaded.keys().eq(weights.keys()) && loaded.values().map(contents).eq(weights.values().map(contents)));
}

#[test]
fn a_ggml_type_that_is_newer_than_the_library_is_listed_and_not_loaded() {
    let mut bytes = std::fs::read(format!("{}/formats/types.gguf", crate::DATA)).unwrap();
    let name = bytes.windows(14).position(|bytes| bytes == b"\x06\0\0\0\0\0\0\0IQ4_NL").unwrap();
    // The number of axes and two sizes lie between the name and the type.
    bytes[name + 14 + 20] = 200;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let loaded = checkpoint::load(gpu(), &file).unwrap();
    let tensor = &loaded.files().tensors["IQ4_NL"];
    assert_eq!((format!("{tensor:?}"), tensor.bytes()), ("ggml_type_200[6, 512]".into(), 6 * 16 * 18));
    assert!(loaded.weight("IQ4_NL").unwrap_err().to_string().contains("GGML_TYPE_200, which arrays cannot hold"));
}
