//! A small batch of vectors times quantized weights, with the vectors in registers as fragments for the matrix units.

use super::builder::Launch;
use super::gemm::bits_for_halves;
use super::index::span;
use super::operand::Operand;
use super::segments::{Segment, Segments, Sibling};
use super::{Builder, KernelGenerator};
use crate::graph::Matmul;
use crate::ir::{Builtin, Expr};
use crate::program::{Matrices, Stationary, StationaryShape, chunk_values};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// A unit is one part of the sums of a band of vectors with a share of the rows. The shape of a segment is its share.
pub struct StationaryProduct<'a> {
    segments: Segments<'a, usize>,
    shape: StationaryShape,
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
        vectors_module: Rc<Module>,
    ) -> Rc<Module> {
        let StationaryShape { kernel: Stationary { fragment, lanes, threads, parts }, bands, vectors, .. } = self.shape;
        let Segment { matrices, shape: share, .. } = siblings[0].segment;
        let (Matmul { m, k, format, .. }, chunk) = (matrices.matmul, chunk_values(matrices.matmul.format, 32));
        let operands = Vec::from_iter(siblings.iter().map(|Sibling { module, segment, units }| {
            let matmul @ Matmul { n, .. } = segment.matrices.matmul;
            let rows = span(&span(units, parts * bands, 1, usize::MAX), 1, *share, n);
            b.paired_epilogue(
                module.function("store"),
                segment.matrices.group,
                &[0..parts, 0..m, rows.clone()],
                &[m, n],
            );
            Operand { never_waits: true, run: Stationary::UNIT / chunk, ..Operand::weights(matmul, rows, chunk) }
        }));
        let module = Module::new(name)
            .numbers([("THREADS", threads), ("PARTS", parts), ("BANDS", bands)])
            .numbers([("VECTORS", vectors), ("RESULTS", matrices.weights.len()), ("PARTNER_GAP", 0)])
            .sizes([("share", b.weight_dim(*share)), ("vectors", b.runtime_u32(m))]);
        let (module, weights) = b.include_siblings(module, siblings, &operands);
        let units = Stationary::SLAB_UNITS;
        let codes = Vec::from_iter(weights.iter().map(|w| {
            let codes = Module::new(&w.function("codes")).import("operand", std::slice::from_ref(w));
            b.include(codes.numbers([("CODE_BITS", format.and_then(bits_for_halves).unwrap_or(0))]), &["gemm_codes"])
        }));
        let module = module
            .numbers([("FRAGMENT", fragment), ("LANES", lanes), ("UNITS", units), ("TERMS", k)])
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
        let vectors_module = b.operand("vectors", &operand, &[first.vectors]);
        let included = self.segments.include_siblings(b.program, &units, |name, siblings| {
            self.include(b, name, siblings, vectors_module.clone())
        });
        let instructions = b.instructions();
        b.entry_point(kernel.threads, |b| {
            let unit = b.weight_dim(units.start) + Expr::builtin(Builtin::Workgroup);
            let place = b.enter_cluster();
            included.run(b, unit, &place);
        });
        let per_result = k.div_ceil(kernel.parts) as u64 / 4 + instructions;
        Launch {
            label: self.segments.label(b.program, "gemm"),
            workgroups: units.len(),
            work: (units.len() * share * vectors) as u64 * per_result,
            // It loops most if every vector has outliers, and is multiplied again in floats.
            iterations: (share * (1 + 6 * vectors) + 64) as u64,
        }
    }
}
