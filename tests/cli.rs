//! The command, as a user runs it. The ignored tests download real models: `cargo xtask test-models` runs them.
#![cfg(feature = "cli")]

#[path = "cli/embed.rs"]
mod embed;
#[path = "cli/generate.rs"]
mod generate;
#[path = "cli/transcribe.rs"]
mod transcribe;

use serde_json::Value;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Command, Output, Stdio};

const TINY: &str = "tests/reference/data/tiny_llama";

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lazuli"));
    command.args(arguments);
    command
}

fn stdout(arguments: &[&str]) -> String {
    let Output { status, stdout, stderr } = command(arguments).output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&stdout(&[arguments, &["--json"]].concat())).unwrap()
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, cause: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(code) && stdout.is_empty() && stderr.contains(cause), "{status}: {stderr}");
}

#[test]
fn devices_lists_adapters_or_says_what_to_install() {
    let first = &json(&["devices"])[0];
    assert!(["vulkan", "metal", "dx12"].contains(&first["backend"].as_str().unwrap()));
    assert!(stdout(&["devices"]).starts_with(first["name"].as_str().unwrap()));
    assert_fails(
        command(&["devices"]).env("WGPU_ADAPTER_NAME", "abacus"),
        1,
        "WGPU_ADAPTER_NAME=abacus matches none of",
    );
    if cfg!(target_os = "linux") {
        assert_fails(command(&["devices"]).env("VK_DRIVER_FILES", "/none.json"), 1, "apt install mesa-vulkan-drivers");
    }
}

#[test]
fn the_self_check_passes_and_names_the_adapter() {
    let report = json(&["devices", "--check", "--bench"]);
    let timings = report["timings"].as_array().unwrap();
    assert!(timings.len() > 10 && timings.iter().all(|timing| timing["value"].as_f64() > Some(0.0)), "{report}");
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.len() > 15 && checks.iter().all(|check| check["error"].is_null()), "{report}");
    assert_eq!(report["adapter"]["name"], json(&["devices"])[0]["name"]);
}

#[test]
fn generate_streams_the_text_that_it_reports_and_obeys_its_seed() {
    let arguments = |seed| {
        [
            "generate",
            TINY,
            "--prompt",
            "The ferry",
            "--raw",
            "--max-tokens",
            "12",
            "--ignore-eos",
            "--temperature",
            "1",
            "--seed",
            seed,
        ]
    };
    let result = json(&arguments("1"));
    assert_eq!(result["ids"].as_array().unwrap().len(), 12);
    assert_eq!(stdout(&arguments("1")), format!("{}\n", result["text"].as_str().unwrap()));
    assert_ne!(json(&arguments("2"))["ids"], result["ids"]);
}

#[test]
fn failures_exit_with_1_and_wrong_usage_with_2() {
    let generate = |rest: &[&str]| command(&[&["generate"], rest].concat());
    assert_fails(&mut generate(&[TINY]), 2, "--prompt");
    assert_fails(&mut generate(&[TINY, "--prompt", "a", "--bits", "7"]), 2, "7 bits");
    assert_fails(&mut generate(&["./nowhere", "--prompt", "a"]), 1, "./nowhere: there is no such file or folder");
    assert_fails(&mut generate(&[TINY, "--raw", "--prompt", ""]), 1, "the text has no tokens");
    assert_fails(&mut generate(&[TINY, "--prompt", &"z".repeat(3000)]), 1, "the model's context holds 2048");
}

#[test]
fn convert_writes_what_inspect_lists_and_refuses_to_overwrite_it() {
    let scratch = tempfile::tempdir().unwrap();
    let out = scratch.path().join("out");
    let arguments = ["convert", TINY, out.to_str().unwrap(), "--bits", "4", "--max-shard-size", "20KB"];
    let output = command(&arguments).arg("--json").env("VK_DRIVER_FILES", "/none.json").output().unwrap();
    let written: Value = serde_json::from_slice(&output.stdout).unwrap();
    let (ours, theirs) = (json(&["inspect", arguments[2]]), json(&["inspect", &format!("{TINY}_4bit")]));
    assert_eq!([&ours["bytes"], &written["bytes"]], [&theirs["bytes"]; 2]);
    assert!(out.join(written["files"][1].as_str().unwrap()).is_file());
    assert!(stdout(&["inspect", arguments[2]]).contains("model-00002-of-"));
    assert_fails(&mut command(&arguments), 1, "exists");
    assert_eq!(json(&["inspect", arguments[2]]), ours);
}

#[test]
fn matrices_that_cannot_be_quantized_are_reported() {
    let scratch = tempfile::tempdir().unwrap();
    let out = scratch.path().join("out");
    for arguments in
        [&["convert", TINY, out.to_str().unwrap()][..], &["generate", TINY, "--raw", "--prompt=a", "--max-tokens=1"]]
    {
        let output = command(arguments).args(["--bits", "4", "--group-size", "128"]).output().unwrap();
        let told = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && told.contains("not quantized, because --group-size 128"), "{told}");
    }
}

#[test]
fn bench_times_a_batch() {
    let report = json(&["bench", TINY, "--batch", "3", "-p", "8", "-n", "4", "-r", "1"]);
    assert!(report["decode_tokens_per_s"].as_f64() > Some(0.0), "{report}");
    assert_fails(&mut command(&["bench", TINY, "--batch", "3", "-p", "2040"]), 1, "the model's context holds 2048");
}

#[test]
fn perplexity_reads_text_in_the_encodings_that_editors_save() {
    let (scratch, text) = (tempfile::tempdir().unwrap(), "The ferry left the café at noon.");
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let [plain, marked, wide] = [text.into(), format!("\u{feff}{text}").into_bytes(), utf16].map(|bytes| {
        let file = scratch.path().join("text");
        std::fs::write(&file, bytes).unwrap();
        json(&["perplexity", TINY, file.to_str().unwrap()])
    });
    assert!(plain["perplexity"].as_f64().unwrap() > 1.0);
    assert_eq!([&marked, &wide], [&plain, &plain]);
}

#[test]
fn chat_answers_each_line_and_its_first_as_generate_does() {
    let settings = [TINY, "--temperature", "0", "--max-tokens", "4"];
    let mut chat = command(&[&["chat", "--json"], &settings[..]].concat());
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"The ferry\nThe pier\n").unwrap();
    let output = chat.wait_with_output().unwrap().stdout;
    let turns: Vec<Value> = serde_json::Deserializer::from_slice(&output).into_iter().map(Result::unwrap).collect();
    assert_eq!(turns.len(), 2);
    assert_eq!(turns[0]["ids"], json(&[&["generate", "--prompt", "The ferry"], &settings[..]].concat())["ids"]);
}

/// The command, started by a shell after `setup`.
fn in_shell(setup: &str, arguments: &[&str]) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{setup}; exec \"$0\" \"$@\""), env!("CARGO_BIN_EXE_lazuli")]).args(arguments);
    shell
}

fn copy_tiny_to(folder: &Path) {
    std::fs::create_dir_all(folder).unwrap();
    for file in Path::new(TINY).read_dir().unwrap().map(Result::unwrap) {
        std::fs::write(folder.join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
    }
}

#[test]
fn a_cached_model_loads_when_the_hub_refuses_is_silent_or_is_switched_off() {
    let (cache, commit) = (tempfile::tempdir().unwrap(), "0123456789".repeat(4));
    let repository = cache.path().join("models--someone--tiny");
    copy_tiny_to(&repository.join("snapshots").join(&commit));
    std::fs::create_dir(repository.join("refs"))
        .and_then(|()| std::fs::write(repository.join("refs/main"), commit))
        .unwrap();
    let inspect = |id: &str, hub: SocketAddr, offline: &str| {
        let mut command = command(&["inspect", id]);
        command.env("HF_HUB_CACHE", cache.path()).env("HF_ENDPOINT", format!("http://{hub}"));
        command.env("HF_HUB_OFFLINE", offline).env("NO_PROXY", "127.0.0.1");
        command
    };
    let [silent, unasked, closed] = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let hubs = [&silent, &unasked, &closed].map(|listener| listener.local_addr().unwrap());
    drop(closed);
    for (hub, offline) in hubs.into_iter().zip(["0", "1", "0"]) {
        assert!(inspect("someone/tiny", hub, offline).output().unwrap().status.success());
    }
    assert_fails(&mut inspect("someone/other", hubs[1], "true"), 1, "HF_HUB_OFFLINE is set");
    assert!(unasked.set_nonblocking(true).is_ok() && unasked.accept().is_err());
}

#[test]
fn a_closed_or_full_stream_changes_no_exit_status() {
    let generate = ["generate", TINY, "--prompt", "a", "--max-tokens", "2"];
    let closed_pipe = || std::io::pipe().unwrap().1;
    for (arguments, code) in [(&generate[..], 0), (&["inspect", "./nowhere"], 1), (&["inspect"], 2), (&["--help"], 0)] {
        assert_eq!(command(arguments).stderr(closed_pipe()).output().unwrap().status.code(), Some(code));
        assert_eq!(command(arguments).stdout(closed_pipe()).output().unwrap().status.code(), Some(code));
        for setup in ["exec 2>&-", "exec 2>/dev/full"].iter().take(1 + usize::from(cfg!(target_os = "linux"))) {
            assert_eq!(in_shell(setup, arguments).output().unwrap().status.code(), Some(code), "{setup}");
        }
    }
}

#[test]
fn a_model_that_gives_nan_is_a_failure() {
    use lazuli::checkpoint::{self, SaveOptions, Tensor};
    let folder = tempfile::tempdir().unwrap();
    copy_tiny_to(folder.path());
    let mut files = checkpoint::open(&folder).unwrap();
    files.tensors["model.norm.weight"] = Tensor::new(vec![f32::NAN; 128], [128], lazuli::DType::F32);
    checkpoint::save(&folder, &files, &SaveOptions::default()).unwrap();
    let (model, text) = (folder.path().to_str().unwrap(), "tests/reference/data/gguf/text.txt");
    assert_fails(&mut command(&["perplexity", model, text]), 1, "logits are not finite");
    assert_fails(&mut command(&["generate", model, "--prompt", "a"]), 1, "logits are not finite");
}

#[test]
fn no_template_or_tokenizer_can_hang_or_abort_the_command() {
    let folder = tempfile::tempdir().unwrap();
    copy_tiny_to(folder.path());
    let generate = ["generate", folder.path().to_str().unwrap(), "--prompt", "a"];
    let repeated = |step: &str, times: u32| {
        format!(
            "{{% set ns = namespace(x='ab') %}}{{% for _ in range({times}) %}}\
             {{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
        )
    };
    let templates = [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".to_owned(),
        repeated("ns.x ~ ns.x", 60),
        repeated("[ns.x, ns.x]", 99_999),
    ];
    for template in templates {
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        assert_fails(&mut command(&generate), 1, "the chat template failed");
    }

    let file = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = lazuli::checkpoint::read_json(&file).unwrap();
    tokenizer["model"]["vocab"]["a"] = u32::MAX.into();
    std::fs::write(file, tokenizer.to_string()).unwrap();
    assert_fails(&mut command(&generate), 1, "a token with the id 4294967295");
}

fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("tests/reference/data/{name}.json")).unwrap()).unwrap()
}

fn assert_tokens_of_transformers(name: &str) {
    let expected = reference(name);
    for case in expected["cases"].as_array().unwrap() {
        let (model, prompt) = (expected["model"].as_str().unwrap(), case["prompt"].as_str().unwrap());
        let result = json(&[
            "generate",
            model,
            "--raw",
            "--temperature",
            "0",
            "--precision",
            "f32",
            "--max-tokens",
            "24",
            "--ignore-eos",
            "--prompt",
            prompt,
        ]);
        assert_eq!(
            [&result["prompt_ids"], &result["ids"], &result["text"]],
            [&case["prompt_ids"], &case["greedy_ids"], &case["greedy_text"]]
        );
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_gives_the_tokens_of_transformers() {
    assert_tokens_of_transformers("smollm2");
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn slow_granite_gives_the_tokens_of_transformers() {
    assert_tokens_of_transformers("granite_moe");
}

#[test]
#[ignore = "downloads 270 MB"]
fn slow_smollm2_has_the_reference_perplexity_at_the_default_precision() {
    let expected = reference("smollm2_perplexity");
    let command = ["perplexity", expected["model"].as_str().unwrap(), "tests/reference/data/perplexity.txt", "--raw"];
    for (peer, settings) in [("transformers_f32", &[][..]), ("mlx_4bit_g64_f32", &["--bits", "4"])] {
        let result = json(&[&command, settings].concat());
        let [got, want] = [&result, &expected[peer]].map(|scored| scored["perplexity"].as_f64().unwrap());
        println!("perplexity {got:.3}, against {want:.3} from {peer}");
        assert!(result["ids"] == expected["ids"] && (got / want - 1.0).abs() < 0.01);
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_answers_in_4_bits() {
    let question = "What is the capital of France?";
    let text = stdout(&[
        "generate",
        reference("smollm2")["model"].as_str().unwrap(),
        "--bits",
        "4",
        "--max-tokens",
        "12",
        "--prompt",
        question,
    ]);
    println!("{question} {text}");
    assert!(text.contains("Paris"), "{text}");
}
