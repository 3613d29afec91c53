//! Attention at the sizes where its kernels change, with each of its settings.

use crate::common::*;
use lazuli::{Array, Attention, DType, KeepDims, concatenate, grad, stack};

/// Attention by its definition in plain operations.
fn plain_attention(q: &Array, k: &Array, v: &Array, causal: bool, mask: Option<&Array>) -> Array {
    let (device, group, (queries, keys)) = (q.device(), q.dim(1) / k.dim(1), (q.dim(2), k.dim(2)));
    let mut scores = q.astype(DType::F32).matmul(k.repeat(group, 1).t()) / (q.dim(3) as f32).sqrt();
    if causal {
        scores = device
            .arange(keys)
            .less_equal(device.arange(queries).expand_dims(1) + (keys - queries))
            .select(scores, f32::NEG_INFINITY);
    }
    if let Some(mask) = mask {
        scores = mask.select(scores, f32::NEG_INFINITY);
    }
    let weights = (&scores - scores.max(KeepDims(-1))).exp();
    (&weights / weights.sum(KeepDims(-1))).matmul(v.repeat(group, 1))
}

#[test]
fn attention_matches_its_definition_and_ignores_the_unused_cache() {
    let mut rng = Rng(3);
    let cases = [
        (2, 4, 2, 5, 5, 8, 8),
        (1, 6, 2, 1, 333, 64, 64),
        (1, 2, 1, 70, 131, 20, 136),
        (1, 8, 2, 1, 2500, 128, 128),
        (1, 4, 4, 150, 150, 64, 64),
        (1, 2, 1, 20, 70, 64, 64),
        (2, 3, 1, 3, 2100, 44, 20),
        (1, 7, 1, 1, 4200, 72, 136),
        (1, 3, 1, 1, 4100, 12, 12),
    ];
    for (i, (batch, heads, kv_heads, queries, keys, dim, value_dim)) in cases.into_iter().enumerate() {
        for (device, dtype, causal) in
            [(gpu(), DType::F32, true), (gpu(), DType::F16, i % 2 == 0), (portable(), DType::BF16, i % 2 == 1)]
        {
            let q = (rng.array(device, &[batch, queries, heads, dim]) * 3.0).astype(dtype).swap_axes(1, 2);
            let [k, v] = [dim, value_dim].map(|dim| rng.array(device, &[batch, kv_heads, keys, dim]).astype(dtype));
            let mask =
                (!causal).then(|| rng.array(device, &[queries, keys]).greater(-0.5) | device.arange(keys).equal(2));
            let mut settings = Attention::new().length(device.array(&[keys as i32], [1]));
            settings = mask.as_ref().map_or(settings.clone().causal(), |mask| settings.mask(&mask.pad(1, 0, 9, true)));
            let [k_cache, v_cache] = [&k, &v].map(|x| x.pad(2, 0, 9, f32::NAN));
            let got = q.attention(&k_cache, &v_cache, &settings);
            // Matrix units round each weight to f16, and the values are at most 1.
            let is_on_units = device.plan([&got]).unwrap().shaders().any(|shader| shader.contains("coopLoad"));
            let of_weights = if is_on_units { 0.5f64.powi(11) } else { 0.0 };
            let want = values(&plain_attention(&q, &k, &v, causal, mask.as_ref()));
            let bound = |i: usize| 3e-6 + of_weights + last_place(want[i], dtype);
            assert_within(&format!("case {i}, {dtype}"), &values(&got), &want, bound);
        }
    }
}

/// The settings of one test, and the sequences' lengths.
#[derive(Debug)]
struct Case {
    lengths: [usize; 3],
    window: Option<usize>,
    cap: Option<f32>,
    has_sinks: bool,
}

/// One sequence after another, in plain operations.
fn plain_by_sequence(case: &Case, [q, k, v, sinks]: &[Array; 4]) -> Array {
    let (device, group, queries) = (q.device(), q.dim(1) / k.dim(1), q.dim(2));
    let each = case.lengths.iter().enumerate().map(|(b, &length)| {
        let [k, v] = [k, v].map(|x| x.at(0, b as isize).slice(1, ..length).repeat(group, 0));
        let scores = q.at(0, b as isize).matmul(k.t()) / (q.dim(3) as f32).sqrt();
        let scores = case.cap.map_or(scores.clone(), |cap| (scores / cap).tanh() * cap);
        let age = device.arange(queries).expand_dims(1) + (length - queries) - device.arange(length);
        let is_seen = age.greater_equal(0) & age.less(case.window.unwrap_or(length));
        let sinks = if case.has_sinks { sinks.clone() } else { sinks.zeros_like() + f32::NEG_INFINITY };
        let sinks = sinks.reshape([q.dim(1), 1, 1]).broadcast_to([q.dim(1), queries, 1]);
        concatenate(&[is_seen.select(scores, f32::NEG_INFINITY), sinks], -1).softmax(-1).slice(-1, ..length).matmul(v)
    });
    stack(&Vec::from_iter(each), 0)
}

/// By the library, with NaN in every key that no query sees. With `page_size`, the pages are stored backwards.
fn attended(case: &Case, page_size: Option<usize>, [q, k, v, sinks]: &[Array; 4]) -> Array {
    let (device, keys) = (q.device(), k.dim(2));
    let lengths = device.array(&case.lengths.map(|length| length as i32), [3]);
    let age = lengths.reshape([3, 1, 1, 1]) - 1 - device.arange(keys).expand_dims(1);
    let is_seen = age.greater_equal(0) & age.less(case.window.unwrap_or(keys) + q.dim(2) - 1);
    let [mut k, mut v] = [k, v].map(|x| is_seen.select(x, f32::NAN));

    let mut settings = Attention::new().causal().length(lengths);
    settings = case.window.into_iter().fold(settings, Attention::window);
    settings = case.cap.into_iter().fold(settings, Attention::soft_cap);
    settings = if case.has_sinks { settings.sinks(sinks) } else { settings };
    if let Some(page_size) = page_size {
        let pages = 3 * keys / page_size;
        [k, v] = [k, v].map(|x| {
            let (heads, dim) = (x.dim(1), x.dim(3));
            x.swap_axes(0, 1).reshape([heads, pages, page_size * dim]).flip(1).reshape([1, heads, 3 * keys, dim])
        });
        settings = settings.pages(&device.arange(pages).flip(0).reshape([3, pages / 3]), page_size);
    }
    q.attention(&k, &v, &settings)
}

#[test]
fn lengths_windows_caps_sinks_and_pages_in_each_kernel_and_in_the_gradient() {
    let mut rng = Rng(5);
    for (queries, keys, dim) in [(1, 1200, 32), (3, 120, 20), (70, 240, 16)] {
        let lengths = [keys, queries, keys / 2 + 7];
        let cases = [
            (Case { lengths, window: None, cap: None, has_sinks: false }, Some(8)),
            (Case { lengths, window: Some(keys / 2 + 1), cap: Some(2.0), has_sinks: true }, Some(24)),
            (Case { lengths, window: Some(5), cap: Some(3.0), has_sinks: true }, None),
        ];
        for ((case, page_size), device) in cases.iter().flat_map(|case| [(case, gpu()), (case, portable())]) {
            let shapes = [&[3, 4, queries, dim][..], &[3, 2, keys, dim], &[3, 2, keys, dim], &[4]];
            let inputs = shapes.map(|shape| rng.array(device, shape) * 2.0);
            let name = format!("{queries} queries, {case:?}, pages of {page_size:?}");
            let (got, want) = (attended(case, *page_size, &inputs), plain_by_sequence(case, &inputs));
            assert_within(&name, &values(&got), &values(&want), |_| 1e-5);
            if queries > 1 && (device == gpu() || page_size.is_none()) {
                let got = grad(inputs.clone(), |inputs| attended(case, *page_size, &inputs).square().sum(..));
                let want = grad(inputs, |inputs| plain_by_sequence(case, &inputs).square().sum(..));
                got.iter()
                    .zip(&want)
                    .for_each(|(got, want)| assert_within(&name, &values(got), &values(want), |_| 2e-4));
            }
        }
    }
}

#[test]
fn a_page_that_does_not_exist_is_an_error() {
    let (q, k) = (gpu().ones([1, 1, 1, 8], DType::F32), gpu().ones([1, 1, 16, 8], DType::F32));
    let error = q.attention(&k, &k, &Attention::new().pages(&gpu().array(&[1, 4], [1, 2]), 4)).eval().unwrap_err();
    assert_eq!(error.to_string(), "attention: the table names page 4, and there are 4");
}
