//! A few vectors times a matrix that is stored with one row for each term of the sum.

use super::builder::{Launch, span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, Job, Splittable, Value, tuning};
use crate::graph::Product;
use minijinja::context;
use std::ops::Range;

/// The chunks of a row that one workgroup takes, at most: the template needs 8 threads for each.
const MAX_BAND: usize = 32;
const MIN_THREADS: usize = 8 * MAX_BAND;
/// The rows that a thread tests in one round: it has a bit for each.
const MAX_TESTS: usize = 32;
/// Keeps a thread within every adapter's cap on loops.
const MAX_PART_ROWS: usize = 1 << 15;

fn chunk(product: Product) -> usize {
    Operand { parts: &[], format: product.format, len: product.n }.chunk(tuning::VECMAT_CHUNK)
}

/// The chunks of a row that one workgroup takes: as many as still leave enough workgroups.
fn band(product: Product) -> usize {
    let columns = (product.m * product.n / tuning::BUSY_WORKGROUPS).max(tuning::VECMAT_COLUMNS);
    (1 << (columns / chunk(product)).ilog2()).min(MAX_BAND)
}

/// How many workgroups share the columns. Each reads all of its vector.
pub fn bands(product: Product) -> usize {
    product.n.div_ceil(band(product) * chunk(product))
}

/// How many partial sums a product is cut into.
pub fn parts(product: Product) -> usize {
    let workgroups = product.m * bands(product);
    let wanted = if workgroups >= tuning::VECMAT_WHOLE { 1 } else { tuning::BUSY_WORKGROUPS / workgroups };
    wanted.min(product.k / 1024).max(product.k.div_ceil(MAX_PART_ROWS))
}

/// A unit is one band of one vector's partial sum.
pub struct Vecmat<'a> {
    pub job: &'a Job,
    pub product: Product,
    pub inputs: &'a [Value],
}

impl Splittable for Vecmat<'_> {
    fn units(&self) -> usize {
        parts(self.product) * self.product.m * bands(self.product)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let product @ Product { m, n, k, masked, format, .. } = self.product;
        // Neighbouring rows are tested together, where that lets their scores be loaded together.
        let run = if k.is_multiple_of(8) { 8 } else { 1 };
        let (chunk, band, bands, part_rows) =
            (chunk(product), band(product), bands(product), k.div_ceil(parts(product)).next_multiple_of(run));
        let sums = span(&units, bands, 1, usize::MAX);
        let (own_parts, vectors) = (span(&sums, m, 1, usize::MAX), wrapped(&sums, m));
        let terms = [vectors.clone(), span(&own_parts, 1, part_rows, k)];
        let matrix = Operand { parts: &self.inputs[product.weights()], format, len: n };
        let weights = b.operand("weights", matrix, &terms[1], chunk);
        b.loader("factor", self.inputs[0], &terms, &[k]);
        if masked {
            let runs = [vectors.clone(), span(&terms[1], run, 1, usize::MAX)];
            b.function("keeps", &runs, ") -> u32", |b, at| {
                let first = &at[0] * k as i64 + &(&at[1] * run as i64);
                let keeps = b.neighbours(self.inputs[product.weights().end], &first, run);
                let bits = Vec::from_iter(keeps.iter().zip(0..).map(|(keep, i)| format!("(u32({keep}) << {i}u)")));
                b.statement(&format!("return {};", bits.join(" | ")));
            });
        }
        b.epilogue(self.job, &[own_parts, vectors, 0..n], &[m, n]);

        // A thread takes just over 9 words of workgroup memory. Wide chunks take many registers, and a short list
        // leaves most threads idle.
        let most =
            b.caps.max_threads.min(b.caps.workgroup_bytes / 40).min(if masked || chunk > 16 { 512 } else { 1024 });
        let threads = (part_rows * band / 8).next_power_of_two().min(1 << most.ilog2()).max(MIN_THREADS);
        b.go_unchecked();
        let variables = context! {
            weights, masked, threads, band, run,
            tests => part_rows.div_ceil(threads).next_multiple_of(run).min(MAX_TESTS),
            unroll => tuning::VECMAT_UNROLL,
            bands => b.size(bands),
            part_rows => b.size(part_rows),
            first => b.size(units.start),
            m => b.size(m),
            n => b.size(n),
            k => b.size(k),
        };
        let launch = Launch {
            label: product.label("vecmat", &matrix.name(b.program)),
            workgroups: units.len(),
            work: (units.len() * part_rows * band * chunk) as u64 * 5,
            iterations: part_rows as u64 / 2,
        };
        b.finish("vecmat.wgsl", variables, launch)
    }
}
