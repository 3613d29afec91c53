//! One vector times dense or quantized matrices, with the vector in workgroup memory. This is decoding's kernel.

use super::builder::{Launch, span, wrapped};
use super::index::Index;
use super::matvec::{Matrices, overlap};
use super::operand::{can_sum_apart, outlier_gap};
use super::{Builder, Built, Context, Core, Job, Splittable, Value, tuning};
use crate::graph::{Product, Routing};
use crate::plan::Caps;
use minijinja::context;
use std::ops::Range;

/// A unit is one workgroup's rows. The units of each segment follow those of the one before.
pub struct MatvecOne<'a> {
    prologue: Option<&'a Job>,
    segments: Vec<Segment<'a>>,
    threads: usize,
    lanes: usize,
}

struct Segment<'a> {
    matrices: Matrices<'a>,
    /// The values of a row that a lane takes at a time, and those of the vector that a thread makes ready.
    chunk: usize,
    piece: usize,
    integers: bool,
    /// The rows of a subgroup, how many it takes at a time, and the chunks of each in flight.
    share: usize,
    rows: usize,
    unroll: usize,
    units: Range<usize>,
}

impl<'a> MatvecOne<'a> {
    /// None if the job has several vectors for each matrix, or the adapter lacks what the kernel needs.
    pub fn new(context @ Context { program, caps, .. }: Context<'a>, job: &'a Job) -> Option<Self> {
        let all = Vec::from_iter(job.with_companions().map(|job| Matrices::new(program, job)));
        let Product { m, k, masked, routing, .. } = all[0].product;
        let lanes = caps.subgroup_size().filter(|_| (m == 1 || routing.is_some()) && caps.tuning.matvec.is_none())?;
        let all_rows: usize = all.iter().map(|matrices| m * matrices.product.n).sum();
        let threads = (tuning::ONE_VECTOR_SUBGROUPS * lanes).min(Caps::MAX_SUBGROUP_THREADS);
        let (subgroups, mut end) = (threads / lanes, 0);
        let takes_integers = |matrices: &Matrices| context.takes_integers(matrices.product, matrices.inputs[0]);
        let vector_bytes = k * if all.iter().all(takes_integers) { 2 } else { 4 };
        let segment = |matrices: Matrices<'a>| {
            let twins = matrices.operands.len();
            let chunk = matrices.operands[0].chunk(32);
            let steps = (k / chunk).div_ceil(lanes);
            let in_flight = tuning::one_vector_chunks(vector_bytes);
            let rows = tuning::one_vector_rows(all_rows, in_flight / steps, twins, matrices.operands[0].bits(program));
            let rows = if masked { 1 } else { rows.min(lanes) };
            let passes = tuning::one_vector_passes(all_rows.div_ceil(subgroups * rows), vector_bytes);
            let share = rows * passes.min(lanes.min(32) / rows);
            let units = end..end + m * matrices.product.n.div_ceil(subgroups * share);
            end = units.end;
            Segment {
                piece: matrices.operands[0].chunk(8),
                integers: takes_integers(&matrices),
                unroll: steps.div_ceil(steps.div_ceil(in_flight.div_ceil(rows * twins))),
                matrices,
                chunk,
                rows,
                share,
                units,
            }
        };
        let kernel = Self {
            prologue: job.prologue.as_deref(),
            segments: all.into_iter().map(segment).collect(),
            threads,
            lanes,
        };
        let most_rows = subgroups * kernel.most(|segment| segment.share);
        let words = 2 * kernel.most(Segment::chunks) + subgroups + if masked { subgroups + most_rows } else { 0 };
        let bytes = 16 * kernel.most(Segment::staged) + 4 * words;
        // A workgroup's rows cannot be split among dispatches, and it has many more than in the other kernel.
        let is_bound = (most_rows * k * 4) as u64 <= caps.max_binding_bytes;
        (is_bound && bytes.next_multiple_of(16) <= caps.workgroup_bytes).then_some(kernel)
    }

    /// In floats and without a norm to do, it gains nothing over the kernel for a few vectors.
    pub fn is_worthwhile(&self) -> bool {
        self.prologue.is_some() || self.has_integers()
    }

    fn has_integers(&self) -> bool {
        self.segments.iter().any(|segment| segment.integers)
    }

    fn most(&self, count: impl Fn(&Segment<'a>) -> usize) -> usize {
        self.segments.iter().map(count).fold(1, usize::max)
    }
}

impl Segment<'_> {
    fn chunks(&self) -> usize {
        self.matrices.product.k / self.chunk
    }

    /// The padding lets the threads that share a chunk store their words in different banks.
    fn pitch(&self) -> usize {
        self.chunks().next_multiple_of(8) + 2
    }

    /// The 16-byte words that the vector takes.
    fn staged(&self) -> usize {
        self.pitch() * self.chunk / if self.integers { 8 } else { 4 }
    }

    /// Writes the functions for some `units` of this segment, counted from its first, and describes it to the template.
    fn describe(&self, b: &mut Builder, id: usize, units: Range<usize>, subgroups: usize) -> minijinja::Value {
        let (Product { m, n, .. }, &Self { piece, integers, rows, unroll, .. }) = (self.matrices.product, self);
        let tiles = self.units.len() / m;
        let outputs = [span(&units, tiles, 1, m), span(&wrapped(&units, tiles), 1, subgroups * self.share, n)];
        context! {
            id, piece, integers, rows, unroll,
            sums_apart => can_sum_apart(self.matrices.product),
            outlier_gap => outlier_gap(self.matrices.product.k, integers),
            is_one_pass => self.share == rows,
            chunks => self.chunks(),
            pitch => self.pitch(),
            share => b.dimension(self.share),
            tiles => b.dimension(tiles),
            start => b.dimension(self.units.start),
            ..self.matrices.describe(b, id, &outputs, self.chunk)
        }
    }
}

impl Builder<'_> {
    /// Writes a function that gives eight consecutive elements of `value`, from where `locate` says.
    fn loader_of_eight(
        &mut self,
        name: &str,
        value: Value,
        axes: &[Range<usize>],
        locate: impl FnOnce(&[Index]) -> Index,
    ) {
        self.function(name, axes, ") -> array<vec4f, 2>", |b, indices| {
            let elements = b.neighbours(value, &locate(indices), 8);
            b.statement(&format!(
                "return array(vec4f({}), vec4f({}));",
                elements[..4].join(", "),
                elements[4..].join(", ")
            ));
        });
    }
}

impl Splittable for MatvecOne<'_> {
    fn units(&self) -> usize {
        self.segments.iter().map(|segment| segment.units.len()).sum()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (first, &Self { threads, lanes, .. }) = (&self.segments[0].matrices, self);
        let Product { m, k, masked, routing, .. } = first.product;
        b.has_fixed_dimensions = self.has_integers() && m <= tuning::ONE_TOKEN_EXPERTS && units.len() == self.units();
        let stages = match self.prologue {
            Some(Job { core: Core::Rows { stages, .. }, .. }) => &stages[..],
            _ => &[],
        };
        let axes = [0..routing.map_or(1, |Routing { sources, .. }| sources), 0..k / 8];
        for (number, &stage) in stages.iter().enumerate() {
            b.loader_of_eight(&format!("terms{number}_of"), b.program.nodes[stage].inputs[0], &axes[1..], |at| {
                &at[0] * 8
            });
            b.provided.insert(stage, format!("total{number}"));
        }
        b.loader_of_eight("vector_at", first.inputs[0], &axes, |at| &at[0] * k as i64 + &(&at[1] * 8));
        let kept = self.prologue.filter(|prologue| !prologue.outputs.is_empty()).map(|prologue| {
            b.function("store_kept", std::slice::from_ref(&(0..k)), ")", |b, at| {
                b.store_outputs(prologue, &at[0], false)
            });
            b.dimension(if units.start == 0 { k } else { 0 })
        });

        let parts = self.segments.iter().enumerate().filter_map(|(id, segment)| {
            Some(segment.describe(&mut b, id, overlap(&units, &segment.units)?, threads / lanes))
        });
        let segments = Vec::from_iter(parts);
        // wgpu's checks cost decoding 4% of its speed on an H200.
        b.go_unchecked();
        let variables = context! {
            segments, threads, lanes, k, masked, kept,
            stages => stages.len(),
            most_share => self.most(|segment| segment.share),
            routed => routing.is_some(),
            integers => self.has_integers(),
            most_staged => self.most(Segment::staged),
            most_chunks => self.most(Segment::chunks),
            first => b.dimension(units.start),
            workgroups => b.dimension(units.len()),
        };
        let rows = self.most(|segment| segment.share * segment.matrices.operands.len()) * threads / lanes;
        let launch = Launch {
            label: Matrices::label(b.program, self.segments.iter().map(|segment| &segment.matrices)),
            workgroups: units.len(),
            work: (units.len() * k) as u64 * (4 * rows as u64 + b.cost / 8),
            iterations: (14 * self.most(|segment| segment.share * segment.chunks().div_ceil(lanes)) + 128) as u64,
        };
        b.finish("matvec_one.wgsl", variables, launch)
    }
}
