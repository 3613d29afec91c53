//! The gradients of matrix products.

use super::tape::{Entry, Pass, Slot, no_gradient};
use crate::graph::{Grouping, Matmul, Op, Routing};
use crate::ops::operand::fixed;
use crate::{Array, DType, INFER, Quantized, Weight};

impl Pass<'_> {
    pub(super) fn product(&mut self, product: &Matmul, entry: &Entry, g: &Array) {
        let (Matmul { batch, m, n, k, format, transposed, masked, routing, .. }, tape) = (*product, self.tape);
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
            let op =
                Op::Matmul(Matmul { n: k, k: n, transposed: !transposed, skips_zeros: format.is_none(), ..*product });
            let operands = [&g].into_iter().chain(inputs[1..].iter().map(|&input| tape.value(input)));
            tape.device.node(op, &Vec::from_iter(operands), g.dtype(), &[batch, m, k])
        });
        if !self.needs_cotangent(inputs[1]) {
            return;
        }
        let x = tape.value(inputs[0]).shaped(&[batch, m, k]);
        let kept = |x: Array| if masked { tape.value(inputs[2]).shaped(x.shape()).select(x, fixed(0)) } else { x };
        if transposed {
            return self.add(inputs[1], || g.t().cotangent_matmul(&kept(x)).t());
        }
        let g = kept(g);
        if batch > 1 || !self.deferred.try_defer(inputs[1], [&g, &x]) {
            self.add(inputs[1], || g.t().cotangent_matmul(&x));
        }
    }

    fn routed(&mut self, product: &Matmul, Routing { sources, experts }: Routing, inputs: &[Slot], g: &Array) {
        let (Matmul { m, n, k, format, .. }, tape, device) = (*product, self.tape, &self.tape.device);
        let [source, expert] = [0, 1].map(|extra| tape.value(inputs[product.weights().end + extra]));
        self.update(inputs[0], |sum| {
            let parts = inputs[product.weights()].iter().map(|&part| tape.value(part).reshape([experts, n, INFER]));
            let mut parts = Vec::from_iter(parts);
            let weights: Weight = match format {
                Some(format) => Quantized::from_arrays(format, parts).expect("they came from one").into(),
                None => parts.remove(0).into(),
            };
            let terms = g.shaped(&[m, 1, n]).gather_matmul(weights, None, Some(expert));
            sum.shaped(&[sources, k]).add_trusted(source, &terms.shaped(&[m, k]), 0)
        });
        self.update(inputs[1], |sum| {
            // Each row gives a term as large as a matrix. One product sums those of a tile of rows with the same
            // expert.
            let grouping = Grouping { rows: m, groups: experts, tile_rows: (m / experts).next_power_of_two().min(64) };
            let (expert, rows) = if grouping.tile_rows == 1 {
                (expert.shaped(&[m, 1]), device.iota(m).expand_dims(1))
            } else {
                let shape = [grouping.tiles(), 1 + grouping.tile_rows];
                let table = device.node(Op::GroupRows(grouping), &[expert], DType::U32, &shape);
                // A place that is left over names row `m`, which is made zeros.
                (table.slice(1, ..1), table.slice(1, 1..).minimum(fixed(m)))
            };
            let tiled = |x: Array| x.pad(0, 0, 1, fixed(0)).take_trusted(&rows, 0);
            let x = tape.value(inputs[0]).shaped(&[sources, k]).take_trusted(source, 0);
            let terms = tiled(g.shaped(&[m, n])).t().cotangent_matmul(&tiled(x));
            sum.shaped(&[experts, n, k]).add_trusted(&expert, &terms, 0)
        });
    }
}
