//! The tiled matrix product, on matrix units where the adapter has them and the activations are a half type.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Context, Job, Splittable, Value, tuning};
use crate::graph::{DType, Product, Routing};
use crate::plan::TileShape;
use minijinja::context;
use std::ops::Range;

/// The most scaled passes of `shaders/gemm_scaling.wgsl`: one for each 28 exponents, and one for what is not finite.
const MAX_BANDS: usize = 11;

/// A unit is one tile of the output. Tiles lie in bands of rows and in strips of columns.
pub struct Gemm<'a> {
    job: &'a Job,
    product: Product,
    inputs: &'a [Value],
    shape: TileShape,
    /// The side of the matrix units' fragments, if they are used.
    fragment: Option<usize>,
}

impl TileShape {
    fn bytes(self, fragment: Option<usize>) -> usize {
        let Self { rows, columns, depth, down, across } = self;
        match fragment {
            Some(side) => (rows + columns) * (2 * depth + 24) + 4 * (rows + down * across * side * side) + 32,
            None => (rows + columns) * (4 * depth + 16) + 32,
        }
    }
}

impl<'a> Gemm<'a> {
    pub fn new(Context { program, caps, .. }: Context, job: &'a Job, product: Product, inputs: &'a [Value]) -> Self {
        let is_half = job.anchors().all(|anchor| program.ty(anchor).dtype != DType::F32);
        let fragment = caps.matrix_side.filter(|_| is_half);
        let least_depth = product.format.map_or(16, |format| format.spec().aligned_values());
        let height = product.routing.map(|routing| routing.tile_rows.unwrap_or(16));

        let shapes = caps.tuning.tile.into_iter().chain(tuning::tiles(fragment).iter().copied());
        let shapes = shapes.map(|shape| TileShape { depth: shape.depth.max(least_depth), ..shape });
        let suits = |shape: &TileShape| {
            height.map_or(shape.rows <= product.m.next_power_of_two().max(16), |rows| shape.rows == rows)
        };
        let candidates: Vec<_> =
            shapes.filter(suits).filter(|shape| shape.bytes(fragment) <= caps.workgroup_bytes).collect();
        let with = |shape: &TileShape| Self { job, product, inputs, shape: *shape, fragment };
        // Smaller tiles read more, so they are worth it only to fill the GPU, and only down to 32 rows.
        let is_enough =
            |gemm: &Self| gemm.units() >= tuning::BUSY_WORKGROUPS || gemm.shape.rows * gemm.shape.columns <= 32 * 64;
        candidates
            .iter()
            .map(with)
            .find(is_enough)
            .unwrap_or_else(|| with(candidates.last().expect("the smallest tiles always fit")))
    }

    fn bands(&self) -> usize {
        self.product.routing.map_or(self.product.m.div_ceil(self.shape.rows), |routing| routing.tiles(self.product.m))
    }
}

impl Splittable for Gemm<'_> {
    fn units(&self) -> usize {
        self.product.batch * self.bands() * self.product.n.div_ceil(self.shape.columns)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Product { batch, m, n, k, format, routing, .. } = self.product;
        let TileShape { rows, columns, depth, down, across } = self.shape;
        let (bands, strips) = (self.bands(), n.div_ceil(columns));
        let (own_bands, own_columns) =
            (span(&units, strips, 1, usize::MAX), span(&wrapped(&units, strips), 1, columns, n));
        let first_row = |band: usize| band / bands * m + m.min(band % bands * rows);
        let (mut outputs, mut matrices) =
            (first_row(own_bands.start)..first_row(own_bands.end), span(&own_bands, bands, 1, batch));
        let mut sources = outputs.clone();
        if let Some(Routing { sources: all, experts, tile_rows }) = routing {
            let extras = &self.inputs[self.product.weights().end..];
            (outputs, sources, matrices) = (0..m, 0..all, 0..experts);
            b.loader("source_of", extras[0], std::slice::from_ref(&outputs), &[]);
            match tile_rows {
                Some(_) => b.loader("table", extras[1], &[own_bands, 0..1 + rows], &[1 + rows]),
                None => b.loader("expert_of", extras[1], &[own_bands], &[]),
            }
        }

        let subgroups = b.caps.subgroups.clone().unwrap_or(32..=32);
        let threads = if self.fragment.is_some() { down * across * subgroups.end().max(&32) } else { 256 };
        let weights = Operand::weights(self.product, self.inputs);
        let weight_rows = matrices.start * n + own_columns.start..(matrices.end - 1) * n + own_columns.end;
        let left = b.operand("left", Operand::dense(&self.inputs[0], k), &sources, 8);
        let right = b.operand("right", weights, &weight_rows, weights.chunk((columns * depth / threads).min(depth)));
        b.epilogue(self.job, &[outputs, own_columns], &[n]);

        // wgpu's checks cost this kernel 15 to 20% of its speed on an H200.
        b.go_unchecked();
        if self.fragment.is_some() {
            b.directives += "enable f16;\nenable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        }
        let ahead = tuning::steps_ahead(rows, format.is_some());
        let variables = context! {
            ahead, left, right, threads, rows, columns, depth, down, across,
            fragment => self.fragment,
            spare_subgroups => threads > down * across * subgroups.start(),
            routing => routing.map(|routing| if routing.tile_rows.is_some() { "tiled" } else { "direct" }),
            ragged => !k.is_multiple_of(depth * ahead),
            first => b.size(units.start),
            m => b.size(m),
            n => b.size(n),
            steps => b.size(k.div_ceil(depth)),
            bands => b.size(bands),
            strips => b.size(strips),
        };
        let passes = 1 + usize::from(self.product.skips_zeros) + if self.fragment.is_some() { MAX_BANDS } else { 0 };
        let launch = Launch {
            label: self.product.label("gemm", &weights.name(b.program)),
            workgroups: units.len(),
            work: (units.len() * rows * columns) as u64
                * (k as u64 / if self.fragment.is_some() { 16 } else { 4 } + b.cost / 16),
            iterations: (passes * (k.div_ceil(depth) + 512)) as u64,
        };
        b.finish("gemm.wgsl", variables, launch)
    }
}
