//! Chat templates, rendered as transformers renders them.

mod json;
mod methods;
mod python;

use super::Message;
use crate::{Error, Result};
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value, context};
use serde_json::{Map, Value as Json};
use std::io::Write;

const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_GENERATION_TAGS: usize = 200;
/// The instructions that a template may run, and the more for each message. Real ones take a few hundred for each.
const FUEL: u64 = 2_000_000;
const FUEL_PER_MESSAGE: u64 = 50_000;
/// The bytes that a template may add to four times those of the messages.
const MAX_OWN_BYTES: usize = 1 << 24;

/// A Jinja template that turns a conversation into a prompt.
///
/// ```
/// use lazuli::lm::{ChatTemplate, Message};
///
/// let source = "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %}";
/// let template = ChatTemplate::new(source, [("bos_token".into(), "<s>".into())]);
/// assert_eq!(template.render(&[Message::new("user", "Hello")])?, "<s>[user] Hello");
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ChatTemplate {
    source: String,
    /// What it sees beside the messages.
    variables: Map<String, Json>,
}

/// Text that refuses to grow past a limit.
struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(std::io::Error::other("too long"));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// What transformers gives every template.
fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    python::imitate(&mut jinja);
    jinja.add_filter("tojson", json::tojson);
    jinja.add_function("raise_exception", |text: Value| Err::<(), _>(python::failure(text)));
    jinja.add_function("strftime_now", |format: String| {
        let now = BrokenDownTime::from(&jiff::Zoned::now());
        now.to_string_with_config(&Config::new().custom(PosixCustom::new()), &format).map_err(python::failure)
    });
    Ok(jinja)
}

/// `source` with each `generation` block made a `with` block. Such a block only marks the assistant's words for
/// training.
///
/// The parser finds them, by failing, so the same word in a string or a comment is left alone.
fn without_generation_tags(jinja: &Environment, mut source: String) -> String {
    for _ in 0..MAX_GENERATION_TAGS {
        let Some(place) = jinja.template_from_str(&source).err().and_then(|error| error.range()) else { break };
        match source.get(place.clone()) {
            Some("generation") => source.replace_range(place, "with"),
            Some("endgeneration") => source.replace_range(place, "endwith"),
            _ => break,
        }
    }
    source
}

impl ChatTemplate {
    /// The template `source`, which sees the texts of `special_tokens` under their names, such as `bos_token`.
    pub fn new(source: &str, special_tokens: impl IntoIterator<Item = (String, String)>) -> Self {
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let usual = [("add_generation_prompt", true.into()), ("tools", Json::Null), ("documents", Json::Null)];
        let tokens = special_tokens.into_iter().map(|(name, text)| (name, text.into()));
        Self { source, variables: tokens.chain(usual.map(|(name, value)| (name.to_owned(), value))).collect() }
    }

    /// The same template, which also sees `arguments`, such as `tools` or `enable_thinking`.
    pub fn with_arguments(mut self, arguments: Map<String, Json>) -> Self {
        self.variables.extend(arguments);
        self
    }

    /// Whether its source has `text`, as one that describes tools has the word `tools`.
    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    /// The prompt that asks for the turn after `messages`.
    ///
    /// A template that runs on or writes without end is an error. Its memory is not limited, so a program that takes
    /// models from strangers should render in a process of its own, as the `lazuli` command does.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let failed = |cause: String| Error::Invalid(format!("the chat template failed: {cause}"));
        if self.source.len() > MAX_SOURCE_BYTES {
            return Err(failed(format!("it is longer than {MAX_SOURCE_BYTES} bytes")));
        }
        let limit = MAX_OWN_BYTES + 4 * messages.iter().map(|message| message.content.len()).sum::<usize>();
        let mut text = Bounded { bytes: Vec::new(), limit };
        self.render_to(messages, &mut text).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => failed("it runs for too long".into()),
            ErrorKind::WriteFailure => failed(format!("it writes more than {limit} bytes")),
            _ => failed(error.to_string()),
        })?;
        String::from_utf8(text.bytes).map_err(|error| failed(error.to_string()))
    }

    fn render_to(&self, messages: &[Message], text: &mut Bounded) -> Result<(), minijinja::Error> {
        let mut jinja = environment()?;
        jinja.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * messages.len() as u64));
        let variables = context! { messages => Serde(messages), ..Value::from(Serde(&self.variables)) };
        let source = without_generation_tags(&jinja, self.source.clone());
        jinja.template_from_str(&source)?.render_captured_to(variables, text).map(drop)
    }
}
