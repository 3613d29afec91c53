//! A few vectors times a matrix that is stored with one row for each term of the sum.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Job, Splittable, Value, tuning};
use crate::graph::Product;
use crate::plan::Caps;
use minijinja::context;
use std::ops::Range;

/// Each thread ends with the sum of one column, so a band has at most this many.
const THREADS: usize = 256;
/// Keeps a thread within every adapter's cap on loops.
const MAX_SLICE_ROWS: usize = 1 << 15;
/// With more, rounding their length up could leave the last one empty.
const MAX_SLICES: usize = tuning::VECMAT_ROWS / 4;

// Each thread of a sliced product has one word of scratch.
const _: () = assert!(4 * THREADS * tuning::VECMAT_WORKGROUPS <= Caps::SCRATCH_BYTES);

fn chunk(product: Product) -> usize {
    Operand { parts: &[], format: product.format, len: product.n }.chunk(tuning::VECMAT_CHUNK)
}

/// The chunks of a row that one workgroup takes: as many as still leave enough workgroups.
fn band(product @ Product { m, n, k, .. }: Product) -> usize {
    let columns = m * n * k.div_ceil(tuning::VECMAT_ROWS) / tuning::VECMAT_WORKGROUPS;
    1 << (columns.clamp(tuning::VECMAT_COLUMNS, THREADS) / chunk(product)).ilog2()
}

/// How many workgroups share the columns. Each reads all of its vector.
pub fn bands(product: Product) -> usize {
    product.n.div_ceil(band(product) * chunk(product))
}

/// Into how many slices the rows are cut, to fill the GPU.
fn slices(product: Product) -> usize {
    let most = (product.k / tuning::VECMAT_ROWS).min(tuning::VECMAT_WORKGROUPS / (product.m * bands(product)));
    1 << most.clamp(1, MAX_SLICES).ilog2()
}

/// How many partial sums a product gives, for another dispatch to add up.
///
/// Workgroups add up their slices themselves if one dispatch can have them all, and bind whatever they read: some
/// array of at most `largest_bytes`.
pub fn parts(product: Product, caps: &Caps, largest_bytes: u64) -> usize {
    let (slices, least) = (slices(product), product.k.div_ceil(MAX_SLICE_ROWS));
    let fits = largest_bytes <= caps.max_binding_bytes && slices as u64 <= caps.max_workgroups;
    if fits && least <= slices { 1 } else { slices.max(least) }
}

/// A unit is one band of one vector's partial sum, with all its slices.
pub struct Vecmat<'a> {
    pub job: &'a Job,
    pub product: Product,
    pub inputs: &'a [Value],
}

impl Vecmat<'_> {
    fn parts(&self) -> usize {
        self.job.len / (self.product.m * self.product.n)
    }
}

impl Splittable for Vecmat<'_> {
    fn units(&self) -> usize {
        self.parts() * self.product.m * bands(self.product)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let product @ Product { m, n, k, masked, format, .. } = self.product;
        // Neighbouring rows are tested together, where that lets their scores be loaded together.
        let run = if k.is_multiple_of(4) { 4 } else { 1 };
        let (chunk, band, bands) = (chunk(product), band(product), bands(product));
        let slices = if self.parts() == 1 { slices(product) } else { 1 };
        let slice_rows = k.div_ceil(self.parts() * slices).next_multiple_of(run);
        let sums = span(&units, bands, 1, usize::MAX);
        let (own_parts, vectors) = (span(&sums, m, 1, usize::MAX), wrapped(&sums, m));
        let terms = [vectors.clone(), span(&own_parts, 1, slices * slice_rows, k)];
        let matrix = Operand { parts: &self.inputs[product.weights()], format, len: n };
        let weights = b.operand("weights", matrix, &terms[1], chunk);
        // For each row of a run, the bits of its factor and whether it is kept.
        let runs = [vectors.clone(), span(&terms[1], run, 1, usize::MAX)];
        b.function("terms_of", &runs, &format!(") -> array<vec2u, {run}>"), |b, at| {
            let first = &at[0] * k as i64 + &(&at[1] * run as i64);
            let factors = b.neighbours(self.inputs[0], &first, run);
            let keeps = if masked {
                b.neighbours(self.inputs[product.weights().end], &first, run)
            } else {
                vec!["true".into(); run]
            };
            let terms =
                factors.iter().zip(keeps).map(|(factor, keep)| format!("vec2(bitcast<u32>({factor}), u32({keep})), "));
            b.statement(&format!("return array({});", String::from_iter(terms)));
        });
        b.epilogue(self.job, &[own_parts, vectors, 0..n], &[m, n]);

        b.needs_scratch = slices > 1;
        b.go_unchecked();
        let variables = context! {
            weights, masked, band, run, slices,
            threads => THREADS,
            unroll => tuning::VECMAT_UNROLL,
            bands => b.divisor(bands),
            slice_rows => b.size(slice_rows),
            first => b.size(units.start),
            m => b.divisor(m),
            n => b.size(n),
            k => b.size(k),
        };
        let launch = Launch {
            label: product.label("vecmat", &matrix.name(b.program)),
            workgroups: units.len() * slices,
            work: (units.len() * slices * slice_rows * band * chunk) as u64 * 5,
            iterations: slice_rows as u64 / 2 + 16,
        };
        b.finish("vecmat.wgsl", variables, launch)
    }
}
