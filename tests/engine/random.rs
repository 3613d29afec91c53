//! Each sampler's distribution, from fixed seeds, and the edges of their ranges.

use crate::common::*;
use lazuli::random::Key;
use lazuli::{Array, DType, Error};

const DRAWS: usize = 200_000;

/// Kolmogorov and Smirnov's test, at a level of about 1 in 1,500.
#[track_caller]
fn assert_follows(draws: &Array, cdf: impl Fn(f64) -> f64) {
    let mut draws = values(draws);
    draws.sort_by(f64::total_cmp);
    let count = draws.len() as f64;
    let distance =
        draws.iter().zip(0..).map(|(&x, i)| (cdf(x) - (f64::from(i) + 0.5) / count).abs()).fold(0.0, f64::max);
    assert!(distance * count.sqrt() < 2.0, "the distance is {distance}");
}

/// Each outcome's count is within 4.5 standard deviations, and so exactly 0 for one that cannot happen.
#[track_caller]
fn assert_frequencies(draws: &Array, chances: &[f64]) {
    let (draws, mut counts) = (values(draws), vec![0.0; chances.len()]);
    draws.iter().for_each(|&draw| counts[draw as usize] += 1.0);
    let want: Vec<f64> = chances.iter().map(|chance| chance * draws.len() as f64).collect();
    assert_within("counts", &counts, &want, |i| 4.5 * (want[i] * (1.0 - chances[i])).sqrt());
}

#[test]
fn continuous_distributions() {
    let [a, b, c, d] = Key::new(gpu(), 1).split();
    assert_follows(&a.uniform([DRAWS]), |x| x);
    assert_follows(&b.normal([DRAWS]), |x| 0.5 + 0.5 * libm::erf(x / 2f64.sqrt()));
    assert_follows(&c.exponential([DRAWS]), |x| 1.0 - (-x).exp());
    assert_follows(&d.gumbel([DRAWS]), |x| (-(-x).exp()).exp());
    assert_follows(&a.split_n(DRAWS / 2).uniform([2]), |x| x);
}

#[test]
fn discrete_distributions() {
    let [a, b, c, d, e] = Key::new(gpu(), 2).split();
    assert_frequencies(&a.bernoulli([DRAWS], 0.3), &[0.7, 0.3]);
    assert_frequencies(&(b.randint([DRAWS], -3..4) + 3), &[1.0 / 7.0; 7]);
    // With only 32 bits, the first third of this range would be twice as likely.
    assert_follows(&b.randint([DRAWS], i32::MIN..1 << 30), |x| (x + 2f64.powi(31)) / (3.0 * 2f64.powi(30)));

    let (chances, logits) =
        ([0.0, 0.1, 0.6, 0.0, 0.3, 0.0], gpu().array(&[0.0, 1.0, 6.0, f32::NAN, 3.0, 0.0], [6]).log() + 500.0);
    assert_frequencies(&c.categorical(&logits.broadcast_to([DRAWS, 6])), &chances);
    assert_frequencies(&d.categorical_n(&logits, DRAWS), &chances);
    assert_frequencies(&d.split_n(4).categorical_n(&logits.broadcast_to([4, 6]), DRAWS / 4), &chances);
    assert_frequencies(&e.split_n(DRAWS / 10).permutation(5).at(1, 2), &[0.2; 5]);
}

#[test]
fn a_permutation_has_each_number_once() {
    let order = Key::new(gpu(), 3).permutation(5000);
    assert_eq!(order.sort(0).to_vec::<i32>().unwrap(), Vec::from_iter(0..5000));
    assert!(order.equal(gpu().arange(5000)).sum(..).item::<i32>().unwrap() < 10);
    assert_eq!([0, 1].map(|len| values(&Key::new(gpu(), 3).permutation(len))), [vec![], vec![0.0]]);
}

#[test]
fn upper_bounds_are_never_drawn() {
    let key = Key::new(gpu(), 4);
    let large = key.randint([10_000], 1 << 24..(1 << 24) + 2);
    assert_eq!((large.min(..).item::<i32>(), large.max(..).item::<i32>()), (Ok(1 << 24), Ok((1 << 24) + 1)));
    for (dtype, steps) in [(DType::F16, 1024.0), (DType::BF16, 128.0)] {
        assert_eq!(values(&key.uniform_as([10_000_000], dtype).max(..)), [1.0 - 1.0 / steps]);
    }
}

#[test]
fn a_million_unevaluated_draws_leave_no_chain() {
    let gpu = fresh();
    let (mut key, mut draw) = (Key::new(&gpu, 5), gpu.scalar(0));
    for _ in 0..1_000_000 {
        let [next, own] = key.split();
        (key, draw) = (next, own.bits([4]));
    }
    assert!(gpu.memory().nodes < 10);
    assert_eq!((gpu.plan([&draw]).unwrap().dispatches(), gpu.counters().dispatches), (1, 0));
}

#[test]
fn resampling_a_million_weights() {
    const N: usize = 1_000_000;
    for gpu in [gpu(), unfused()] {
        let (key, index) = (Key::new(gpu, 6), gpu.arange(N));
        let samplers: [&dyn Fn(&Array) -> Array; 2] =
            [&|weights| key.resample(weights), &|weights| key.categorical_n(weights, N)];

        for sample in samplers {
            for (hot, weight) in [(0, -800.0), (N - 1, 800.0), (1024, f32::INFINITY)] {
                assert_eq!(values(&sample(&index.equal(hot).select(weight, f32::NEG_INFINITY))), vec![hot as f64; N]);
            }
            let nothing = (&index % 2).equal(0).select(f32::NAN, f32::NEG_INFINITY);
            let chosen = values(&sample(&(&index % 3).equal(1).select(key.normal([N]) * 3.0, &nothing)));
            assert!(chosen.iter().all(|i| i % 3.0 == 1.0));
            for hopeless in [nothing, gpu.full([N], f32::NEG_INFINITY, DType::F32), gpu.full([N], f32::NAN, DType::F32)]
            {
                assert!(
                    matches!(sample(&hopeless).eval(), Err(Error::Index(cause)) if cause.contains("every weight of a row is zero"))
                );
            }
        }
        assert!(key.categorical(&gpu.full([3], f32::NAN, DType::F32)).eval().is_err());
    }
}

#[test]
fn equal_weights_get_one_copy_each() {
    // A software adapter would take minutes over the last.
    let sizes = [1, 2, 7, 1 << 16, 3_000_000, if gpu().adapter().software { 10_000_000 } else { 100_000_000 }];
    for (size, seed) in sizes.into_iter().zip(0..).chain([(3_000_000, 10), (3_000_000, 11)]) {
        let parents = Key::new(gpu(), seed).resample(&gpu().full([size], 1e6, DType::F32));
        assert_eq!(parents.not_equal(gpu().arange(size)).sum(..).item::<i32>(), Ok(0), "{size} weights");
    }
}

#[test]
fn each_particle_gets_its_share_of_copies_rounded_up_or_down() {
    let (size, key) = (2_000_003, Key::new(gpu(), 7));
    let log_weights = key.fold_in(1).normal([size]) * 2;
    let (weights, mut copies) = (Vec::from_iter(values(&log_weights).into_iter().map(f64::exp)), vec![0.0; size]);
    values(&key.resample(&log_weights)).into_iter().for_each(|parent| copies[parent as usize] += 1.0);
    let total: f64 = weights.iter().sum();
    let shares = Vec::from_iter(weights.iter().map(|weight| weight / total * size as f64));
    assert_within("copies", &copies, &shares, |i| 1.0 + 1e-5 * shares[i]);
}

#[test]
fn many_tiny_weights_are_drawn_in_proportion() {
    // One weight of 1, and a tail of weights of 10⁻⁸ that has 1 / 101 of the total.
    let (tail, key) = (1_000_000, Key::new(gpu(), 8));
    let logits = gpu().arange(1 + tail).equal(0).select(0.0, 1e-8f32.ln());
    let drawn = key.categorical_n(&logits, DRAWS);
    assert_frequencies(&drawn.greater(0), &[100.0 / 101.0, 1.0 / 101.0]);
    assert_frequencies(
        &(&drawn + 249_999).floor_divide(250_000),
        &[400.0, 1.0, 1.0, 1.0, 1.0].map(|share| share / 404.0),
    );
    assert_frequencies(&key.resample(&logits).greater(0), &[100.0 / 101.0, 1.0 / 101.0]);
}

/// A key whose first bits are as wanted, found by search.
fn key_with_bits(is_wanted: impl Fn(&Array) -> Array) -> Key {
    let keys = Key::new(gpu(), 9).split_n(1 << 25);
    let found = is_wanted(&keys.bits([])).argmax(0);
    let key = Key::new(gpu(), 9).fold_in(found.item::<i32>().unwrap() as u32);
    assert!(is_wanted(&key.bits([])).item::<bool>().unwrap());
    key
}

#[test]
fn the_tails_go_on_where_23_bits_end() {
    // These are the draws that `uniform` gives as its least and its greatest value.
    let (low, high) = (key_with_bits(|bits| bits.less(1u32 << 9)), key_with_bits(|bits| (!bits).less(1u32 << 9)));
    assert_eq!(values(&low.uniform([])), [0.0]);
    for (key, sign) in [(&low, -1.0), (&high, 1.0)] {
        let quantile = (values(&key.bits([]))[0] + 0.5) / 2f64.powi(32);
        let tail = quantile.min(1.0 - quantile);
        let [normal, exponential, gumbel] =
            [key.normal([]), key.exponential([]), key.gumbel([])].map(|x| values(&x)[0]);
        let below = [0.5 * libm::erfc(-normal / 2f64.sqrt()), -(-exponential).exp_m1(), (-(-gumbel).exp()).exp()];
        let tails = below.map(|below| if sign < 0.0 { below } else { 1.0 - below });
        assert_within("tail probabilities", &tails, &[tail; 3], |_| 0.6 / 2f64.powi(32));
    }
    let (quantile, never) = (values(&low.bits([]))[0] / 2f64.powi(32), gpu().scalar(1e-12f32));
    let events = [low.bernoulli([], 1e-12), low.bernoulli([], never), low.bernoulli([], quantile + 2.4e-10)];
    assert_eq!(events.map(|event| values(&event)[0]), [0.0, 0.0, 1.0]);
    assert_eq!([1.0 - 1e-12, 1.0 - 1e-6].map(|p| values(&high.bernoulli([], p))[0]), [1.0, 0.0]);
}

#[test]
fn rare_events_are_rare_and_certain_ones_certain() {
    let key = Key::new(gpu(), 10);
    assert_eq!(key.bernoulli([1 << 26], 1e-12).sum(..).item::<i32>(), Ok(0));
    let p = gpu().array(&[-1.0, 0.0, f32::NAN, 1.0, 2.0, f32::INFINITY], [6]);
    assert_eq!(values(&key.bernoulli([1000, 6], p).mean(0)), [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    // Elsewhere the streams are still those that follow from `uniform`, as in JAX.
    let uniform = key.uniform([10_000]);
    assert_eq!(values(&key.bernoulli([10_000], 0.3)), values(&uniform.less(0.3)));
    assert_relative("exponential", &values(&key.exponential([10_000])), &values(&-(-&uniform).log1p()), 1e-6);
    assert_relative("gumbel", &values(&key.gumbel([10_000])), &values(&-(-uniform.log()).log()), 1e-6);
}

#[test]
fn draws_do_not_depend_on_a_common_offset_and_share_among_infinities() {
    let (key, logits) = (Key::new(gpu(), 11), gpu().array(&[0.0f32, 4.0, 4.0, -4.0], [4]).broadcast_to([2000, 4]));
    let samplers: [&dyn Fn(&Array) -> Array; 3] =
        [&|logits| key.categorical(logits), &|logits| key.categorical_n(logits, 3), &|logits| key.resample(logits)];
    for sample in samplers {
        assert_eq!(values(&sample(&(&logits + 5e7))), values(&sample(&logits)));
        assert_frequencies(&sample(&logits.greater(0).select(f32::INFINITY, 3e38)), &[0.0, 0.5, 0.5, 0.0]);
    }
}

#[test]
fn a_row_without_weight_is_marked_and_leaves_the_others_alone() {
    let (key, healthy) = (Key::new(gpu(), 12), Rng(1).array(gpu(), &[3, 50]));
    let samplers: [&dyn Fn(&Array) -> Array; 3] =
        [&|logits| key.categorical(logits), &|logits| key.categorical_n(logits, 9), &|logits| key.resample(logits)];
    for (sample, bad) in samplers.into_iter().flat_map(|sample| [(sample, f32::NAN), (sample, f32::NEG_INFINITY)]) {
        let (got, want) = (sample(&gpu().arange(3).equal(1).expand_dims(1).select(bad, &healthy)), sample(&healthy));
        assert_eq!(values(&got.slice_step(0, .., 2)), values(&want.slice_step(0, .., 2)));
        assert!(values(&got.at(0, 1)).iter().all(|&position| position == -1.0));
    }
}

#[test]
fn probabilities_cannot_share_a_draw() {
    let (key, p) = (Key::new(gpu(), 0), gpu().linspace(0.1, 0.9, 3));
    assert_eq!(key.split_n(2).bernoulli([3], &p).shape(), [2, 3]);
    assert_eq!(panic_message(|| key.bernoulli([], &p)), "bernoulli: the probabilities do not broadcast to []");
}
