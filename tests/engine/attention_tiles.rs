//! Attention in tiles and its gradient, which use matrix units for half types where there are any.
//!
//! `cargo xtask test-adapters` runs these with fragments of 8.

use crate::common::*;
use lazuli::DType::{BF16, F16, F32};
use lazuli::{Array, Attention, DType, Device, KeepDims, grad, vjp};

/// Queries, keys, values and the output's cotangent.
type Operands = [Array; 4];

fn operands(device: &Device, [heads, kv_heads, queries, keys, dim, value_dim]: [usize; 6]) -> Operands {
    let shapes =
        [[heads, queries, dim], [kv_heads, keys, dim], [kv_heads, keys, value_dim], [heads, queries, value_dim]];
    let mut rng = Rng((queries + keys) as u64);
    shapes.map(|[heads, rows, features]| rng.array(device, &[2, heads, rows, features]) * 2.0)
}

/// The output and the three gradients of `attend`.
fn with_gradients([q, k, v, g]: Operands, attend: impl Fn(&Array, &Array, &Array) -> Array) -> Operands {
    let (output, pullback) = vjp([q, k, v], |[q, k, v]| attend(&q, &k, &v));
    let [q, k, v] = pullback.call(g);
    [output, q, k, v]
}

/// Compares the library in `dtype` with plain operations in f32, to which `settings` come to adding `bias`.
fn assert_right(name: &str, operands: Operands, dtype: DType, settings: &Attention, bias: &Array) {
    let operands = operands.map(|x| x.astype(dtype));
    let got = with_gradients(operands.clone(), |q, k, v| q.attention(k, v, settings));
    let want = with_gradients(operands.map(|x| x.astype(F32)), |q, k, v| {
        let [k, v] = [k, v].map(|x| x.nan_to_num(0.0).repeat(q.dim(1) / x.dim(1), 1));
        (q.matmul(k.t()) / (q.dim(3) as f32).sqrt() + bias).softmax(-1).matmul(v)
    });
    for (part, (got, want)) in ["output", "queries", "keys", "values"].iter().zip(got.iter().zip(&want)) {
        let (got, want) = (values(got), values(want));
        let peak = want.iter().fold(0.0f64, |peak, x| peak.max(x.abs()));
        assert!(peak > 0.0 && peak.is_finite(), "{name}: the reference's peak is {peak}");
        assert_within(&format!("{name}, {dtype}, {part}"), &got, &want, |_| {
            2e-5 * peak + 4.0 * last_place(peak, dtype)
        });
    }
}

fn causal_bias(device: &Device, queries: usize, keys: usize, window: usize) -> Array {
    let age = device.arange(queries).expand_dims(1) + (keys - queries) - device.arange(keys);
    (age.greater_equal(0) & age.less(window)).select(0.0, f32::NEG_INFINITY)
}

#[test]
fn heads_of_any_size_with_grouped_keys() {
    let cases = [
        (gpu(), F16, [6, 2, 37, 90, 32, 32]),
        (gpu(), BF16, [1, 1, 70, 70, 20, 44]),
        (gpu(), F32, [2, 1, 20, 33, 136, 150]),
        (gpu(), F16, [1, 1, 17, 40, 144, 72]),
        (portable(), BF16, [2, 2, 40, 50, 72, 24]),
    ];
    for (device, dtype, shape @ [_, _, queries, keys, ..]) in cases {
        let bias = causal_bias(device, queries, keys, keys);
        assert_right(&format!("{shape:?}"), operands(device, shape), dtype, &Attention::new().causal(), &bias);
    }
}

#[test]
fn long_sums_are_split() {
    for shape in [[1, 1, 16, 1100, 16, 16], [4, 1, 300, 20, 16, 16]] {
        assert_right(&format!("{shape:?}"), operands(gpu(), shape), F16, &Attention::new(), &gpu().scalar(0.0));
    }
}

#[test]
fn windows_and_masks_that_rise_or_hide_whole_tiles() {
    let (shape, keys) = ([2, 1, 100, 130, 16, 16], gpu().arange(130));
    assert_right(
        "window",
        operands(gpu(), shape),
        F16,
        &Attention::new().window(41),
        &causal_bias(gpu(), 100, 130, 41),
    );
    let rising = keys.astype(F32) * 0.4;
    let huge = keys.less(70).select(-1e9, 0.0) - 1e9 * gpu().arange(100).equal(3).astype(F32).expand_dims(1) * 1e9;
    for (name, mask) in
        [("rising", rising), ("holes", (&keys % 100).less(30).select(0.0, f32::NEG_INFINITY)), ("huge", huge)]
    {
        assert_right(name, operands(gpu(), shape), F16, &Attention::new().mask(&mask), &mask);
    }
}

#[test]
fn bf16_is_right_outside_the_range_of_f16() {
    for gains in [
        [1e6, 1e-6, 1.0, 1.0],
        [1.0, 1.0, 1e-9, 1.0],
        [1.0, 1.0, 1e7, 1e-12],
        [1.0, 1.0, 3e3, 1e-12],
        [1.0, 1.0, 0.01, 1e9],
    ] {
        let mut operands = operands(gpu(), [1, 1, 70, 70, 20, 44]);
        operands.iter_mut().zip(gains).for_each(|(x, gain)| *x = &*x * gain);
        assert_right(
            &format!("{gains:?}"),
            operands,
            BF16,
            &Attention::new().causal(),
            &causal_bias(gpu(), 70, 70, 70),
        );
    }
}

#[test]
fn a_hidden_key_has_no_effect_and_a_seen_one_passes_nan_on() {
    let [q, k, v, g] = operands(gpu(), [2, 1, 100, 130, 16, 16]);
    let is_spoiled = gpu().arange(130).equal(50);
    let [bad_k, bad_v] = [&k, &v].map(|x| is_spoiled.expand_dims(1).select(f32::NAN, x));
    let mask = is_spoiled.select(f32::NEG_INFINITY, 0.0);
    assert_right("hidden", [q.clone(), bad_k.clone(), bad_v.clone(), g], F16, &Attention::new().mask(&mask), &mask);
    for [k, v] in [[&bad_k, &v], [&k, &bad_v]] {
        let output = q.astype(F16).attention(&k.astype(F16), &v.astype(F16), &Attention::new().causal());
        let is_nan = values(&output.at(0, 0).at(0, 0).isnan().all(-1));
        assert_exact("NaN", &is_nan, &Vec::from_iter((0..100).map(|query| f64::from(query + 30 >= 50))));
    }
}

#[test]
fn a_query_without_a_cotangent_has_no_effect_even_if_it_is_nan() {
    let [q, k, v, g] = operands(gpu(), [1, 1, 40, 40, 8, 8]);
    let is_padding = gpu().arange(40).greater(33).expand_dims(1);
    let [clean, spoiled] = [0.0, f32::NAN].map(|padding| {
        let operands = [is_padding.select(padding, &q), k.clone(), v.clone(), is_padding.select(0.0, &g)];
        with_gradients(operands, |q, k, v| q.attention(k, v, &Attention::new()))
    });
    (1..4).for_each(|part| assert_within("gradient", &values(&spoiled[part]), &values(&clean[part]), |_| 1e-6));
}

#[test]
fn the_gradient_has_a_gradient() {
    let [q, k, v, g] = operands(gpu(), [2, 1, 16, 19, 4, 4]);
    let twice = |attend: &dyn Fn(&Array, &Array, &Array) -> Array| {
        grad([q.clone(), k.clone(), v.clone(), g.clone()], |operands| {
            with_gradients(operands, attend).iter().map(|x| x.square().sum(..)).reduce(|a, b| a + b).unwrap()
        })
    };
    let got = twice(&|q, k, v| q.attention(k, v, &Attention::new().causal().soft_cap(2.0)));
    let want = twice(&|q, k, v| {
        let weights = ((q.matmul(k.t()) / 4.0).tanh() * 2.0 + causal_bias(gpu(), 16, 19, 19)).exp();
        (&weights / weights.sum(KeepDims(-1))).matmul(v)
    });
    got.iter()
        .zip(&want)
        .for_each(|(got, want)| assert_within("second gradient", &values(got), &values(want), |_| 1e-3));
}

#[test]
fn the_gradient_of_a_half_gradient_is_right_at_small_cotangents() {
    for (dtype, gain, weight) in [(F16, 1e-4, 1.0), (F16, 0.0, 1.0), (BF16, 0.0, 1e-8)] {
        let [q, k, v, g] = operands(gpu(), [1, 1, 16, 16, 8, 8]).map(|x| x.astype(dtype));
        let [got, want] = [dtype, F32].map(|dtype| {
            values(&grad((&g * gain).astype(dtype), |cotangent| {
                let operands = [&q, &k, &v, &cotangent].map(|x| x.astype(dtype));
                let [.., of_values] = with_gradients(operands, |q, k, v| q.attention(k, v, &Attention::new()));
                (of_values.astype(F32) * &g * weight).sum(..)
            }))
        });
        assert_relative(&format!("{dtype} at {gain}"), &got, &want, 2.0 * last_place(1.0, dtype));
    }
}

#[test]
fn the_gradient_stores_no_scores() {
    let device = fresh();
    let operands = operands(&device, [1, 1, 1500, 1500, 8, 8]);
    device.eval(&with_gradients(operands, |q, k, v| q.attention(k, v, &Attention::new().causal()))).unwrap();
    assert!(device.memory().peak_bytes < 1500 * 1500 * 2, "{:?}", device.memory());
}
