//! A few vectors times a dense or quantized matrix, limited by how fast the matrix can be read.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Context, Job, Splittable, Value, tuning};
use crate::graph::{Product, Routing};
use crate::plan::MatvecShape;
use minijinja::context;
use std::ops::Range;

/// A unit is one workgroup's rows and vectors.
pub struct Matvec<'a> {
    job: &'a Job,
    product: Product,
    inputs: &'a [Value],
    weights: Operand<'a>,
    shape: MatvecShape,
    vectors: usize,
    /// The weights that a thread takes from a row at a time.
    chunk: usize,
}

impl<'a> Matvec<'a> {
    pub fn new(context: Context, job: &'a Job, product: Product, inputs: &'a [Value]) -> Self {
        let weights = Operand { parts: &inputs[product.weights()], format: product.format, len: product.k };
        let bits = weights.bits(context.program);
        let mut shape = context.caps.tuning.matvec.unwrap_or_else(|| tuning::matvec(bits, product.n));
        let chunk = weights.chunk(shape.chunk);
        let vectors = if product.routing.is_some() { 1 } else { product.m.div_ceil(product.m.div_ceil(4)) };
        // Without subgroups, every thread's sums pass through workgroup memory.
        let most_threads = if context.caps.subgroups.is_some() { 256 } else { 64 };
        shape.threads = shape.threads.min((product.k / chunk).next_power_of_two()).clamp(32, most_threads);
        shape.rows = shape.rows.min(16 / vectors);
        shape.unroll = (shape.unroll * shape.chunk).div_ceil(chunk * vectors);
        Self { job, product, inputs, weights, shape, vectors, chunk }
    }
}

impl Splittable for Matvec<'_> {
    fn units(&self) -> usize {
        self.product.n.div_ceil(self.shape.rows) * self.product.m.div_ceil(self.vectors)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Product { m, n, k, masked, routing, .. } = self.product;
        let MatvecShape { threads, rows, unroll, .. } = self.shape;
        let (extras, vector_tiles) = (&self.inputs[self.product.weights().end..], m.div_ceil(self.vectors));
        let outputs = [span(&wrapped(&units, vector_tiles), 1, self.vectors, m), span(&units, vector_tiles, rows, n)];
        let [mut sources, mut weight_rows] = outputs.clone();
        if let Some(Routing { sources: all, experts, .. }) = routing {
            (sources, weight_rows) = (0..all, weight_rows.start..(experts - 1) * n + weight_rows.end);
            b.loader("source_of", extras[0], &outputs[..1], &[]);
            b.loader("expert_of", extras[1], &outputs[..1], &[]);
        }
        let activations =
            b.operand("activations", Operand { parts: &self.inputs[..1], format: None, len: k }, &sources, self.chunk);
        let weights = b.operand("weights", self.weights, &weight_rows, self.chunk);
        if masked {
            b.loader("keep", extras[0], &outputs, &[n]);
        }
        b.epilogue(self.job, &outputs, &[n]);

        let variables = context! {
            threads, rows, unroll, masked, activations, weights,
            routed => routing.is_some(),
            vectors => self.vectors,
            chunks => k / self.chunk,
            subgroup => b.caps.subgroups.as_ref().map(|sizes| *sizes.start()),
            vector_tiles => (vector_tiles > 1).then(|| b.size(vector_tiles)),
            first => b.size(units.start),
            m => b.size(m),
            n => b.size(n),
        };
        let launch = Launch {
            label: self.product.label("matvec", &self.weights.name(b.program)),
            workgroups: units.len(),
            work: (units.len() * rows * self.vectors) as u64 * (4 * k as u64 + b.cost),
            iterations: (k / self.chunk / threads) as u64,
        };
        b.finish("matvec.wgsl", variables, launch)
    }
}
