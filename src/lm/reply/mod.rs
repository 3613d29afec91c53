//! Telling apart what a chat model says, what it thinks, and the tools that it calls.

mod calls;

pub use calls::ToolCall;

use super::ChatTemplate;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Content,
    Reasoning,
    Call,
}

/// The markers around a part of a reply.
#[derive(Clone, Copy)]
struct Span {
    kind: Kind,
    open: &'static str,
    /// Without it, the part lasts to the end of the reply.
    close: Option<&'static str>,
    /// A model uses this span if its chat template has this text.
    sign: &'static str,
}

const fn span(kind: Kind, open: &'static str, close: &'static str, sign: &'static str) -> Span {
    Span { kind, open, close: if close.is_empty() { None } else { Some(close) }, sign }
}

const HARMONY: &str = "<|channel|>";
/// The JSON of a call with no marker, as Llama 3 writes it. It counts only at the start of a reply.
const BARE_CALL: &str = "{\"name\"";
const UNMARKED_CALL: Span = span(Kind::Call, "", "", "");

const SPANS: [Span; 15] = [
    span(Kind::Reasoning, "<think>", "</think>", "</think>"),
    span(Kind::Reasoning, "[THINK]", "[/THINK]", "[/THINK]"),
    span(Kind::Reasoning, "<|channel>thought", "<channel|>", "<channel|>"),
    span(Kind::Call, "<tool_call>", "</tool_call>", ""),
    span(Kind::Call, "<|tool_call>", "<tool_call|>", "<tool_call|>"),
    span(Kind::Call, "<|tool_call|>", "", "<|tool_call|>"),
    span(Kind::Call, "[TOOL_CALLS]", "", "[TOOL_CALLS]"),
    span(Kind::Call, "<|python_tag|>", "", "ipython"),
    span(Kind::Reasoning, "<|channel|>analysis<|message|>", "<|end|>", HARMONY),
    span(Kind::Content, "<|channel|>final<|message|>", "<|end|>", HARMONY),
    span(Kind::Content, "<|channel|>commentary<|message|>", "<|end|>", HARMONY),
    span(Kind::Call, "<|channel|>commentary to=functions.", "<|call|>", HARMONY),
    span(Kind::Call, "<|channel|>analysis to=functions.", "<|call|>", HARMONY),
    span(Kind::Call, "<|start|>assistant to=functions.", "<|call|>", HARMONY),
    // A header alone opens nothing.
    span(Kind::Content, "<|start|>assistant", "", HARMONY),
];

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// What is said to the user.
    Content(String),
    /// What the model thinks first.
    Reasoning(String),
    /// A whole call of one of the tools.
    Call(ToolCall),
}

/// Splits a reply as its text comes, in the formats of Qwen, SmolLM3, Llama 3, Mistral, Granite, Gemma 4 and gpt-oss.
///
/// A call that cannot be read, or that names no tool, stays content.
///
/// ```
/// use lazuli::lm::{ChatTemplate, ReplyParser, ReplyPart};
///
/// let tools = [serde_json::json!({ "type": "function", "function": { "name": "time" } })];
/// let mut parser = ReplyParser::new(&ChatTemplate::new("", []), &tools, "");
/// assert_eq!(parser.push("Wait.<tool_"), [ReplyPart::Content("Wait.".into())]);
/// let parts = parser.push(r#"call>{"name": "time", "arguments": {}}</tool_call>"#);
/// assert!(matches!(&parts[..], [ReplyPart::Call(call)] if call.name == "time"));
/// ```
pub struct ReplyParser {
    spans: Vec<Span>,
    tools: Vec<Value>,
    inside: Option<Span>,
    /// Text that is not yet known to be no marker, or a call so far.
    held: String,
    /// Whether any text has been given.
    has_begun: bool,
    /// Whether white space is dropped, as it is after a marker.
    trims: bool,
}

impl ReplyParser {
    /// For a model with this `template` that was offered `tools`, in OpenAI's form, after a prompt with this `ending`.
    pub fn new(template: &ChatTemplate, tools: &[Value], ending: &str) -> Self {
        let is_used = |span: &Span| template.mentions(span.sign) && (span.kind != Kind::Call || !tools.is_empty());
        let spans = Vec::from_iter(SPANS.into_iter().filter(is_used));
        // A template may open the reasoning itself.
        let inside = spans.iter().find(|span| span.kind == Kind::Reasoning && ending.trim_end().ends_with(span.open));
        Self {
            inside: inside.copied(),
            spans,
            tools: tools.to_vec(),
            held: String::new(),
            has_begun: false,
            trims: false,
        }
    }

    /// For a reply that a grammar has made the JSON of one call of `tools`, with its `name` and its `arguments`.
    pub fn for_call(tools: &[Value]) -> Self {
        Self { inside: Some(UNMARKED_CALL), ..Self::new(&ChatTemplate::new("", []), tools, "") }
    }

    /// The parts that `text` completes.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.held += text;
        self.parts(false)
    }

    /// The parts that are left at the end of the reply.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.parts(true)
    }

    fn parts(&mut self, is_end: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        let start = self.held.trim_start();
        if !self.has_begun && self.inside.is_none() && !self.tools.is_empty() {
            if start.starts_with(BARE_CALL) {
                self.inside = Some(UNMARKED_CALL);
            } else if BARE_CALL.starts_with(start) && !is_end {
                return parts;
            }
        }
        loop {
            let markers: Vec<(&str, Option<Span>)> = match self.inside {
                Some(span) => span.close.map(|close| (close, None)).into_iter().collect(),
                None => self.spans.iter().map(|span| (span.open, Some(*span))).collect(),
            };
            // From here on the text may still turn out to be a marker.
            let is_open = |&at: &usize| {
                markers.iter().any(|it| it.0.len() > self.held.len() - at && it.0.starts_with(&self.held[at..]))
            };
            let open =
                self.held.char_indices().map(|(at, _)| at).find(|at| !is_end && is_open(at)).unwrap_or(self.held.len());
            let found =
                markers.iter().filter_map(|&(marker, next)| Some((self.held.find(marker)?, marker.len(), next)));
            let Some((at, len, next)) = found.filter(|it| it.0 < open).min_by_key(|it| (it.0, usize::MAX - it.1))
            else {
                if is_end || self.inside.is_none_or(|span| span.kind != Kind::Call) {
                    self.release(open, "", &mut parts);
                }
                return parts;
            };
            let marker = self.held[at..at + len].to_owned();
            self.release(at, &marker, &mut parts);
            self.held.drain(..len);
            (self.inside, self.trims) = (next.filter(|span| span.kind == Kind::Call || span.close.is_some()), true);
        }
    }

    /// Gives the first `len` bytes that are held, which end at `marker`.
    fn release(&mut self, len: usize, marker: &str, parts: &mut Vec<ReplyPart>) {
        let mut text: String = self.held.drain(..len).collect();
        if let Some(Span { kind: Kind::Call, open, .. }) = self.inside {
            match calls::parse(&text, &self.tools) {
                Some(calls) => return parts.extend(calls.into_iter().map(ReplyPart::Call)),
                None => text = format!("{open}{text}{marker}"),
            }
        }
        let text = if self.trims { text.trim_start().to_owned() } else { text };
        if !text.is_empty() {
            let is_reasoning = self.inside.is_some_and(|span| span.kind == Kind::Reasoning);
            (self.has_begun, self.trims) = (self.has_begun || !is_reasoning, false);
            parts.push(if is_reasoning { ReplyPart::Reasoning(text) } else { ReplyPart::Content(text) });
        }
    }
}
