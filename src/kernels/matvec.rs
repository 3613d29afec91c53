//! A few vectors times dense or quantized matrices, limited by how fast the matrices can be read.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Context, Job, Splittable, Value, tuning};
use crate::graph::{Op, Product, Routing};
use crate::plan::MatvecShape;
use minijinja::context;
use std::ops::Range;

/// A unit is one workgroup's rows and vectors. The units of each segment follow those of the one before.
pub struct Matvec<'a> {
    segments: Vec<Segment<'a>>,
    threads: usize,
    vectors: usize,
}

/// The products of one job: one matrix, or twins of the same shape.
struct Segment<'a> {
    job: &'a Job,
    product: Product,
    inputs: &'a [Value],
    matrices: Vec<Operand<'a>>,
    shape: MatvecShape,
    units: Range<usize>,
}

impl<'a> Matvec<'a> {
    pub fn new(Context { program, caps, .. }: Context<'a>, job: &'a Job) -> Self {
        let (mut segments, mut vectors, mut end) = (Vec::new(), 1, 0);
        for job in job.with_companions() {
            let nodes: Vec<_> = job.anchors().map(|anchor| &program.nodes[anchor]).collect();
            let Op::Matvec(product @ Product { m, n, k, format, routing, .. }) = nodes[0].op else {
                unreachable!("only matvecs are merged")
            };
            let matrices: Vec<_> =
                nodes.iter().map(|node| Operand { parts: &node.inputs[product.weights()], format, len: k }).collect();
            vectors = if routing.is_some() { 1 } else { m.div_ceil(m.div_ceil(4)) };

            let wanted = caps
                .tuning
                .matvec
                .unwrap_or_else(|| tuning::matvec(matrices[0].bits(program), n * m * matrices.len(), k));
            let chunk = matrices[0].chunk(wanted.chunk);
            let shape = MatvecShape {
                // Without subgroups, every thread's sums pass through workgroup memory.
                threads: wanted
                    .threads
                    .min((k / chunk).next_power_of_two())
                    .clamp(32, if caps.subgroups.is_some() { 256 } else { 64 }),
                rows: wanted.rows.min(16 / vectors).div_ceil(matrices.len()),
                unroll: (wanted.unroll * wanted.chunk).div_ceil(chunk * vectors),
                chunk,
            };
            let units = end..end + n.div_ceil(shape.rows) * m.div_ceil(vectors);
            end = units.end;
            segments.push(Segment { job, product, inputs: &nodes[0].inputs, matrices, shape, units });
        }
        Self { threads: segments.iter().map(|segment| segment.shape.threads).max().unwrap_or(32), segments, vectors }
    }
}

impl Segment<'_> {
    /// Writes the functions for some `units` of this segment, counted from its first, and describes it to the template.
    fn describe(&self, b: &mut Builder, id: usize, units: Range<usize>, vectors: usize) -> minijinja::Value {
        let (Product { m, n, k, masked, routing, .. }, MatvecShape { rows, chunk, unroll, .. }) =
            (self.product, self.shape);
        let (extras, vector_tiles) = (&self.inputs[self.product.weights().end..], m.div_ceil(vectors));
        let outputs = [span(&wrapped(&units, vector_tiles), 1, vectors, m), span(&units, vector_tiles, rows, n)];
        let [mut sources, mut weight_rows] = outputs.clone();
        if let Some(Routing { sources: all, experts, .. }) = routing {
            (sources, weight_rows) = (0..all, weight_rows.start..(experts - 1) * n + weight_rows.end);
            b.loader("source_of", extras[0], &outputs[..1], &[]);
            b.loader("expert_of", extras[1], &outputs[..1], &[]);
        } else if masked {
            b.loader("keep", extras[0], &outputs, &[n]);
        }
        let activations =
            b.operand(&format!("x{id}"), Operand { parts: &self.inputs[..1], format: None, len: k }, &sources, chunk);
        let matrices: Vec<String> = (0..self.matrices.len()).map(|twin| format!("w{id}{}", ["a", "b"][twin])).collect();
        let weights: Vec<_> = matrices
            .iter()
            .zip(&self.matrices)
            .map(|(name, &matrix)| b.operand(name, matrix, &weight_rows, chunk))
            .collect();
        b.named_epilogue(&format!("store{id}"), self.job, &outputs, &[n]);
        context!(id, rows, unroll, activations, matrices, weights, chunks => k / chunk, n => b.size(n), start => b.size(self.units.start))
    }
}

impl Splittable for Matvec<'_> {
    fn units(&self) -> usize {
        self.segments.iter().map(|segment| segment.units.len()).sum()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (first, vectors) = (&self.segments[0], self.vectors);
        let Product { m, k, masked, routing, .. } = first.product;
        let mut segments = Vec::new();
        for (id, segment) in self.segments.iter().enumerate() {
            let (start, end) = (units.start.max(segment.units.start), units.end.min(segment.units.end));
            if start < end {
                segments.push(segment.describe(
                    &mut b,
                    id,
                    start - segment.units.start..end - segment.units.start,
                    vectors,
                ));
            }
        }
        let most_sums = self
            .segments
            .iter()
            .map(|segment| segment.shape.rows * segment.matrices.len() * vectors)
            .max()
            .unwrap_or(1);
        let variables = context! {
            segments, vectors, masked, most_sums,
            threads => self.threads,
            routed => routing.is_some(),
            subgroup => b.caps.subgroups.as_ref().map(|sizes| *sizes.start()),
            vector_tiles => (m > vectors).then(|| b.size(m.div_ceil(vectors))),
            first => b.size(units.start),
            m => b.size(m),
        };
        let n = self.segments.iter().map(|segment| segment.product.n * segment.matrices.len()).sum();
        let launch = Launch {
            label: Product { n, ..first.product }.label("matvec", &first.matrices[0].name(b.program)),
            workgroups: units.len(),
            work: (units.len() * most_sums) as u64 * (4 * k as u64 + b.cost),
            iterations: (k / 8 / self.threads) as u64,
        };
        b.finish("matvec.wgsl", variables, launch)
    }
}
