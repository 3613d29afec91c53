//! A few vectors times a dense or quantized matrix, limited by how fast the matrix can be read.

use super::bindings::Mode;
use super::builder::{Launch, span, wrapped};
use super::{Builder, Built, Context, Job, Splittable, Value, tuning};
use crate::graph::Product;
use crate::plan::MatvecShape;
use minijinja::context;
use std::ops::Range;

/// A unit is one workgroup's rows and vectors.
pub struct Matvec<'a> {
    job: &'a Job,
    product: Product,
    inputs: &'a [Value],
    shape: MatvecShape,
    vectors: usize,
    /// The weights that a thread takes from a row at a time.
    chunk: usize,
}

impl<'a> Matvec<'a> {
    pub fn new(context: Context, job: &'a Job, product: Product, inputs: &'a [Value]) -> Self {
        let bits = product.format.map_or(8 * context.program.ty(inputs[1]).dtype.size(), |format| format.bits());
        let mut shape = context.caps.matvec.unwrap_or_else(|| tuning::matvec(bits));
        if product.format.is_none() {
            shape.words = 4;
        }
        let chunk = shape.words * 32 / bits;
        let vectors = product.m.div_ceil(product.m.div_ceil(4));
        // Without subgroups, every thread's sums pass through workgroup memory.
        let most_threads = if context.caps.min_subgroup.is_some() { 256 } else { 64 };
        shape.threads = shape.threads.min((product.k / chunk).next_power_of_two()).clamp(32, most_threads);
        shape.rows = shape.rows.min(16 / vectors);
        shape.unroll = shape.unroll.div_ceil(vectors);
        Self { job, product, inputs, shape, vectors, chunk }
    }

    /// How the template reads some `rows` of a contiguous operand, whose values take `bits` each.
    fn operand(&self, b: &mut Builder, value: Value, rows: &Range<usize>, bits: usize) -> minijinja::Value {
        let (base, start) = b.program.aligned(value).expect("the kernel was chosen for it");
        let width = (self.chunk * bits / 32).min(4);
        let byte = |row: usize| (start + row * self.product.k * bits / 8) as u64;
        context! {
            width,
            words => b.access(base, Mode::Read, 4 * width, byte(rows.start)..byte(rows.end)),
            start => b.number((start / (4 * width)) as i64),
            dtype => b.program.ty(value).dtype.to_string(),
        }
    }
}

impl Splittable for Matvec<'_> {
    fn units(&self) -> usize {
        self.product.n.div_ceil(self.shape.rows) * self.product.m.div_ceil(self.vectors)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Product { m, n, k, format, masked, .. } = self.product;
        let MatvecShape { threads, rows, unroll, .. } = self.shape;
        let (inputs, vector_tiles, program) = (self.inputs, m.div_ceil(self.vectors), b.program);
        let own_rows = span(&units, vector_tiles, rows, n);
        let own_vectors = span(&wrapped(&units, vector_tiles), 1, self.vectors, m);
        let bits = |value: Value| 8 * program.ty(value).dtype.size();

        let activations = self.operand(&mut b, inputs[0], &own_vectors, bits(inputs[0]));
        let weights = match format.map(|format| format.spec()) {
            None => self.operand(&mut b, inputs[1], &own_rows, bits(inputs[1])),
            Some(spec) => {
                let groups = [span(&own_rows, 1, k / spec.group_size, usize::MAX)];
                b.loader("group_scale", inputs[2], &groups, &[]);
                if spec.zero.is_none() {
                    b.loader("group_bias", inputs[3], &groups, &[]);
                }
                let codes = self.operand(&mut b, inputs[1], &own_rows, spec.bits);
                context!(bits => spec.bits, group_size => spec.group_size, zero => spec.zero, ..codes)
            }
        };
        let outputs = [own_vectors, own_rows];
        if masked {
            b.loader("keep", inputs[inputs.len() - 1], &outputs, &[n]);
        }
        b.epilogue(self.job, &outputs, &[n]);

        let variables = context! {
            threads, rows, unroll, masked, activations, weights,
            vectors => self.vectors,
            quads => self.chunk / 4,
            chunks => k / self.chunk,
            subgroup => b.caps.min_subgroup,
            vector_tiles => (vector_tiles > 1).then(|| b.size(vector_tiles)),
            first => b.size(units.start),
            m => b.size(m),
            n => b.size(n),
        };
        let kind = format.map_or(program.ty(inputs[1]).dtype.to_string(), |format| format.to_string());
        let launch = Launch {
            label: format!("{}matvec {kind} {m}x{n}x{k}", if masked { "sparse " } else { "" }),
            workgroups: units.len(),
            work: (units.len() * rows * self.vectors) as u64 * (4 * k as u64 + b.cost),
            iterations: (k / self.chunk / threads) as u64,
        };
        b.finish("matvec.wgsl", variables, launch)
    }
}
