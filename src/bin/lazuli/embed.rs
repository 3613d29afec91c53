//! `lazuli embed`

use crate::generate::decoded_stdin;
use crate::model::Running;
use crate::progress::{count_bar, tell};
use anyhow::Context;
use lazuli::Device;
use lazuli::checkpoint::read_text;
use lazuli::lm::Embedder;
use std::io::{BufWriter, Write, read_to_string, stdout};
use std::path::PathBuf;

/// Lines are sorted into batches this many at a time, between which progress is shown.
const LINES_AT_ONCE: usize = 4096;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    running: Running,
    /// The texts, one on each line [default: standard input]
    file: Option<PathBuf>,
}

#[derive(Default, serde::Serialize)]
struct Report {
    embeddings: Vec<Vec<f32>>,
    /// How many tokens the model read of each line.
    tokens: Vec<usize>,
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let text = match arguments.file.as_deref().filter(|&file| file != "-") {
        Some(file) => read_text(file)?,
        None => read_to_string(decoded_stdin()).context("standard input")?,
    };
    let text = text.replace("\r\n", "\n");
    let lines = Vec::from_iter(text.split_terminator(['\n', '\r']));
    let (device, path) = (Device::new()?, arguments.running.source.path()?);
    let embedder = arguments.running.load_with(|options| Embedder::load(&device, &path, options))?;

    let (bar, mut report) = (count_bar("embedding", "lines", lines.len() as u64), Report::default());
    for lines in lines.chunks(LINES_AT_ONCE) {
        let tokens = embedder.tokenize(lines)?;
        report.embeddings.extend(embedder.embed_tokens(&tokens)?);
        report.tokens.extend(tokens.iter().map(Vec::len));
        bar.inc(lines.len() as u64);
    }
    drop(bar);
    let limit = embedder.max_tokens();
    if let Some(first) = report.tokens.iter().position(|&tokens| tokens == limit) {
        let (line, count) = (first + 1, report.tokens.iter().filter(|&&tokens| tokens == limit).count());
        tell(format!("the model reads only {limit} tokens of a text. Lines that long: {count}, from line {line} on\n"));
    }

    let mut out = BufWriter::new(stdout());
    if json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        for vector in &report.embeddings {
            writeln!(out, "{}", Vec::from_iter(vector.iter().map(f32::to_string)).join(" "))?;
        }
    }
    Ok(out.flush()?)
}
