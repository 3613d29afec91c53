//! The gradient of attention, which computes the scores again and never stores them.

use super::tape::{Entry, Pass};
use crate::graph::AttentionResult::{self, KeyGradient, Output, QueryGradient, ValueGradient};
use crate::graph::{Attention, Op};
use crate::ops::attention_by_definition;
use crate::ops::operand::fixed;
use crate::{Array, DType, INFER, KeepDims, concatenate};

/// With fewer queries or keys, the scores take less memory than the other of the two, and tiles would be nearly empty.
const FEWEST_ROWS: usize = 16;

/// Half types may pass through f16. So the cotangent is scaled to a peak of about this, which leaves room above it for
/// its products with the values. Probabilities, which may be tiny, are multiplied by the second number.
const COTANGENT_PEAK: f32 = 64.0;
const PROBABILITY_GAIN: f32 = 1024.0;

/// For each key head, the power of two at or below the largest finite magnitude of `x`, kept within `least` and its
/// inverse. It is 1 for zeros, since a gradient of the gradient would lose its range to any other.
fn power_of_peak(x: &Array, least: f32) -> Array {
    let magnitudes = x.isfinite().select(x.abs(), fixed(0)).stop_gradient();
    let peak = magnitudes.max(KeepDims(-1)).max(KeepDims(-2));
    let peak = peak.equal(fixed(0)).select(fixed(1), peak.clip(fixed(least), fixed(least.recip())));
    (peak.bitcast(DType::U32) & fixed(f32::INFINITY.to_bits())).bitcast(DType::F32)
}

impl Pass<'_> {
    pub(super) fn attention(&mut self, attention: &Attention, entry: &Entry, g: &Array) {
        let (Attention { batch, heads, kv_heads, queries, keys, .. }, tape) = (*attention, self.tape);
        let (slots, dtype) = (attention.inputs(&entry.inputs), entry.value.dtype());
        // The cotangent of a mask is as large as the scores.
        let needs_scores = attention.result != Output || slots.mask.is_some_and(|&mask| self.needs_cotangent(mask));
        if needs_scores || attention.paging.is_some() || queries.min(keys) < FEWEST_ROWS {
            return self.through(&entry.inputs, g, |inputs| attention_by_definition(attention, inputs));
        }

        let by_key_head = |x: &Array| x.reshape([batch, kv_heads, attention.shared_rows(), INFER]);
        let (g, output) = (by_key_head(g), by_key_head(&entry.value).astype(DType::F32));
        let [gain, key_gain, value_gain] = match dtype {
            DType::F32 => [(); 3].map(|()| tape.device.scalar(1.0)),
            _ => [
                fixed(COTANGENT_PEAK) / power_of_peak(&g, 1e-30),
                fixed(1.0) / power_of_peak(&output, PROBABILITY_GAIN.recip()),
                tape.device.scalar(PROBABILITY_GAIN),
            ],
        };
        let (cotangent, means) = ((&g * &gain).astype(dtype), (&g * &output).sum(KeepDims(-1)));
        let gradient = |result: AttentionResult, statistics: &Array| {
            let op = Attention { result, has_sinks: false, ..*attention };
            let given = [slots.queries, slots.keys, slots.values, slots.lengths].into_iter().chain(slots.mask);
            let inputs = Vec::from_iter(given.map(|&slot| tape.value(slot)).chain([&cotangent, statistics]));
            let shape = [batch, kv_heads, op.own_and_other_rows().0, op.result_width()];
            tape.device.node(Op::Attention(op), &inputs, DType::F32, &shape)
        };

        let scaled_means = &means * &gain;
        let [of_queries, shift, factor] = gradient(QueryGradient, &scaled_means)
            .split_at([attention.dim, attention.dim + 1], -1)
            .try_into()
            .expect("two cuts make three parts");
        // A query whose cotangent is zero has no effect, even if it has met something that is not finite.
        let is_void = g.equal(fixed(0)).all(KeepDims(-1)) & !(&means + &factor).isfinite();
        let unless_void = |x: Array| is_void.select(fixed(0), x);
        // How much of each query's probability its keys have, and not its sink.
        let mut share = tape.device.scalar(1.0);
        if let Some(&sinks) = slots.sinks {
            let sink = by_key_head(&tape.value(sinks).shaped(&[batch, heads, 1]).broadcast_to([batch, heads, queries]));
            let lead = factor.equal(fixed(0)).select(fixed(f32::NEG_INFINITY), &shift - sink - factor.log());
            share = lead.sigmoid();
            self.add(sinks, || unless_void(-(-lead).sigmoid() * &means).shaped(&[batch, heads, queries]).sum(-1));
        }

        let (scale, factor) = (f32::from_bits(attention.scale), unless_void(factor * &share));
        // The gains are powers of two, so their inverses are exact, and save a division for each element.
        self.add(*slots.queries, || unless_void(of_queries * share * scale * (fixed(1.0) / &gain)));
        let by_keys = |result, own_gain: &Array| {
            let statistics = concatenate(&[&scaled_means, &shift, &(&factor * own_gain)], -1);
            gradient(result, &statistics) * (fixed(1.0) / (own_gain * &gain))
        };
        self.add(*slots.keys, || by_keys(KeyGradient, &key_gain) * scale);
        self.add(*slots.values, || by_keys(ValueGradient, &value_gain));
    }
}
