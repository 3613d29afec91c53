//! Each family, in each form that it is stored in, against transformers. `family_fixtures.py` makes the models.

use crate::common::*;
use crate::*;
use lazuli::lm::layers::{Block, Decoder, GatedMlp, GroupedAttention, Heads, Rotation};
use lazuli::lm::{Config, ConvertOptions, Family, Network, convert};
use lazuli::nn::loss;
use lazuli::quant::Format;
use serde_json::json;

/// Checks the likelihoods of a whole text. The model `name` is the family's own with another `form` after it.
fn check(name: &str, form: &str, expected: &str) -> Model {
    let model = load(family(&format!("{name}{form}"))).unwrap();
    assert_within(&format!("{name}{form}"), &likelihoods(&model, &tokens()), &reference(name, expected), |_| 1e-3);
    model
}

/// Checks a family in each of its `forms`, and that decoding gives what reading a prompt does.
fn check_all(name: &str, forms: &[&str]) {
    let (model, tokens) = (check(name, "", "nll"), tokens());
    forms.iter().for_each(|form| drop(check(name, form, "nll")));

    // The first steps go one by one. So do those where the window leaves its first page and LongRoPE changes.
    let (mut session, mut done) = (model.session(), 0);
    for end in [1, 2, 3, 59].into_iter().chain(82..86).chain(99..103).chain([149]) {
        let logits = session.prefill(&tokens[std::mem::replace(&mut done, end)..end]).unwrap();
        let got = values(&loss::cross_entropy(&logits, &gpu().scalar(tokens[end])));
        let want = match end {
            ..60 => reference(name, "nll_of_60")[end - 1],
            // In a text of this length, LongRoPE still has its first frequencies.
            ..=100 if name == "phi3" => continue,
            _ => reference(name, "nll")[end - 1],
        };
        assert_within(&format!("{name} after {end} tokens"), &got, &[want], |_| 1e-3);
    }
}

macro_rules! families {
    ($($name:ident: $($form:literal)*;)*) => {$(
        #[test]
        fn $name() {
            check_all(stringify!($name), &[$($form),*]);
        }
    )*};
}

families! {
    mistral: ".gguf";
    mixtral: ".gguf" "-mlx";
    relu: ;
    qwen2_yarn: ;
    qwen3_yarn: ".gguf";
    smollm3: ".gguf";
    granite: ".gguf";
    gpt2: ".gguf" "-mlx";
    phi3: ".gguf";
    gemma3: ".gguf" "-multimodal";
    gemma4: ".gguf";
    gemma4_moe: ".gguf" "-mlx";
    gpt_oss: ".gguf";
    qwen3_5: ".gguf" "-multimodal";
    qwen3_5_moe: ".gguf" "-mlx";
}

#[test]
fn gpt_oss_in_its_published_mxfp4() {
    let model = check("gpt_oss", "-mxfp4", "mxfp4");
    assert_eq!(model.parameters()["model.layers.0.mlp.switch_mlp.up_proj.weight"].format(), Some(Format::Mxfp4));
}

#[test]
fn powerinfer_skips_the_neurons_that_its_predictor_does() {
    for name in ["powerinfer", "bamboo"] {
        check(name, ".gguf", "nll");
    }
}

#[test]
fn half_precision_and_eight_bits_stay_close_and_a_conversion_equals_quantizing_at_load() {
    let format = Some(Format::Affine { bits: 8, group_size: 32 });
    for name in ["relu", "mixtral", "gpt2", "gpt_oss", "gemma4_moe", "qwen3_5_moe"] {
        let options = LoadOptions { format, ..LoadOptions::default() };
        let model = Model::load(gpu(), family(name), &options).unwrap();
        let got = likelihoods(&model, &tokens()[..60]);
        let error = got.iter().zip(reference(name, "nll_of_60")).map(|(a, b)| (a - b).abs()).sum::<f64>() / 59.0;
        assert!(model.dtype() == DType::BF16 && error < 0.1, "{name} is off by {error} on average");

        let out = tempfile::tempdir().unwrap();
        let converted =
            convert(family(name), out.path().join("out"), ConvertOptions { format, ..ConvertOptions::default() });
        match name {
            "gpt2" | "gpt_oss" => assert_refused(converted, "is stored transposed"),
            // Quantized at load, its down projections are stored by neuron.
            "relu" => drop(converted.and_then(|()| load(out.path().join("out"))).unwrap()),
            _ => {
                let stored =
                    converted.and_then(|()| Model::load(gpu(), out.path().join("out"), &LoadOptions::default()));
                assert_eq!(likelihoods(&stored.unwrap(), &tokens()[..60]), got, "{name}");
            }
        }
    }
}

#[test]
fn a_relu_model_skips_neurons_only_for_a_few_tokens() {
    let model = load(family("relu")).unwrap();
    let has_sparse = |count: usize| {
        let hidden = model.hidden_states(&tokens()[..count]).unwrap();
        gpu().plan(hidden.last()).unwrap().to_string().matches("sparse").count()
    };
    assert_eq!((has_sparse(1), has_sparse(30)), (4, 0));
}

#[test]
fn the_delta_rule_is_one_kernel_and_its_state_is_updated_in_place() {
    let gpu = fresh();
    let model = load_on(&gpu, family("qwen3_5")).unwrap();
    let dispatches =
        [20, 60].map(|count| gpu.plan(model.hidden_states(&tokens()[..count]).unwrap().last()).unwrap().dispatches());
    assert_eq!(dispatches[0], dispatches[1]);
    let mut session = model.session();
    assert_eq!(session.generate(&tokens(), &Default::default(), 10).unwrap().count(), 10);
    assert_eq!(gpu.counters().copied_bytes, 0);
}

#[test]
fn a_family_from_outside_the_crate_with_a_tensor_that_it_does_not_use() {
    fn build(config: &Config) -> lazuli::Result<Box<dyn Network>> {
        let (rotation, window) = (Rotation::new(config)?, Some(config.size("lookback")?));
        Ok(Box::new(Decoder::new(config, |_| {
            let heads = Heads { window, ..Heads::new(config, Some(&rotation))? };
            Block::new(config, GroupedAttention::new(config, heads)?, Box::new(GatedMlp::new(config)?))
        })?))
    }
    let folder = copy_of("families/mistral");
    edit(&folder, "config.json", json!({ "model_type": "ours", "lookback": 20 }), &["sliding_window"]);
    change_tensors(&folder, |files| drop(files.tensors.insert("steps".into(), (&gpu().arange(3)).into())));
    assert_refused(load(&folder), r#"the architecture "ours" is not supported"#);

    let families = &[Family::new("ours", build)];
    let options = LoadOptions { families, dtype: Some(DType::F32), ..LoadOptions::default() };
    assert_refused(Model::load(gpu(), &folder, &options), "Extra: steps");
    let model = Model::load(gpu(), &folder, &LoadOptions { ignore_unused: true, ..options }).unwrap();
    assert_within("ours", &likelihoods(&model, &tokens()), &reference("mistral", "nll"), |_| 1e-3);
}

#[test]
fn hidden_states_start_with_the_embeddings_and_end_with_what_the_output_layer_gets() {
    let (model, tokens) = (load(family("mistral")).unwrap(), &tokens()[..30]);
    let hidden = model.hidden_states(tokens).unwrap();
    let embedded = model.parameters()["model.embed_tokens.weight"].rows(&gpu().array(tokens, [30]), DType::F32);
    assert_eq!((hidden.len(), values(&hidden[0])), (3, values(&embedded)));
    let logits = values(&model.session().logits(tokens).unwrap());
    assert_within("logits", &values(&model.network().logits(&hidden[2])), &logits, |_| 1e-4);
}

#[test]
fn a_config_is_checked_without_its_weights() {
    let folder = copy_of("families/gemma4");
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    Model::check_config(gpu(), &folder, &LoadOptions::default()).unwrap();
    edit(&folder, "config.json", json!({ "num_kv_shared_layers": 3 }), &[]);
    assert_refused(Model::check_config(gpu(), &folder, &LoadOptions::default()), "layer 1 shares keys");
}

/// Whatever one setting is changed to, the model loads and runs, or the error names its folder.
#[test]
fn no_setting_causes_a_panic() {
    for name in ["gpt2", "phi3", "gemma3", "gemma4", "gemma4_moe", "gpt_oss", "qwen3_5_moe", "smollm3", "qwen2_yarn"] {
        let config: serde_json::Map<String, Value> = read_json(&family(name).join("config.json")).unwrap();
        let folder = tempfile::tempdir().unwrap();
        for key in config.keys() {
            for value in
                [json!(0), json!(3), json!(-1), json!(1 << 24), json!("x"), json!([]), json!({ "0": 1 }), json!(null)]
            {
                edit(&folder, "config.json", config.clone().into(), &[]);
                edit(&folder, "config.json", json!({ key: value }), &[]);
                if let Err(error) = Model::check_config(gpu(), &folder, &LoadOptions::default()) {
                    assert!(error.to_string().starts_with(folder.path().to_str().unwrap()), "{key}: {error}");
                }
            }
        }
    }
}
