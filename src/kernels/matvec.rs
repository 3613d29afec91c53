//! A few vectors times dense or quantized matrices, limited by how fast the matrices can be read.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Context, Job, Program, Splittable, Value, tuning};
use crate::graph::{Op, Product, Routing};
use crate::plan::MatvecShape;
use minijinja::context;
use std::ops::Range;

/// The products of one job: one matrix, or twins of the same shape.
pub(super) struct Matrices<'a> {
    pub job: &'a Job,
    pub product: Product,
    pub inputs: &'a [Value],
    pub operands: Vec<Operand<'a>>,
}

impl<'a> Matrices<'a> {
    pub fn new(program: &'a Program, job: &'a Job) -> Self {
        let nodes: Vec<_> = job.anchors().map(|anchor| &program.nodes[anchor]).collect();
        let (Op::Matvec(product) | Op::Vecmat(product) | Op::Product(product)) = nodes[0].op else {
            unreachable!("the job is a product")
        };
        let operands = nodes.iter().map(|node| Operand::weights(product, &node.inputs));
        Self { job, product, inputs: &nodes[0].inputs, operands: operands.collect() }
    }

    /// Writes the functions that read the weights for some vectors and rows of the result, and the one that stores it.
    pub fn describe(&self, b: &mut Builder, id: usize, outputs: &[Range<usize>; 2], chunk: usize) -> minijinja::Value {
        let Product { n, masked, routing, .. } = self.product;
        let (extras, mut weight_rows) = (&self.inputs[self.product.weights().end..], outputs[1].clone());
        if let Some(Routing { experts, .. }) = routing {
            weight_rows.end += (experts - 1) * n;
            b.loader("source_of", extras[0], &outputs[..1], &[]);
            b.loader("expert_of", extras[1], &outputs[..1], &[]);
        } else if masked {
            b.loader(&format!("keep{id}"), extras[0], outputs, &[n]);
        }
        let weights = self.describe_weights(b, id, &weight_rows, chunk);
        b.named_epilogue(&format!("store{id}"), self.job, outputs, &[n]);
        context!(n => b.dimension(n), ..weights)
    }

    /// Writes the functions that read some `rows` of each matrix, and names and describes the matrices to a template.
    pub fn describe_weights(&self, b: &mut Builder, id: usize, rows: &Range<usize>, chunk: usize) -> minijinja::Value {
        let matrices = Vec::from_iter(["a", "b"][..self.operands.len()].iter().map(|twin| format!("w{id}{twin}")));
        let weights = matrices.iter().zip(&self.operands).map(|(name, &operand)| b.operand(name, operand, rows, chunk));
        let weights = Vec::from_iter(weights);
        context!(matrices, weights)
    }

    /// The name of a dispatch that does `all`.
    pub fn label(program: &Program, mut all: impl Iterator<Item = &'a Self> + Clone) -> String {
        let n = all.clone().map(|matrices| matrices.product.n * matrices.operands.len()).sum();
        let first = all.next().expect("a job has a product");
        let kernel = if first.product.turned { "vecmat" } else { "matvec" };
        Product { n, ..first.product }.label(kernel, &first.operands[0].name(program))
    }
}

/// A unit is one workgroup's rows and vectors. The units of each segment follow those of the one before.
pub struct Matvec<'a> {
    segments: Vec<Segment<'a>>,
    threads: usize,
    vectors: usize,
}

struct Segment<'a> {
    matrices: Matrices<'a>,
    shape: MatvecShape,
    units: Range<usize>,
}

impl<'a> Matvec<'a> {
    pub fn new(Context { program, caps, .. }: Context<'a>, job: &'a Job) -> Self {
        let (mut segments, mut vectors, mut end) = (Vec::new(), 1, 0);
        for matrices in job.with_companions().map(|job| Matrices::new(program, job)) {
            let (Product { m, n, k, masked, routing, .. }, operands) = (matrices.product, &matrices.operands);
            vectors = if routing.is_some() { 1 } else { m.div_ceil(m.div_ceil(4)) };

            let wanted = caps.tuning.matvec.unwrap_or_else(|| {
                tuning::matvec(operands[0].bits(program), n * m * operands.len(), k, m == 1 && !masked)
            });
            let chunk = operands[0].chunk(wanted.chunk);
            let shape = MatvecShape {
                // Without subgroups, every thread's sums pass through workgroup memory.
                threads: wanted
                    .threads
                    .min((k / chunk).next_power_of_two())
                    .clamp(32, if caps.subgroups.is_some() { 256 } else { 64 }),
                rows: wanted.rows.min(16 / vectors).div_ceil(operands.len()),
                unroll: (wanted.unroll * wanted.chunk).div_ceil(chunk * vectors),
                chunk,
            };
            let units = end..end + n.div_ceil(shape.rows) * m.div_ceil(vectors);
            end = units.end;
            segments.push(Segment { matrices, shape, units });
        }
        Self { threads: segments.iter().map(|segment| segment.shape.threads).max().unwrap_or(32), segments, vectors }
    }
}

impl Segment<'_> {
    /// Writes the functions for some `units` of this segment, counted from its first, and describes it to the template.
    fn describe(&self, b: &mut Builder, id: usize, units: Range<usize>, vectors: usize) -> minijinja::Value {
        let (Product { m, n, k, routing, .. }, MatvecShape { rows, chunk, unroll, .. }) =
            (self.matrices.product, self.shape);
        let vector_tiles = m.div_ceil(vectors);
        let outputs = [span(&wrapped(&units, vector_tiles), 1, vectors, m), span(&units, vector_tiles, rows, n)];
        let sources = routing.map_or(outputs[0].clone(), |routing| 0..routing.sources);
        let x = Operand::dense(&self.matrices.inputs[0], k);
        context! {
            id, rows, unroll,
            activations => b.operand(&format!("x{id}"), x, &sources, chunk),
            chunks => k / chunk,
            start => b.size(self.units.start),
            ..self.matrices.describe(b, id, &outputs, chunk)
        }
    }
}

impl Splittable for Matvec<'_> {
    fn units(&self) -> usize {
        self.segments.iter().map(|segment| segment.units.len()).sum()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Product { m, k, masked, routing, .. }, vectors) = (self.segments[0].matrices.product, self.vectors);
        let parts =
            self.segments.iter().enumerate().filter_map(|(id, segment)| {
                Some(segment.describe(&mut b, id, overlap(&units, &segment.units)?, vectors))
            });
        let segments = Vec::from_iter(parts);
        let most_sums = self
            .segments
            .iter()
            .map(|segment| segment.shape.rows * segment.matrices.operands.len() * vectors)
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
        let launch = Launch {
            label: Matrices::label(b.program, self.segments.iter().map(|segment| &segment.matrices)),
            workgroups: units.len(),
            work: (units.len() * most_sums) as u64 * (4 * k as u64 + b.cost),
            iterations: (k / 8 / self.threads) as u64,
        };
        b.finish("matvec.wgsl", variables, launch)
    }
}

/// Those of `units` that are in a `segment`, counted from its first.
pub(super) fn overlap(units: &Range<usize>, segment: &Range<usize>) -> Option<Range<usize>> {
    let (start, end) = (units.start.max(segment.start), units.end.min(segment.end));
    (start < end).then(|| start - segment.start..end - segment.start)
}
