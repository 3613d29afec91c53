//! BPE over characters, with `▁` for a space and byte tokens for the characters that the vocabulary lacks.
//!
//! SentencePiece's own, which GGUF calls `llama`, has a score for each token in the place of merges. Gemma 4 has
//! merges.

use super::{Pipeline, Vocabulary, split};
use crate::lm::settings::Parsed;
use serde_json::{Value, json};
use std::collections::HashSet;

/// Bounds on the work that a damaged vocabulary can ask for. Real ones have under a million merges.
const MAX_TOKEN_BYTES: usize = 256;
const MAX_MERGES: usize = 1 << 22;

/// Each way of joining two tokens into one of those `wanted`, with the id of that one.
fn joins<'a>(vocabulary: &Vocabulary<'a>, wanted: impl Fn(&str) -> bool) -> Parsed<Vec<(usize, [&'a str; 2])>> {
    let known = HashSet::<&str>::from_iter(vocabulary.tokens.iter().copied());
    let tokens = vocabulary.tokens.iter().enumerate().filter(|(_, text)| text.len() <= MAX_TOKEN_BYTES && wanted(text));
    let all =
        tokens.flat_map(|(id, text)| text.char_indices().skip(1).map(move |(at, _)| (id, text.split_at(at).into())));
    let valid = all.filter(|(_, halves): &(_, [&str; 2])| halves.iter().all(|half| known.contains(half)));
    Some(Vec::from_iter(valid.take(MAX_MERGES)))
        .filter(|joins| joins.len() < MAX_MERGES)
        .ok_or_else(|| format!("its tokens need more than {MAX_MERGES} merges"))
}

/// The merges that do what SentencePiece does: join the pair that makes the token of highest score, again and again.
fn merges_by_score<'a>(vocabulary: &Vocabulary<'a>) -> Parsed<Vec<[&'a str; 2]>> {
    let mut joins = joins(vocabulary, |_| true)?;
    let scores = vocabulary.key("scores");
    // A file that was converted from `tokenizer.json` has one score for all. The order of its tokens says more.
    let has_scores = joins.iter().any(|join| scores[join.0] != scores[joins[0].0]);
    let score = |id: usize| if has_scores { scores[id].as_f64().unwrap_or(0.0) } else { -(id as f64) };
    // Of equal scores the leftmost pair wins, so a run of spaces grows from its start.
    joins.sort_by(|a, b| score(b.0).total_cmp(&score(a.0)).then(b.1[0].len().cmp(&a.1[0].len())));
    Ok(joins.into_iter().map(|join| join.1).collect())
}

fn json(vocabulary: &Vocabulary, merges: &[[&str; 2]], adds_space: bool) -> Value {
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let unknown = vocabulary.id("unknown").map(|id| vocabulary.tokens[id as usize]);
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown },
    })
}

pub fn pipeline(vocabulary: &Vocabulary) -> Parsed<Pipeline> {
    let flag = |name: &str| vocabulary.key(name).as_bool().unwrap_or(true);
    let json = json(vocabulary, &merges_by_score(vocabulary)?, flag("add_space_prefix"));
    Ok(Pipeline { json, adds_first: flag("add_bos_token") })
}

/// A run of line ends is a word of its own, and becomes one token if there is one, whatever the merges are. Early files
/// say wrongly that a text needs no first token.
pub fn gemma4_pipeline(vocabulary: &Vocabulary) -> Parsed<Pipeline> {
    let mut merges = indexmap::IndexSet::<_>::from_iter(vocabulary.merges()?);
    merges.extend(joins(vocabulary, |text| text.bytes().all(|byte| byte == b'\n'))?.into_iter().map(|join| join.1));
    let mut json = json(vocabulary, &Vec::from_iter(merges), false);
    json["pre_tokenizer"] = split(r"\n+");
    Ok(Pipeline { json, adds_first: true })
}
