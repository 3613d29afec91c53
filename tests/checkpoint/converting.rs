//! Converting models.

use crate::common::*;
use crate::*;
use lazuli::Error;
use lazuli::checkpoint::read_json;
use lazuli::lm::{ConvertOptions, LoadOptions, Model, convert};
use lazuli::quant::Format;
use serde_json::{Value, json};
use std::path::PathBuf;

const FOUR_BITS: Option<Format> = Some(Format::Affine { bits: 4, group_size: 64 });

fn data(name: &str) -> PathBuf {
    Path::new(DATA).join(name)
}

#[test]
fn four_bits_are_those_of_mlx_lm() {
    for name in ["tiny_llama", "tiny_qwen3_moe"] {
        let (root, theirs) = (tempfile::tempdir().unwrap(), data(&format!("{name}_4bit")));
        let ours = root.path().join("out");
        convert(data(name), &ours, ConvertOptions { format: FOUR_BITS, ..ConvertOptions::default() }).unwrap();
        let [our_files, their_files] = [&ours, &theirs].map(|folder| checkpoint::open(folder).unwrap());
        assert!(contents(&our_files) == contents(&their_files) && our_files.metadata == their_files.metadata);
        assert_eq!(listing(&ours), listing(&theirs));
        let both = |file: &str| [&ours, &theirs].map(|folder| read_json::<Value>(&folder.join(file)).unwrap());
        let [our_index, their_index] = both("model.safetensors.index.json");
        assert_eq!(our_index, their_index);
        let [our_config, their_config] = both("config.json").map(|mut config| {
            config.sort_all_objects();
            config
        });
        for (key, value) in their_config.as_object().unwrap() {
            // A module's own entry has its mode spelled out here.
            assert_eq!(
                our_config[key].to_string().replace(r#","mode":"affine"}"#, "}").replace(r#""mode":"affine","#, ""),
                value.to_string().replace(r#","mode":"affine"}"#, "}").replace(r#""mode":"affine","#, ""),
                "{key}"
            );
        }
        let again = convert(data(name), &ours, ConvertOptions::default());
        assert_eq!(again, Err(Error::file(&ours, "it exists already: name a new folder")));
    }
}

#[test]
fn resharding_casting_and_dequantizing_keep_the_model() {
    let root = tempfile::tempdir().unwrap();
    let logits = |path: &Path| {
        let model =
            Model::load(gpu(), path, &LoadOptions { dtype: Some(DType::F32), ..LoadOptions::default() }).unwrap();
        values(&model.logits(&mut model.cache(), &[5, 9, 200]).unwrap())
    };
    let [sharded, wide, again] = ["sharded", "wide", "again"].map(|name| root.path().join(name));
    let (source, save) =
        (data("tiny_qwen3_moe_4bit"), SaveOptions { max_shard_bytes: 50_000, ..SaveOptions::default() });
    convert(&source, &sharded, ConvertOptions { save, ..ConvertOptions::default() }).unwrap();
    assert!(
        listing(&sharded).len() > 10
            && contents(&checkpoint::open(&sharded).unwrap()) == contents(&checkpoint::open(&source).unwrap())
    );

    convert(&sharded, &wide, ConvertOptions { dequantize: true, dtype: Some(DType::F32), ..ConvertOptions::default() })
        .unwrap();
    let config: Value = read_json(&wide.join("config.json")).unwrap();
    assert_eq!(
        [&config["dtype"], &config["torch_dtype"], &config["quantization"], &config["quantization_config"]],
        [&json!("float32"), &json!("float32"), &Value::Null, &Value::Null]
    );
    assert!(checkpoint::open(&wide).unwrap().tensors.values().all(|tensor| tensor.float_dtype() == Some(DType::F32)));
    assert_relative("dequantized", &logits(&wide), &logits(&source), 1e-5);

    convert(
        &source,
        &again,
        ConvertOptions {
            format: Some(Format::Affine { bits: 8, group_size: 32 }),
            dtype: Some(DType::F32),
            ..ConvertOptions::default()
        },
    )
    .unwrap();
    assert_relative("requantized", &logits(&again), &logits(&source), 0.05);
}

#[test]
fn casting_leaves_the_scales_of_ggml_formats_in_f16() {
    let root = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| root.path().join(name));
    let packed = Rng(1).array(gpu(), &[3, 64]).quantize(Format::Q4_0).unwrap();
    save(&from, &Files::from_weights([("up.weight".into(), (&packed).into())]).unwrap(), 9000);
    convert(&from, &to, ConvertOptions { dtype: Some(DType::F32), ..ConvertOptions::default() }).unwrap();
    let loaded = checkpoint::load(gpu(), &to).unwrap().weight("up.weight").unwrap();
    assert_eq!(values(&loaded.to_dense()), values(&packed.dequantize()));
}

#[test]
fn tensors_are_converted_across_pieces() {
    let (values, format) = (Rng(1).floats(5 * 500_032), Format::Affine { bits: 5, group_size: 64 });
    let (encoded, parts) = (
        lazuli::quant::encode(format, &values).unwrap(),
        Tensor::new(values, [5, 500_032], DType::F32).quantize(format).unwrap(),
    );
    assert!(
        bytes(&parts[2]) == bytemuck::cast_slice::<_, u8>(&encoded.biases)
            && bytes(&parts[0]) == bytemuck::cast_slice::<_, u8>(&encoded.codes)
    );
    let decoded = lazuli::quant::decode(format, &encoded).unwrap();
    assert!(bytes(&Tensor::dequantize(format, &parts, DType::F32).unwrap()) == bytemuck::cast_slice::<_, u8>(&decoded));
}

#[test]
fn a_conversion_that_would_damage_values_is_an_error_and_leaves_nothing() {
    let (to_f16, to_4_bits) = ((Some(DType::F16), None), (None, FOUR_BITS));
    let cases = [
        ([1e5, 1.0], to_f16, "`up.weight`: it has a value of size 1e5, which is too large for f16"),
        ([1e-9, 0.0], to_f16, "`up.weight` are all below 1e-6, too small for f16"),
        ([1e-5, 0.0], (Some(DType::F16), FOUR_BITS), "too small for scales in f16"),
        ([f32::MAX, 1.0], (Some(DType::BF16), None), "too large for bf16"),
        ([f32::NAN, 1.0], to_4_bits, "`up.weight`: it has a value that is infinite or NaN"),
        ([3e38, -3e38], to_4_bits, "too far apart"),
    ];
    for (pair, (dtype, format), cause) in cases {
        let root = tempfile::tempdir().unwrap();
        let tensors = [("up.weight".into(), Tensor::new(pair.repeat(64), [2, 64], DType::F32))].into();
        save(root.path().join("from"), &Files { tensors, ..Files::default() }, 9000);
        let options = ConvertOptions { dtype, format, ..ConvertOptions::default() };
        let error = convert(root.path().join("from"), root.path().join("new/to"), options).unwrap_err().to_string();
        assert!(error.contains(cause) && listing(&root) == ["from"], "{error}");
    }
}

#[test]
fn a_model_that_another_library_has_quantized_is_only_resharded() {
    let root = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| root.path().join(name));
    let header = json!({ "up.weight": { "dtype": "F8_E4M3", "shape": [2, 64], "data_offsets": [0, 128] } }).to_string();
    std::fs::create_dir(&from).unwrap();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0x38; 128]].concat();
    std::fs::write(from.join("model.safetensors"), bytes).unwrap();
    let fp8 = json!({ "quantization_config": { "quant_method": "fp8" } });
    let older = json!({ "quantization_config": { "load_in_8bit": true } });
    for (config, cause) in
        [(&json!({}), "`up.weight` is f8_e4m3"), (&older, "load_in_8bit"), (&fp8, "`up.weight` is f8_e4m3")]
    {
        std::fs::write(from.join("config.json"), config.to_string()).unwrap();
        for (format, dtype, dequantize) in
            [(FOUR_BITS, None, false), (None, Some(DType::F16), false), (None, None, true)]
        {
            let options = ConvertOptions { format, dtype, dequantize, ..ConvertOptions::default() };
            assert!(convert(&from, &to, options).unwrap_err().to_string().contains(cause) && !to.exists());
        }
    }
    convert(&from, &to, ConvertOptions::default()).unwrap();
    assert_eq!(read_json::<Value>(&to.join("config.json")).unwrap(), fp8);
    assert_eq!(contents(&checkpoint::open(to).unwrap()), contents(&checkpoint::open(from).unwrap()));
}

#[test]
fn a_killed_conversion_can_be_run_again() {
    if let Some(to) = child_argument() {
        let progress = &|done, _| if done > 0 { std::process::abort() } else { Ok(()) };
        let save = SaveOptions { progress, ..SaveOptions::default() };
        return convert(data("tiny_llama"), to, ConvertOptions { save, ..ConvertOptions::default() }).unwrap();
    }
    let root = tempfile::tempdir().unwrap();
    let to = root.path().join("to");
    assert!(!in_child("ulimit -c 0", to.to_str().unwrap()).status.success() && to.exists());
    convert(data("tiny_llama"), &to, ConvertOptions::default()).unwrap();
    assert!(listing(&to).iter().all(|name| !name.starts_with('.')));
}

#[test]
fn of_two_conversions_to_one_folder_the_second_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let (to, second) = (root.path().join("to"), std::sync::OnceLock::new());
    let progress = &|_, _| {
        let to = to.clone();
        second.get_or_init(|| std::thread::spawn(|| convert(data("tiny_qwen2"), to, ConvertOptions::default())));
        Ok(())
    };
    let save = SaveOptions { progress, ..SaveOptions::default() };
    convert(data("tiny_llama"), &to, ConvertOptions { save, ..ConvertOptions::default() }).unwrap();
    assert!(second.into_inner().unwrap().join().unwrap().unwrap_err().to_string().contains("exists already"));
    assert_eq!(contents(&checkpoint::open(to).unwrap()), contents(&checkpoint::open(data("tiny_llama")).unwrap()));
}
