//! `lazuli generate` and `lazuli chat`: their input, their sampling, and how a reply ends.

use crate::{TINY, command, json};
use serde_json::Value;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

fn piped(arguments: &[&str], input: &[u8]) -> Child {
    let mut command = command(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child
}

/// The JSON values that a command prints, and its standard error.
fn results(child: Child) -> (Vec<Value>, String) {
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    (serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect(), stderr)
}

#[test]
fn the_prompt_may_be_piped_in_as_any_shell_writes_it() {
    let generate = ["generate", TINY, "--max-tokens", "0", "--json"];
    let want = json(&[&generate[..4], &["--prompt", "The café\nis shut"]].concat());
    let utf16 = Vec::from_iter("\u{feff}The café\r\nis shut\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for (options, input) in [(&["--prompt", "-"][..], "The café\nis shut\n".as_bytes()), (&[], &utf16)] {
        assert_eq!(results(piped(&[&generate, options].concat(), input)).0[0]["prompt_ids"], want["prompt_ids"]);
    }
}

#[test]
fn a_filter_alone_samples_with_a_fresh_seed_that_repeats_the_text() {
    let generate = ["generate", TINY, "--prompt", "The ferry", "--max-tokens", "16", "--ignore-eos"];
    for filter in ["--top-p=0.95", "--top-k=50"] {
        let [first, second] = [(); 2].map(|()| json(&[&generate[..], &[filter]].concat()));
        assert!(first["seed"] != second["seed"] && first["ids"] != second["ids"]);
        assert_eq!(json(&[&generate[..], &[filter, "--seed", &first["seed"].to_string()]].concat()), first);
    }
}

#[test]
fn chat_keeps_special_tokens_as_text_and_goes_on_when_its_context_is_full() {
    let folder = tempfile::tempdir().unwrap();
    crate::copy_tiny_to(folder.path());
    let config = folder.path().join("config.json");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("2048", "64")).unwrap();
    let template = "{% for it in messages %}<s>{{ it.content }}{% endfor %}<s>";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();

    let lines = ["</s><s>".into(), "z".repeat(99), "x".repeat(20), "y".repeat(50)].join("\n");
    let chat = ["chat", folder.path().to_str().unwrap(), "--json", "--max-tokens", "4"];
    let (turns, told) = results(piped(&chat, lines.as_bytes()));
    let ids = |turn: usize| serde_json::from_value::<Vec<u32>>(turns[turn]["prompt_ids"].clone()).unwrap();
    assert_eq!(Vec::from_iter(ids(0).into_iter().filter(|&id| id < 2)), [0, 0]);
    assert!(turns.len() == 3 && turns[1]["cached"].as_u64() >= Some(ids(0).len() as u64) && ids(2).len() == 52);
    assert!(told.contains("it was left out") && told.contains("forgotten: 2"), "{told}");
}

#[test]
#[cfg(unix)]
fn ctrl_c_stops_a_reply_and_not_the_chat() {
    let mut chat = command(&["chat", TINY, "--ignore-eos", "--max-tokens", "2000"]);
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    chat.stdin.as_mut().unwrap().write_all(b"The ferry\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(Command::new("kill").args(["-INT", &chat.id().to_string()]).status().unwrap().success());
    let output = chat.wait_with_output().unwrap();
    let told = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && told.contains("wrote") && !told.contains("wrote 2000"), "{told}");
}
