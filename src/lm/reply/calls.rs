//! The ways in which models write a call of a tool.

use serde_json::{Map, Value};

/// A call of one of the tools that a model was offered.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// Its arguments, by name.
    pub arguments: Map<String, Value>,
}

/// The calls in `text`, if it is nothing but calls of `tools`.
pub fn parse(text: &str, tools: &[Value]) -> Option<Vec<ToolCall>> {
    let text = text.trim();
    let calls = match text {
        _ if text.starts_with(['{', '[']) => in_json(text)?,
        _ if text.starts_with("<function=") => vec![in_tags(text, tools)?],
        _ if text.starts_with("call:") => vec![in_gemma(text)?],
        _ => text.split("[TOOL_CALLS]").map(after_name).collect::<Option<_>>()?,
    };
    (!calls.is_empty() && calls.iter().all(|call| tool(tools, &call.name).is_some())).then_some(calls)
}

fn tool<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

/// `{"name": NAME, "arguments": {…}}`, or a list of those.
fn in_json(text: &str) -> Option<Vec<ToolCall>> {
    let call = |json: &Value| {
        let arguments = match json.get("arguments").or(json.get("parameters")) {
            Some(Value::String(text)) => serde_json::from_str(text).ok()?,
            Some(object) => object.as_object()?.clone(),
            None => Map::new(),
        };
        Some(ToolCall { name: json["name"].as_str()?.into(), arguments })
    };
    match serde_json::from_str(text).ok()? {
        Value::Array(calls) => calls.iter().map(call).collect(),
        one => Some(vec![call(&one)?]),
    }
}

/// Mistral's `NAME[ARGS]{…}`, and gpt-oss's `NAME <|constrain|>json<|message|>{…}`.
fn after_name(text: &str) -> Option<ToolCall> {
    let (head, arguments) = text.split_once("[ARGS]").or_else(|| text.split_once("<|message|>"))?;
    Some(ToolCall {
        name: head.split([' ', '<', '[']).next()?.into(),
        arguments: serde_json::from_str(arguments).ok()?,
    })
}

/// Qwen3.5's `<function=NAME><parameter=KEY>VALUE</parameter></function>`. The tool's schema says what is a string.
fn in_tags(text: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, rest) = text.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let argument = |text: &str| {
        let (key, value) = text.trim_end().strip_suffix("</parameter>")?.split_once('>')?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let parsed = match value {
            _ if tool(tools, name)?["parameters"]["properties"][key]["type"] == "string" => None,
            "True" | "False" => Some(Value::Bool(value == "True")),
            _ => serde_json::from_str(value).ok(),
        };
        Some((key.to_owned(), parsed.unwrap_or(value.into())))
    };
    Some(ToolCall {
        name: name.into(),
        arguments: rest.split("<parameter=").skip(1).map(argument).collect::<Option<_>>()?,
    })
}

/// Gemma 4's `call:NAME{KEY:VALUE}`, which is JSON with bare keys and with a token for the quotes of strings.
fn in_gemma(text: &str) -> Option<ToolCall> {
    let (name, arguments) = text["call:".len()..].split_at(text.find('{')? - "call:".len());
    let mut json = String::new();
    for (number, piece) in arguments.split("<|\"|>").enumerate() {
        if number % 2 == 1 {
            json += &Value::from(piece).to_string();
            continue;
        }
        for part in piece.split_inclusive(['{', ',', ':']) {
            match part.strip_suffix(':').map(str::trim).filter(|key| !key.is_empty()) {
                Some(key) => json += &format!("{}:", Value::from(key)),
                None => json += part,
            }
        }
    }
    Some(ToolCall { name: name.into(), arguments: serde_json::from_str(&json).ok()? })
}
