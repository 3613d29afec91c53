//! Fine-tunes a quantized language model on a text. Low-rank adapters learn, and the model stays frozen in 4 bits.
//!
//! ```sh
//! cargo run --release --features lm --example lora -- MODEL TEXT_FILE ADAPTER_FOLDER
//! lazuli generate MODEL --bits 4 --adapter ADAPTER_FOLDER --raw --prompt "The start of the text"
//! ```

use anyhow::{Result, bail, ensure};
use lazuli::lm::{Context, LoadOptions, Model, Tokenizer};
use lazuli::nn::{AdamW, Module, Optimizer, loss};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{DType, Device, value_and_grad};

const FORMAT: Option<Format> = Some(Format::Affine { bits: 4, group_size: 64 });
const RANK: usize = 8;
/// The tokens that one update learns from.
const WINDOW: usize = 128;

/// `model` with adapters that have had so many `updates` on `tokens`.
fn fine_tune(model: &Model, tokens: &[u32], updates: usize, rate: f32) -> Result<Model> {
    ensure!(tokens.len() > 1, "the text is too short");
    let (gpu, mut network) = (model.device(), model.network());
    network.add_lora(&Key::new(gpu, 0), RANK, 2.0, |name| name.ends_with("_proj"));
    let (adam, mut adapters) = (AdamW::new(rate).weight_decay(0.0), network.lora_parameters());
    let mut state = adam.init(&adapters);

    let len = WINDOW.min(tokens.len() - 1);
    for (update, window) in tokens.windows(len + 1).step_by(len).cycle().take(updates).enumerate() {
        let [inputs, targets] = [&window[..len], &window[1..]].map(|part| gpu.array(part, [1, len]));
        let (loss, gradients) = value_and_grad(adapters.clone(), |adapters| {
            let adapted = network.with(adapters);
            let hidden = adapted.hidden(&inputs, &mut Context::new(&inputs, DType::F32));
            loss::cross_entropy(&adapted.logits(&hidden), &targets).mean(..)
        });
        adapters = adam.step(&mut state, adapters, gradients);
        println!("update {update:3}: loss {:.3}", loss.item::<f32>()?);
    }
    Ok(model.with_network(network.with(adapters))?)
}

fn main() -> Result<()> {
    let [_, path, text, out] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: lora MODEL TEXT_FILE ADAPTER_FOLDER");
    };
    let model = Model::load(&Device::new()?, path, &LoadOptions { format: FORMAT, ..LoadOptions::default() })?;
    let tokens = Tokenizer::load(path)?.encode_document(&std::fs::read_to_string(text)?)?;
    Ok(fine_tune(&model, &tokens, 100, 3e-4)?.save_adapter(out)?)
}

#[test]
fn the_saved_adapter_recites_its_text() -> Result<()> {
    let (gpu, path, folder) = (Device::new()?, "tests/reference/data/tiny_llama", tempfile::tempdir()?);
    let options = LoadOptions { format: FORMAT, ..LoadOptions::default() };
    let tokens = Tokenizer::load(path)?.encode("The ferry left the pier at noon.")?;
    fine_tune(&Model::load(&gpu, path, &options)?, &tokens, 30, 1e-2)?.save_adapter(&folder)?;

    let tuned = Model::load(&gpu, path, &LoadOptions { adapter: Some(folder.path()), ..options })?;
    assert_eq!(tuned.parameters()["model.layers.0.mlp.up_proj.weight"].format(), FORMAT);
    let mut session = tuned.session();
    let recited = session.generate(&tokens[..1], &Default::default(), tokens.len() - 1)?;
    assert_eq!(recited.collect::<Result<Vec<_>, _>>()?, tokens[1..]);
    Ok(())
}
