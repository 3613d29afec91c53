//! `/v1/chat/completions`

use super::error::{ApiError, ApiResult};
use super::reply::{Delta, Reply};
use super::text::{self, Format, Plan, Settings};
use super::worker::Language;
use super::{Queued, Shared};
use crate::generate::fresh_seed;
use crate::template;
use axum::extract::State;
use axum::response::Response;
use lazuli::lm::{ChatTemplate, Message, ReplyParser, Request, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

const FORMAT: Format = Format { id_prefix: "chatcmpl", objects: ["chat.completion", "chat.completion.chunk"], choice };

#[derive(Deserialize)]
pub struct Body {
    messages: Vec<Map<String, Value>>,
    tools: Option<Vec<Value>>,
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    reasoning_effort: Option<String>,
    chat_template_kwargs: Option<Map<String, Value>>,
    functions: Option<Value>,
    audio: Option<Value>,
    #[serde(flatten)]
    settings: Settings,
}

pub async fn answer(State(server): Shared, Queued(body, place): Queued<Body>) -> ApiResult<Response> {
    text::answer(server, place, &FORMAT, |language| plan(body, language)).await
}

fn message(mut fields: Map<String, Value>) -> ApiResult<Message> {
    let wrong = |cause: &str| ApiError::invalid(cause).about("messages");
    let role = match fields.remove("role").as_ref().and_then(Value::as_str) {
        Some("developer") => "system".to_owned(),
        Some(role @ ("system" | "user" | "assistant" | "tool")) => role.to_owned(),
        _ => return Err(wrong("the role of a message is system, developer, user, assistant or tool")),
    };
    let text_of = |part: &Value| part["text"].as_str().filter(|_| part["type"] == "text").map(str::to_owned);
    let content = match fields.remove("content").unwrap_or_default() {
        Value::String(text) => Some(text),
        Value::Array(parts) => parts.iter().map(text_of).collect::<Option<Vec<_>>>().map(|texts| texts.join("\n")),
        Value::Null if role == "assistant" => Some(String::new()),
        _ => None,
    };
    let mut message = Message::new(role, content.ok_or_else(|| wrong("the content of a message must be text"))?);
    // A template asks whether a field is there, and takes a call's arguments as an object.
    fields.retain(|_, value| !value.is_null() && *value != json!([]));
    for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str)
        {
            *arguments = Value::Object(object);
        }
    }
    message.fields = fields;
    Ok(message)
}

/// The schema of a call of one of `tools`.
fn call_schema(tools: &[Value]) -> Value {
    let mut definitions = Map::new();
    let calls = tools.iter().enumerate().map(|(number, tool)| {
        let (function, place) = (&tool["function"], format!("#/$defs/tool{number}"));
        let none = json!({ "type": "object", "additionalProperties": false });
        // References within the tool's own schema move with it.
        let own = function.get("parameters").unwrap_or(&none).to_string();
        let moved = own.replace(r##""$ref":"#"##, &format!(r#""$ref":"{place}"#));
        definitions.insert(format!("tool{number}"), serde_json::from_str(&moved).unwrap_or_default());
        let arguments = json!({ "allOf": [{ "$ref": place }, { "type": "object" }] });
        json!({
            "type": "object", "required": ["name", "arguments"], "additionalProperties": false,
            "properties": { "name": { "const": function["name"] }, "arguments": arguments },
        })
    });
    let calls = Vec::from_iter(calls);
    json!({ "anyOf": calls, "$defs": definitions })
}

/// For a template that knows no tools: says in the messages themselves what tools there are, and what has been called.
fn describe_tools(messages: &mut Vec<Message>, tools: &[Value]) {
    for message in messages.iter_mut() {
        for call in message.fields.remove("tool_calls").iter().filter_map(Value::as_array).flatten() {
            message.content += &format!("<tool_call>{}</tool_call>", call["function"]);
        }
        if message.role == "tool" {
            *message = Message::new("user", format!("<tool_response>{}</tool_response>", message.content));
        }
    }
    if !tools.is_empty() {
        if messages[0].role != "system" {
            messages.insert(0, Message::new("system", ""));
        }
        let how = r#"To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>"#;
        messages[0].content =
            format!("{}\n\nYou have these tools: {}\n{how}", messages[0].content, json!(tools)).trim().into();
    }
}

fn plan(body: Body, language: &Language) -> ApiResult<Plan> {
    let tools = body.tools.filter(|_| body.tool_choice != "none").unwrap_or_default();
    if let Some(param) = body.functions.map(|_| "functions").or(body.audio.map(|_| "audio")) {
        return Err(ApiError::unsupported(param));
    } else if body.messages.is_empty() {
        return Err(ApiError::invalid("there must be at least one message").about("messages"));
    } else if tools.iter().any(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string()) {
        return Err(ApiError::invalid("each tool must be a function with a name").about("tools"));
    }
    let named = |tool: &&Value| {
        body.tool_choice == "required" || tool["function"]["name"] == body.tool_choice["function"]["name"]
    };
    let forced = Vec::from_iter(tools.iter().filter(named).cloned());
    if forced.is_empty() && ![Value::Null, "auto".into(), "none".into()].contains(&body.tool_choice) {
        let cause = match tools.is_empty() {
            true => "tool_choice must be none or auto, since the request has no tools",
            false => "tool_choice must be none, auto, required or one of the tools",
        };
        return Err(ApiError::invalid(cause).about("tool_choice"));
    }

    let template = language.tokenizer.chat_template()?.cloned().unwrap_or_else(|| ChatTemplate::new("", []));
    let mut messages = body.messages.into_iter().map(message).collect::<ApiResult<Vec<_>>>()?;
    let mut arguments = body.chat_template_kwargs.unwrap_or_default();
    arguments.extend(body.reasoning_effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    if !template.mentions("tools") {
        describe_tools(&mut messages, &tools);
    } else if !tools.is_empty() {
        arguments.insert("tools".into(), tools.clone().into());
    }
    let prompt = language.tokenizer.encode_chat_with_arguments(&messages, &arguments, template::render)?;
    let ending = language.tokenizer.decode(&prompt[prompt.len().saturating_sub(8)..])?;

    let schema = if forced.is_empty() { body.settings.schema()? } else { Some(call_schema(&forced)) };
    let log_probabilities = body.top_logprobs.or((body.logprobs == Some(true)).then_some(0));
    let request = Request { log_probabilities, ..body.settings.request(language, usize::MAX, schema.as_ref())? };
    let reply = move |_: &[u32]| {
        let parser = match (&schema, &forced[..]) {
            (None, _) => Some(ReplyParser::new(&template, &tools, &ending)),
            (Some(_), []) => None,
            (Some(_), _) => Some(ReplyParser::for_call(&forced)),
        };
        Ok(Reply { parser, has_one_call_at_most: body.parallel_tool_calls == Some(false), ..Reply::default() })
    };
    Ok(Plan { settings: body.settings, prompts: vec![prompt], request, reply: Box::new(reply) })
}

/// Nine letters and digits, which is all that Mistral's templates take.
fn call_id() -> String {
    format!("{:09x}", fresh_seed() & 0xf_ffff_ffff)
}

fn choice(delta: &Delta, tokenizer: &Tokenizer, is_streamed: bool) -> Value {
    let mut message = json!({});
    if delta.is_first || !is_streamed {
        message["role"] = "assistant".into();
    }
    if !delta.content.is_empty() || delta.is_first || !is_streamed {
        message["content"] =
            Some(&*delta.content).filter(|text| delta.calls.is_empty() || !text.trim().is_empty()).into();
    }
    if !delta.reasoning.is_empty() {
        message["reasoning_content"] = delta.reasoning.clone().into();
    }
    for (index, call) in &delta.calls {
        let function = json!({ "name": call.name, "arguments": json!(call.arguments).to_string() });
        let mut call = json!({ "id": call_id(), "type": "function", "function": function });
        if is_streamed {
            call["index"] = (*index).into();
        }
        message["tool_calls"] = message["tool_calls"].as_array().into_iter().flatten().cloned().chain([call]).collect();
    }
    let entry = |id: u32, log_probability: f32| {
        let bytes = tokenizer.token_bytes(id);
        json!({ "token": String::from_utf8_lossy(&bytes), "logprob": log_probability.max(-9999.0), "bytes": bytes })
    };
    let tokens = delta.tokens.as_ref().map(|tokens| {
        let each = tokens.iter().map(|(_, token)| {
            let mut own = entry(token.id, token.log_probability.unwrap_or_default());
            own["top_logprobs"] = token.alternatives.iter().map(|&(id, it)| entry(id, it)).collect();
            own
        });
        json!({ "content": Value::from_iter(each) })
    });
    json!({ if is_streamed { "delta" } else { "message" }: message, "logprobs": tokens })
}
