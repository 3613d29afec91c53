//! Text embeddings, against sentence-transformers.

use crate::common::*;
use crate::{assert_refused, copy_of, data, edit};
use lazuli::checkpoint::{self, SaveOptions, Tensor, read_json};
use lazuli::lm::{Embedder, LoadOptions, ModelKind};
use lazuli::quant::Format;
use lazuli::{DType, Result};
use serde_json::json;
use std::path::Path;

const BERT: &str = "embeddings/bert";
const XLM_ROBERTA: &str = "embeddings/xlm_roberta";

#[derive(serde::Deserialize)]
struct Expected {
    texts: Vec<String>,
    ids: Vec<Vec<u32>>,
    embeddings: Vec<Vec<f64>>,
}

fn expected(name: &str) -> Expected {
    read_json(&data(&format!("{name}.json"))).unwrap()
}

fn load(path: impl AsRef<Path>) -> Result<Embedder> {
    Embedder::load(gpu(), path, &LoadOptions::default())
}

#[track_caller]
fn assert_vectors(got: &[Vec<f32>], want: &[Vec<f64>], tolerance: f64) {
    assert_within("vectors", &Vec::from_iter(got.concat().into_iter().map(f64::from)), &want.concat(), |_| tolerance);
}

#[test]
fn both_encoders_give_the_tokens_and_vectors_of_sentence_transformers() {
    for name in [BERT, XLM_ROBERTA] {
        let (embedder, Expected { texts, ids, embeddings }) = (load(data(name)).unwrap(), expected(name));
        assert_eq!(embedder.tokenize(&texts).unwrap(), ids);
        assert_eq!((embedder.dimensions(), embedder.max_tokens()), (embeddings[0].len(), ids[4].len()));
        assert_vectors(&embedder.embed(&texts).unwrap(), &embeddings, 2e-5);
        assert_vectors(&embedder.embed(&texts[..1]).unwrap(), &embeddings[..1], 2e-5);
        assert!(embedder.embed(&texts[..0]).unwrap().is_empty());
    }
}

#[test]
fn half_precision_and_8_bits_stay_close_and_take_less_memory() {
    let (gpu, Expected { texts, embeddings, .. }) = (fresh(), expected(BERT));
    let bytes =
        [(None, None), (Some(DType::F16), None), (Some(DType::F16), Some(Format::Q8_0))].map(|(dtype, format)| {
            let options = LoadOptions { dtype, format, ..LoadOptions::default() };
            let embedder = Embedder::load(&gpu, data(BERT), &options).unwrap();
            let bytes = gpu.memory().live_bytes;
            assert_vectors(&embedder.embed(&texts[4..5]).unwrap(), &embeddings[4..5], 2e-2);
            bytes
        });
    assert!(bytes[0] > bytes[1] && bytes[1] > bytes[2], "{bytes:?}");
    assert_eq!((gpu.memory().nodes, gpu.memory().live_bytes), (0, 0));
}

#[test]
fn other_texts_of_similar_lengths_reuse_the_plan() {
    let gpu = fresh();
    let embedder = Embedder::load(&gpu, data(BERT), &LoadOptions::default()).unwrap();
    let texts = |lengths: &[u32]| Vec::from_iter(lengths.iter().map(|&length| Vec::from_iter(0..length)));
    // The first run also uploads the numbers in the network, so it has a plan of its own.
    (0..2).for_each(|_| drop(embedder.embed_tokens(&texts(&[17, 24, 20, 19])).unwrap()));
    let (plans, before) = (gpu.memory().plans, gpu.counters());
    embedder.embed_tokens(&texts(&[18, 3, 22, 21])).unwrap();
    embedder.embed_tokens(&texts(&[23, 23, 18])).unwrap();
    assert_eq!((gpu.memory().plans, (gpu.counters() - before).pipelines_created), (plans, 0));
}

#[test]
fn a_folder_without_modules_gives_the_mean_and_older_names_load() {
    let (folder, Expected { texts, embeddings, .. }) = (copy_of(BERT), expected(BERT));
    std::fs::remove_file(folder.path().join("modules.json")).unwrap();
    let mut files = checkpoint::open(&folder).unwrap();
    let older = |name: String| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
    files.tensors = files.tensors.into_iter().map(|(name, tensor)| (older(name), tensor)).collect();
    checkpoint::save(&folder, &files, &SaveOptions::default()).unwrap();

    let mean = load(&folder).unwrap().embed(&texts[..1]).unwrap().remove(0);
    let norm = mean.iter().map(|x| x * x).sum::<f32>().sqrt();
    assert!(norm > 2.0);
    assert_vectors(&[mean.iter().map(|x| x / norm).collect()], &embeddings[..1], 2e-5);
}

#[test]
fn what_would_be_ignored_or_cannot_work_is_refused() {
    let cases = [
        ("config.json", json!({ "model_type": "mpnet" }), "\"mpnet\" is not supported"),
        ("config.json", json!({ "position_embedding_type": "relative_key" }), "relative_key"),
        ("config.json", json!({ "is_decoder": true }), "is_decoder"),
        ("config.json", json!({ "hidden_act": "mish" }), "hidden_act \"mish\""),
        ("config.json", json!({ "num_attention_heads": 5 }), "5 heads"),
        ("config.json", json!({ "num_hidden_layers": 1 }), "Extra: encoder.layer.1."),
        ("config.json", json!({ "vocab_size": 1 << 24, "hidden_size": 4096 }), "Misshapen"),
        ("config.json", json!({ "pad_token_id": 49 }), "pad_token_id is 49"),
        ("tokenizer_config.json", json!({ "truncation_side": "left" }), "truncation_side"),
        ("sentence_bert_config.json", json!({ "max_seq_length": 2 }), "leaves no room"),
        ("sentence_bert_config.json", json!({ "model_args": { "x": 1 } }), "model_args"),
        ("config_sentence_transformers.json", json!({ "default_prompt_name": "x" }), "default_prompt_name"),
        ("1_Pooling/config.json", json!({ "pooling_mode": "median" }), "\"median\""),
        ("1_Pooling/config.json", json!({ "include_prompt": false }), "include_prompt"),
        ("1_Pooling/config.json", json!({ "pooling_mode": "mean" }), "Misshapen: weight"),
        ("3_Dense/config.json", json!({ "activation_function": "torch.nn.ReLU" }), "ReLU"),
    ];
    for (file, changes, cause) in cases {
        let folder = copy_of(XLM_ROBERTA);
        edit(&folder, file, changes, &[]);
        assert_refused(load(&folder), cause);
    }
    for (old, new, cause) in [("models.Normalize", "models.CNN", "CNN"), ("1_Pooling", "../1_Pooling", "not inside")] {
        let folder = copy_of(BERT);
        let file = folder.path().join("modules.json");
        std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace(old, new)).unwrap();
        assert_refused(load(&folder), cause);
    }
}

#[test]
fn bad_tokens_and_damaged_weights_are_errors() {
    let folder = copy_of(BERT);
    let mut files = checkpoint::open(&folder).unwrap();
    files.tensors["bert.embeddings.LayerNorm.bias"] = Tensor::new(vec![f32::NAN; 32], [32], DType::F32);
    checkpoint::save(&folder, &files, &SaveOptions::default()).unwrap();
    let embedder = load(&folder).unwrap();
    assert_refused(embedder.embed(&["a"]), "not finite");
    assert_refused(embedder.embed_tokens(&[vec![]]), "has 0 tokens");
    assert_refused(embedder.embed_tokens(&[vec![1; 41]]), "takes 1 to 40");
    assert_refused(embedder.embed_tokens(&[vec![1, 9999]]), "token 9999");
}

#[test]
fn the_kind_of_a_model_shows_without_loading_it() {
    let kinds = [BERT, XLM_ROBERTA, "tiny_llama", "gguf/tiny_llama-Q8_0.gguf"].map(|name| ModelKind::of(data(name)));
    assert_eq!(kinds, [ModelKind::Embedding, ModelKind::Embedding, ModelKind::Language, ModelKind::Language].map(Ok));
    assert_refused(ModelKind::of("nowhere"), "no such file");
}
