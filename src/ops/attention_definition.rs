//! Attention and its gradients in plainer operations, which store the scores.

use super::operand::fixed;
use crate::graph::{Attention, AttentionInputs, AttentionResult};
use crate::{Array, DType, INFER, KeepDims, concatenate};

/// The operation `attention`, given its flat inputs.
pub(crate) fn attention_by_definition(attention: &Attention, inputs: &[Array]) -> Array {
    let (Attention { batch, heads, kv_heads, queries, keys, result, .. }, inputs) =
        (*attention, attention.inputs(inputs));
    let by_key_head = |x: &Array| x.astype(DType::F32).reshape([batch, kv_heads, attention.shared_rows(), INFER]);
    let (q, [k, v]) = (by_key_head(inputs.queries), keys_and_values(attention, &inputs));
    let mut scores = (q.matmul(k.t()) * f32::from_bits(attention.scale)).shaped(&[batch, heads, queries, keys]);
    let mut slopes = scores.device().scalar(1.0);
    if let Some(cap) = attention.soft_cap.map(f32::from_bits) {
        let share = (scores / cap).tanh();
        (scores, slopes) = (&share * cap, 1.0 - by_key_head(&share).square());
    }
    let mut is_seen = is_visible(attention, &inputs, &scores.device().iota(queries).expand_dims(1));
    if let Some(mask) = inputs.mask.map(|mask| mask.shaped(scores.shape())) {
        (scores, is_seen) = (scores + &mask, is_seen & mask.not_equal(fixed(f32::NEG_INFINITY)));
    }
    let mut scores = is_seen.select(scores, fixed(f32::NEG_INFINITY));
    if let Some(sinks) = inputs.sinks {
        let sinks = sinks.shaped(&[batch, heads, 1, 1]).broadcast_to([batch, heads, queries, 1]);
        scores = concatenate(&[scores, sinks], -1);
    }
    let statistic =
        |number| inputs.statistics.map(|all| all.reshape([batch, heads, queries, INFER]).slice(-1, number..=number));
    let probabilities = match result.is_by_keys().then(|| statistic(1).zip(statistic(2))).flatten() {
        Some((shift, factor)) => factor.equal(fixed(0)).select(fixed(0), (&scores - shift).exp() * factor),
        None => scores.softmax(-1).slice(-1, ..keys),
    };
    // This `select` keeps whatever a hidden key's value holds out of the scores' cotangent.
    let probabilities = by_key_head(&is_seen.select(probabilities, fixed(0)));
    let Some((cotangent, means)) = inputs.cotangent.zip(statistic(0)) else { return probabilities.matmul(v) };

    let cotangent = by_key_head(cotangent);
    let of_products = &probabilities * (cotangent.matmul(v.t()) - by_key_head(&means)) * slopes;
    let of_products = probabilities.equal(fixed(0)).select(fixed(0), of_products);
    match result {
        AttentionResult::KeyGradient => of_products.t().matmul(q),
        AttentionResult::ValueGradient => probabilities.t().matmul(cotangent),
        _ => {
            let sees_any = by_key_head(&is_seen.broadcast_to(scores.shape()).any(KeepDims(-1)));
            let shift = sees_any.equal(fixed(0)).select(fixed(0), by_key_head(&scores.logsumexp(KeepDims(-1))));
            concatenate(&[of_products.matmul(k), shift, sees_any], -1)
        }
    }
}

/// Whether each of these queries, `[queries, 1]`, sees each key, apart from the mask: `[batch, 1, queries, keys]`.
fn is_visible(attention: &Attention, inputs: &AttentionInputs<Array>, query: &Array) -> Array {
    let Attention { batch, queries, keys, causal, .. } = *attention;
    let (key, length) = (query.device().iota(keys), inputs.lengths.shaped(&[batch, 1, 1, 1]));
    let is_earlier = if causal { (&key + queries).less_equal(query + &length) } else { key.less(&length) };
    is_earlier & is_in_window(attention, &length, query)
}

fn is_in_window(attention: &Attention, length: &Array, query: &Array) -> Array {
    match attention.window {
        Some(window) => (query.device().iota(attention.keys) + attention.queries + window).greater(query + length),
        None => query.device().scalar(true),
    }
}

/// Both as f32 of `[batch, kv_heads, keys, features]`. Those that no query sees may hold anything, and become zeros.
fn keys_and_values(attention: &Attention, inputs: &AttentionInputs<Array>) -> [Array; 2] {
    let Attention { batch, kv_heads, keys, paging, .. } = *attention;
    let (device, length) = (inputs.keys.device(), inputs.lengths.shaped(&[batch, 1, 1, 1]));
    let is_used =
        (device.iota(keys).less(&length) & is_in_window(attention, &length, &device.scalar(0u32))).swap_axes(2, 3);
    [inputs.keys, inputs.values].map(|cache| {
        let cache = match paging.zip(inputs.page_table) {
            Some((paging, table)) => {
                let pages = cache.reshape([kv_heads, paging.pages as usize, INFER]);
                pages.take_trusted(&table.reshape([batch, INFER]), 1).swap_axes(0, 1)
            }
            None => cache.clone(),
        };
        is_used.select(cache.astype(DType::F32).reshape([batch, kv_heads, keys, INFER]), fixed(0))
    })
}
