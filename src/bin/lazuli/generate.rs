//! `lazuli generate` and `lazuli chat`

use crate::model::{Running, wrong_usage};
use crate::progress::tell;
use crate::template;
use anyhow::Result;
use indicatif::HumanBytes;
use lazuli::Device;
use lazuli::lm::{Cache, Message, Model, Sampling, Tokenizer};
use serde_json::json;
use std::io::{IsTerminal, Write, stdin, stdout};
use std::time::Instant;

#[derive(clap::Args)]
struct Writing {
    #[command(flatten)]
    running: Running,
    /// A system message for the chat template
    #[arg(long)]
    system: Option<String>,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    /// Go on past the end of the text
    #[arg(long)]
    ignore_eos: bool,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = Sampling::default().temperature)]
    temperature: f32,
    /// Choose among this many of the likeliest tokens; 0 for all
    #[arg(long, default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Choose among the likeliest tokens whose probabilities reach this
    #[arg(long, default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Choose among the tokens at least this fraction as likely as the likeliest
    #[arg(long, default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// Above 1, makes the last 20 tokens less likely
    #[arg(long, default_value_t = Sampling::default().repetition_penalty)]
    repetition_penalty: f32,
    /// The same seed gives the same text
    #[arg(long, default_value_t = Sampling::default().seed)]
    seed: u64,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    writing: Writing,
    /// The text to answer or, with --raw, to continue
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// Use no chat template and add no special tokens
    #[arg(long, conflicts_with = "system")]
    raw: bool,
}

#[derive(clap::Args)]
pub struct ChatArguments {
    #[command(flatten)]
    writing: Writing,
}

/// A model, and the sequence that it has seen.
struct Session<'a> {
    writing: &'a Writing,
    sampling: Sampling,
    device: Device,
    tokenizer: Tokenizer,
    model: Model,
    cache: Cache,
    messages: Vec<Message>,
    json: bool,
}

impl<'a> Session<'a> {
    fn new(writing: &'a Writing, json: bool) -> Result<Self> {
        let &Writing { temperature, top_k, top_p, min_p, repetition_penalty, seed, .. } = writing;
        let sampling = Sampling { temperature, top_k, top_p, min_p, repetition_penalty, seed, ..Sampling::default() };
        sampling.check().unwrap_or_else(|error| wrong_usage(error));
        let (device, path) =
            (Device::new()?, writing.running.source.checked_path(|path| Tokenizer::load(path).map(drop))?);
        let (tokenizer, model) = std::thread::scope(|scope| {
            let (tokenizer, model) = (scope.spawn(|| Tokenizer::load(&path)), writing.running.load(&device, &path));
            (tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), model)
        });
        let (model, tokenizer) = (model?, tokenizer?);
        let messages = writing.system.iter().map(|content| Message::new("system", content)).collect();
        Ok(Self { cache: model.cache(), writing, sampling, device, tokenizer, model, messages, json })
    }

    fn answer(&mut self, question: &str) -> Result<()> {
        self.messages.push(Message::new("user", question));
        let content = self.write(self.tokenizer.encode_chat_with(&self.messages, template::render)?)?;
        self.messages.push(Message::new("assistant", content));
        Ok(())
    }

    /// Continues `prompt_ids`, printing the text as it comes. What the cache already has of them is not read again.
    fn write(&mut self, prompt_ids: Vec<u32>) -> Result<String> {
        let known = self.cache.tokens().iter().zip(&prompt_ids).take_while(|(seen, id)| seen == id).count();
        self.cache.truncate(known.min(prompt_ids.len().saturating_sub(1)));
        let (cached, start, mut first) = (self.cache.len(), Instant::now(), None);
        let (mut ids, mut text, mut stream, mut out) =
            (Vec::new(), String::new(), self.tokenizer.stream(&prompt_ids), stdout());
        for id in
            self.model.generate(&mut self.cache, &prompt_ids[cached..], &self.sampling, self.writing.max_tokens)?
        {
            let id = id?;
            first.get_or_insert_with(Instant::now);
            if !self.writing.ignore_eos && self.model.end_tokens().contains(&id) {
                break;
            }
            let piece = stream.push(id)?;
            if !self.json {
                out.write_all(piece.as_bytes()).and_then(|()| out.flush())?;
            }
            ids.push(id);
            text += &piece;
        }
        let (first, end) = (first.unwrap_or(start), Instant::now());
        if self.json {
            write!(out, "{}", json!({ "prompt_ids": prompt_ids, "cached": cached, "ids": ids, "text": text }))?;
        }
        writeln!(out)?;
        let speed = ids.len().saturating_sub(1) as f64 / (end - first).as_secs_f64().max(1e-9);
        let (read, memory) = (prompt_ids.len() - cached, HumanBytes(self.device.memory().peak_bytes));
        tell(format!(
            "read {read} tokens in {:.2?}, wrote {} at {speed:.1} a second; peak GPU memory {memory}\n",
            first - start,
            ids.len()
        ));
        Ok(text)
    }
}

pub fn run(arguments: &Arguments, json: bool) -> Result<()> {
    let mut session = Session::new(&arguments.writing, json)?;
    if arguments.raw {
        session.write(session.tokenizer.encode(&arguments.prompt)?).map(drop)
    } else {
        session.answer(&arguments.prompt)
    }
}

pub fn chat(arguments: &ChatArguments, json: bool) -> Result<()> {
    let mut session = Session::new(&arguments.writing, json)?;
    let invite = || tell(if stdin().is_terminal() { "> " } else { "" });
    invite();
    for line in stdin().lines() {
        let line = line?;
        if !line.trim().is_empty() {
            session.answer(&line)?;
        }
        invite();
    }
    Ok(())
}
