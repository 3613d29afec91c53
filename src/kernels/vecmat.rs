//! A few vectors times a matrix that is stored with one row for each term of the sum.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Job, Splittable, Value, tuning};
use crate::graph::Product;
use minijinja::context;
use std::ops::Range;

const THREADS: usize = 128;
/// The chunks of a row that one workgroup takes.
const BAND: usize = 32;

/// How many partial sums a product is cut into: enough workgroups to fill the GPU, each with whole lists of rows.
pub fn parts(product: Product) -> usize {
    let wanted = (tuning::RESIDENT_THREADS / THREADS).div_ceil(product.m * product.n.div_ceil(8 * BAND));
    product.k.div_ceil(part_rows(product, wanted.max(product.k >> 15)))
}

fn part_rows(product: Product, parts: usize) -> usize {
    product.k.div_ceil(parts).next_multiple_of(THREADS)
}

/// A unit is one band of one vector's partial sum.
pub struct Vecmat<'a> {
    pub job: &'a Job,
    pub product: Product,
    pub inputs: &'a [Value],
}

impl Vecmat<'_> {
    fn weights(&self) -> Operand<'_> {
        Operand { parts: &self.inputs[self.product.weights()], format: self.product.format, len: self.product.n }
    }

    fn chunk(&self) -> usize {
        self.weights().chunk(8)
    }

    fn bands(&self) -> usize {
        self.product.n.div_ceil(BAND * self.chunk())
    }
}

impl Splittable for Vecmat<'_> {
    fn units(&self) -> usize {
        parts(self.product) * self.product.m * self.bands()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Product { m, n, k, masked, .. } = self.product;
        let (bands, part_rows) = (self.bands(), part_rows(self.product, parts(self.product)));
        let sums = span(&units, bands, 1, usize::MAX);
        let (own_parts, vectors) = (span(&sums, m, 1, usize::MAX), wrapped(&sums, m));
        let terms = [vectors.clone(), span(&own_parts, 1, part_rows, k)];
        let weights = b.operand("weights", self.weights(), &terms[1], self.chunk());
        b.loader("factor", self.inputs[0], &terms, &[k]);
        if masked {
            b.loader("keep", self.inputs[self.product.weights().end], &terms, &[k]);
        }
        b.epilogue(self.job, &[own_parts, vectors, 0..n], &[m, n]);

        let variables = context! {
            weights, masked, bands => b.size(bands), part_rows => b.size(part_rows),
            // The widest chunks would not fit in the least workgroup memory.
            threads => if self.chunk() > 16 { THREADS / 2 } else { THREADS },
            band => BAND,
            unroll => tuning::VECMAT_UNROLL,
            first => b.size(units.start),
            m => b.size(m),
            n => b.size(n),
            k => b.size(k),
        };
        let launch = Launch {
            label: self.product.label("vecmat", &self.weights().name(b.program)),
            workgroups: units.len(),
            work: (units.len() * part_rows * BAND * self.chunk()) as u64 * 5,
            iterations: part_rows as u64 / 2,
        };
        b.finish("vecmat.wgsl", variables, launch)
    }
}
