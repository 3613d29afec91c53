//! Replies as each family writes them, split into what is said, thought and called.

use lazuli::lm::{ChatTemplate, ReplyParser, ReplyPart};
use serde_json::{Value, json};

/// The content, the reasoning and the calls of `reply`, which must be the same whole and a character at a time.
fn parsed(template: &str, ending: &str, reply: &str) -> (String, String, Value) {
    let parameters = json!({ "properties": { "city": { "type": "string" } } });
    let tools = [json!({ "type": "function", "function": { "name": "weather", "parameters": parameters } })];
    let [whole, split] = [vec![reply.to_owned()], reply.chars().map(String::from).collect()].map(|pieces| {
        let mut parser = ReplyParser::new(&ChatTemplate::new(template, []), &tools, ending);
        let parts = Vec::from_iter(pieces.iter().flat_map(|piece| parser.push(piece)));
        let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
        for part in parts.into_iter().chain(parser.finish()) {
            match part {
                ReplyPart::Content(text) => content += &text,
                ReplyPart::Reasoning(text) => reasoning += &text,
                ReplyPart::Call(call) => calls.push(json!({ call.name: call.arguments })),
                _ => unreachable!(),
            }
        }
        (content, reasoning, Value::from(calls))
    });
    assert_eq!(whole, split);
    whole
}

#[test]
fn each_format_of_a_call() {
    let cases = [
        ("", r#"<tool_call> {"name": "weather", "arguments": {"city": "1, {2}", "days": [3]}} </tool_call>"#),
        (
            "",
            "<tool_call>\n<function=weather>\n<parameter=city>\n1, {2}\n</parameter>\n\
             <parameter=days>\n[3]\n</parameter>\n</function>\n</tool_call>",
        ),
        ("", r#" {"name": "weather", "parameters": {"city": "1, {2}", "days": [3]}}"#),
        ("<tool_call|>", r#"<|tool_call>call:weather{city:<|"|>1, {2}<|"|>,days:[3]}<tool_call|>"#),
        ("<|tool_call|>", r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "1, {2}", "days": [3]}}]"#),
        ("[TOOL_CALLS]", r#"[TOOL_CALLS]weather[ARGS]{"city": "1, {2}", "days": [3]}"#),
        (
            "<|channel|>",
            r#"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"1, {2}","days":[3]}"#,
        ),
        (
            "<|channel|>",
            concat!(
                "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>",
                r#"{"city":"1, {2}","days":[3]}<|call|>"#
            ),
        ),
    ];
    for (template, reply) in cases {
        let call = json!([{ "weather": { "city": "1, {2}", "days": [3] } }]);
        assert_eq!(parsed(template, "", reply), (String::new(), String::new(), call), "{reply}");
    }
}

#[test]
fn reasoning_is_apart_from_content() {
    let cases = [
        ("</think>", "", "<think>\nHm <</think>\n\nYes é."),
        ("</think>", "assistant\n<think>\n", "Hm <</think>Yes é."),
        ("<channel|>", "", "<|channel>thought\nHm <<channel|>Yes é."),
        (
            "<|channel|>",
            "",
            "<|channel|>analysis<|message|>Hm <<|end|><|start|>assistant<|channel|>final<|message|>Yes é.",
        ),
    ];
    for (template, ending, reply) in cases {
        assert_eq!(parsed(template, ending, reply), ("Yes é.".into(), "Hm <".into(), json!([])), "{reply}");
    }
}

#[test]
fn what_is_no_call_of_an_offered_tool_stays_text() {
    let replies = [
        r#"a <tool_call>{"name": "format_disk"}</tool_call>"#,
        r#"<tool_call>{"name": "weather", "argu"#,
        r#"{"name": "Ada", "born": 1815}"#,
        "  <think>in a model that does not</think> <tool_",
        "<tool_call>call:{</tool_call>",
    ];
    for reply in replies {
        assert_eq!(parsed("", "", reply), (reply.into(), String::new(), json!([])));
    }
}
