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

        let parents = values(&key.resample(&gpu.zeros([N], DType::F32)));
        assert!(parents.is_sorted() && parents.iter().zip(0..).all(|(parent, i)| (parent - f64::from(i)).abs() <= 1.0));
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
fn probabilities_cannot_share_a_draw() {
    let (key, p) = (Key::new(gpu(), 0), gpu().linspace(0.1, 0.9, 3));
    assert_eq!(key.split_n(2).bernoulli([3], &p).shape(), [2, 3]);
    assert_eq!(panic_message(|| key.bernoulli([], &p)), "bernoulli: the probabilities do not broadcast to []");
}
