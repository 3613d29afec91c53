//! Sampling, and generation as a transaction.

use crate::common::*;
use crate::*;
use lazuli::Error;
use lazuli::lm::{Cache, Sampling};
use lazuli::random::Key;

fn run(
    model: &Model,
    cache: &mut Cache,
    prompt: &[u32],
    sampling: &Sampling,
    count: usize,
) -> lazuli::Result<Vec<u32>> {
    model.generate(cache, prompt, sampling, count)?.collect()
}

fn text(len: u32) -> Vec<u32> {
    (0..len).map(|i| i * 7 % 300).collect()
}

#[test]
fn each_sampling_setting_keeps_the_tokens_that_it_should() {
    let logits = gpu().array(&[0.05f32, 0.5, 0.15, 0.3], [4]).log().broadcast_to([4000, 4]) + 1.0;
    let warm = Sampling { temperature: 1.0, ..Sampling::default() };
    let cases = [
        (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
        (warm.clone(), [0.05, 0.5, 0.15, 0.3]),
        (Sampling { temperature: 0.5, ..warm.clone() }, [0.0025, 0.25, 0.0225, 0.09]),
        (Sampling { top_k: 2, ..warm.clone() }, [0.0, 0.5, 0.0, 0.3]),
        (Sampling { top_p: 0.81, ..warm.clone() }, [0.0, 0.5, 0.15, 0.3]),
        (Sampling { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0]),
        (Sampling { min_p: 0.4, ..warm.clone() }, [0.0, 0.5, 0.0, 0.3]),
        // The logits of tokens 1 and 2, one positive and one negative, are halved and doubled.
        (
            Sampling { repetition_penalty: 2.0, ..warm.clone() },
            [0.05, (0.5 / 1f64.exp()).sqrt(), 0.0225 * 1f64.exp(), 0.3],
        ),
    ];
    let (recent, key) = (gpu().array(&[1, 2, 2, u32::MAX], [4]), Key::new(gpu(), 1));
    for (sampling, weights) in cases {
        let drawn = values(&sampling.choose(&logits, &recent, &key));
        let want = weights.map(|weight| 4000.0 * weight / weights.iter().sum::<f64>());
        let counts = [0.0, 1.0, 2.0, 3.0].map(|token| drawn.iter().filter(|&&drawn| drawn == token).count() as f64);
        assert_within(&format!("{sampling:?}"), &counts, &want, |i| 4.0 * want[i].sqrt());
        let damaged = gpu().array(&[1.0, f32::NAN, 0.0, 1.0, 2.0, 3.0], [2, 3]);
        assert!(
            [damaged.at(0, 0), damaged].iter().all(|logits| sampling.choose(logits, &recent, &key).eval().is_err())
        );
    }
}

#[test]
fn the_repetition_penalty_counts_cached_tokens() {
    let model = load(data("tiny_llama_4bit")).unwrap();
    // A prompt that has the model's favourite tokens.
    let prompt =
        [text(3), run(&model, &mut model.cache(), &text(3), &Sampling::default(), 15).unwrap(), text(3)].concat();
    let sampling = Sampling { repetition_penalty: 1.5, repetition_window: 64, ..Sampling::default() };
    let whole = run(&model, &mut model.cache(), &prompt, &sampling, 20).unwrap();
    let mut cache = model.cache();
    model.prefill(&mut cache, &prompt[..20]).unwrap();
    let first = run(&model, &mut cache, &prompt[20..], &sampling, 8).unwrap();
    assert_eq!([&first[..], &run(&model, &mut cache, &first[7..], &sampling, 12).unwrap()].concat(), whole);
    assert_eq!(cache.tokens(), [&prompt[..], &whole[..19]].concat());
}

#[test]
fn running_out_of_memory_at_any_point_leaves_the_cache_as_it_was() {
    let gpu = fresh();
    let model = load_on(&gpu, data("tiny_llama_4bit")).unwrap();
    let begun = || {
        let mut cache = model.cache();
        run(&model, &mut cache, &text(10), &Sampling::default(), 1).unwrap();
        cache
    };
    let short = run(&model, &mut begun(), &text(3), &Sampling::default(), 4).unwrap();
    // One prompt is read in two pieces when memory is short, and the other makes the cache double while tokens are
    // being written.
    for prompt in [text(600), text(244)] {
        let (usual, mut failures) = (run(&model, &mut begun(), &prompt, &Sampling::default(), 6).unwrap(), 0);
        for spare in (12..26).map(|power| 1 << power) {
            let mut cache = begun();
            let before = gpu.trim().map(|()| gpu.memory()).unwrap();
            gpu.set_memory_budget(Some(before.live_bytes + spare));
            let outcome = run(&model, &mut cache, &prompt, &Sampling::default(), 6);
            gpu.set_memory_budget(None);
            let Err(error) = outcome else { break };
            failures += 1;
            assert!(matches!(error, Error::OutOfMemory { .. }) && cache.tokens() == text(10), "{error}");
            assert!(gpu.memory().live_bytes <= before.live_bytes, "with {spare} to spare: {:?}", gpu.memory());
            assert_eq!(run(&model, &mut cache, &text(3), &Sampling::default(), 4).unwrap(), short);
            cache.truncate(10);
            assert_eq!(run(&model, &mut cache, &prompt, &Sampling::default(), 6).unwrap(), usual);
        }
        assert!((3..14).contains(&failures));
    }
}

#[test]
fn truncating_takes_back_a_prompt_that_is_too_long_for_the_budget() {
    let gpu = fresh();
    let model = load_on(&gpu, data("tiny_llama_4bit")).unwrap();
    let usual = run(&model, &mut model.cache(), &text(9), &Sampling::default(), 4).unwrap();
    gpu.set_memory_budget(Some(gpu.memory().peak_bytes + 300_000));
    for kept in [0, 5] {
        let mut cache = model.cache();
        run(&model, &mut cache, &text(6), &Sampling::default(), 1).unwrap();
        assert!(model.logits(&mut cache, &text(2000)).and_then(|logits| logits.eval()).is_err());
        cache.truncate(kept);
        assert_eq!(run(&model, &mut cache, &text(9)[kept..], &Sampling::default(), 4).unwrap(), usual);
    }
}

#[test]
fn a_truncated_cache_gives_its_memory_back() {
    let gpu = fresh();
    let model = load_on(&gpu, data("tiny_llama_4bit")).unwrap();
    let [short, long] = [9, 1100].map(|len| {
        let mut cache = model.cache();
        run(&model, &mut cache, &text(len), &Sampling::default(), 1).unwrap();
        cache.truncate(5);
        let ids = run(&model, &mut cache, &text(9)[5..], &Sampling::default(), 4).unwrap();
        let with_cache = gpu.memory().live_bytes;
        drop(cache);
        (ids, with_cache - gpu.memory().live_bytes)
    });
    assert_eq!(long, short);
}
