//! A few half vectors times narrow codes, with the vectors in workgroup memory as integers.

use super::builder::Launch;
use super::index::span;
use super::operand::Operand;
use super::segments::{Segment, Segments, Sibling};
use super::staging::Staging;
use super::{Builder, KernelGenerator};
use crate::graph::Matmul;
use crate::ir::{Builtin, Expr, Type};
use crate::program::{FewShape, FewVectors, Matrices, chunk_values, run_chunks, run_values, staged_pitch};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// A unit is one part of the sums of a band of vectors with a share of the rows.
pub struct FewMatvec<'a> {
    segments: Segments<'a, FewShape>,
    kernel: FewVectors,
}

impl<'a> FewMatvec<'a> {
    pub fn new(all: Vec<Matrices<'a>>, shapes: Vec<FewShape>, kernel: FewVectors) -> Self {
        let units = |matmul: Matmul, shape: &FewShape| matmul.n.div_ceil(shape.share) * kernel.parts * kernel.bands;
        Self { segments: Segments::new(all, shapes, units), kernel }
    }

    fn include(
        &self,
        b: &mut Builder,
        name: &str,
        siblings: &[Sibling<FewShape>],
        [vectors_module, lanes_module]: [Rc<Module>; 2],
    ) -> Rc<Module> {
        let kernel @ FewVectors { lanes, threads, parts, bands, vectors } = self.kernel;
        let Segment { matrices, shape, .. } = siblings[0].segment;
        let (matmul, FewShape { share, rows, unroll, partner_gap }) = (matrices.matmul, *shape);
        let (results, run) =
            (matrices.weights.len() + usize::from(partner_gap.is_some()), partner_gap.map_or(1, |gap| 2 * gap));
        let operands = Vec::from_iter(siblings.iter().map(|Sibling { module, segment, units }| {
            let matmul @ Matmul { m, n, .. } = segment.matrices.matmul;
            let rows = span(&span(&span(units, parts * bands, 1, usize::MAX), 1, share, n), run, run, n);
            let (store, axes) = (module.function("store"), [0..parts, 0..m, rows.clone()]);
            b.epilogue_taking(Type::F32.array(results), store, segment.matrices.group, &axes, &[m, n]);
            Operand { never_waits: true, run: run_chunks(matmul.format), ..Staging::operand(matmul, true, rows) }
        }));
        let module = Module::new(name).numbers([("RESULTS", results), ("PARTNER_GAP", partner_gap.unwrap_or(0))]);
        let (module, weights) = b.include_siblings(module, siblings, &operands);

        let (piece, part_chunks) = (chunk_values(matmul.format, 32), kernel.part_chunks(matmul));
        let (chunks, sums) = (vectors * part_chunks, (vectors * rows * weights.len()).next_power_of_two());
        let room = [
            self.segments.most(|it| kernel.staged_words(it.matrices.matmul)),
            self.segments.most(|it| vectors * kernel.part_chunks(it.matrices.matmul)),
        ];
        let totals = b.totals_module(&module, sums, lanes, 1);
        let module = Staging {
            integers: true,
            piece,
            lanes,
            lanes_module,
            chunks,
            vector_chunks: part_chunks,
            pitch: staged_pitch(vectors * kernel.part_runs(matmul)),
            room,
        }
        .import(b, module, matmul, &weights, vectors_module)
        .import("totals", &[totals])
        .numbers([("THREADS", threads), ("PARTS", parts), ("BANDS", bands), ("VECTORS", vectors)])
        .numbers([("ROWS", rows), ("UNROLL", unroll), ("SUMS", sums)])
        .numbers([("ALL_RUNS", matmul.k / run_values(matmul.format)), ("RUNS", kernel.part_runs(matmul))])
        .sizes([("share", b.weight_dim(share)), ("vectors", b.runtime_u32(matmul.m))]);
        b.include(module, &["lines", "matvec_few"])
    }
}

impl KernelGenerator for FewMatvec<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Self { segments, kernel }, first) = (self, self.segments.first());
        let Matmul { m, k, .. } = first.matmul;
        b.has_fixed_weight_dims = units.len() == self.units();
        b.go_unchecked();
        let operand = Operand { follows_views: true, ..Operand::dense(0..m, k) };
        let imports = [b.operand("vectors", &operand, &[first.vectors]), b.lanes_module()];
        let included = segments
            .include_siblings(b.program, &units, |name, siblings| self.include(b, name, siblings, imports.clone()));
        let instructions = b.instructions();
        b.entry_point(kernel.threads, |b| {
            let unit = b.weight_dim(units.start) + Expr::builtin(Builtin::Workgroup);
            let place = b.enter_cluster();
            included.run(b, unit, &place);
        });
        let lines = segments.most(|it| it.shape.share * it.matrices.weights.len());
        let own_lines = |Segment { shape, matrices, .. }: &Segment<FewShape>| {
            shape.share.div_ceil(kernel.subgroups() * shape.rows) * shape.rows * matrices.weights.len()
        };
        Launch {
            label: segments.label(b.program, "matvec"),
            workgroups: units.len(),
            work: (units.len() * lines * kernel.vectors) as u64 * (k.div_ceil(kernel.parts) as u64 + instructions),
            iterations: segments.most(|it| own_lines(it) * kernel.line_iterations(it.matrices.matmul)) as u64 + 64,
        }
    }
}
