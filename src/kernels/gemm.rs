//! The tiled matrix product, for any shapes and strides.

use super::builder::{Launch, span, wrapped};
use super::{Builder, Built, Job, Splittable, Value};
use crate::graph::Product;
use minijinja::context;
use std::ops::Range;

const TILE: usize = 64;

/// A unit is one tile of the output.
pub struct Gemm<'a> {
    pub job: &'a Job,
    pub product: Product,
    pub inputs: &'a [Value],
}

impl Splittable for Gemm<'_> {
    fn units(&self) -> usize {
        self.product.batch * self.product.m.div_ceil(TILE) * self.product.n.div_ceil(TILE)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Product { batch, m, n, k, .. } = self.product;
        let (tiles_m, tiles_n) = (m.div_ceil(TILE), n.div_ceil(TILE));
        let bands = span(&units, tiles_n, 1, usize::MAX);
        let batches = span(&bands, tiles_m, 1, batch);
        let rows = span(&wrapped(&bands, tiles_m), 1, TILE, m);
        let columns = span(&wrapped(&units, tiles_n), 1, TILE, n);
        b.loader("left", self.inputs[0], &[batches.clone(), rows.clone(), 0..k], &[m, k]);
        b.loader("right", self.inputs[1], &[batches.clone(), columns.clone(), 0..k], &[n, k]);
        b.epilogue(self.job, &[batches, rows, columns], &[m, n]);

        let variables = context! {
            first => b.size(units.start),
            m => b.size(m),
            n => b.size(n),
            k => b.size(k),
            tiles_m => b.size(tiles_m),
            tiles_n => b.size(tiles_n),
            left_along_k => b.program.runs_along_last_axis(self.inputs[0]),
            right_along_k => b.program.runs_along_last_axis(self.inputs[1]),
        };
        let launch = Launch {
            label: format!("gemm {batch}x{m}x{n}x{k}"),
            workgroups: units.len(),
            work: (units.len() * TILE * TILE) as u64 * (2 * k as u64 + b.cost),
            iterations: k.div_ceil(16) as u64 + 16,
        };
        b.finish("gemm.wgsl", variables, launch)
    }
}
