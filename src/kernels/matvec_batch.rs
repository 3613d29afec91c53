//! Experts that each have only a few rows, times narrow codes, in integers.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::operand::Operand;
use super::staging::Staging;
use super::{Builder, KernelGenerator};
use crate::graph::{Grouping, Matmul};
use crate::program::{BatchShape, Matrices, chunk_values};
use crate::wgsl::Module;
use std::ops::Range;

/// A unit is a strip of columns in a band of rows. Each tile of a grouping has a few bands.
pub struct BatchMatvec<'a> {
    pub matrices: Matrices<'a>,
    pub grouping: Grouping,
    pub shape: BatchShape,
}

impl BatchMatvec<'_> {
    /// The columns of each matrix that one thread has.
    fn own_columns(&self) -> usize {
        BatchShape::COLUMNS / self.matrices.weights.len()
    }

    fn strip_columns(&self) -> usize {
        BatchShape::THREADS / self.shape.threads_per_column * self.own_columns()
    }

    fn strips(&self) -> usize {
        self.matrices.matmul.n.div_ceil(self.strip_columns())
    }
}

impl KernelGenerator for BatchMatvec<'_> {
    fn units(&self) -> usize {
        (self.grouping.tiles() * self.grouping.tile_rows).div_ceil(BatchShape::ROWS) * self.strips()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let &Self { ref matrices, grouping, shape: BatchShape { threads_per_column, steps, slab } } = self;
        let (Matmul { m, n, k, format, .. }, strips, module) = (matrices.matmul, self.strips(), Module::new("batch"));
        let (bands, columns) =
            (span(&units, strips, 1, usize::MAX), span(&wrapped(&units, strips), 1, self.strip_columns(), n));
        let Grouping { groups, tile_rows, .. } = grouping;
        let (rows, weight_rows) = (0..m, columns.start..columns.end + (groups - 1) * n);
        let axes = [wrapped(&bands, grouping.tiles()), 0..1 + tile_rows];
        b.loader(module.function("table"), matrices.extras[1], &axes, &[1 + tile_rows]);
        b.has_fixed_weight_dims = true;
        b.go_unchecked();
        let sources = b.source_function(&module, matrices, rows.clone());
        let vectors = b.operand("vectors", &Operand::dense(sources, k), &[matrices.vectors]);
        b.paired_epilogue(module.function("store"), matrices.group, &[rows, columns], &[n]);

        let (chunk, vector_chunks) = (chunk_values(format, 32), threads_per_column * slab);
        let (chunks, lanes) = (BatchShape::ROWS * vector_chunks, b.caps.lanes().expect("it was chosen for that"));
        let weights = b.weights(module.name(), &Staging::operand(matrices.matmul, true, weight_rows), matrices);
        // NVIDIA reads workgroup memory faster if neighbouring lanes want the same words, as different sets do.
        let spacing = 2.min(lanes / threads_per_column);
        let totals = b.totals_module(&module, BatchShape::ROWS, threads_per_column, spacing);
        let module = Staging {
            integers: true,
            piece: chunk_values(format, 8),
            lanes,
            lanes_module: b.lanes_module(),
            chunks,
            vector_chunks,
            pitch: chunks + 2,
            room: [(chunks + 2) * chunk / 8, chunks],
        }
        .import(b, module.import("w", &weights), matrices.matmul, &weights, vectors)
        .import("totals", &[totals])
        .numbers([("MATRICES", weights.len()), ("SPACING", spacing)])
        .numbers([("THREADS", BatchShape::THREADS), ("MEMBERS", threads_per_column)])
        .numbers([("COLUMNS", self.own_columns()), ("SLAB_STEPS", slab)])
        .flags([("HAS_SHORT_STEP", !k.is_multiple_of(threads_per_column * chunk))])
        .sizes([("first", b.runtime_u32(units.start))])
        .sizes([("tiles", b.runtime_u32(grouping.tiles()))])
        .sizes([("columns", b.weight_dim(n)), ("strips", b.weight_dim(strips)), ("steps", b.weight_dim(steps))])
        .sizes([("chunks", b.weight_dim(k / chunk)), ("eights", b.weight_dim(k / 8))]);
        b.include(module, &["matvec_batch"]);
        let results = units.len() * BatchShape::ROWS * self.strip_columns();
        Launch {
            label: matrices.label(b.program, "matvec", matrices.columns()),
            workgroups: units.len(),
            work: results as u64 * ((matrices.weights.len() * k) as u64 + b.instructions()),
            iterations: BatchShape::iterations(k),
        }
    }
}
