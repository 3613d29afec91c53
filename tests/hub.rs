//! Naming and downloading models, against a hub that the tests serve on the loopback interface.
#![cfg(feature = "cli")]

use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use tempfile::TempDir;
use tiny_http::{Header, Method, Request, Response, Server};

const DATA: &str = "tests/reference/data";
const Q8_0: &str = "gguf/tiny_llama-Q8_0.gguf";
const PARTS: [&str; 2] = ["gguf/tiny_llama-Q4_0-00001-of-00002.gguf", "gguf/tiny_llama-Q4_0-00002-of-00002.gguf"];

type Files = BTreeMap<String, Vec<u8>>;
type Headers = Vec<(&'static str, String)>;

fn files(paths_and_data: &[(&str, &str)]) -> Files {
    let read = |data: &str| std::fs::read(format!("{DATA}/{data}")).unwrap();
    paths_and_data.iter().map(|&(path, data)| (path.into(), read(data))).collect()
}

fn safetensors(model: &str) -> Files {
    let [config, weights] = ["config.json", "model.safetensors"].map(|name| format!("{model}/{name}"));
    let tokenizer = "tiny_llama/tokenizer.json";
    files(&[("config.json", &config), ("model.safetensors", &weights), ("tokenizer.json", tokenizer), ("a.gguf", Q8_0)])
}

/// Forty digits, as a commit has.
fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:040x}", hasher.finish())
}

/// Serves `someone/tiny`, and has a cache of its own.
struct Hub {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
    cache: TempDir,
}

#[derive(Default)]
struct State {
    branches: Vec<(&'static str, Files)>,
    /// The files that were sent whole.
    sent: Vec<String>,
    sends_error_pages: bool,
}

impl State {
    /// The body and the headers of the answer, if there is such a thing.
    fn answer(&mut self, request: &Request) -> Option<(Vec<u8>, Headers)> {
        let url = request.url().split('?').next()?.replace("%2F", "/");
        let (kind, rest) = url.split_once("someone/tiny")?.1.get(1..).and_then(|it| it.split_once('/')).unzip();
        let rest = rest.unwrap_or("main");
        let (files, path) = self.branches.iter().find_map(|(branch, files)| {
            Some((files, rest.strip_prefix(branch).or_else(|| rest.strip_prefix(&digest(files)))?))
        })?;
        let entry =
            |(path, bytes): (_, &Vec<u8>)| json!({ "type": "file", "oid": "", "size": bytes.len(), "path": path });
        let text = |json: Value| Some((json.to_string().into(), Vec::new()));
        match kind {
            None | Some("revision") => return text(json!({ "id": "someone/tiny", "sha": digest(files) })),
            Some("tree") => return text(files.iter().map(entry).collect()),
            _ => {}
        }
        let bytes = files.get(&path[1..])?;
        let headers = vec![("ETag", digest(bytes)), ("X-Repo-Commit", digest(files))];
        if let Some(range) = request.headers().iter().find(|header| header.field.equiv("Range")) {
            let (first, last) = range.value.as_str().strip_prefix("bytes=")?.split_once('-')?;
            return Some((bytes.get(first.parse().ok()?..=last.parse().ok()?)?.into(), headers));
        } else if *request.method() == Method::Get {
            self.sent.push(path[1..].into());
        }
        Some((if self.sends_error_pages { b"<html>".into() } else { bytes.clone() }, headers))
    }
}

impl Hub {
    fn new(branches: Vec<(&'static str, Files)>) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let state = Arc::new(Mutex::new(State { branches, ..State::default() }));
        let hub = Self { server: server.clone(), state: state.clone(), cache: tempfile::tempdir().unwrap() };
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                let answer = state.lock().unwrap().answer(&request);
                let (status, (body, headers)) = (if answer.is_some() { 200 } else { 404 }, answer.unwrap_or_default());
                let mut response =
                    Response::from_data(body).with_status_code(status).with_chunked_threshold(usize::MAX);
                for (name, value) in headers {
                    response.add_header(Header::from_bytes(name, value).unwrap());
                }
                let _ = request.respond(response);
            }
        });
        hub
    }

    /// What the command prints: its result or its error.
    fn run(&self, offline: bool, arguments: &[&str]) -> Result<Value, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lazuli"));
        command.args(arguments).arg("--json").env("HF_HOME", self.cache.path()).env("HF_HUB_CACHE", self.cache.path());
        command.env("HF_ENDPOINT", format!("http://{}", self.server.server_addr())).env("NO_PROXY", "127.0.0.1");
        let Output { status, stdout, stderr } =
            command.env("HF_HUB_OFFLINE", if offline { "1" } else { "0" }).env_remove("HF_TOKEN").output().unwrap();
        assert!([Some(0), Some(1)].contains(&status.code()), "{status}");
        serde_json::from_slice(&stdout).map_err(|_| String::from_utf8_lossy(&stderr).into())
    }

    /// The file that holds the first tensor of a model.
    fn first_file(&self, offline: bool, id: &str) -> Result<String, String> {
        Ok(self.run(offline, &["inspect", id])?["tensors"][0]["file"].as_str().unwrap().into())
    }

    /// The files that were sent whole since the last call.
    fn sent(&self) -> Vec<String> {
        let mut sent = std::mem::take(&mut self.state.lock().unwrap().sent);
        sent.sort();
        sent
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, String>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.contains(cause)), "{outcome:?}");
}

const SPLIT: [&str; 2] = ["big/t-Q4_0-00001-of-00002.gguf", "big/t-Q4_0-00002-of-00002.gguf"];

fn hub_of_ggufs() -> Hub {
    let whole = ["t-Q4_K_M.gguf", "t-UD-Q4_K_M.gguf", "t.q8_0.gguf", "mmproj-Q8_0.gguf", "a-F16.gguf", "b-F16.gguf"];
    let all = [&whole.map(|path| (path, Q8_0))[..], &[(SPLIT[0], PARTS[0]), (SPLIT[1], PARTS[1])]].concat();
    let mut all = files(&all);
    // Equal files would share a place in the cache. Bytes after the last tensor mean nothing.
    all.iter_mut().for_each(|(path, bytes)| bytes.extend(path.bytes()));
    Hub::new(vec![("main", all)])
}

#[test]
fn a_gguf_model_is_named_by_its_quantization_or_its_file_and_only_it_is_downloaded() {
    let hub = hub_of_ggufs();
    let cases: [(&str, &[&str]); 4] = [
        ("someone/tiny:Q8_0", &["t.q8_0.gguf"]),
        ("someone/tiny:q4_0", &SPLIT),
        ("someone/tiny", &["t-Q4_K_M.gguf"]),
        ("someone/tiny/t-UD-Q4_K_M.gguf", &["t-UD-Q4_K_M.gguf"]),
    ];
    for (id, paths) in cases {
        let first = hub.first_file(false, id).unwrap();
        assert!(paths[0].ends_with(&first) && hub.sent() == paths, "{id}: {first}");
        assert_eq!([false, true].map(|offline| hub.first_file(offline, id).unwrap()), [&*first; 2]);
        assert!(hub.sent().is_empty());
    }
    assert_eq!(hub.first_file(true, &format!("someone/tiny/{}", SPLIT[1])).unwrap(), SPLIT[0][4..]);
}

#[test]
fn a_name_that_picks_no_model_or_several_is_an_error_that_lists_them() {
    let hub = hub_of_ggufs();
    assert_refused(hub.first_file(false, "someone/tiny:Q2_K"), "no Q2_K. Its GGUF files are: a-F16, b-F16, big/t-Q4_0");
    assert_refused(hub.first_file(false, "someone/tiny:F16"), "several files for F16, so name one: a-F16, b-F16");
    assert_refused(hub.first_file(false, "someone/tiny/c.gguf"), "it has no c.gguf");
    assert_refused(hub.first_file(true, "someone/tiny:Q8_0"), "HF_HUB_OFFLINE is set");
    for id in ["someone/tiny/../a.gguf", "someone/tiny:", "someone/a.gguf", "tests/reference/a.gguf"] {
        assert_refused(hub.first_file(false, id), "there is no such file or folder");
    }
    assert!(hub.sent().is_empty());
}

#[test]
fn a_revision_picks_a_branch_or_a_commit() {
    let old = safetensors("tiny_qwen2");
    let commit = digest(&old);
    let hub = Hub::new(vec![("main", safetensors("tiny_qwen3")), ("refs/pr/1", old)]);
    let bytes =
        |offline, arguments: &[&str]| Ok(hub.run(offline, &[&["inspect"], arguments].concat())?["bytes"].clone());
    let [new, old]: [Result<_, String>; 2] = ["3", "2"].map(|n| bytes(true, &[&format!("{DATA}/tiny_qwen{n}")]));
    for offline in [false, true] {
        assert_eq!(bytes(offline, &["someone/tiny", "--revision", &commit]), old);
        assert_eq!(bytes(offline, &["someone/tiny", "--revision", "refs/pr/1"]), old);
        assert_eq!(bytes(offline, &["someone/tiny"]), new);
    }
    assert!(new != old && !hub.sent().contains(&"a.gguf".into()));
    assert_refused(bytes(false, &["someone/tiny", "--revision", "other"]), "other");
    assert_refused(bytes(false, &["someone/tiny", "--revision", "../x"]), "is not the name of a branch");
    assert_refused(bytes(false, &[DATA, "--revision", "main"]), "--revision is for a model on Hugging Face");
}

#[test]
fn an_error_page_is_not_kept_in_the_place_of_a_file() {
    let hub = Hub::new(vec![("main", safetensors("tiny_qwen2"))]);
    hub.state.lock().unwrap().sends_error_pages = true;
    assert_refused(hub.first_file(false, "someone/tiny"), "the hub sent something else for config.json");
    assert_refused(hub.first_file(true, "someone/tiny"), "HF_HUB_OFFLINE is set");
    hub.state.lock().unwrap().sends_error_pages = false;
    assert_eq!(hub.first_file(false, "someone/tiny").unwrap(), "model.safetensors");
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded() {
    let generate = |hub: &Hub, id| hub.run(false, &["generate", id, "--raw", "--prompt", "a", "--max-tokens", "1"]);
    let mut files = safetensors("tiny_llama_4bit");
    // Neither the architecture nor the tokenizer is known.
    let mut bad = files["a.gguf"].clone();
    for (known, unknown) in [(&b"llama"[..], &b"okapi"[..]), (b"gpt2", b"rwkv")] {
        let at = bad.windows(known.len()).position(|bytes| bytes == known).unwrap();
        bad[at..at + known.len()].copy_from_slice(unknown);
    }
    files.insert("bad.gguf".into(), bad);
    files.extend(["config.json", "tokenizer.json"].map(|name| (name.into(), format!(r#"{{"{name}": 1}}"#).into())));
    let hub = Hub::new(vec![("main", files)]);
    for id in ["someone/tiny", "someone/tiny/bad.gguf"] {
        assert_refused(generate(&hub, id), "cannot be used, so its weights were not downloaded");
    }
    assert_eq!(hub.sent(), ["config.json", "tokenizer.json"]);
    assert_refused(hub.first_file(true, "someone/tiny"), "HF_HUB_OFFLINE is set");
    generate(&hub, "someone/tiny/a.gguf").unwrap();
    assert_eq!(hub.sent(), ["a.gguf"]);
}
