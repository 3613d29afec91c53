//! A few vectors times matrices that are stored with one row for each term of the sum.

use super::builder::{Launch, span, wrapped};
use super::matvec::{Matrices, overlap};
use super::{Builder, Built, Context, Job, Splittable, tuning};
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
/// The workgroup memory for rounds in which each thread tests 8 rows, not 4.
const LONG_ROUND_BYTES: usize = 70 * THREADS;

// Each thread of a sliced product has one word of scratch.
const _: () = assert!(4 * THREADS * tuning::VECMAT_WORKGROUPS <= Caps::SCRATCH_BYTES);

/// The columns that one workgroup takes: as many as still leave enough workgroups.
fn band_columns(Product { m, n, k, .. }: Product) -> usize {
    let columns = m * n * k.div_ceil(tuning::VECMAT_ROWS) / tuning::VECMAT_WORKGROUPS;
    1 << columns.clamp(tuning::VECMAT_COLUMNS, THREADS).ilog2()
}

/// How many workgroups share the columns. Each reads all of its vector.
pub fn bands(product: Product) -> usize {
    product.n.div_ceil(band_columns(product))
}

/// Into how many slices `k` rows are cut, so that these `units` fill the GPU.
fn slices(k: usize, units: usize) -> usize {
    1 << (k / tuning::VECMAT_ROWS).min(tuning::VECMAT_WORKGROUPS / units).clamp(1, MAX_SLICES).ilog2()
}

/// How many partial sums a product gives, for another dispatch to add up.
///
/// Workgroups add up their slices themselves if one dispatch can have them all, and bind whatever they read: some
/// array of at most `largest_bytes`.
pub fn parts(product @ Product { m, k, .. }: Product, caps: &Caps, largest_bytes: u64) -> usize {
    let (slices, least) = (slices(k, m * bands(product)), k.div_ceil(MAX_SLICE_ROWS));
    let fits = largest_bytes <= caps.max_binding_bytes && slices as u64 <= caps.max_workgroups;
    if fits && least <= slices { 1 } else { slices.max(least) }
}

/// Whether `job`, which does `product`, may share a dispatch, and so get other slices than it would alone.
pub fn can_share(job: &Job, Product { m, n, k, .. }: Product) -> bool {
    job.len == m * n && k <= MAX_SLICE_ROWS
}

/// A unit is one band of one vector's partial sum, with all its slices. The units of each segment follow those of the
/// one before.
pub struct Vecmat<'a> {
    segments: Vec<(Matrices<'a>, Range<usize>)>,
    /// The product by all the matrices, side by side.
    whole: Product,
    parts: usize,
    slices: usize,
}

impl<'a> Vecmat<'a> {
    pub fn new(Context { program, caps, .. }: Context<'a>, job: &'a Job) -> Self {
        let all = Vec::from_iter(job.with_companions().map(|job| Matrices::new(program, job)));
        let whole = Product { n: all.iter().map(|matrices| matrices.product.n).sum(), ..all[0].product };
        let (parts, mut end) = (job.len / (whole.m * all[0].product.n), 0);
        let segment = |matrices: Matrices<'a>| {
            let units = end..end + parts * whole.m * matrices.product.n.div_ceil(band_columns(whole));
            end = units.end;
            (matrices, units)
        };
        let segments = all.into_iter().map(segment).collect();
        let slices = if parts == 1 { slices(whole.k, end).min(1 << caps.max_workgroups.ilog2()) } else { 1 };
        Self { segments, whole, parts, slices }
    }

    /// Neighbouring rows are tested together, where that lets their scores be loaded together.
    fn run(&self) -> usize {
        if self.whole.k.is_multiple_of(4) { 4 } else { 1 }
    }

    fn slice_rows(&self) -> usize {
        self.whole.k.div_ceil(self.parts * self.slices).next_multiple_of(self.run())
    }

    /// Whether a slice has more rows than a short round.
    fn is_long(&self) -> bool {
        self.slice_rows() > 4 * THREADS
    }

    /// Writes the functions for some `units` of a segment, counted from its first, and describes it to the template.
    fn describe(&self, b: &mut Builder, id: usize, units: Range<usize>) -> minijinja::Value {
        let ((matrices, own_units), run, columns) = (&self.segments[id], self.run(), band_columns(self.whole));
        let Matrices { job, product: product @ Product { m, n, k, masked, .. }, inputs, .. } = *matrices;
        let operand = matrices.operands[0];
        let chunk = operand.chunk(tuning::vecmat_chunk(operand.bits(b.program), self.is_long()));
        let bands = n.div_ceil(columns);
        let sums = span(&units, bands, 1, usize::MAX);
        let (own_parts, vectors) = (span(&sums, m, 1, usize::MAX), wrapped(&sums, m));
        let rows = span(&own_parts, 1, self.slices * self.slice_rows(), k);
        let weights = matrices.describe_weights(b, id, &rows, chunk);
        // For each row of a run, the bits of its factor and whether it is kept.
        let runs = [vectors.clone(), span(&rows, run, 1, usize::MAX)];
        b.function(&format!("terms{id}_of"), &runs, &format!(") -> array<vec2u, {run}>"), |b, at| {
            let first = &at[0] * k as i64 + &(&at[1] * run as i64);
            let factors = b.neighbours(inputs[0], &first, run);
            let keeps = if masked {
                b.neighbours(inputs[product.weights().end], &first, run)
            } else {
                vec!["true".into(); run]
            };
            let terms =
                factors.iter().zip(keeps).map(|(factor, keep)| format!("vec2(bitcast<u32>({factor}), u32({keep})), "));
            b.statement(&format!("return array({});", String::from_iter(terms)));
        });
        let own_columns = span(&wrapped(&units, bands), 1, columns, n);
        b.named_epilogue(&format!("store{id}"), job, &[own_parts, vectors, own_columns], &[m, n]);
        context! {
            id,
            band => columns / chunk,
            bands => b.divisor(bands),
            start => if id == 0 { "0u".into() } else { b.size(own_units.start) },
            n => b.size(n),
            ..weights
        }
    }
}

impl Splittable for Vecmat<'_> {
    fn units(&self) -> usize {
        self.segments.iter().map(|segment| segment.1.len()).sum()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Product { m, k, masked, .. }, slices, slice_rows) = (self.whole, self.slices, self.slice_rows());
        let own = self.segments.iter().enumerate();
        let segments = Vec::from_iter(
            own.filter_map(|(id, segment)| Some(self.describe(&mut b, id, overlap(&units, &segment.1)?))),
        );
        b.needs_scratch = slices > 1;
        b.go_unchecked();
        let variables = context! {
            segments, masked, slices,
            run => self.run(),
            tests => if self.is_long() && b.caps.workgroup_bytes >= LONG_ROUND_BYTES { 8 } else { 4 },
            threads => THREADS,
            unroll => tuning::VECMAT_UNROLL,
            slice_rows => b.size(slice_rows),
            first => b.size(units.start),
            m => b.divisor(m),
            k => b.size(k),
        };
        let launch = Launch {
            label: Matrices::label(b.program, self.segments.iter().map(|segment| &segment.0)),
            workgroups: units.len() * slices,
            work: (units.len() * slices * slice_rows * band_columns(self.whole)) as u64 * 5,
            iterations: slice_rows as u64 / 2 + 128,
        };
        b.finish("vecmat.wgsl", variables, launch)
    }
}
