//! The gradients of matrix products and of attention.

use super::tape::{Entry, Pass, Slot, no_gradient};
use crate::graph::{Attention, Op, Product, Routing};
use crate::ops::operand::fixed;
use crate::{Array, DType, INFER, Quantized, Weight};

impl Pass<'_> {
    pub(super) fn product(&mut self, product: &Product, entry: &Entry, g: &Array) {
        let (Product { batch, m, n, k, format, turned, masked, routing, .. }, tape) = (*product, self.tape);
        // bf16 can use matrix units on the way back too. A cotangent is often too small for f16.
        let dtype = if entry.value.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 };
        let (inputs, g) = (&entry.inputs, g.astype(dtype).shaped(&[batch, m, n]));
        if format.is_some() && tape.activity(&inputs[product.weights()]).contains(&true) {
            no_gradient("a quantized array");
        }
        if let Some(routing) = routing {
            return self.routed(product, routing, inputs, &g);
        }
        self.add(inputs[0], || {
            if format.is_none() && !masked {
                return g.cotangent_matmul(&tape.value(inputs[1]).shaped(&[batch, n, k]));
            }
            // The same stored weights, read the other way: a sparse product and its down projection swap.
            let op = Op::Product(Product { n: k, k: n, turned: !turned, skips_zeros: format.is_none(), ..*product });
            let operands = [&g].into_iter().chain(inputs[1..].iter().map(|&input| tape.value(input)));
            tape.device.node(op, &Vec::from_iter(operands), g.dtype(), &[batch, m, k])
        });
        if !self.wants(inputs[1]) {
            return;
        }
        let x = tape.value(inputs[0]).shaped(&[batch, m, k]);
        let kept = |x: Array| if masked { tape.value(inputs[2]).shaped(x.shape()).select(x, fixed(0)) } else { x };
        if turned {
            return self.add(inputs[1], || g.t().cotangent_matmul(&kept(x)).t());
        }
        let g = kept(g);
        if batch > 1 || !self.postponed.takes(inputs[1], [&g, &x]) {
            self.add(inputs[1], || g.t().cotangent_matmul(&x));
        }
    }

    fn routed(
        &mut self,
        product: &Product,
        Routing { sources, experts, tile_rows }: Routing,
        inputs: &[Slot],
        g: &Array,
    ) {
        let (Product { m, n, k, format, .. }, tape, device) = (*product, self.tape, &self.tape.device);
        let [source, choice] = [0, 1].map(|extra| tape.value(inputs[product.weights().end + extra]));
        // Each tile's expert, and its rows. A place that is left over names row `m`, which is past the last.
        let (expert, rows) = tile_rows.map_or_else(
            || (choice.shaped(&[m, 1]), device.iota(m).expand_dims(1)),
            |height| {
                let table = choice.reshape([INFER, 1 + height]);
                (table.slice(1, ..1), table.slice(1, 1..).minimum(fixed(m)))
            },
        );

        self.update(inputs[0], |sum| {
            let claims = (rows.flatten(), expert.broadcast_to(rows.shape()).flatten());
            let chosen = device.zeros([m + 1], DType::U32).put_trusted(&claims.0, &claims.1, 0).slice(0, ..m);
            let parts = inputs[product.weights()].iter().map(|&part| tape.value(part).reshape([experts, n, INFER]));
            let mut parts = Vec::from_iter(parts);
            let weights: Weight = match format {
                Some(format) => Quantized::from_arrays(format, parts).expect("they came from one").into(),
                None => parts.remove(0).into(),
            };
            let terms = g.shaped(&[m, 1, n]).gather_matmul(weights, None, Some(&chosen));
            sum.shaped(&[sources, k]).add_trusted(source, &terms.shaped(&[m, k]), 0)
        });
        self.update(inputs[1], |sum| {
            let tiled = |x: Array| x.pad(0, 0, 1, fixed(0)).take_trusted(&rows, 0);
            let x = tape.value(inputs[0]).shaped(&[sources, k]).take_trusted(source, 0);
            let terms = tiled(g.shaped(&[m, n])).t().cotangent_matmul(&tiled(x));
            sum.shaped(&[experts, n, k]).add_trusted(&expert, &terms, 0)
        });
    }

    /// By attention's definition, which stores the scores.
    pub(super) fn attention(&mut self, attention: &Attention, inputs: &[Slot], g: &Array) {
        let Attention { batch, heads, kv_heads, queries, keys, scale, causal, .. } = *attention;
        self.through(inputs, g, |inputs| {
            let (device, length, group) = (inputs[0].device(), &inputs[3], heads / kv_heads);
            let (key, query) = (device.iota(keys), device.iota(queries).expand_dims(1));
            let q = inputs[0].astype(DType::F32).reshape([batch, kv_heads, group * queries, INFER]);
            // The unused part of a cache may hold anything.
            let [k, v] = [&inputs[1], &inputs[2]].map(|cache| {
                let cache = cache.astype(DType::F32).reshape([batch, kv_heads, keys, INFER]);
                key.less(length).expand_dims(1).select(cache, fixed(0))
            });
            let scores = (q.matmul(k.t()) * f32::from_bits(scale)).shaped(&[batch, heads, queries, keys]);
            let is_seen = if causal { (key + queries).less_equal(query + length) } else { key.less(length) };
            let (scores, is_seen) = match inputs.get(4).map(|mask| mask.shaped(scores.shape())) {
                Some(mask) => (scores + &mask, is_seen & mask.not_equal(fixed(f32::NEG_INFINITY))),
                None => (scores, is_seen),
            };
            // The second `select` keeps whatever a hidden key's value holds out of the scores' cotangent.
            let weights = is_seen.select(is_seen.select(scores, fixed(f32::NEG_INFINITY)).softmax(-1), fixed(0));
            weights.shaped(&[batch, kv_heads, group * queries, keys]).matmul(v)
        });
    }
}
