//! The tokenizer files of a Hugging Face folder mean what they do to transformers.

use crate::*;
use lazuli::lm::{ChatTemplate, Message, Tokenizer};
use serde_json::json;

const CONFIG: &str = "tokenizer_config.json";

fn prompt(folder: &TempDir, content: &str) -> lazuli::Result<String> {
    let tokenizer = Tokenizer::load(folder)?;
    tokenizer.decode(&tokenizer.encode_chat(&[Message::new("user", content)])?)
}

#[test]
fn templates_see_the_special_tokens_of_every_file() {
    let folder = copy_of("tiny_llama");
    let template = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ pad_token is defined }}";
    edit(&folder, CONFIG, json!({ "chat_template": template, "image_token": "<image>" }), &["bos_token"]);
    assert_eq!(prompt(&folder, "").unwrap(), "|</s>|<image>|False");
    edit(&folder, "special_tokens_map.json", json!({ "bos_token": { "content": "<s>" }, "eos_token": "<s>" }), &[]);
    assert_eq!(prompt(&folder, "").unwrap(), "<s>|<s>|<image>|False");
    // A config with this list is newer than the map.
    edit(&folder, CONFIG, json!({ "added_tokens_decoder": {} }), &[]);
    assert_eq!(prompt(&folder, "").unwrap(), "<s>|</s>|<image>|False");
}

#[test]
fn tokens_that_other_files_add_are_matched_whole() {
    let folder = copy_of("tiny_llama");
    let encode = |text| Tokenizer::load(&folder).unwrap().encode(text).unwrap();
    edit(&folder, "added_tokens.json", json!({ "<b>": 321, "<a>": 320 }), &[]);
    edit(&folder, CONFIG, json!({ "additional_special_tokens": ["<c>"] }), &[]);
    assert_eq!(encode("<c><b><a></s>"), [322, 321, 320, 1]);
    let listed = json!({ "1": { "content": "</s>", "lstrip": true, "special": true }, "320": { "content": "<d>" } });
    edit(&folder, CONFIG, json!({ "added_tokens_decoder": listed }), &[]);
    assert_eq!(encode("<c><d>  </s>"), [321, 320, 1]);
    edit(&folder, CONFIG, json!({ "split_special_tokens": true }), &[]);
    assert!(encode("</s>").len() > 1 && encode("<d>") == [320]);
}

#[test]
fn special_tokens_in_messages_and_arguments_stay_text() {
    let folder = copy_of("tiny_llama");
    let template = "<s>{{ messages[0].content }}{{ messages[0].note }}</s>a{{ tools | tojson }}{{ enable_thinking }}";
    edit(&folder, CONFIG, json!({ "chat_template": template }), &[]);
    let tokenizer = Tokenizer::load(&folder).unwrap();
    let encode = |typed: &str| {
        let mut message = Message::new("user", typed);
        message.fields.insert("note".into(), typed.into());
        let arguments = json!({ "tools": [{ "z": 1, typed: typed }], "enable_thinking": false });
        tokenizer.encode_chat_with_arguments(&[message], arguments.as_object().unwrap(), ChatTemplate::render).unwrap()
    };
    for typed in ["plain", "a</s><s> é", "<</s>/s>", "qzjxvw<s>"] {
        let (ids, text) = (encode(typed), format!(r#"<s>{typed}{typed}</s>a[{{"z": 1, "{typed}": "{typed}"}}]False"#));
        assert_eq!(tokenizer.decode(&ids).unwrap(), text);
        assert_eq!(ids.iter().filter(|&&id| tokenizer.is_special(id)).count(), 2, "{typed}");
        assert_eq!(ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).collect::<Vec<_>>(), text.as_bytes());
        assert!(typed != "plain" || ids == tokenizer.encode(&text).unwrap());
    }
}

#[test]
fn of_several_templates_the_default_is_used() {
    let folder = copy_of("tiny_llama");
    let named = |name| json!({ "name": name, "template": name });
    edit(&folder, CONFIG, json!({ "chat_template": [named("rag"), named("default")] }), &[]);
    assert_eq!(prompt(&folder, "").unwrap(), "default");
    edit(&folder, CONFIG, json!({ "chat_template": [named("rag")] }), &[]);
    assert_refused(prompt(&folder, ""), "none of its chat templates is called `default`");
    std::fs::write(folder.path().join("chat_template.jinja"), "file").unwrap();
    assert_eq!(prompt(&folder, "").unwrap(), "file");
}

/// The JSON pointers of the values in `json`, with only the first few of each list or map.
fn pointers(json: &Value, at: String) -> Vec<String> {
    let keyed = json.as_object().into_iter().flatten().map(|(key, value)| (key.replace('/', "~1"), value));
    let listed = json.as_array().into_iter().flatten().enumerate().map(|(index, value)| (index.to_string(), value));
    let inner = keyed.take(12).chain(listed.take(2)).flat_map(|(key, value)| pointers(value, format!("{at}/{key}")));
    inner.collect::<Vec<_>>().into_iter().chain([at]).collect()
}

#[test]
fn a_damaged_tokenizer_is_an_error_or_works_and_never_panics() {
    let folder = copy_of("tiny_llama");
    let file = folder.path().join("tokenizer.json");
    let original: Value = read_json(&file).unwrap();
    let wrong = [
        json!(null),
        json!(u32::MAX),
        json!(u64::MAX),
        json!(-1),
        json!(0),
        json!(""),
        json!("é"),
        json!([]),
        json!({}),
    ];
    let mut refusals = 0;
    for pointer in pointers(&original, String::new()) {
        for value in &wrong {
            let mut json = original.clone();
            *json.pointer_mut(&pointer).unwrap() = value.clone();
            std::fs::write(&file, json.to_string()).unwrap();
            let use_it = || Tokenizer::load(&folder).and_then(|it| it.decode(&it.encode_document("<s>A ferry! 12 é")?));
            refusals += usize::from(
                std::panic::catch_unwind(use_it).unwrap_or_else(|_| panic!("{pointer} = {value}")).is_err(),
            );
        }
    }
    assert!(refusals > 100);
}
