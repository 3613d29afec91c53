//! GGML's types against the `gguf` package, and FP8 checkpoints against transformers.

use crate::common::*;
use crate::{Reference, folder};
use lazuli::checkpoint;
use lazuli::quant::Format;

#[test]
fn ggml_formats_of_few_bits() {
    let file = checkpoint::load(gpu(), folder().join("formats/types.gguf")).unwrap();
    for format in [Format::Q2_K, Format::Q3_K, Format::IQ4_NL, Format::IQ4_XS] {
        let (weight, want) = (file.weight(&format.to_string()).unwrap(), file.array(&format!("{format}.dequant")));
        let (got, want) = (values(&weight.to_dense()), values(&want.unwrap()));
        assert_eq!((weight.format(), got.len()), (Some(format), want.len()));
        for (got, want) in got.chunks(256).zip(want.chunks(256)) {
            assert_relative(&format.to_string(), got, want, if format == Format::IQ4_NL { 0.0 } else { 1e-6 });
        }
    }
}

#[test]
fn every_ggml_type_is_listed_with_its_name_and_size() {
    let file = checkpoint::load(gpu(), folder().join("formats/types.gguf")).unwrap();
    let sizes = file.files().metadata.iter().filter_map(|(key, bytes)| Some((key.strip_prefix("bytes.")?, bytes)));
    let sizes = Vec::from_iter(sizes);
    assert_eq!(sizes.len(), 33);
    for (name, bytes) in sizes {
        let tensor = &file.files().tensors[name];
        assert_eq!((tensor.dtype().to_string().to_uppercase(), tensor.bytes().into()), (name.into(), bytes.clone()));
    }
    let error = file.weight("IQ2_S").unwrap_err().to_string();
    assert!(error.contains("types.gguf: `IQ2_S`: it is IQ2_S, which arrays cannot hold"), "{error}");
}

#[test]
fn fp8_with_scales_for_blocks_rows_and_tensors() {
    let expected = Reference::open("formats/fp8_expected");
    let weights = checkpoint::load(gpu(), folder().join("formats/fp8")).unwrap().weights().unwrap();
    let group_sizes = [
        ("blocks", Some(64)),
        ("experts", Some(64)),
        ("exponents", Some(32)),
        ("narrow", None),
        ("rows", Some(128)),
        ("short_blocks", Some(32)),
        ("tensor", Some(32)),
    ];
    assert_eq!(weights.len(), group_sizes.len());
    for (name, group_size) in group_sizes.map(|(name, size)| (format!("{name}.weight"), size)) {
        assert_eq!(weights[&name].format(), group_size.map(|group_size| Format::Fp8 { group_size }), "{name}");
        expected.exact(&name, &weights[&name].to_dense());
    }
}

#[cfg(feature = "lm")]
#[test]
fn an_fp8_mixture_of_experts() {
    use lazuli::DType;
    use lazuli::lm::{LoadOptions, Model};
    let expected = Reference::open("formats/tiny_fp8_expected");
    let options = LoadOptions { dtype: Some(DType::F32), ..LoadOptions::default() };
    let model = Model::load(gpu(), folder().join("formats/tiny_fp8"), &options).unwrap();
    let ids: Vec<u32> = expected.get("ids").astype(DType::U32).to_vec().unwrap();
    expected.absolute("logits", &model.logits(&mut model.cache(), &ids).unwrap(), 5e-4);
}
