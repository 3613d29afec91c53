//! LoRA adapters against PEFT and mlx-lm.

use crate::common::*;
use crate::*;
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
fn an_adapter_that_does_not_fit_or_needs_more_is_refused() {
    assert_refused(adapted("phi3", family("mistral-peft")), "has no layer `model.layers.0.self_attn.k_proj`");
    assert_refused(adapted("qwen3_5", family("mistral-peft")), "adapter");
    assert_refused(load(family("mistral")).unwrap().save_adapter("unused"), "no adapter to save");
    for (changes, cause) in
        [(json!({ "use_dora": true }), "use_dora"), (json!({ "init_lora_weights": "pissa" }), "pissa")]
    {
        let folder = copy_of("families/mistral-peft");
        edit(&folder, "adapter_config.json", changes, &[]);
        assert_refused(adapted("mistral", &folder), cause);
    }
}
