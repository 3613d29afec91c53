//! Products routed to experts, and their kernel for a few rows, against f64.

use crate::common::host::product;
use crate::common::{Rng, *};
use crate::weights::*;
use lazuli::nn::top_k_router;
use lazuli::quant::Format;
use lazuli::{Array, DType, Error, Options, Weight, grad};
use proptest::prelude::*;
use proptest::sample::select;

/// Each of `chosen` times its token's matrix, where `per_token` choices share a token.
fn routed(x: &[f64], w: &[f64], chosen: &[u32], per_token: usize, [m, n, k]: [usize; 3]) -> Vec<f64> {
    let each = |(i, &expert): (usize, &u32)| {
        product(&x[i / per_token * m * k..][..m * k], &w[expert as usize * n * k..][..n * k], k)
    };
    chosen.iter().enumerate().flat_map(each).collect()
}

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(32))]

        #[test]
        fn routed_products(
            device in devices(), format in select(formats()), dtypes in dtypes(), experts in select(vec![1, 4, 9]),
            tokens in select(vec![1, 3, 20, 150]), m in select(vec![1, 1, 1, 3]), n in select(vec![5, 64, 70]),
            k in select(vec![32, 75, 96, 512]), favoured in 0..9usize, seed: u64,
        ) {
            let (mut rng, k) = (Rng(seed), fitted(format, k));
            let weight = random_weight(&mut rng, device, format, dtypes[0], &[experts, n, k]);
            let chosen = Vec::from_iter((0..2 * tokens).map(|_| (rng.below(2 * experts).min(experts + favoured) % experts) as u32));
            let x = rng.array(device, &[m, tokens, k]).astype(dtypes[1]).swap_axes(0, 1).expand_dims(1);
            let got = x.gather_matmul(weight.t(), None, Some(&device.array(&chosen, [tokens, 2])));
            assert_defined(&got, &x, &weight, |x, w| routed(x, w, &chosen, 2, [m, n, k]));
        }
    }
}

#[test]
fn routed_rows_in_any_number_and_with_a_short_last_step() {
    let four_bits = Some(Format::Affine { bits: 4, group_size: 32 });
    for (rows, n, k, format) in [
        (12, 256, 64, None),
        (80, 64, 32, four_bits),
        (80, 64, 96, four_bits),
        (32_802, 16, 32, four_bits),
        (40_002, 16, 32, None),
    ] {
        let mut rng = Rng(1);
        let (weight, x) = (
            random_weight(&mut rng, gpu(), format, DType::F16, &[4, n, k]),
            rng.array(gpu(), &[rows, k]).astype(DType::F16),
        );
        let sorted = Vec::from_iter((0..rows).map(|row| (4 * row / rows) as u32));
        let got = x.expand_dims(1).gather_matmul(weight.t(), None, Some(&gpu().array(&sorted, [rows])));
        assert_defined(&got, &x, &weight, |x, w| routed(x, w, &sorted, 1, [1, n, k]));
    }
    let (x, w) = (gpu().ones([2, 1, 8], DType::F32), gpu().ones([3, 8, 4], DType::F32));
    let with = |experts: [i32; 2]| x.gather_matmul(&w, None, Some(&gpu().array(&experts, [2]))).to_vec::<f32>();
    assert_eq!(with([2, 0]), Ok(vec![8.0; 8]));
    assert_eq!(with([2, 3]), Err(Error::Index("gather_matmul: the right index is 3, and there are 3 matrices".into())));
}

#[test]
fn experts_with_a_few_rows_each_in_every_format() {
    // Some have none, and some more than a workgroup or a tile holds.
    let counts = [0, 1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 19, 0, 1];
    let sorted = Vec::from_iter(counts.iter().zip(0u32..).flat_map(|(&count, expert)| vec![expert; count]));
    for (number, format) in formats().into_iter().flatten().enumerate() {
        let (mut rng, dtype) = (Rng(8), FLOATS[1 + number % 2]);
        let [n, k] = [[100, 768], [7, 32], [33, 416], [9, 2336], [650, 288]][number % 5];
        let (k, chosen) = (fitted(Some(format), k), Vec::from_iter(rng.permutation(65).into_iter().map(|i| sorted[i])));
        let weight = random_weight(&mut rng, gpu(), Some(format), dtype, &[counts.len(), n, k]);
        let x = rng.array(gpu(), &[chosen.len(), 1, k]).astype(dtype);
        let got = x.gather_matmul(weight.t(), None, Some(&gpu().array(&chosen, [chosen.len()])));
        assert_defined(&got, &x, &weight, |x, w| routed(x, w, &chosen, 1, [1, n, k]));
    }
}

#[test]
fn twins_with_a_few_rows_each_over_several_strips() {
    // Experts with two slabs, and batches of one band and of two. Each last strip is short.
    let cases = [(Some(64), 130, [1100, 1056]), (None, 3, [7700, 96]), (None, 13, [34_000, 32])];
    for (experts, m, [n, k]) in cases {
        let (mut rng, shape) = (Rng(10), Vec::from_iter(experts.into_iter().chain([n, k])));
        let chosen = Vec::from_iter((0..m).map(|_| rng.below(experts.map_or(1, |experts| experts / 4)) as u32));
        let (x, indices) = (rng.array(gpu(), &[m, k]).astype(DType::F16), gpu().array(&chosen, [m]));
        // The experts are copies of two, which are quicker to make and to check.
        let stored = [(); 2].map(|()| rng.array(gpu(), &[experts.map_or(1, |_| 2), n, k]).astype(DType::F16));
        let spread = |w: &Array| w.take(&(gpu().arange(experts.unwrap_or(1)) % 2), 0).reshape(&shape[..]);
        let weights = stored.each_ref().map(|w| Weight::from(spread(w).quantize(Format::Q4_0).unwrap()));
        gpu().eval(weights.iter().flat_map(Weight::arrays).chain([&x])).unwrap();
        let got = weights.each_ref().map(|w| match experts {
            Some(_) => x.expand_dims(1).gather_matmul(w.t(), None, Some(&indices)),
            None => x.matmul(w.t()),
        });
        // Once they are evaluated, they have no plan to tell which kernel made them.
        let tolerance = tolerance(&got[0], &weights[0]);
        (&got[0] * &got[1]).eval().unwrap();
        let originals = Vec::from_iter(chosen.iter().map(|expert| expert % 2));
        for (got, w) in got.iter().zip(&stored) {
            let weight = w.quantize(Format::Q4_0).unwrap().into();
            assert_defined_within(tolerance, got, &x, &weight, |x, w| routed(x, w, &originals, 1, [1, n, k]));
        }
    }
}

#[test]
fn experts_that_take_many_windows_are_not_made_twins() {
    let (device, mut rng) = (unrestricted(Options { max_binding_bytes: Some(8192), ..Options::default() }), Rng(14));
    let weights = [(); 2].map(|()| random_weight(&mut rng, &device, Some(Format::Q4_0), DType::F32, &[16, 64, 256]));
    let (x, chosen) = (rng.array(&device, &[65, 1, 256]).astype(DType::F16), device.arange(65) % 16);
    let both = || weights.each_ref().map(|w| x.gather_matmul(w.t(), None, Some(&chosen)));
    let ([a, b], apart) = (both(), both().map(|y| values(&y)));
    let want = Vec::from_iter(apart[0].iter().zip(&apart[1]).map(|(a, b)| a.max(*b)));
    assert_exact("the larger", &values(&a.maximum(b)), &want);
}

#[test]
fn a_router_gives_a_few_tokens_and_many_the_same_softmax_and_gradient() {
    for (tokens, count, k) in [(1, 128, 8), (2, 37, 8), (3, 37, 8), (4, 4, 4), (16, 9, 1), (1, 1000, 5), (40, 9, 3)] {
        let mut rng = Rng(3);
        // Rounding makes some equal, and the earlier of those is chosen first.
        let (logits, slopes) = ((rng.array(gpu(), &[tokens, count]) * 9).round(), rng.array(gpu(), &[tokens, k]));
        let (mut want, mut chosen, mut gradient) = (Vec::new(), Vec::new(), Vec::new());
        for (row, slopes) in values(&logits).chunks(count).zip(values(&slopes).chunks(k)) {
            let mut order = Vec::from_iter(0..count);
            order.sort_by(|&a, &b| row[b].partial_cmp(&row[a]).unwrap());
            let total: f64 = order[..k].iter().map(|&expert| row[expert].exp()).sum();
            let weights = Vec::from_iter(order[..k].iter().map(|&expert| row[expert].exp() / total));
            let mean: f64 = weights.iter().zip(slopes).map(|(weight, slope)| weight * slope).sum();
            let mut of_row = vec![0.0; count];
            (0..k).for_each(|place| of_row[order[place]] = weights[place] * (slopes[place] - mean));
            chosen.extend(order[..k].iter().map(|&expert| expert as f64));
            want.extend(weights);
            gradient.extend(of_row);
        }
        let (weights, experts) = top_k_router(&logits, k, true);
        assert_relative("weights", &values(&weights), &want, 2e-5);
        assert_eq!(values(&experts), chosen);
        let got = values(&grad(logits, |logits| (top_k_router(&logits, k, true).0 * &slopes).sum(..)));
        assert!(got.iter().zip(&gradient).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?} is not {gradient:?}");
    }
}
