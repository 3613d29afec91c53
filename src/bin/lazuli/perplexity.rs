//! `lazuli perplexity`

use crate::model::Running;
use lazuli::Device;
use lazuli::checkpoint::read_text;
use lazuli::lm::Tokenizer;
use std::io::{Write, stdout};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    running: Running,
    /// The text, which must fit in the model's context
    file: PathBuf,
    /// Add no special tokens
    #[arg(long)]
    raw: bool,
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let (text, device) = (read_text(&arguments.file)?, Device::new()?);
    let path = arguments.running.path_with_tokenizer(&device)?;
    let tokenizer = Tokenizer::load(&path)?;
    let ids = if arguments.raw { tokenizer.encode(&text)? } else { tokenizer.encode_document(&text)? };
    anyhow::ensure!(ids.len() > 1, "{}: it needs at least two tokens", arguments.file.display());
    let nll = arguments.running.load(&device, &path, None)?.negative_log_likelihoods(&ids)?;
    let perplexity = (nll.iter().map(|&x| f64::from(x)).sum::<f64>() / nll.len() as f64).exp();
    anyhow::ensure!(perplexity.is_finite(), "the perplexity is infinite: the model gives some token no chance at all");
    if json {
        return Ok(writeln!(stdout(), "{}", serde_json::json!({ "ids": ids, "nll": nll, "perplexity": perplexity }))?);
    }
    Ok(writeln!(stdout(), "perplexity {perplexity:.4} over {} tokens", nll.len())?)
}
