//! Whole models against transformers and mlx-lm.

use crate::common::*;
use crate::{Reference, folder};
use lazuli::lm::{LoadOptions, Model, Sampling, Tokenizer};
use lazuli::quant::Format;
use lazuli::{DType, concatenate};

fn load(name: &str, format: Option<Format>) -> Model {
    Model::load(gpu(), folder().join(name), &LoadOptions { format, dtype: Some(DType::F32) }).unwrap()
}

fn ids(file: &Reference) -> Vec<u32> {
    file.get("ids").astype(DType::U32).to_vec().unwrap()
}

#[test]
fn tiny_llama_whole_and_in_pieces() {
    let file = Reference::open("tiny_llama_expected");
    let ids = ids(&file);
    assert_eq!(
        Tokenizer::load(folder().join("tiny_llama")).unwrap().encode(file.params["text"].as_str().unwrap()).unwrap(),
        ids
    );
    let four_bits = Some(Format::Affine { bits: 4, group_size: 64 });
    for (name, format, expected) in [
        ("tiny_llama", None, "logits"),
        ("tiny_llama_4bit", None, "logits_4bit_f32"),
        ("tiny_llama", four_bits, "logits_4bit_f32"),
    ] {
        let model = load(name, format);
        file.absolute(expected, &model.logits(&mut model.cache(), &ids).unwrap(), 5e-4);
        let mut cache = model.cache();
        let pieces =
            [&ids[..7]].into_iter().chain(ids[7..].chunks(1)).map(|piece| model.logits(&mut cache, piece).unwrap());
        let pieces: Vec<_> = pieces.inspect(|logits| logits.eval().unwrap()).collect();
        file.absolute(expected, &concatenate(&pieces, 0), 5e-4);
    }
}

#[test]
fn decoding_copies_nothing_and_creates_nothing_until_the_cache_doubles() {
    let gpu = fresh();
    let model = Model::load(
        &gpu,
        folder().join("tiny_llama_4bit"),
        &LoadOptions { dtype: Some(DType::F32), ..LoadOptions::default() },
    )
    .unwrap();
    let (mut cache, mut ids, mut created) = (model.cache(), vec![5, 6, 7], Vec::new());
    for id in model.generate(&mut cache, &ids.clone(), &Sampling::default(), 300).unwrap() {
        ids.push(id.unwrap());
        created.push(gpu.counters().created());
    }
    assert_eq!((created[20], created[275], gpu.counters().copied_bytes), (created[250], created[299], 0));
    let likeliest = model.logits(&mut model.cache(), &ids[..302]).unwrap().argmax(-1).astype(DType::U32);
    assert_eq!(likeliest.to_vec::<u32>().unwrap()[2..], ids[3..]);
    drop((model, cache, likeliest));
    assert_eq!((gpu.memory().nodes, gpu.memory().live_bytes), (0, 0));
}
