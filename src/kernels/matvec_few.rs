//! A few vectors times narrow codes, in integers: a small batch, or experts that each have only a few rows.

use super::builder::{Launch, span, wrapped};
use super::matvec::Matrices;
use super::operand::{Operand, outlier_gap};
use super::{Builder, Built, Context, Job, Program, Splittable, Value, tuning};
use crate::graph::Product;
use crate::plan::Caps;
use minijinja::context;
use std::ops::Range;

/// The rows of a workgroup, and the most threads that share a column.
const BAND: usize = 8;
const THREADS: usize = Caps::MAX_SUBGROUP_THREADS;
/// The columns that a team has at a time, of one matrix or of twins. A third would take too many registers.
const TEAM_COLUMNS: usize = 2;
/// The workgroup memory that each chunk of a slab takes, at most.
const CHUNK_BYTES: usize = 640;

/// Whether this kernel does `product` of these `vectors`.
pub fn takes(context: Context, product: Product, vectors: Value) -> bool {
    let Product { batch, m, turned, masked, routing, .. } = product;
    let is_few = match routing {
        Some(routing) => routing.tile_rows.is_some() && m <= tuning::FEW_ROWS_OF_EXPERTS * routing.experts,
        None => {
            let is_plain = batch == 1 && !turned && !masked && fits_one_binding(context.caps, product);
            let is_faster = tuning::FEW_VECTORS.contains(&m) && workgroups(product) >= tuning::BUSY_WORKGROUPS;
            is_plain && is_faster && context.caps.tuning.matvec.is_none()
        }
    };
    is_few
        && iterations(product.k) <= context.caps.max_iterations
        && context.caps.subgroup_size().is_some_and(|lanes| lanes >= BAND)
        && context.takes_integers(product, vectors)
}

/// The most loop iterations in one thread, which it takes if every row has outliers: a team has at least 4 threads, and
/// each of them loops over the pieces of its chunks.
fn iterations(terms: usize) -> u64 {
    ((BAND * TEAM_COLUMNS + 1) * (terms / 16 + 8)) as u64
}

/// Whether it can do a twin too. A routed product binds all its experts, which may take many windows.
pub fn takes_twin(context: Context, product: Product, vectors: Value) -> bool {
    takes(context, product, vectors) && fits_one_binding(context.caps, product)
}

/// A code is under a byte.
fn fits_one_binding(caps: &Caps, Product { n, k, routing, .. }: Product) -> bool {
    (routing.map_or(1, |routing| routing.experts) * n * k) as u64 <= caps.max_binding_bytes
}

/// About how many workgroups `product` has work for, with the largest teams.
fn workgroups(Product { m, n, routing, .. }: Product) -> usize {
    routing.map_or(m.div_ceil(BAND), |routing| routing.experts) * n / (THREADS / BAND * TEAM_COLUMNS)
}

/// A unit is a strip of columns in a band of rows. Each tile of a routing's table has a few bands.
pub struct MatvecFew<'a> {
    matrices: Matrices<'a>,
    /// The tiles of the routing's table, and the rows of each.
    table: Option<(usize, usize)>,
    team: usize,
}

impl<'a> MatvecFew<'a> {
    pub fn new(program: &'a Program, job: &'a Job) -> Self {
        let matrices @ Matrices { product, .. } = Matrices::new(program, job);
        let table = product.routing.and_then(|routing| Some((routing.tiles(product.m), routing.tile_rows?)));
        Self { table, team: tuning::few_team(matrices.operands.len() * workgroups(product)), matrices }
    }

    /// The columns of each matrix in a strip.
    fn columns(&self) -> usize {
        THREADS / self.team * TEAM_COLUMNS / self.matrices.operands.len()
    }

    fn strips(&self) -> usize {
        self.matrices.product.n.div_ceil(self.columns())
    }
}

impl Splittable for MatvecFew<'_> {
    fn units(&self) -> usize {
        self.table.map_or(self.matrices.product.m, |(tiles, rows)| tiles * rows).div_ceil(BAND) * self.strips()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Matrices { job, product, inputs, ref operands } = self.matrices;
        let (Product { m, n, k, routing, .. }, twins) = (product, operands.len());
        let (strips, columns, team) = (self.strips(), self.columns(), self.team);
        let (bands, own_columns) = (span(&units, strips, 1, usize::MAX), span(&wrapped(&units, strips), 1, columns, n));
        let (mut rows, mut experts) = (span(&bands, 1, BAND, m), 1);
        let mut sources = rows.clone();
        if let Some((routing, (tiles, tile_rows))) = routing.zip(self.table) {
            let extras = &inputs[product.weights().end..];
            (rows, sources, experts) = (0..m, 0..routing.sources, routing.experts);
            b.loader("source_of", extras[0], std::slice::from_ref(&rows), &[]);
            b.loader("table", extras[1], &[wrapped(&bands, tiles), 0..1 + tile_rows], &[1 + tile_rows]);
        }

        b.has_fixed_dimensions = true;
        let (chunk, weight_rows) = (operands[0].chunk(32), own_columns.start..(experts - 1) * n + own_columns.end);
        let left = b.operand("left", Operand::dense(&inputs[0], k), &sources, 8);
        let weights = self.matrices.describe_weights(&mut b, 0, &weight_rows, chunk);
        b.epilogue(job, &[rows, own_columns], &[n]);

        b.go_unchecked();
        let steps = k.div_ceil(team * chunk);
        let slabs = steps.div_ceil(tuning::FEW_SLAB_CHUNKS.min(b.caps.workgroup_bytes / CHUNK_BYTES) / team);
        let variables = context! {
            left, team,
            slab => steps.div_ceil(slabs),
            outlier_gap => outlier_gap(k, true),
            lanes => b.caps.subgroup_size(),
            piece => operands[0].chunk(8),
            threads => THREADS,
            share => TEAM_COLUMNS / twins,
            has_short_step => !k.is_multiple_of(team * chunk),
            tiles => self.table.map(|(tiles, _)| b.size(tiles)),
            first => b.size(units.start),
            m => b.size(m),
            n => b.dimension(n),
            steps => b.dimension(steps),
            strips => b.dimension(strips),
            ..weights
        };
        let launch = Launch {
            label: Matrices::label(b.program, std::iter::once(&self.matrices)),
            workgroups: units.len(),
            work: (units.len() * BAND * columns) as u64 * ((twins * k) as u64 + b.cost),
            iterations: iterations(k),
        };
        b.finish("matvec_few.wgsl", variables, launch)
    }
}
