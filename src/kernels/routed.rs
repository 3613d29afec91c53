//! Experts that each have only a few vectors, times narrow codes, in integers.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Context, Job, Splittable, Value, tuning};
use crate::graph::{Product, Routing};
use crate::plan::Caps;
use minijinja::context;
use std::ops::Range;

/// The rows of a workgroup, and the threads that share a column. The template relies on their being the same.
const TEAM: usize = 8;

/// A unit is a strip of columns in a band of rows. Each tile of the routing's table has a few bands.
pub struct Routed<'a> {
    job: &'a Job,
    product: Product,
    inputs: &'a [Value],
    routing: Routing,
    tile_rows: usize,
    lanes: usize,
}

impl<'a> Routed<'a> {
    /// None unless the rows are grouped by expert, few to each, and can be multiplied in integers.
    pub fn new(context: Context, job: &'a Job, product: Product, inputs: &'a [Value]) -> Option<Self> {
        let routing = product.routing.filter(|routing| product.m <= tuning::ROUTED_MAX_ROWS * routing.experts)?;
        let lanes = context.caps.subgroup_size().filter(|&lanes| lanes >= TEAM)?;
        let kernel = Self { job, product, inputs, routing, tile_rows: routing.tile_rows?, lanes };
        context.takes_integers(product, inputs[0]).then_some(kernel)
    }

    fn threads(&self) -> usize {
        tuning::ROUTED_THREADS.clamp(self.lanes, Caps::MAX_SUBGROUP_THREADS)
    }

    fn columns(&self) -> usize {
        self.threads() / TEAM * tuning::ROUTED_COLUMNS
    }
}

impl Splittable for Routed<'_> {
    fn units(&self) -> usize {
        self.routing.tiles(self.product.m) * self.tile_rows / TEAM * self.product.n.div_ceil(self.columns())
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Product { m, n, k, format, .. }, Routing { sources, experts, .. }) = (self.product, self.routing);
        let (bands, strips) = (self.tile_rows / TEAM, n.div_ceil(self.columns()));
        let own_columns = span(&wrapped(&units, strips), 1, self.columns(), n);
        let extras = &self.inputs[self.product.weights().end..];
        let places = [span(&units, bands * strips, 1, usize::MAX), 0..1 + self.tile_rows];
        b.loader("source_of", extras[0], std::slice::from_ref(&(0..m)), &[]);
        b.loader("table", extras[1], &places, &[1 + self.tile_rows]);

        let weights = Operand { parts: &self.inputs[self.product.weights()], format, len: k };
        let (chunk, weight_rows) = (weights.chunk(32), own_columns.start..(experts - 1) * n + own_columns.end);
        let left = b.operand("left", Operand { parts: &self.inputs[..1], format: None, len: k }, &(0..sources), 8);
        let right = b.operand("right", weights, &weight_rows, chunk);
        b.epilogue(self.job, &[0..m, own_columns], &[n]);

        b.go_unchecked();
        let steps = k.div_ceil(TEAM * chunk);
        let variables = context! {
            left, right, bands,
            threads => self.threads(),
            lanes => self.lanes,
            share => tuning::ROUTED_COLUMNS,
            piece => weights.chunk(8),
            ragged => !k.is_multiple_of(TEAM * chunk),
            first => b.size(units.start),
            n => b.size(n),
            steps => b.size(steps),
            strips => b.size(strips),
        };
        let launch = Launch {
            label: self.product.label("matvec", &weights.name(b.program)),
            workgroups: units.len(),
            work: (units.len() * TEAM * self.columns()) as u64 * (k as u64 + b.cost),
            iterations: steps as u64,
        };
        b.finish("routed.wgsl", variables, launch)
    }
}
