//! `lazuli generate`, and the writing of one reply that `lazuli chat` shares.

use crate::model::{Running, wrong_usage};
use crate::progress::tell;
use crate::template;
use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use lazuli::lm::{Batch, Event, Finish, Message, Model, Request, Sampling, Session, Tokenizer};
use lazuli::{Device, Error};
use serde_json::json;
use std::hash::{BuildHasher, RandomState};
use std::io::{IsTerminal, Read, Write, read_to_string, stdin, stdout};
use std::sync::Arc;
use std::time::Instant;

/// More than the context of any model holds.
const MAX_PROMPT_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Writing {
    #[command(flatten)]
    running: Running,
    /// A system message for the chat template
    #[arg(long)]
    system: Option<String>,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 256)]
    pub max_tokens: usize,
    /// Go on past the end of the text
    #[arg(long)]
    ignore_eos: bool,
    /// Stop before this text. It may be given several times
    #[arg(long, allow_hyphen_values = true)]
    stop: Vec<String>,
    /// 0 always takes the likeliest token [default: 0, or 1 with --top-k, --top-p or --min-p]
    #[arg(long)]
    temperature: Option<f32>,
    /// Choose among this many of the likeliest tokens; 0 for all
    #[arg(long)]
    top_k: Option<usize>,
    /// Choose among the likeliest tokens whose probabilities reach this
    #[arg(long)]
    top_p: Option<f32>,
    /// Choose among the tokens at least this fraction as likely as the likeliest
    #[arg(long)]
    min_p: Option<f32>,
    /// Above 1, makes the last 20 tokens less likely
    #[arg(long, default_value_t = Sampling::default().repetition_penalty)]
    repetition_penalty: f32,
    /// The same seed gives the same text [default: a fresh one]
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    writing: Writing,
    /// The text to answer or, with --raw, to continue. With - or without it, standard input
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Use no chat template and add no special tokens
    #[arg(long, conflicts_with = "system")]
    raw: bool,
}

/// A seed that differs from run to run, and that a JSON number holds exactly.
pub fn fresh_seed() -> u64 {
    RandomState::new().hash_one(()) >> 11
}

/// Standard input as UTF-8. It may be UTF-16, or have a byte order mark.
pub fn decoded_stdin() -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(stdin())
}

impl Writing {
    pub fn first_messages(&self) -> Vec<Message> {
        self.system.iter().map(|content| Message::new("system", content)).collect()
    }

    fn sampling(&self) -> Sampling {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(has_filter.into()),
            top_k: self.top_k.unwrap_or(0),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty,
            seed: self.seed.unwrap_or_else(fresh_seed),
            ..Sampling::default()
        };
        sampling.check().unwrap_or_else(|error| wrong_usage(error));
        sampling
    }
}

/// A model, and the sequence that it has seen.
pub struct Writer {
    pub model: Model,
    tokenizer: Arc<Tokenizer>,
    session: Session,
    /// All but the prompt.
    request: Request,
    json: bool,
}

impl Writer {
    pub fn new(writing: &Writing, json: bool) -> Result<Self> {
        let (sampling, device, running) = (writing.sampling(), Device::new()?, &writing.running);
        let (model, tokenizer) = running.load_with_tokenizer(&device, &running.path_with_tokenizer(&device)?, None)?;
        let tokenizer = Arc::new(tokenizer);
        let request = Request {
            sampling,
            max_tokens: writing.max_tokens,
            ignore_end: writing.ignore_eos,
            tokenizer: Some(tokenizer.clone()),
            stop: writing.stop.clone(),
            ..Request::new(&[])
        };
        Ok(Self { session: model.session(), model, tokenizer, request, json })
    }

    pub fn encode(&self, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_chat_with(messages, template::render)?)
    }

    /// Continues `prompt` while `goes_on`, printing the text as it comes. What the session has of it is not read again.
    pub fn write(&mut self, prompt: &[u32], goes_on: impl Fn() -> bool) -> Result<String> {
        let known = self.session.tokens().iter().zip(prompt).take_while(|(seen, id)| seen == id).count();
        self.session.truncate(known.min(prompt.len().saturating_sub(1)));
        let (cached, start, mut batch) = (self.session.len(), Instant::now(), Batch::new());
        batch.add(&mut self.session, Request { prompt: prompt[cached..].to_vec(), ..self.request.clone() })?;

        let (mut ids, mut text, mut first, mut reason, mut out) =
            (Vec::new(), String::new(), None, "interrupted", stdout());
        while !batch.is_empty() && goes_on() {
            for (_, event) in batch.step() {
                let piece = match event {
                    Event::Token(token) => {
                        ids.push(token.id);
                        token.text
                    }
                    Event::Finished(finished) => {
                        reason = if finished.reason? == Finish::Length { "length" } else { "stop" };
                        finished.text
                    }
                    _ => continue,
                };
                first.get_or_insert_with(Instant::now);
                if !self.json {
                    out.write_all(piece.as_bytes()).and_then(|()| out.flush())?;
                }
                text += &piece;
            }
        }
        let (first, end, seed) = (first.unwrap_or(start), Instant::now(), self.request.sampling.seed);
        if self.json {
            let report = json!({
                "prompt_ids": prompt, "cached": cached, "ids": ids, "text": text, "finish_reason": reason, "seed": seed,
            });
            write!(out, "{report}")?;
        }
        writeln!(out)?;
        if prompt.len() + ids.len() > self.model.context_length() {
            tell("the text ends because the model's context is full\n");
        }
        let speed = ids.len().saturating_sub(1) as f64 / (end - first).as_secs_f64().max(1e-9);
        let (read, memory) = (prompt.len() - cached, HumanBytes(self.model.device().memory().peak_bytes));
        tell(format!(
            "read {read} tokens in {:.2?}, wrote {} at {speed:.1} a second; peak GPU memory {memory}\n",
            first - start,
            ids.len()
        ));
        Ok(text)
    }
}

fn piped_prompt() -> Result<String> {
    let text = read_to_string(decoded_stdin().take(MAX_PROMPT_BYTES + 1)).context("standard input")?;
    ensure!(text.len() as u64 <= MAX_PROMPT_BYTES, "standard input is longer than {MAX_PROMPT_BYTES} bytes");
    // As in a shell's `$(…)`, the end of the last line is not part of the text.
    let text = text.replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

pub fn run(Arguments { writing, prompt, raw }: &Arguments, json: bool) -> Result<()> {
    let no_prompt = || wrong_usage(Error::Invalid("give --prompt, or pipe the text in".into()));
    let text = match prompt.as_deref() {
        Some("-") => piped_prompt()?,
        Some(text) => text.to_owned(),
        None if stdin().is_terminal() => no_prompt(),
        None => Some(piped_prompt()?).filter(|text| !text.is_empty()).unwrap_or_else(no_prompt),
    };
    let mut writer = Writer::new(writing, json)?;
    let prompt = match raw {
        true => writer.tokenizer.encode(&text)?,
        false => writer.encode(&[writing.first_messages(), vec![Message::new("user", text)]].concat())?,
    };
    writer.write(&prompt, || true).map(drop)
}
