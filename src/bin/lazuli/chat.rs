//! `lazuli chat`

use crate::generate::{Writer, Writing, decoded_stdin};
use crate::progress::tell;
use anyhow::Result;
use lazuli::lm::Message;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use std::io::{BufRead, BufReader, IsTerminal, stdin};
use std::sync::atomic::{AtomicBool, Ordering};

/// Whether a reply is being written. Ctrl-C clears it.
static IS_REPLYING: AtomicBool = AtomicBool::new(false);

/// The lines that are typed, with editing and history, or those of a pipe.
fn lines() -> Result<Box<dyn Iterator<Item = Result<String>>>> {
    if !stdin().is_terminal() {
        return Ok(Box::new(BufReader::new(decoded_stdin()).lines().map(|line| Ok(line?))));
    }
    let settings = rustyline::Config::builder().auto_add_history(true).behavior(rustyline::Behavior::PreferTerm);
    let mut editor = DefaultEditor::with_config(settings.build())?;
    Ok(Box::new(std::iter::from_fn(move || match editor.readline("> ") {
        Err(ReadlineError::Eof) => None,
        Err(ReadlineError::Interrupted) => Some(Ok(String::new())),
        line => Some(line.map_err(Into::into)),
    })))
}

/// The prompt for the last of `messages`. The oldest turns are dropped from them until a reply has room.
///
/// If the last does not fit by itself, that one is dropped, and there is no prompt.
fn fitting_prompt(writer: &Writer, messages: &mut Vec<Message>, max_tokens: usize) -> Result<Option<Vec<u32>>> {
    let (context, first) = (writer.model.context_length(), usize::from(messages[0].role == "system"));
    let mut kept = messages.clone();
    let mut prompt = writer.encode(&kept)?;
    while prompt.len() + max_tokens.min(context / 4) > context && kept.len() > first + 1 {
        // Half of the turns go at once, since all that follows them must be read again.
        kept.drain(first..first + 2 * ((kept.len() - first) / 2).div_ceil(2));
        prompt = writer.encode(&kept)?;
    }
    if prompt.len() > context {
        tell(format!(
            "that makes {} tokens, and the model's context holds {context}, so it was left out\n",
            prompt.len()
        ));
        messages.pop();
        return Ok(None);
    } else if kept.len() < messages.len() {
        tell(format!(
            "the context is full, so the oldest turns were forgotten: {}\n",
            (messages.len() - kept.len()) / 2
        ));
    }
    *messages = kept;
    Ok(Some(prompt))
}

pub fn run(writing: &Writing, json: bool) -> Result<()> {
    let (mut writer, mut messages) = (Writer::new(writing, json)?, writing.first_messages());
    ctrlc::set_handler(|| {
        if !IS_REPLYING.swap(false, Ordering::Relaxed) {
            std::process::exit(130);
        }
    })?;
    for line in lines()? {
        let line = line?;
        if line.trim().is_empty() {
            continue;
        }
        messages.push(Message::new("user", line));
        if let Some(prompt) = fitting_prompt(&writer, &mut messages, writing.max_tokens)? {
            IS_REPLYING.store(true, Ordering::Relaxed);
            let reply = writer.write(&prompt, || IS_REPLYING.load(Ordering::Relaxed))?;
            IS_REPLYING.store(false, Ordering::Relaxed);
            messages.push(Message::new("assistant", reply));
        }
    }
    Ok(())
}
