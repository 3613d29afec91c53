//! Chat templates render as they do in transformers.

use lazuli::checkpoint::read_json;
use lazuli::lm::{ChatTemplate, Message};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

fn render(source: &str) -> lazuli::Result<String> {
    ChatTemplate::new(source, [("bos_token".into(), "<s>".into())]).render(&[Message::new("user", "it's 1<2 & né")])
}

#[test]
fn templates_have_the_tags_filters_and_variables_of_transformers() {
    let cases = [
        ("{% generation %}{{ bos_token }}{% endgeneration %} {{ '{% generation %}' }}", "<s> {% generation %}"),
        ("{{ tools is not none }} {{ documents is none }} {{ eos_token is defined }}", "False True False"),
        ("{{ tools is iterable }} {{ bos_token is sequence }}", "False True"),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": "it's 1<2 & né"}]"#),
        (
            "{{ {'b': ['é'], 'a': 1.0} | tojson(ensure_ascii=true, indent=1) }}",
            "{\n \"b\": [\n  \"\\u00e9\"\n ],\n \"a\": 1.0\n}",
        ),
        ("{{ 'a,b,c'.rsplit(',', 1) }}", "['a,b', 'c']"),
        ("  {% if true %}\r\na\r\n  {% endif %}\r\nb\r\n", "a\nb"),
    ];
    for (source, text) in cases {
        assert_eq!(render(source).unwrap(), text, "{source}");
    }
    assert!(
        render("{{ raise_exception('Roles must alternate') }}")
            .unwrap_err()
            .to_string()
            .contains("Roles must alternate")
    );
}

#[test]
fn a_template_that_runs_on_is_a_quick_error() {
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs for too long"),
        ("{% macro f(n) %}{{ f(n + 1) }}{% endmacro %}{{ f(0) }}", "recursion"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "runs for too long",
        ),
        ("{% set a = 'a' * 99999 %}{% for b in range(99999) %}{{ a }}{% endfor %}", "the chat template failed"),
    ];
    for (source, cause) in cases {
        let (start, error) = (Instant::now(), render(source).unwrap_err().to_string());
        assert!(error.contains(cause) && start.elapsed() < Duration::from_secs(30), "{source}: {error}");
    }
}

#[derive(serde::Deserialize)]
struct Rendered {
    special_tokens: BTreeMap<String, String>,
    cases: Vec<Case>,
}

#[derive(serde::Deserialize)]
struct Case {
    name: String,
    source: String,
    messages: Vec<Message>,
    /// None where transformers fails.
    text: Option<String>,
}

#[test]
#[ignore = "needs transformers and trl, which `cargo xtask test-models` installs"]
fn the_templates_of_trl_and_our_snippets_render_as_in_transformers() {
    let Rendered { special_tokens, cases } = read_json("target/templates/rendered.json".as_ref()).unwrap();
    assert!(cases.iter().filter(|case| case.text.is_some()).count() > 500);
    let differences = Vec::from_iter(cases.into_iter().filter_map(|Case { name, source, messages, text }| {
        let ours = ChatTemplate::new(&source, special_tokens.clone()).render(&messages);
        (ours.as_ref().ok() != text.as_ref()).then(|| format!("{name}\n  theirs: {text:?}\n  ours:   {ours:?}"))
    }));
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n"));
}
