//! A small batch of vectors times quantized weights, with the vectors in registers: in integers or on matrix units.

use super::builder::Launch;
use super::gemm::bits_for_halves;
use super::index::span;
use super::operand::Operand;
use super::segments::{Segment, Segments, Sibling};
use super::staging::Staging;
use super::{Builder, KernelGenerator};
use crate::graph::Matmul;
use crate::ir::{Builtin, Expr};
use crate::program::{Matrices, Stationary, StationaryMethod, StationaryShape, chunk_values};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// A unit is one part of the sums of a band of vectors with a share of the rows. The shape of a segment is its share.
pub struct StationaryProduct<'a> {
    segments: Segments<'a, usize>,
    shape: StationaryShape,
}

/// The chunks of weights in [`Stationary::UNIT`] terms.
fn own_chunks(matrices: &Matrices) -> usize {
    Stationary::UNIT / chunk_values(matrices.matmul.format, 32)
}

impl<'a> StationaryProduct<'a> {
    pub fn new(all: Vec<Matrices<'a>>, shape: StationaryShape) -> Self {
        let shares = all.iter().map(|matrices| shape.share / matrices.weights.len()).collect();
        let units = |matmul: Matmul, share: &usize| matmul.n.div_ceil(*share) * shape.kernel.parts * shape.bands;
        Self { segments: Segments::new(all, shares, units), shape }
    }

    fn include(
        &self,
        b: &mut Builder,
        name: &str,
        siblings: &[Sibling<usize>],
        imports: [Rc<Module>; 2],
    ) -> Rc<Module> {
        let StationaryShape { kernel: Stationary { method, threads, parts, .. }, bands, vectors, .. } = self.shape;
        let Segment { matrices, shape: share, .. } = siblings[0].segment;
        let operands = Vec::from_iter(siblings.iter().map(|Sibling { module, segment, units }| {
            let matmul @ Matmul { m, n, .. } = segment.matrices.matmul;
            let rows = span(&span(units, parts * bands, 1, usize::MAX), 1, *share, n);
            b.paired_epilogue(
                module.function("store"),
                segment.matrices.group,
                &[0..parts, 0..m, rows.clone()],
                &[m, n],
            );
            let never_waits = method != StationaryMethod::Integers;
            Operand { never_waits, ..Operand::weights(matmul, rows, chunk_values(matmul.format, 32)) }
        }));
        let module = Module::new(name)
            .numbers([("THREADS", threads), ("PARTS", parts), ("BANDS", bands), ("OWN", own_chunks(matrices))])
            .numbers([("VECTORS", vectors), ("RESULTS", matrices.weights.len())])
            .sizes([("share", b.weight_dim(*share)), ("vectors", b.runtime_u32(matrices.matmul.m))]);
        let (module, weights) = b.include_siblings(module, siblings, &operands);
        match method {
            StationaryMethod::Integers => self.in_integers(b, module, matrices, &weights, imports),
            StationaryMethod::Fragments { side } => {
                self.in_fragments(b, module.numbers([("FRAGMENT", side)]), matrices, &weights, imports)
            }
        }
    }

    fn in_integers(
        &self,
        b: &mut Builder,
        module: Module,
        matrices: &Matrices,
        weights: &[Rc<Module>],
        [vectors_module, lanes_module]: [Rc<Module>; 2],
    ) -> Rc<Module> {
        let StationaryShape { kernel: Stationary { lanes, threads, parts, .. }, vectors, share, .. } = self.shape;
        let (k, chunk) = (matrices.matmul.k, chunk_values(matrices.matmul.format, 32));
        // Only the units of the vectors are in workgroup memory, for the test for outliers. No words are staged there.
        let staging = Staging {
            integers: true,
            piece: chunk,
            lanes,
            lanes_module,
            chunks: 0,
            vector_chunks: own_chunks(matrices) * threads,
            pitch: 0,
            room: [1, vectors * threads * self.segments.most(|it| own_chunks(&it.matrices))],
        };
        let totals = b.totals_module(&module, Stationary::INTEGER_LINES * vectors, lanes, 1);
        let module = staging
            .import(b, module, matrices.matmul, weights, vectors_module)
            .import("totals", &[totals])
            .numbers([("ROWS", Stationary::INTEGER_LINES / matrices.weights.len())])
            .numbers([("CHUNKS", k / chunk), ("PART_CHUNKS", (k / chunk).div_ceil(parts))])
            .numbers([("MOST_SUMS", share * vectors)])
            .flags([("IS_WHOLE", parts * threads * Stationary::UNIT == k)]);
        b.include(module, &["matvec_stationary"])
    }

    fn in_fragments(
        &self,
        b: &mut Builder,
        module: Module,
        matrices: &Matrices,
        weights: &[Rc<Module>],
        [vectors_module, _]: [Rc<Module>; 2],
    ) -> Rc<Module> {
        let (Matmul { k, format, .. }, Stationary { lanes, threads, parts, .. }) = (matrices.matmul, self.shape.kernel);
        let units = Stationary::SLAB_UNITS;
        let codes = Vec::from_iter(weights.iter().map(|w| {
            let codes = Module::new(&w.function("codes")).import("operand", std::slice::from_ref(w));
            b.include(codes.numbers([("CODE_BITS", format.and_then(bits_for_halves).unwrap_or(0))]), &["gemm_codes"])
        }));
        let module = module
            .numbers([("LANES", lanes), ("UNITS", units), ("TERMS", k)])
            .flags([("IS_WHOLE", parts * threads / lanes * units * Stationary::UNIT == k)])
            .flags([("IS_SOFTWARE", b.caps.is_software)])
            .import("vectors", &[vectors_module])
            .import("codes", &codes);
        b.enable_fragments();
        b.include(module, &["fragments", "gemm_slabs", "gemm_slab_scaling", "gemm_stationary"])
    }
}

impl KernelGenerator for StationaryProduct<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (first, StationaryShape { kernel, vectors, share, .. }) = (self.segments.first(), self.shape);
        let Matmul { m, k, .. } = first.matmul;
        b.has_fixed_weight_dims = units.len() == self.units();
        b.go_unchecked();
        let operand = Operand { follows_views: true, ..Operand::dense(0..m, k) };
        let imports = [b.operand("vectors", &operand, &[first.vectors]), b.lanes_module()];
        let included = self
            .segments
            .include_siblings(b.program, &units, |name, siblings| self.include(b, name, siblings, imports.clone()));
        let instructions = b.instructions();
        b.entry_point(kernel.threads, |b| {
            let unit = b.weight_dim(units.start) + Expr::builtin(Builtin::Workgroup);
            let place = b.enter_cluster();
            included.run(b, unit, &place);
        });
        let is_in_integers = kernel.method == StationaryMethod::Integers;
        let per_result = (k.div_ceil(kernel.parts) / if is_in_integers { 1 } else { 4 }) as u64 + instructions;
        Launch {
            label: self.segments.label(b.program, if is_in_integers { "matvec" } else { "gemm" }),
            workgroups: units.len(),
            work: (units.len() * share * vectors) as u64 * per_result,
            // It loops most if every vector has outliers, and is multiplied again in floats.
            iterations: (share * (1 + 6 * vectors) + 64) as u64,
        }
    }
}
