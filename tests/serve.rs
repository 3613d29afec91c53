//! `lazuli serve`, as a client sees it. `cargo xtask soak` runs the ignored test.
#![cfg(feature = "cli")]

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const DATA: &str = "tests/reference/data";
const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
/// The token whose text, in [`chat_model`], is a whole call of a tool.
const CALL_TOKEN: &str = "319";

/// The tiny Llama with a chat template, and a context that no test fills.
fn chat_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in Path::new(DATA).join("tiny_llama").read_dir().unwrap().map(Result::unwrap) {
        std::fs::write(folder.path().join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
    }
    let edit = |name: &str, change: &dyn Fn(&mut Value)| {
        let mut json = lazuli::checkpoint::read_json(&folder.path().join(name)).unwrap();
        change(&mut json);
        std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    };
    edit("config.json", &|config| config["max_position_embeddings"] = 20_000.into());
    edit("tokenizer.json", &|tokenizer| {
        tokenizer["model"]["merges"].as_array_mut().unwrap().pop();
        let words = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = words.remove("ot").unwrap();
        words.insert(r#"<tool_call>{"name":"ring","arguments":{"times":2}}</tool_call>"#.into(), id);
    });
    let template = "{{ greeting }}{% if tools %}{{ tools | tojson }}{% endif %}\
        {% for it in messages %}<s>{{ it.content }}{{ it.tool_calls[0].function.arguments.times if it.tool_calls }}\
        </s>{% endfor %}<s>";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

struct Server {
    process: Child,
    address: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn command(model: &Path, options: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lazuli"));
    command.arg("serve").arg(model).args(["--port", "0", "--json", "--precision", "f32"]).args(options);
    command.env_remove("LAZULI_API_KEY");
    command
}

impl Server {
    fn start(model: impl AsRef<Path>, options: &[&str]) -> Self {
        let mut process = command(model.as_ref(), options).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().expect("it starts").unwrap();
        let url = serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap().to_owned();
        Self { process, address: url.trim_start_matches("http://").trim_end_matches("/v1").to_owned() }
    }

    /// The status and the body of the answer.
    fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> (u16, String) {
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let mut answer = agent.run(request.body(body).unwrap()).unwrap();
        (answer.status().as_u16(), answer.body_mut().read_to_string().unwrap())
    }

    fn post(&self, path: &str, body: &Value) -> (u16, String) {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    #[track_caller]
    fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.post(path, body);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The pieces of a streamed answer.
    #[track_caller]
    fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let (_, text) = self.post(path, &with(body, json!({ "stream": true })));
        let pieces = text.strip_suffix("data: [DONE]\n\n").expect(&text).lines();
        pieces.filter_map(|line| Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap())).collect()
    }

    /// A connection that has sent `body`, which it says has `len` bytes.
    fn begin(&self, body: &str, len: usize) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        write!(stream, "POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len}\r\n\r\n{body}").unwrap();
        stream
    }

    /// A connection whose answer goes on for thousands of tokens.
    fn begin_endless(&self, text: &str, is_streamed: bool) -> TcpStream {
        let body = with(&says(text), json!({ "max_tokens": null, "ignore_eos": true, "stream": is_streamed }));
        self.begin(&body.to_string(), body.to_string().len())
    }

    fn health(&self, key: &str) -> u64 {
        serde_json::from_str::<Value>(&self.send("GET", "/health", &[], b"").1).unwrap()[key].as_u64().unwrap()
    }

    #[track_caller]
    fn wait_for(&self, key: &str, is_reached: impl Fn(u64) -> bool) {
        let end = Instant::now() + Duration::from_secs(60);
        while !is_reached(self.health(key)) {
            assert!(Instant::now() < end, "{key} stays at {}", self.health(key));
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn with(body: &Value, changes: Value) -> Value {
    Value::from_iter(body.as_object().unwrap().clone().into_iter().chain(changes.as_object().unwrap().clone()))
}

fn says(text: &str) -> Value {
    json!({ "model": "any", "messages": [{ "role": "user", "content": text }], "temperature": 0, "max_tokens": 8 })
}

fn joined(pieces: &[Value], pointer: &str) -> String {
    pieces.iter().filter_map(|piece| piece.pointer(pointer)?.as_str()).collect()
}

#[track_caller]
fn assert_error((status, text): (u16, String), expected: u16, cause: &str) {
    let error = &serde_json::from_str::<Value>(&text).expect(&text)["error"];
    let has_shape = error["type"].is_string() && ["message", "param", "code"].iter().all(|it| error.get(it).is_some());
    assert!(status == expected && has_shape && text.contains(cause), "{status}: {text}");
}

#[test]
fn a_chat_gives_the_text_of_the_command_whole_or_streamed_and_counts_its_tokens() {
    let (model, text) = (chat_model(), "The ferry left the pier at noon, and nobody on it knew why.");
    let (server, body) = (Server::start(&model, &[]), says(text));
    let mut generate = Command::new(env!("CARGO_BIN_EXE_lazuli"));
    generate.arg("generate").arg(model.path()).args(["--json", "--precision=f32", "--max-tokens=8", "--prompt", text]);
    let want: Value = serde_json::from_slice(&generate.output().unwrap().stdout).unwrap();
    let (whole, len) = (server.ask(CHAT, &body), want["prompt_ids"].as_array().unwrap().len());
    assert_eq!(whole["choices"][0]["message"], json!({ "role": "assistant", "content": want["text"] }));
    assert!(whole["object"] == "chat.completion" && whole["choices"][0]["finish_reason"] == "length");
    let usage = |cached: usize| {
        let counts = json!({ "prompt_tokens": len, "completion_tokens": 8, "total_tokens": len + 8 });
        with(&counts, json!({ "prompt_tokens_details": { "cached_tokens": cached } }))
    };
    assert_eq!(whole["usage"], usage(0));

    let pieces = server.stream(CHAT, &with(&body, json!({ "stream_options": { "include_usage": true } })));
    assert_eq!(joined(&pieces, "/choices/0/delta/content"), want["text"]);
    assert_eq!(
        joined(&pieces, "/choices/0/delta/role") + &joined(&pieces, "/choices/0/finish_reason"),
        "assistantlength"
    );
    assert_eq!(pieces.last().unwrap()["usage"], usage(len - 1));

    let prompt_tokens = |body: Value| server.ask(CHAT, &body)["usage"]["prompt_tokens"].as_u64().unwrap();
    assert!(prompt_tokens(says("</s>")) > prompt_tokens(says("?")), "a special token was not kept as text");
    let greeted = with(&body, json!({ "chat_template_kwargs": { "greeting": "?" } }));
    assert_eq!(prompt_tokens(greeted), len as u64 + 1);
    let ended = server.ask(CHAT, &with(&body, json!({ "logit_bias": { "1": 100 } })));
    assert!(ended["choices"][0]["finish_reason"] == "stop" && ended["choices"][0]["message"]["content"] == "");
}

#[test]
fn completions_obey_their_seed_and_stops_and_do_not_depend_on_other_clients() {
    let server = Server::start(format!("{DATA}/tiny_llama"), &[]);
    let body = |seed: Value| json!({ "prompt": "The ferry", "seed": seed, "ignore_eos": true });
    let text = |body: &Value| server.ask(COMPLETIONS, body)["choices"][0]["text"].as_str().unwrap().to_owned();
    let alone = [0, 1, 2].map(|seed| text(&body(seed.into())));
    let together = std::thread::scope(|scope| {
        [0, 1, 2].map(|seed| scope.spawn(move || text(&body(seed.into())))).map(|client| client.join().unwrap())
    });
    assert!(alone == together && alone[0] != alone[1] && text(&body(Value::Null)) != text(&body(Value::Null)));

    let stop = String::from_iter(alone[0].chars().skip(6).take(3));
    let pieces = server.stream(COMPLETIONS, &with(&body(0.into()), json!({ "stop": stop, "echo": true })));
    assert_eq!(joined(&pieces, "/choices/0/text"), format!("The ferry{}", alone[0].split(&stop).next().unwrap()));
    assert_eq!(joined(&pieces, "/choices/0/finish_reason"), "stop");

    let many = json!({ "prompt": [[5, 6], [7]], "n": 2, "max_tokens": 3, "logprobs": 2, "ignore_eos": true });
    let many = server.ask(COMPLETIONS, &many);
    assert!(many["choices"][3]["index"] == 3 && many["usage"]["total_tokens"] == 3 + 4 * 3, "{many}");
    assert_eq!(many["choices"][3]["logprobs"]["top_logprobs"][2].as_object().unwrap().len(), 2);
    let models: Value = serde_json::from_str(&server.send("GET", "/v1/models", &[], b"").1).unwrap();
    assert!(models["data"][0]["id"] == "tiny_llama" && many["model"] == "tiny_llama");
}

#[test]
fn tools_are_called_by_choice_or_by_force_and_a_response_follows_its_format() {
    let server = Server::start(chat_model(), &[]);
    let schema = json!({
        "type": "object", "properties": { "times": { "$ref": "#/$defs/few" } }, "required": ["times"],
        "additionalProperties": false, "$defs": { "few": { "enum": [2, 3] } },
    });
    let tools = json!([{ "type": "function", "function": { "name": "ring", "parameters": schema } }]);
    let offered = with(&says("Ring."), json!({ "tools": tools, "max_tokens": 300 }));
    let chosen = with(&offered, json!({ "logit_bias": { CALL_TOKEN: 100 }, "max_tokens": 1 }));
    let message = server.ask(CHAT, &chosen)["choices"][0]["message"].take();
    assert_eq!(message["tool_calls"][0]["function"], json!({ "name": "ring", "arguments": r#"{"times":2}"# }));
    assert!(message["content"].is_null());
    let declined = server.ask(CHAT, &with(&chosen, json!({ "tool_choice": "none" })));
    assert!(declined["choices"][0]["message"]["content"].as_str().unwrap().starts_with("<tool_call>"));

    let result = json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "" });
    let next = with(&says(""), json!({ "messages": [message, result] }));
    // Five special tokens, and the call's argument.
    assert_eq!(server.ask(CHAT, &next)["usage"]["prompt_tokens"], 6);

    let follows = |text: &str| [2, 3].map(|it| json!({ "times": it })).contains(&serde_json::from_str(text).unwrap());
    for choice in [json!("required"), json!({ "type": "function", "function": { "name": "ring" } })] {
        let pieces = server.stream(CHAT, &with(&offered, json!({ "tool_choice": choice })));
        assert!(follows(&joined(&pieces, "/choices/0/delta/tool_calls/0/function/arguments")));
        assert_eq!(joined(&pieces, "/choices/0/finish_reason"), "tool_calls");
    }
    let format = json!({ "type": "json_schema", "json_schema": { "name": "ring", "schema": schema } });
    let answer = server.ask(CHAT, &with(&says("Ring."), json!({ "response_format": format, "max_tokens": 300 })));
    assert!(follows(answer["choices"][0]["message"]["content"].as_str().unwrap()));
}

#[test]
fn a_bad_request_gets_an_error_in_openais_shape() {
    let server = Server::start(format!("{DATA}/tiny_llama"), &[]);
    let image = json!([{ "type": "image_url", "image_url": { "url": "picture.png" } }]);
    let schema = json!({ "schema": { "$ref": "other.json" } });
    let cases = [
        (json!({ "messages": [] }), "at least one message"),
        (json!({ "messages": "hello" }), "messages"),
        (json!({ "messages": [{ "role": "king", "content": "a" }] }), "role"),
        (json!({ "messages": [{ "role": "user", "content": image }] }), "must be text"),
        (json!({ "messages": [{ "role": "user", "content": "z".repeat(3000) }] }), "context_length_exceeded"),
        (json!({ "temperature": -1 }), "temperature"),
        (json!({ "max_tokens": -1 }), "-1"),
        (json!({ "n": 0 }), "from 1 to 128"),
        (json!({ "top_logprobs": 21 }), "at most 20"),
        (json!({ "logit_bias": { "320": 1 } }), "token 320"),
        (json!({ "tool_choice": "required" }), "tool_choice"),
        (json!({ "response_format": { "type": "xml" } }), "response_format"),
        (json!({ "response_format": { "type": "json_schema", "json_schema": schema } }), "other.json"),
    ];
    for (changes, cause) in cases {
        assert_error(server.post(CHAT, &with(&says("a"), changes)), 400, cause);
    }
    assert_error(server.post(COMPLETIONS, &json!({ "prompt": [320] })), 400, "token 320");
    assert_error(server.post("/v1/embeddings", &json!({ "input": "a" })), 400, "cannot embed");
    assert_error(server.send("POST", CHAT, &[], b"{"), 400, "JSON");
    assert_error(server.send("GET", CHAT, &[], b""), 405, "method");
    assert_error(server.send("GET", "/config.json", &[], b""), 404, "/v1");
    let mut status = [0; 12];
    server.begin("", (8 << 20) + 1).read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
    assert_eq!((server.health("requests"), server.post(CHAT, &says("a")).0), (0, 200));
}

#[test]
fn other_sites_and_clients_without_the_key_are_refused() {
    let model = Path::new(DATA).join("tiny_llama");
    let (server, key) = (Server::start(&model, &["--api-key", "sesame"]), ("authorization", "Bearer sesame"));
    assert!(server.address.starts_with("127.0.0.1:"));
    let get = |headers: &[(&str, &str)]| server.send("GET", "/v1/models", headers, b"");
    for host in ["localhost:80", "127.0.0.1", "[::1]:80"] {
        assert_eq!(get(&[key, ("host", host), ("origin", &format!("http://{host}"))]).0, 200);
    }
    for host in ["example.com", "localhost.example.com", "127.0.0.1.example.com"] {
        assert_error(get(&[key, ("host", host), ("origin", &format!("http://{host}"))]), 403, "Host");
    }
    for origin in ["https://example.com", "null", "http://127.0.0.1:1"] {
        assert_error(get(&[key, ("origin", origin)]), 403, "Origin");
    }
    for headers in [&[][..], &[("authorization", "Bearer sesam")], &[("authorization", "sesame")]] {
        assert_error(get(headers), 401, "invalid_api_key");
    }
    let open = command(&model, &["--host", "0.0.0.0"]).output().unwrap();
    assert!(open.status.code() == Some(2) && String::from_utf8_lossy(&open.stderr).contains("--api-key"));
}

#[test]
fn a_full_queue_refuses_and_clients_that_leave_free_their_places_and_memory() {
    let server = Server::start(chat_model(), &["--max-sequences", "2", "--max-queue", "1"]);
    // This session is kept, so the pool stays in use.
    server.ask(CHAT, &says("a"));
    let before = server.health("gpu_bytes");
    let clients = [("x", true), ("y", false), ("z", true)].map(|it| server.begin_endless(&it.0.repeat(400), it.1));
    server.wait_for("requests", |count| count == 3);
    assert_error(server.post(CHAT, &says("a")), 429, "queue is full");
    // A token takes 1 KiB.
    server.wait_for("gpu_bytes", |bytes| bytes > before + (800 << 10));
    drop(clients);
    server.wait_for("requests", |count| count == 0);
    server.wait_for("gpu_bytes", |bytes| bytes <= before);
    server.ask(CHAT, &says("a"));
}

#[test]
fn an_embedding_model_and_a_speech_model_answer_as_their_commands_do() {
    let printed = |arguments: &[&str]| -> Value {
        let output = Command::new(env!("CARGO_BIN_EXE_lazuli")).args(arguments).arg("--json").output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap()
    };
    let (bert, text) = (format!("{DATA}/embeddings/bert"), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&text, "a ferry\nthe pier").unwrap();
    let server = Server::start(&bert, &[]);
    let got = server.ask("/v1/embeddings", &json!({ "input": ["a ferry", "the pier"] }));
    let want = printed(&["embed", &bert, text.path().to_str().unwrap()]);
    let floats = |list: &Value| serde_json::from_value::<Vec<f32>>(list.clone()).unwrap();
    assert_eq!(floats(&got["data"][1]["embedding"]), floats(&want["embeddings"][1]));
    assert_error(server.post(CHAT, &says("a")), 400, "cannot write text");

    let (whisper, audio) = (format!("{DATA}/speech/whisper"), format!("{DATA}/speech/tones/s24.wav"));
    let server = Server::start(&whisper, &[]);
    let upload = |bytes: &[u8]| {
        let head = b"--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\n";
        let (form, kind) = ([head, bytes, b"\r\n--edge--\r\n"].concat(), "multipart/form-data; boundary=edge");
        server.send("POST", "/v1/audio/transcriptions", &[("content-type", kind)], &form)
    };
    let want = json!({ "text": printed(&["transcribe", &whisper, &audio])["text"] });
    assert_eq!(upload(&std::fs::read(&audio).unwrap()), (200, want.to_string()));
    assert_error(upload(audio.as_bytes()), 400, r#""param":"file""#);
}

/// One request of a kind and with lengths that `number` decides.
fn mixed_request(server: &Server, number: usize) {
    let text = format!("{number} {}", "The ferry left. ".repeat(number % 7));
    let body = with(&says(&text), json!({ "max_tokens": 1 + number % 5, "temperature": number % 2 }));
    match number % 11 {
        0 => drop(server.begin_endless(&text, false)),
        1 => server.begin_endless(&text, true).read_exact(&mut [0; 600]).unwrap(),
        2 => drop(server.begin("{", 100)),
        3 => assert_error(server.post(CHAT, &with(&body, json!({ "top_p": 2 }))), 400, "top-p"),
        4 => drop(server.ask(CHAT, &with(&body, json!({ "response_format": { "type": "json_object" } })))),
        5 => drop(server.ask(COMPLETIONS, &json!({ "prompt": text, "max_tokens": 2, "n": 2, "logprobs": 1 }))),
        6 | 7 => drop(server.stream(CHAT, &body)),
        _ => drop(server.ask(CHAT, &body)),
    }
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn ten_thousand_mixed_requests_leave_memory_level() {
    let server = &Server::start(chat_model(), &[]);
    let after_round = |round: usize| {
        std::thread::scope(|scope| {
            for client in 0..8 {
                let numbers = (client..1000).step_by(8).map(move |number| 1000 * round + number);
                scope.spawn(move || numbers.for_each(|number| mixed_request(server, number)));
            }
        });
        server.wait_for("requests", |count| count == 0);
        let ps = Command::new("ps").args(["-o", "rss=", "-p", &server.process.id().to_string()]).output().unwrap();
        let resident = 1024 * String::from_utf8(ps.stdout).unwrap().trim().parse::<u64>().unwrap();
        let [live, pooled] = ["gpu_bytes", "pooled_bytes"].map(|key| server.health(key));
        println!("{} requests: {resident} bytes resident; on the GPU {live}, and {pooled} pooled", 1000 * (round + 1));
        [resident, live]
    };
    let rounds = Vec::from_iter((0..10).map(after_round));
    // The first half fills the caches of plans and shaders. The pool of pages may end a round at either of two sizes.
    let most = |rounds: &[[u64; 2]], kind: usize| rounds.iter().map(|round| round[kind]).max().unwrap();
    assert!(most(&rounds[5..], 0) <= most(&rounds[..5], 0) * 11 / 10, "{rounds:?}");
    assert!(most(&rounds[5..], 1) <= most(&rounds[..5], 1) * 2, "{rounds:?}");
}
