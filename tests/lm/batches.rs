//! Many requests at once, each of which gets what it would get alone.

use crate::common::*;
use crate::*;
use lazuli::lm::{Batch, Event, Finish, Grammars, Request, RequestId, Sampling, Token, Tokenizer};
use serde_json::json;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    tokens: Vec<Token>,
    text: String,
    reason: Option<lazuli::Result<Finish>>,
}

impl Outcome {
    fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

/// Takes a step, and gives the number of its tokens.
fn step(batch: &mut Batch, outcomes: &mut BTreeMap<RequestId, Outcome>) -> usize {
    let mut count = 0;
    for (id, event) in batch.step() {
        let outcome = outcomes.entry(id).or_default();
        match event {
            Event::Token(token) => {
                count += 1;
                outcome.text += &token.text;
                outcome.tokens.push(token);
            }
            Event::Finished(finished) => {
                outcome.text += &finished.text;
                outcome.reason = Some(finished.reason);
            }
            _ => {}
        }
    }
    count
}

/// Adds one of `requests` before each step. Gives their outcomes, and the most tokens of any step.
fn together(model: &Model, requests: &[Request]) -> (Vec<Outcome>, usize) {
    let (mut batch, mut outcomes, mut waiting, mut most) = (Batch::new(), BTreeMap::new(), requests.iter(), 0);
    while waiting.len() + batch.len() > 0 {
        waiting.next().map(|request| batch.add(model.session(), request.clone()).unwrap());
        most = most.max(step(&mut batch, &mut outcomes));
    }
    (outcomes.into_values().collect(), most)
}

fn alone(model: &Model, request: Request) -> Outcome {
    together(model, &[request]).0.remove(0)
}

/// Requests of different lengths and settings, of which some share a prefix.
fn mixed() -> Vec<Request> {
    let (text, warm) = (tokens(), Sampling { temperature: 1.0, ..Sampling::default() });
    let settings = [
        (text[..60].to_vec(), Sampling::default()),
        (text[..94].to_vec(), Sampling { top_k: 5, repetition_penalty: 1.5, repetition_window: 3, ..warm.clone() }),
        (vec![4], Sampling { top_p: 0.6, frequency_penalty: 1.5, seed: 9, ..warm.clone() }),
        (text[50..110].to_vec(), Sampling { seed: u64::MAX, logit_bias: [(3, 4.0)].into(), ..warm.clone() }),
        (text[..60].to_vec(), Sampling { min_p: 0.2, presence_penalty: -1.0, ..warm }),
    ];
    let request = |(number, (prompt, sampling)): (usize, (Vec<u32>, Sampling))| Request {
        sampling,
        max_tokens: 14 - number,
        ignore_end: true,
        log_probabilities: (number == 3).then_some(2),
        ..Request::new(&prompt)
    };
    settings.into_iter().enumerate().map(request).collect()
}

#[test]
fn a_requests_tokens_do_not_depend_on_its_neighbours() {
    for name in ["gpt2", "gemma4", "qwen3_5_moe", "phi3"] {
        let model = load(family(name)).unwrap();
        let (outcomes, most) = together(&model, &mixed());
        for (outcome, request) in outcomes.iter().zip(mixed()) {
            assert_eq!((outcome.tokens.len(), &outcome.reason), (request.max_tokens, &Some(Ok(Finish::Length))));
            assert_eq!(outcome.ids(), alone(&model, request).ids(), "{name}");
        }
        assert_eq!(most, 5, "{name}");
    }
}

#[test]
fn idle_rows_change_nothing_and_a_steady_batch_copies_and_creates_nothing() {
    let gpu = fresh();
    let model = load_on(&gpu, family("qwen3_5")).unwrap();
    let request = |first: u32| Request { max_tokens: 30, ignore_end: true, ..Request::new(&[first, 5]) };
    let (mut batch, mut outcomes) = (Batch::new(), BTreeMap::new());
    for first in 0..9 {
        batch.add(model.session(), request(first)).unwrap();
    }
    let counters = Vec::from_iter((0..25).map(|_| (step(&mut batch, &mut outcomes), gpu.counters())));
    let steady = counters[24].1 - counters[14].1;
    assert_eq!((counters[24].0, steady.created(), steady.copied_bytes), (9, 0, 0));
    for (first, outcome) in (0..).zip(outcomes.values()).step_by(4) {
        assert_eq!(outcome.ids()[..20], alone(&model, request(first)).ids()[..20]);
    }
}

#[test]
fn a_long_prompt_is_read_in_pieces_while_the_others_go_on_and_can_be_cancelled() {
    let model = load(family("granite")).unwrap();
    let (mut batch, mut outcomes) = (Batch::new(), BTreeMap::new());
    let short = Request { max_tokens: 8, ignore_end: true, ..Request::new(&[5, 6]) };
    let first = batch.add(model.session(), short.clone()).unwrap();
    step(&mut batch, &mut outcomes);
    let long = batch.add(model.session(), Request::new(&tokens().repeat(6))).unwrap();
    let events = batch.step();
    assert!(
        matches!(&events[..], [(_, Event::Reading { done: 512, total: 900, .. }), (_, Event::Token(_))]),
        "{events:?}"
    );
    assert_eq!(batch.remove(long).unwrap().len(), 900);
    while !batch.is_empty() {
        step(&mut batch, &mut outcomes);
    }
    assert_eq!(outcomes[&first].ids()[1..], alone(&model, short).ids()[2..]);
}

#[test]
fn requests_wait_when_the_cache_is_full_and_one_that_can_never_fit_is_refused() {
    // A page of 64 tokens takes 32 KiB, and each request comes to need two.
    let (gpu, limit) = (fresh(), 3 << 15);
    let options = LoadOptions { dtype: Some(DType::F32), cache_bytes: Some(limit), ..LoadOptions::default() };
    let model = Model::load(&gpu, family("granite"), &options).unwrap();
    let mut idle = model.session();
    let logits = values(&idle.prefill(&tokens()[..9]).unwrap());
    let request = |at: usize| Request { max_tokens: 12, ignore_end: true, ..Request::new(&tokens()[at..at + 58]) };
    let requests = Vec::from_iter((1..6).map(request));
    let (outcomes, most) = together(&model, &requests);
    let unlimited = together(&load(family("granite")).unwrap(), &requests);
    assert_eq!((outcomes, most, unlimited.1), (unlimited.0, 3, 5));
    // It lost its state to them.
    idle.truncate(8);
    assert_within("idle", &values(&idle.prefill(&tokens()[8..9]).unwrap()), &logits, |_| 1e-4);

    assert_refused(Batch::new().add(model.session(), Request::new(&tokens().repeat(2))), "the limit is 98304");
    let outgrown =
        alone(&model, Request { ignore_end: true, ..Request::new(&[tokens(), tokens()[..40].to_vec()].concat()) });
    assert!(matches!(outgrown.reason, Some(Err(lazuli::Error::OutOfMemory { .. }))) && outgrown.tokens.len() == 3);
}

/// Requests come and are cancelled at random, on forks of sessions that earlier ones left, in a pool that is too small.
#[test]
fn a_crowded_pool_changes_no_token() {
    for (name, limit) in [("gemma4_moe", 400 << 10), ("qwen3_5", 200 << 10)] {
        let options = LoadOptions { dtype: Some(DType::F32), cache_bytes: Some(limit), ..LoadOptions::default() };
        let (model, roomy) = (Model::load(gpu(), family(name), &options).unwrap(), load(family(name)).unwrap());
        let (mut rng, mut batch, mut idle) = (Rng(0), Batch::new(), vec![model.session()]);
        let (mut asked, mut given) = (BTreeMap::new(), BTreeMap::<_, Vec<u32>>::new());
        while asked.len() < 12 || !batch.is_empty() {
            if asked.len() < 12 && rng.below(2) == 0 {
                let mut session = idle[rng.below(idle.len())].fork();
                session.truncate(rng.pick(&[0, 30, 62, 62]));
                let sampling = Sampling { temperature: 1.0, seed: rng.bits(), ..Sampling::default() };
                let prompt = &tokens()[..rng.pick(&[1, 33, 62])];
                let request = Request { sampling, max_tokens: 8, ignore_end: true, ..Request::new(prompt) };
                let whole = Request { prompt: [session.tokens(), prompt].concat(), ..request.clone() };
                asked.insert(batch.add(session, request).unwrap(), whole);
            }
            idle.extend(asked.keys().nth(rng.below(60)).and_then(|&id| batch.remove(id)));
            for (id, event) in batch.step() {
                match event {
                    Event::Token(token) => given.entry(id).or_default().push(token.id),
                    Event::Finished(finished) => idle.push(finished.reason.map(|_| finished.session).unwrap()),
                    _ => {}
                }
            }
        }
        assert!(given.len() > 6);
        for (id, ids) in given {
            assert_eq!(ids, alone(&roomy, asked[&id].clone()).ids()[..ids.len()], "{name}, {id:?}");
        }
    }
}

#[test]
fn a_request_whose_logits_are_all_banned_fails_alone() {
    let model = load(family("granite")).unwrap();
    let sound = Request { max_tokens: 6, ignore_end: true, ..Request::new(&[5, 6]) };
    let logit_bias = (0..96).map(|token| (token, f32::NEG_INFINITY)).collect();
    let hopeless =
        Request { sampling: Sampling { logit_bias, temperature: 1.0, ..Sampling::default() }, ..sound.clone() };
    let (outcomes, _) = together(&model, &[sound.clone(), hopeless, sound.clone()]);
    let want = alone(&model, sound);
    assert!(outcomes[0] == want && outcomes[2] == want && matches!(outcomes[1].reason, Some(Err(_))), "{outcomes:?}");
}

#[test]
fn penalties_biases_and_log_probabilities_are_those_of_their_definitions() {
    let (model, prompt) = (load(family("granite")).unwrap(), &tokens()[..9]);
    let sampling = Sampling {
        presence_penalty: 0.4,
        frequency_penalty: -0.3,
        logit_bias: [(7, 1.5), (8, 1.4)].into(),
        ..Sampling::default()
    };
    let outcome = alone(
        &model,
        Request { sampling, max_tokens: 20, ignore_end: true, log_probabilities: Some(3), ..Request::new(prompt) },
    );
    let ids = outcome.ids();
    let all = values(&model.session().logits(&[prompt, &ids].concat()).unwrap().log_softmax(-1));
    for (at, (token, own)) in outcome.tokens.iter().zip(all.chunks(96).skip(8)).enumerate() {
        let adjusted = |&id: &u32| {
            let count = ids[..at].iter().filter(|&&other| other == id).count() as f64;
            own[id as usize] - 0.4 * count.min(1.0)
                + 0.3 * count
                + [1.5, 1.4].get(id.wrapping_sub(7) as usize).unwrap_or(&0.0)
        };
        assert_eq!(Some(token.id), (0..96).max_by(|a, b| adjusted(a).total_cmp(&adjusted(b))));
        let mut order = Vec::from_iter(0..96u32);
        order.sort_by(|&a, &b| own[b as usize].total_cmp(&own[a as usize]));
        assert!(token.alternatives.iter().map(|pair| pair.0).eq(order[..3].iter().copied()));
        for (id, got) in token.alternatives.iter().copied().chain(token.log_probability.map(|it| (token.id, it))) {
            assert_within("log-probability", &[got.into()], &[own[id as usize]], |_| 1e-4);
        }
    }
    assert!(ids.iter().collect::<std::collections::BTreeSet<_>>().len() < 20, "no penalty came into play");
}

fn with_text() -> (Model, Arc<Tokenizer>, Request) {
    let tokenizer = Arc::new(Tokenizer::load(data("tiny_llama_4bit")).unwrap());
    let sampling = Sampling { temperature: 1.0, ..Sampling::default() };
    let request = Request { sampling, max_tokens: 40, tokenizer: Some(tokenizer.clone()), ..Request::new(&[5, 6, 7]) };
    (load(data("tiny_llama_4bit")).unwrap(), tokenizer, request)
}

#[test]
fn a_text_ends_at_a_stop_string_or_an_end_token_and_loses_nothing_that_was_held_back() {
    let (model, _, request) = with_text();
    let whole = alone(&model, Request { ignore_end: true, ..request.clone() }).text;
    let starts = Vec::from_iter(whole.char_indices().map(|(at, _)| at));
    let (stop, almost) =
        (whole[starts[9]..starts[15]].to_owned(), format!("{}\u{1f600}", &whole[starts[starts.len() - 3]..]));
    let stopped =
        alone(&model, Request { stop: vec![almost.clone(), stop.clone()], ignore_end: true, ..request.clone() });
    assert_eq!((&*stopped.text, stopped.reason), (&whole[..starts[9]], Some(Ok(Finish::Stop(stop)))));
    assert_eq!(alone(&model, Request { stop: vec![almost], ignore_end: true, ..request.clone() }).text, whole);

    let (end, mut sampling) = (model.end_tokens()[0], request.sampling.clone());
    sampling.logit_bias.insert(end, 100.0);
    assert_eq!(
        alone(&model, Request { sampling, ..request }),
        Outcome { reason: Some(Ok(Finish::EndToken(end))), ..Outcome::default() }
    );
}

#[test]
fn a_random_model_follows_a_json_schema_beside_a_request_without_one() {
    let (model, tokenizer, request) = with_text();
    let grammars = Grammars::new(&model, &tokenizer).unwrap();
    let schema = json!({
        "type": "object", "required": ["size", "tags"], "additionalProperties": false,
        "properties": {
            "size": { "type": "integer", "minimum": 10, "maximum": 20 },
            "tags": { "type": "array", "items": { "enum": ["é", "b"] }, "minItems": 1, "maxItems": 2 },
        },
    });
    let constrained = |seed| Request {
        grammar: Some(grammars.json_schema(&schema).unwrap()),
        sampling: Sampling { seed, ..request.sampling.clone() },
        max_tokens: 300,
        ..request.clone()
    };
    let (outcomes, _) = together(&model, &[request.clone(), constrained(1), constrained(2)]);
    assert_eq!(outcomes[0], alone(&model, request.clone()));
    for outcome in &outcomes[1..] {
        let json: Value = serde_json::from_str(&outcome.text).unwrap();
        assert!(
            (10..=20).contains(&json["size"].as_i64().unwrap()) && [json!("é"), json!("b")].contains(&json["tags"][0])
        );
        assert_eq!(outcome.reason, Some(Ok(Finish::Complete)));
    }
    assert_refused(grammars.json_schema(&json!({ "type": "array", "uniqueItems": true })), "uniqueItems");
}
