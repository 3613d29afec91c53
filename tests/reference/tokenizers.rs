//! The tokenizers of GGUF files against llama.cpp.

use crate::folder;
use lazuli::checkpoint::read_json;
use lazuli::lm::Tokenizer;
use std::collections::BTreeMap;

#[derive(serde::Deserialize)]
struct Expected {
    texts: Vec<String>,
    /// For each file, the tokens of each text.
    ids: BTreeMap<String, Vec<String>>,
}

fn each_text(check: impl Fn(&str, &Tokenizer, &str, &str)) {
    let Expected { texts, ids } = read_json(&folder().join("tokenizers/expected.json")).unwrap();
    assert_eq!(ids.len(), 13);
    for (name, ids) in ids {
        let tokenizer = Tokenizer::load(folder().join(format!("tokenizers/{name}.gguf"))).unwrap();
        texts.iter().zip(ids).for_each(|(text, ids)| check(&name, &tokenizer, text, &ids));
    }
}

#[test]
fn each_kind_gives_the_tokens_of_llama_cpp() {
    each_text(|name, tokenizer, text, ids| {
        let got = Vec::from_iter(tokenizer.encode_document(text).unwrap().iter().map(u32::to_string));
        assert_eq!(got.join(" "), ids, "{name} on {text:?}");
    });
}

#[test]
fn each_kind_gives_a_text_back_whole_and_as_a_stream() {
    each_text(|name, tokenizer, text, _| {
        // SentencePiece puts a space after a special token.
        let text = text.split("<s>").next().unwrap();
        let (ids, mut stream) = (tokenizer.encode(text).unwrap(), tokenizer.stream(&[]));
        assert_eq!(tokenizer.decode(&ids).unwrap(), text, "{name}");
        assert_eq!(String::from_iter(ids.iter().map(|&id| stream.push(id).unwrap())), text, "{name}");
    });
}
