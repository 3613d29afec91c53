//! Converting models, and the settings that loading refuses.

use crate::common::*;
use crate::*;
use lazuli::checkpoint::read_json;
use lazuli::lm::{ConvertOptions, LoadOptions, Model, Sampling, convert};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Error, Options};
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
        let [our_config, their_config] = both("config.json");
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
fn settings_that_would_be_ignored_or_do_not_fit_are_errors() {
    let cases = [
        (json!({ "model_type": "mamba" }), r#"the architecture "mamba" is not supported"#),
        (json!({ "rope_parameters": { "rope_type": "yarn" } }), "the rope type yarn"),
        (json!({ "rope_parameters": null, "rope_scaling": { "type": "dynamic" } }), "the rope type dynamic"),
        (json!({ "sliding_window": 64 }), "a sliding window"),
        (json!({ "hidden_act": "gelu" }), r#"the hidden_act "gelu""#),
        (json!({ "num_attention_heads": 0 }), "its num_attention_heads is 0"),
        (json!({ "num_hidden_layers": 1_000_000 }), "a model may have 1024"),
        (json!({ "num_hidden_layers": 1 }), "Extra: model.layers.1.input_layernorm.weight"),
        (json!({ "vocab_size": 321 }), "model.embed_tokens.weight is [320, 128], not [321, 128]"),
    ];
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    convert(data("tiny_llama"), &folder, ConvertOptions::default()).unwrap();
    for (changes, cause) in cases {
        let mut config: serde_json::Map<String, Value> = read_json(&data("tiny_llama/config.json")).unwrap();
        config.extend(changes.as_object().unwrap().clone());
        std::fs::write(folder.join("config.json"), Value::from(config).to_string()).unwrap();
        let error = Model::load(gpu(), &folder, &LoadOptions::default()).err().unwrap().to_string();
        assert!(error.contains(cause) && error.starts_with(folder.to_str().unwrap()), "{error}");
    }

    let small = with(Options { memory_budget: Some(400_000), ..Options::default() });
    let error = Model::load(&small, data("tiny_llama"), &LoadOptions::default()).err().unwrap().to_string();
    assert!(error.contains("the model's 656640 bytes do not fit") && small.counters().uploaded_bytes == 0, "{error}");
}

#[test]
fn each_sampling_setting_keeps_the_tokens_that_it_should() {
    let logits = gpu().array(&[0.05f32, 0.5, 0.15, 0.3], [4]).log().broadcast_to([4000, 4]) + 1.0;
    let warm = Sampling { temperature: 1.0, ..Sampling::default() };
    let cases = [
        (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
        (warm.clone(), [0.05, 0.5, 0.15, 0.3]),
        (Sampling { temperature: 0.5, ..warm.clone() }, [0.0025, 0.25, 0.0225, 0.09]),
        (Sampling { top_k: 2, ..warm.clone() }, [0.0, 0.5, 0.0, 0.3]),
        (Sampling { top_p: 0.81, ..warm.clone() }, [0.0, 0.5, 0.15, 0.3]),
        (Sampling { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { min_p: 0.4, ..warm.clone() }, [0.0, 0.5, 0.0, 0.3]),
        // The logits of tokens 1 and 2, one positive and one negative, are halved and doubled.
        (
            Sampling { repetition_penalty: 2.0, ..warm.clone() },
            [0.05, (0.5 / 1f64.exp()).sqrt(), 0.0225 * 1f64.exp(), 0.3],
        ),
    ];
    let (recent, key) = (gpu().array(&[1, 2, 2, u32::MAX], [4]), Key::new(gpu(), 1));
    for (sampling, weights) in cases {
        let drawn = values(&sampling.choose(&logits, &recent, &key));
        let want = weights.map(|weight| 4000.0 * weight / weights.iter().sum::<f64>());
        let counts = [0.0, 1.0, 2.0, 3.0].map(|token| drawn.iter().filter(|&&drawn| drawn == token).count() as f64);
        assert_within(&format!("{sampling:?}"), &counts, &want, |i| 4.0 * want[i].sqrt());
        assert!(sampling.choose(&gpu().array(&[1.0, f32::NAN, 0.0], [3]), &recent, &key).eval().is_err());
    }
}
