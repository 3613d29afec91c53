//! A few vectors times dense or quantized matrices, limited by how fast the matrices can be read.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::operand::Operand;
use super::segments::{Segment, Segments};
use super::{Builder, KernelGenerator};
use crate::graph::Matmul;
use crate::ir::{Builtin, Expr, Type};
use crate::plan::MatvecShape;
use crate::program::Matrices;
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

impl Builder<'_> {
    /// Writes `source`, which gives the row of the vectors that each of some `rows` of a result takes. Gives those
    /// rows.
    pub(super) fn source_function(&mut self, module: &Module, matrices: &Matrices, rows: Range<usize>) -> Range<usize> {
        let routing = matrices.matmul.routing;
        self.function(module.function("source"), std::slice::from_ref(&rows), &[], |b, row, _| {
            Some(if routing.is_some() { b.element(matrices.extras[0], &row[0]) } else { b.computed(&row[0]) })
        });
        routing.map_or(rows, |routing| 0..routing.sources)
    }

    /// Writes what a matvec calls for some `outputs`, which are vectors and rows: `source`, `first_weight_row`, `keeps`
    /// and `store`, which takes so many `results`. Gives the rows of the vectors and of the weights that those
    /// outputs read.
    pub(super) fn matvec_functions(
        &mut self,
        module: &Module,
        matrices: &Matrices,
        outputs: [Range<usize>; 2],
        results: usize,
    ) -> [Range<usize>; 2] {
        let (Matmul { m, n, masked, routing, .. }, extras) = (matrices.matmul, matrices.extras);
        let sources = self.source_function(module, matrices, outputs[0].clone());
        self.function(module.function("first_weight_row"), &outputs[..1], &[], |b, vector, _| {
            Some(if routing.is_some() { b.element(extras[1], &vector[0]) * b.weight_dim(n) } else { 0.into() })
        });
        match masked {
            true => self.loader(module.function("keeps"), extras[0], &outputs, &[n]),
            false => {
                self.function(module.function("keeps"), &outputs, &[], |_, _, _| Some(Expr::literal(1, Type::BOOL)))
            }
        }
        // Its sums are all in one part.
        let axes = [0..1, outputs[0].clone(), outputs[1].clone()];
        self.epilogue_taking(Type::F32.array(results), module.function("store"), matrices.group, &axes, &[m, n]);
        [sources, outputs[1].start..outputs[1].end + routing.map_or(0, |routing| (routing.experts - 1) * n)]
    }
}

/// A unit is one workgroup's rows and vectors.
pub struct Matvec<'a> {
    segments: Segments<'a, MatvecShape>,
    threads: usize,
    vectors: usize,
}

impl<'a> Matvec<'a> {
    pub fn new(all: Vec<Matrices<'a>>, shapes: Vec<MatvecShape>, threads: usize, vectors: usize) -> Self {
        let units = |Matmul { m, n, .. }, shape: &MatvecShape| n.div_ceil(shape.rows) * m.div_ceil(vectors);
        Self { segments: Segments::new(all, shapes, units), threads, vectors }
    }

    fn most_sums(&self) -> usize {
        self.segments.most(|segment| segment.shape.rows * segment.matrices.weights.len() * self.vectors)
    }

    fn include(
        &self,
        b: &mut Builder,
        name: &str,
        Segment { matrices, shape, .. }: &Segment<MatvecShape>,
        units: Range<usize>,
    ) -> Rc<Module> {
        let (matmul @ Matmul { m, n, k, masked, .. }, MatvecShape { rows, chunk, unroll, .. }) =
            (matrices.matmul, *shape);
        let (module, vector_tiles) = (Module::new(name), m.div_ceil(self.vectors));
        let outputs = [span(&wrapped(&units, vector_tiles), 1, self.vectors, m), span(&units, vector_tiles, rows, n)];
        let [sources, weight_rows] = b.matvec_functions(&module, matrices, outputs, matrices.weights.len());
        let vectors =
            b.operand(&format!("{name}_x"), &Operand { chunk, ..Operand::dense(sources, k) }, &[matrices.vectors]);
        let weights = b.weights(name, &Operand::weights(matmul, weight_rows, chunk), matrices);

        let least_lanes = b.caps.subgroups.as_ref().map_or(1, |sizes| *sizes.start());
        let vector_tiles = if vector_tiles > 1 { b.runtime_u32(vector_tiles) } else { 1.into() };
        let module = module
            .numbers([("THREADS", self.threads), ("VECTORS", self.vectors), ("MATRICES", weights.len())])
            .numbers([("ROWS", rows), ("UNROLL", unroll), ("CHUNKS", k / chunk)])
            .numbers([("MOST_SUMS", self.most_sums()), ("MOST_SUBGROUPS", self.threads.div_ceil(least_lanes))])
            .flags([("MASKED", masked), ("HAS_SUBGROUPS", b.caps.subgroups.is_some())])
            .sizes([("rows", b.runtime_u32(n)), ("vectors", b.runtime_u32(m)), ("vector_tiles", vector_tiles)])
            .import("vectors", &[vectors])
            .import("w", &weights);
        b.include(module, &["matvec"])
    }
}

impl KernelGenerator for Matvec<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let segments = self.segments.include(&units, |name, segment, units| self.include(b, name, segment, units));
        let (k, instructions, thread) =
            (self.segments.first().matmul.k, b.instructions(), Expr::builtin(Builtin::Thread));
        b.entry_point(self.threads, |b| {
            let [subgroup, lane, subgroups] = match b.caps.subgroups {
                Some(_) => [Builtin::Subgroup, Builtin::Lane, Builtin::Subgroups].map(Expr::builtin),
                None => [thread.clone(), 0.into(), self.threads.into()],
            };
            let unit = b.runtime_u32(units.start) + Expr::builtin(Builtin::Workgroup);
            segments.run(b, unit, &[thread, subgroup, lane, subgroups]);
        });
        Launch {
            label: self.segments.label(b.program, "matvec"),
            workgroups: units.len(),
            work: (units.len() * self.most_sums()) as u64 * (4 * k as u64 + instructions),
            iterations: (k / 8 / self.threads) as u64 + 8,
        }
    }
}
