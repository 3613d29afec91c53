//! The keys of a GGUF file mean what they do to llama.cpp.

use crate::*;
use lazuli::lm::{Message, Tokenizer};
use serde_json::json;

/// The bytes of a GGUF file, whose keys can be changed.
#[derive(Clone)]
struct Gguf(Vec<u8>);

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    fn tiny() -> Self {
        Self(std::fs::read(data("gguf/tiny_llama-Q8_0.gguf")).unwrap())
    }

    /// With the string `from`, if there is one, replaced by `to`.
    fn renamed(mut self, from: &str, to: &str) -> Self {
        let from = string(from);
        if let Some(at) = self.0.windows(from.len()).position(|bytes| bytes == from) {
            self.0.splice(at..at + from.len(), string(to));
        }
        self
    }

    fn without(self, key: &str) -> Self {
        self.renamed(key, &format!("unused.{key}"))
    }

    fn with(self, key: &str, value: Value) -> Self {
        let (kind, bytes): (u32, _) = match value {
            Value::Bool(flag) => (7, vec![flag.into()]),
            Value::String(text) => (8, string(&text)),
            whole if whole.is_u64() => (4, (whole.as_u64().unwrap() as u32).to_le_bytes().into()),
            number => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        };
        let mut bytes_of_file = self.without(key).0;
        // The low byte of the number of keys, and the place of the first.
        bytes_of_file[16] += 1;
        bytes_of_file.splice(24..24, [string(key), kind.to_le_bytes().into(), bytes].concat());
        Self(bytes_of_file)
    }

    fn save(self) -> TempDir {
        // The tensors must stay at a multiple of 32 bytes.
        let padded = |count| self.clone().with("padding", " ".repeat(count).into()).0;
        let bytes = (0..32).map(padded).find(|bytes| bytes.len() % 32 == Self::tiny().0.len() % 32).unwrap();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.gguf"), bytes).unwrap();
        folder
    }

    fn tokenizer(self) -> Tokenizer {
        Tokenizer::load(self.save()).unwrap()
    }
}

#[test]
fn a_rope_factor_without_a_type_is_linear() {
    let scaled = Gguf::tiny().with("llama.rope.scaling.factor", json!(4.0));
    let typed = |kind: &str| logits(scaled.clone().with("llama.rope.scaling.type", kind.into()).save());
    let (plain, linear) = (logits(Gguf::tiny().save()), typed("linear"));
    assert!(logits(scaled.clone().save()) == linear && typed("none") == plain && plain != linear);
    assert_eq!(logits(Gguf::tiny().with("llama.rope.scale_linear", json!(4.0)).save()), linear);
    assert_eq!(logits(Gguf::tiny().with("llama.rope.scaling.factor", json!(0.0)).save()), plain);
    assert_ne!(logits(Gguf::tiny().with("llama.rope.scaling.attn_factor", json!(1.5)).save()), plain);
}

#[test]
fn keys_that_would_be_ignored_are_errors() {
    let cases = [
        ("rope.scaling.type", json!("dynamic"), "the rope type dynamic"),
        ("rope.dimension_count", json!(16), "rope.dimension_count = 16"),
        ("attention.causal", json!(false), "attention.causal = false"),
        ("attention.clamp_kqv", json!(8.0), "attention.clamp_kqv = 8"),
        ("expert_weights_scale", json!(2.5), "expert_weights_scale = 2.5"),
    ];
    for (key, value, cause) in cases {
        assert_refused(load(Gguf::tiny().with(&format!("llama.{key}"), value).save()), cause);
    }
}

#[test]
fn llama_3_starts_a_text_and_a_chat_with_one_first_token_unless_the_file_says_no() {
    let llama3 = Gguf::tiny().without("tokenizer.ggml.add_bos_token").with("tokenizer.ggml.pre", json!("llama-bpe"));
    let document = |gguf: Gguf| {
        let tokenizer = gguf.tokenizer();
        tokenizer.decode(&tokenizer.encode_document("a").unwrap()).unwrap()
    };
    assert_eq!(document(llama3.clone()), "<s>a");
    assert_eq!(document(llama3.clone().with("tokenizer.ggml.add_bos_token", json!(false))), "a");
    assert_eq!(document(llama3.clone().with("tokenizer.ggml.add_eos_token", json!(true))), "<s>a</s>");
    for template in ["{{ bos_token }}a", "a"] {
        let tokenizer = llama3.clone().with("tokenizer.chat_template", template.into()).tokenizer();
        assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&[Message::new("user", "")]).unwrap()).unwrap(), "<s>a");
    }
}

#[test]
fn a_file_that_names_no_pre_tokenizer_still_reads_any_text_back() {
    let (tokenizer, text) = (Gguf::tiny().without("tokenizer.ggml.pre").tokenizer(), "It's 12345 <b>,  e\u{301}\n");
    assert_eq!(tokenizer.decode(&tokenizer.encode(text).unwrap()).unwrap(), text);
}

#[test]
fn end_tokens_are_also_known_by_their_texts() {
    for text in ["<|endoftext|>", "<|im_end|>", "<|eot_id|>"] {
        let gguf = Gguf::tiny().renamed("<s>", text).with("tokenizer.ggml.eos_token_id", json!(7));
        assert_eq!(load(gguf.save()).unwrap().end_tokens(), [7, 0, 1]);
    }
}
