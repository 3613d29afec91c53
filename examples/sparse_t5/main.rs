//! A real ReLU network through the sparse products. T5 translates a text, and most of its neurons never fire.
//!
//! ```sh
//! hf download google-t5/t5-small --include "*.json" --include model.safetensors --local-dir t5-small
//! cargo run --features lm --example sparse_t5 -- t5-small english.txt
//! ```

mod predictor;
mod t5;

use anyhow::{Result, bail, ensure};
use lazuli::checkpoint::read_text;
use lazuli::lm::Tokenizer;
use lazuli::random::Key;
use lazuli::{Array, Device, Sparsity, concatenate};
use predictor::{Quality, assess, fires, share, train};
use std::path::PathBuf;
use t5::{FeedForward, T5};

const MAX_TOKENS: usize = 48;
const MAX_SENTENCES: usize = 200;
const SENTENCE: &str = "The house is wonderful, and the ferry leaves at noon.";

fn dense(_: usize, block: &FeedForward, x: &Array) -> Array {
    block.up.forward(x).relu().matmul(&block.down)
}

/// Needs no predictor: the first product shows which neurons fire, and the second reads only their rows.
fn exact(_: usize, block: &FeedForward, x: &Array) -> Array {
    let hidden = block.up.forward(x);
    hidden.sparse_matmul_down(&block.down, &Sparsity::new(hidden.clone()))
}

/// What goes into each feed-forward block while `model` answers `prompts`, as `[tokens, width]`.
fn record(model: &T5, prompts: &[Vec<u32>]) -> Result<Vec<Array>> {
    let mut inputs = vec![Vec::new(); model.feed_forwards().concat().len()];
    for prompt in prompts {
        model.generate(prompt, MAX_TOKENS, &mut |number, block, x| {
            inputs[number].push(x.squeeze(0));
            exact(number, block, x)
        })?;
    }
    let joined = Vec::from_iter(inputs.iter().map(|rows| concatenate(rows, 0)));
    joined[0].device().eval(&joined)?;
    Ok(joined)
}

fn main() -> Result<()> {
    let [folder, file] = &Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from))[..] else {
        bail!("usage: sparse_t5 FOLDER_OF_T5_SMALL ENGLISH_TEXT")
    };
    let (gpu, text) = (Device::new()?, read_text(file)?);
    let (model, tokenizer) = (T5::load(&gpu, folder)?, Tokenizer::load(folder)?);
    let ask = |sentence: &str| tokenizer.encode_document(&format!("translate English to German: {}", sentence.trim()));
    let mut prompts: Vec<_> = text.split_inclusive(['.', ';', '?', '!']).map(ask).collect::<Result<_, _>>()?;
    prompts.retain(|prompt| (10..=MAX_TOKENS).contains(&prompt.len()));
    prompts.truncate(MAX_SENTENCES);
    ensure!(prompts.len() >= 5, "{} needs at least five short sentences", file.display());

    let prompt = ask(SENTENCE)?;
    let (tokens, logits) = model.generate(&prompt, MAX_TOKENS, &mut dense)?;
    let (sparse_tokens, sparse_logits) = model.generate(&prompt, MAX_TOKENS, &mut exact)?;
    println!("{SENTENCE}\ndense:  {}\nsparse: {}", tokenizer.decode(&tokens)?, tokenizer.decode(&sparse_tokens)?);
    println!("The last logits differ by at most {:.0e}.\n", (logits - sparse_logits).abs().max(..).item::<f32>()?);

    let (unseen, seen) = prompts.split_at(prompts.len() / 5);
    println!("Translating {} sentences to train on, and {} to test on.", seen.len(), unseen.len());
    let (training, test, [encoder, decoder]) = (record(&model, seen)?, record(&model, unseen)?, model.feed_forwards());
    println!("{:9} {:>7} {:>7} {:>9}", "block", "active", "recall", "computed");
    for (number, block) in encoder.iter().enumerate() {
        println!("encoder {number} {:6.1}%", 100.0 * share(&fires(block, &test[number]))?);
    }
    // The decoder takes one token at a time, which is when reading fewer rows pays.
    let mut predicted = Vec::new();
    for (layer, block) in decoder.iter().enumerate() {
        let number = encoder.len() + layer;
        let sparse = train(&Key::new(&gpu, layer as u64), block, &training[number])?;
        let Quality { recall, computed } = assess(&sparse, block, &test[number])?;
        let [active, recall, computed] = [share(&fires(block, &test[number]))?, recall, computed].map(|x| 100.0 * x);
        println!("decoder {layer} {active:6.1}% {recall:6.1}% {computed:8.1}%");
        predicted.push(sparse);
    }
    let (tokens, _) = model.generate(&prompt, MAX_TOKENS, &mut |number, block, x| {
        number.checked_sub(encoder.len()).map_or_else(|| exact(number, block, x), |layer| predicted[layer].forward(x))
    })?;
    println!("\nwith the predictors: {}", tokenizer.decode(&tokens)?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::path::Path;

    const TINY: &str = "tests/reference/data/tiny_t5";

    #[derive(serde::Deserialize)]
    struct Expected {
        prompt: Vec<u32>,
        tokens: Vec<u32>,
        logits: Vec<f32>,
    }

    #[test]
    fn dense_and_sparse_blocks_give_the_output_of_transformers() -> Result<()> {
        let (gpu, folder) = (Device::new()?, Path::new(TINY));
        let (model, expected) = (T5::load(&gpu, folder)?, lazuli::checkpoint::read_json(&folder.join("expected.json")));
        let Expected { prompt, tokens, logits } = expected?;
        for mut compute in [dense, exact] {
            let (got, last) = model.generate(&prompt, tokens.len(), &mut compute)?;
            assert_eq!(got, tokens);
            assert!((last - gpu.array(&logits, [logits.len()])).abs().max(..).item::<f32>()? < 1e-4);
        }
        Ok(())
    }

    #[test]
    fn a_predictor_finds_the_neurons_that_fire_for_unseen_tokens_and_skips_others() -> Result<()> {
        let gpu = Device::new()?;
        let model = T5::load(&gpu, TINY.as_ref())?;
        let prompts = Vec::from_iter((1..7).map(|seed| Vec::from_iter((0..40).map(|i| 2 + i * i * seed % 61))));
        let (training, test) = (record(&model, &prompts[1..])?, record(&model, &prompts[..1])?);
        let block = model.feed_forwards()[0][1];
        let Quality { recall, computed } = assess(&train(&Key::new(&gpu, 0), block, &training[1])?, block, &test[1])?;
        assert!(recall > 0.95 && computed < 0.7, "it finds {recall} with {computed}");
        Ok(())
    }
}
