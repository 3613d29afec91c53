//! `lazuli generate`

use crate::model::Running;
use indicatif::HumanBytes;
use lazuli::Device;
use lazuli::lm::{Message, Sampling, Tokenizer};
use std::io::{Write, stdout};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    running: Running,
    /// The text to continue, or to answer
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// Use no chat template and add no special tokens
    #[arg(long)]
    raw: bool,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// The same seed gives the same text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Go on past the end of the text
    #[arg(long)]
    ignore_eos: bool,
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let (device, path) = (Device::new()?, arguments.running.source.path()?);
    let tokenizer = Tokenizer::load(&path)?;
    let question = Message { role: "user".into(), content: arguments.prompt.clone() };
    let prompt_ids =
        if arguments.raw { tokenizer.encode(&arguments.prompt)? } else { tokenizer.encode_chat(&[question])? };
    let model = arguments.running.load(&device, &path)?;
    let sampling = Sampling { temperature: arguments.temperature, seed: arguments.seed };

    let (mut cache, mut stream, mut out) = (model.cache(), tokenizer.stream(&prompt_ids), stdout());
    let (mut ids, mut text, mut first) = (Vec::new(), String::new(), None);
    for id in model.generate(&mut cache, &prompt_ids, &sampling, arguments.max_tokens)? {
        let id = id?;
        first.get_or_insert_with(Instant::now);
        if !arguments.ignore_eos && model.end_tokens().contains(&id) {
            break;
        }
        let piece = stream.push(id)?;
        if !json {
            out.write_all(piece.as_bytes()).and_then(|()| out.flush())?;
        }
        ids.push(id);
        text += &piece;
    }
    let speed = first.map_or(0.0, |first| ids.len().saturating_sub(1) as f64 / first.elapsed().as_secs_f64());
    if json {
        write!(out, "{}", serde_json::json!({ "prompt_ids": prompt_ids, "ids": ids, "text": text }))?;
    }
    writeln!(out)?;
    eprintln!(
        "{} tokens, {speed:.1} a second; {} of GPU memory at most",
        ids.len(),
        HumanBytes(device.memory().peak_bytes)
    );
    Ok(())
}
