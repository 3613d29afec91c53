//! The configs of a Hugging Face folder mean what they do to transformers.

use crate::common::with;
use crate::*;
use lazuli::Options;
use lazuli::lm::{ConvertOptions, convert};
use lazuli::quant::Format;
use serde_json::json;

fn changed(name: &str, changes: Value, removed: &[&str]) -> TempDir {
    let folder = copy_of(name);
    edit(&folder, "config.json", changes, removed);
    folder
}

#[test]
fn settings_that_would_be_ignored_or_do_not_fit_are_errors() {
    let cases = [
        (json!({ "model_type": "mamba" }), r#"the architecture "mamba" is not supported"#),
        (json!({ "rope_parameters": { "rope_type": "longrope" } }), "short_factor is not a list of 16"),
        (json!({ "rope_parameters": null, "rope_scaling": { "type": "dynamic" } }), "the rope type dynamic"),
        (json!({ "sliding_window": 64 }), "a sliding window"),
        (json!({ "rope_scaling": { "type": "dynamic" } }), "the rope type dynamic"),
        (json!({ "rope_parameters": { "full_attention": { "rope_theta": 9.0 } } }), "the rope settings"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor 0.5"),
        (json!({ "is_causal": false }), "is_causal = false"),
        (json!({ "hidden_act": "xielu" }), r#"the hidden_act "xielu""#),
        (json!({ "num_attention_heads": 0 }), "its num_attention_heads is 0"),
        (json!({ "num_hidden_layers": 1_000_000 }), "a model may have 1024"),
        (json!({ "num_hidden_layers": 1 }), "Extra: model.layers.1.input_layernorm.weight"),
        (json!({ "vocab_size": 321 }), "model.embed_tokens.weight is [320, 128], not [321, 128]"),
    ];
    for (changes, cause) in cases {
        let folder = changed("tiny_llama", changes, &[]);
        let error = load(&folder).err().unwrap().to_string();
        assert!(error.contains(cause) && error.starts_with(folder.path().to_str().unwrap()), "{error}");
    }

    let small = with(Options { memory_budget: Some(400_000), ..Options::default() });
    assert_refused(load_on(&small, data("tiny_llama")), "the model's 657920 bytes do not fit");
    assert_eq!(small.counters().uploaded_bytes, 0);
}

#[test]
fn rope_scaling_wins_over_rope_parameters_also_after_a_conversion() {
    let linear = json!({ "rope_parameters": { "rope_type": "linear", "factor": 4.0, "rope_theta": 700.0 } });
    let linear = logits(changed("tiny_llama", linear, &[]));
    let both =
        changed("tiny_llama", json!({ "rope_scaling": { "type": "linear", "factor": 4.0 }, "rope_theta": 700.0 }), &[]);
    convert(&both, both.path().join("out"), ConvertOptions::default()).unwrap();
    assert!(logits(&both) == linear && logits(both.path().join("out")) == linear);
    let plain = logits(data("tiny_llama"));
    assert!(logits(changed("tiny_llama", json!({ "rope_scaling": {} }), &[])) == plain && plain != linear);
}

#[test]
fn a_qwen_has_a_window_only_where_transformers_gives_it_one() {
    let qwen = |changes: Value| logits(changed("tiny_qwen2", changes, &["layer_types"]));
    let plain = logits(data("tiny_qwen2"));
    assert_eq!(qwen(json!({ "sliding_window": 2, "use_sliding_window": false, "max_window_layers": 0 })), plain);
    assert_eq!(qwen(json!({ "sliding_window": 2, "use_sliding_window": true, "max_window_layers": 99 })), plain);
    assert_ne!(qwen(json!({ "sliding_window": 2, "use_sliding_window": true, "max_window_layers": 0 })), plain);
}

#[test]
fn a_tied_model_uses_a_stored_head_that_differs_and_keeps_one_copy_otherwise() {
    const HEAD: &str = "lm_head.weight";
    const EMBEDDING: &str = "model.embed_tokens.weight";
    let tied = changed("tiny_llama", json!({ "tie_word_embeddings": true }), &[]);
    assert_eq!(logits(&tied), logits(data("tiny_llama")));
    let format = Some(Format::Affine { bits: 4, group_size: 64 });
    convert(&tied, tied.path().join("out"), ConvertOptions { format, ..ConvertOptions::default() }).unwrap();
    assert_eq!(logits(tied.path().join("out")), logits(data("tiny_llama_4bit")));

    let uploaded = |folder: &TempDir| {
        let device = with(Options::default());
        load_on(&device, folder).map(|_| device.counters().uploaded_bytes).unwrap()
    };
    let apart = uploaded(&tied);
    change_tensors(&tied, |files| files.tensors[HEAD] = files.tensors[EMBEDDING].clone());
    let twice = logits(&tied);
    assert_eq!(apart - uploaded(&tied), 320 * 128 * 2);
    change_tensors(&tied, |files| drop(files.tensors.shift_remove(EMBEDDING)));
    assert_eq!(logits(&tied), twice);
}

#[test]
fn the_tokenizers_end_token_ends_a_text_too() {
    let folder = copy_of("tiny_llama");
    edit(&folder, "generation_config.json", json!({ "eos_token_id": [7, 8] }), &[]);
    assert_eq!(load(&folder).unwrap().end_tokens(), [7, 8, 1]);
    edit(&folder, "special_tokens_map.json", json!({ "eos_token": { "content": "a" } }), &[]);
    let a = lazuli::lm::Tokenizer::load(&folder).unwrap().encode("a").unwrap()[0];
    assert_eq!(load(&folder).unwrap().end_tokens(), [7, 8, a]);
    edit(&folder, "generation_config.json", json!({ "eos_token_id": "</s>" }), &[]);
    assert_refused(load(&folder), "which is no token id");
    edit(&folder, "generation_config.json", json!({ "suppress_tokens": [3] }), &["eos_token_id"]);
    assert_refused(load(&folder), "suppress_tokens = [3]");
}

#[test]
fn every_layer_of_mixtral_has_the_window_and_qwen_3_5_has_default_key_heads() {
    let scored = |name: &str, changes: Value, removed: &[&str]| {
        load(changed(&format!("families/{name}"), changes, removed)).map(|model| likelihoods(&model, &tokens()[..9]))
    };
    let mixtral = |changes: Value| scored("mixtral", changes, &[]).unwrap();
    let windowed = mixtral(json!({ "sliding_window": 3 }));
    assert_eq!(mixtral(json!({ "sliding_window": 3, "layer_types": ["full_attention", "full_attention"] })), windowed);
    assert_ne!(mixtral(json!({})), windowed);

    // Both of these models have two key heads. The default of the dense kind is four.
    let without_key_heads = |name: &str| scored(name, json!({}), &["num_key_value_heads"]);
    assert_eq!(without_key_heads("qwen3_5_moe").unwrap(), scored("qwen3_5_moe", json!({}), &[]).unwrap());
    assert_refused(without_key_heads("qwen3_5"), "k_proj.weight is [32, 32], not [64, 32]");
}
