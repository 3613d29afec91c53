//! Whole models against transformers and mlx-lm.

use crate::common::*;
use crate::{Reference, folder};
use lazuli::checkpoint::read_json;
use lazuli::lm::{Batch, LoadOptions, Model, Request, Sampling, Tokenizer};
use lazuli::quant::Format;
use lazuli::{DType, Device, concatenate};
use serde_json::Value;

fn load(device: &Device, name: &str, format: Option<Format>) -> Model {
    Model::load(device, folder().join(name), &LoadOptions { format, dtype: Some(DType::F32), ..LoadOptions::default() })
        .unwrap()
}

/// Checks the logits of a model for a whole text, and for the same text in pieces and token by token.
fn check(file: &Reference, model: &Model, expected: &str) {
    let ids: Vec<u32> = file.get("ids").astype(DType::U32).to_vec().unwrap();
    file.absolute(expected, &model.logits(&mut model.cache(), &ids).unwrap(), 5e-4);
    let mut cache = model.cache();
    let pieces =
        [&ids[..7]].into_iter().chain(ids[7..].chunks(1)).map(|piece| model.logits(&mut cache, piece).unwrap());
    let pieces: Vec<_> = pieces.inspect(|logits| logits.eval().unwrap()).collect();
    file.absolute(expected, &concatenate(&pieces, 0), 5e-4);
}

#[test]
fn tiny_models_dense_and_in_4_bits() {
    for name in ["tiny_llama", "tiny_qwen3_moe"] {
        let file = Reference::open(&format!("{name}_expected"));
        let ids = Tokenizer::load(folder().join(name)).unwrap().encode(file.params["text"].as_str().unwrap()).unwrap();
        file.exact("ids", &gpu().array(&ids, [ids.len()]));
        check(&file, &load(gpu(), name, None), "logits");
        check(&file, &load(gpu(), &format!("{name}_4bit"), None), "logits_4bit_f32");
        check(&file, &load(gpu(), name, Some(Format::Affine { bits: 4, group_size: 64 })), "logits_4bit_f32");
    }
}

#[test]
fn the_other_architectures() {
    for name in ["tiny_llama3", "tiny_qwen2", "tiny_qwen3", "tiny_granite_moe"] {
        check(&Reference::open(&format!("{name}_expected")), &load(gpu(), name, None), "logits");
    }
}

#[test]
fn gguf_models_with_their_own_tokenizers() {
    for (name, part) in [("tiny_llama-Q4_0", "-00002-of-00002"), ("tiny_llama-Q8_0", ""), ("tiny_qwen3_moe-Q4_K_M", "")]
    {
        let (expected, file): (Value, _) =
            (read_json(&folder().join(format!("gguf/{name}.json"))).unwrap(), format!("gguf/{name}{part}.gguf"));
        let (tokenizer, text) = (Tokenizer::load(folder().join(&file)).unwrap(), expected["text"].as_str().unwrap());
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(
            (Value::from(ids.clone()), tokenizer.decode(&ids).unwrap()),
            (expected["ids"].clone(), text.to_owned())
        );
        let nll: Vec<f64> =
            load(gpu(), &file, None).negative_log_likelihoods(&ids).unwrap().into_iter().map(f64::from).collect();
        assert_within(name, &nll, &serde_json::from_value::<Vec<f64>>(expected["nll"].clone()).unwrap(), |_| 1e-3);
        assert_relative(
            name,
            &[(nll.iter().sum::<f64>() / nll.len() as f64).exp()],
            &[expected["perplexity"].as_f64().unwrap()],
            1e-4,
        );
    }
}

#[test]
fn decoding_copies_nothing_and_creates_nothing_until_the_cache_doubles() {
    let gpu = fresh();
    let model = load(&gpu, "tiny_llama_4bit", None);
    let (mut cache, mut ids, mut created) = (model.cache(), Vec::from_iter(0..200), Vec::new());
    for id in model.generate(&mut cache, &ids.clone(), &Sampling::default(), 100).unwrap() {
        ids.push(id.unwrap());
        created.push(gpu.counters().created());
    }
    assert_eq!(
        (created[12], created[70], gpu.counters().copied_bytes, cache.len()),
        (created[53], created[99], 0, 299)
    );
    let likeliest = model.logits(&mut model.cache(), &ids[..299]).unwrap().argmax(-1).astype(DType::U32);
    assert_eq!(likeliest.to_vec::<u32>().unwrap()[199..], ids[200..]);
    drop((model, cache, likeliest));
    assert_eq!((gpu.memory().nodes, gpu.memory().live_bytes), (0, 0));
}

#[test]
fn a_dense_layer_takes_at_most_ten_dispatches_a_token() {
    let model =
        Model::load(&unrestricted(Default::default()), folder().join("tiny_llama_4bit"), &LoadOptions::default())
            .unwrap();
    let layers =
        read_json::<Value>(&folder().join("tiny_llama_4bit/config.json")).unwrap()["num_hidden_layers"].as_u64();
    let mut cache = model.cache();
    model.prefill(&mut cache, &[1, 2, 3]).unwrap().eval().unwrap();
    let before = model.device().counters();
    model.prefill(&mut cache, &[4]).unwrap().eval().unwrap();
    let dispatches = (model.device().counters() - before).dispatches;
    // The others are the embedding's, the last norm's two and the output layer's.
    assert!(dispatches <= 10 * layers.unwrap() + 3, "{dispatches}");

    // The pages of `other` come first, so the sequences of these batches need a table of theirs.
    let mut other = model.session();
    other.prefill(&[1]).unwrap();
    let [one, four] = [1, 4].map(|count| {
        let mut batch = Batch::new();
        for first in 0..count {
            batch.add(model.session(), Request { ignore_end: true, ..Request::new(&[first, 5]) }).unwrap();
        }
        let after = [(); 4].map(|()| (batch.step().len(), model.device().counters()));
        assert_eq!(after[3].0, count as usize);
        (after[3].1 - after[2].1).dispatches
    });
    // Choosing the tokens takes up to two more.
    assert!(one <= dispatches + 2 && four <= 10 * layers.unwrap() + 3 + 2, "{dispatches}, {one} and {four}");
}

#[test]
fn a_similar_prompt_length_compiles_nothing_and_long_prompts_are_read_in_chunks() {
    let gpu = fresh();
    let (model, ids) = (load(&gpu, "tiny_llama_4bit", None), Vec::from_iter((0..700).map(|i| i * 7 % 300)));
    let last = |len: usize| values(&model.prefill(&mut model.cache(), &ids[..len]).unwrap());
    last(41);
    let before = gpu.counters();
    [43, 50, 59].into_iter().for_each(|len| drop(last(len)));
    assert_eq!((gpu.counters() - before).pipelines_created, 0);
    assert_within("chunked", &last(700), &values(&model.logits(&mut model.cache(), &ids).unwrap().at(0, -1)), |_| 5e-4);
}

#[test]
fn a_cancelled_generation_can_be_continued() {
    let model = load(gpu(), "tiny_llama_4bit", None);
    let sampling = Sampling { temperature: 1.0, top_k: 50, top_p: 0.9, seed: 3, ..Sampling::default() };
    let run = |cache: &mut _, prompt: &[u32], count| -> Vec<u32> {
        model.generate(cache, prompt, &sampling, 99).unwrap().take(count).map(Result::unwrap).collect()
    };
    let (whole, mut cache) = (run(&mut model.cache(), &[5, 6], 10), model.cache());
    let first = run(&mut cache, &[5, 6], 4);
    assert_eq!([&first[..], &run(&mut cache, &first[3..], 6)].concat(), whole);
}
