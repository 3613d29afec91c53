//! LoRA adapters against PEFT and mlx-lm.

use crate::common::*;
use crate::*;
use lazuli::lm::Context;
use lazuli::nn::{Module, loss};
use lazuli::random::Key;
use serde_json::json;

fn adapted(model: &str, adapter: impl AsRef<Path>) -> lazuli::Result<Model> {
    let options = LoadOptions { adapter: Some(adapter.as_ref()), dtype: Some(DType::F32), ..LoadOptions::default() };
    Model::load(gpu(), family(model), &options)
}

#[test]
fn adapters_of_both_libraries_fit_a_folder_and_a_gguf_file_and_are_saved_whole() {
    for (model, form) in [("mistral", "peft"), ("mistral", "mlx-lora"), ("mistral.gguf", "peft")] {
        let (loaded, saved) =
            (adapted(model, family(&format!("mistral-{form}"))).unwrap(), tempfile::tempdir().unwrap());
        loaded.save_adapter(&saved).unwrap();
        for loaded in [loaded, adapted("mistral", &saved).unwrap()] {
            let want = reference("mistral", form);
            assert_within(form, &likelihoods(&loaded, &tokens()[..=want.len()]), &want, |_| 1e-3);
        }
    }
}

#[test]
fn the_parts_that_see_are_left_out_and_a_dot_in_a_pattern_is_any_character() {
    let scored = |pattern: &str| {
        let folder = copy_of("families/mistral-peft");
        edit(&folder, "adapter_config.json", json!({ "alpha_pattern": { pattern: 30 } }), &[]);
        let file = folder.path().join("adapter_model.safetensors");
        let mut files = lazuli::checkpoint::open(&file).unwrap();
        let matrix = files.tensors[0].clone();
        files.tensors.insert("base_model.model.model.vision_tower.q_proj.lora_A.weight".into(), matrix);
        lazuli::checkpoint::save_file(&file, &files, &Default::default()).unwrap();
        likelihoods(&adapted("mistral", &folder).unwrap(), &tokens()[..9])
    };
    assert_eq!(scored("k.proj"), scored("self_attn.k_proj"));
    assert_ne!(scored("k_proj"), scored("proj"));
}

#[test]
fn adapters_get_the_gradient_of_the_loss_through_windows_experts_and_recurrences() {
    for name in ["gpt_oss-mxfp4", "qwen3_5"] {
        let (mut network, text) = (load(family(name)).unwrap().network(), gpu().array(&tokens()[..25], [1, 25]));
        network.add_lora(&Key::new(gpu(), 0), 2, 1.0, |_| true);
        let loss = |adapters| {
            let (adapted, inputs) = (network.with(adapters), text.slice(1, ..24));
            let hidden = adapted.hidden(&inputs, &mut Context::new(&inputs, DType::F32));
            loss::cross_entropy(&adapted.logits(&hidden), &text.slice(1, 1..)).mean(..)
        };
        let gradients = lazuli::grad(network.lora_parameters(), loss);
        gpu().eval(gradients.values()).unwrap();
        let norm = gradients.values().flat_map(values).map(|x| x * x).sum::<f64>().sqrt();
        // Along the gradient, the loss rises by the gradient's length.
        let [below, above] = [-1e-3, 1e-3].map(|step| {
            let mut moved = network.lora_parameters();
            moved.iter_mut().for_each(|(name, array)| *array += &gradients[name] * (step / norm) as f32);
            gpu().eval(moved.values()).unwrap();
            values(&loss(moved))[0]
        });
        assert_relative(name, &[(above - below) / 2e-3], &[norm], 0.02);
    }
}

#[test]
fn an_adapter_that_does_not_fit_or_needs_more_is_refused() {
    assert_refused(adapted("phi3", family("mistral-peft")), "has no layer `model.layers.0.self_attn.k_proj`");
    assert_refused(adapted("qwen3_5", family("mistral-peft")), "adapter");
    assert_refused(load(family("mistral")).unwrap().save_adapter("unused"), "no adapter to save");
    for (changes, cause) in [
        (json!({ "use_dora": true }), "use_dora"),
        (json!({ "init_lora_weights": "pissa" }), "pissa"),
        (json!({ "target_parameters": ["mlp.experts.down_proj"] }), "on experts"),
    ] {
        let folder = copy_of("families/mistral-peft");
        edit(&folder, "adapter_config.json", changes, &[]);
        assert_refused(adapted("mistral", &folder), cause);
    }
}
