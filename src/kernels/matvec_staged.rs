//! One vector times dense or quantized matrices, with the vector in workgroup memory. This is decoding's kernel.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::reduce::Stage;
use super::segments::{Segment, Segments};
use super::staging::Staging;
use super::{Builder, KernelGenerator};
use crate::graph::Matmul;
use crate::ir::routines::{Exchange, in_pairs};
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::program::{Core, Group, Matrices, StagedShape};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// Up to this many routed vectors are taken to be one token's experts, whose number is the same at every step.
const ONE_TOKEN_EXPERTS: usize = 8;

/// A unit is one workgroup's rows.
pub struct StagedMatvec<'a> {
    segments: Segments<'a, StagedShape>,
    threads: usize,
    lanes: usize,
}

impl<'a> StagedMatvec<'a> {
    pub fn new(all: Vec<Matrices<'a>>, shapes: Vec<StagedShape>, threads: usize, lanes: usize) -> Self {
        let units = |Matmul { m, n, .. }, shape: &StagedShape| m * n.div_ceil(threads / lanes * shape.share);
        Self { segments: Segments::new(all, shapes, units), threads, lanes }
    }

    /// The group that makes the vector, if this kernel has to.
    fn norm(&self) -> Option<&'a Group> {
        self.segments.first().group.prologue.as_deref()
    }

    /// Writes `vectors_find_norm`, in which the workgroup does the reductions of `norm`. Threads take eight terms at
    /// once.
    fn norm_function(&self, b: &mut Builder, norm: &Group) {
        let (Core::Reductions { stages, .. }, &Self { threads, lanes, .. }) = (&norm.core, self) else {
            unreachable!("a norm reduces")
        };
        let (stages, eights) = (Vec::from_iter(stages.iter().map(|&stage| Stage::new(b, stage))), norm.len / 8);
        for (number, stage) in stages.iter().enumerate() {
            b.function(format!("eight_terms{number}"), std::slice::from_ref(&(0..eights)), &[], |b, at, _| {
                Some(in_pairs(&b.neighbours(stage.input, &(&at[0] * 8), 8), &|a, b| stage.combine(a, b)))
            });
        }
        b.function("vectors_find_norm".into(), &[], &[Type::U32], |Builder { code, .. }, _, thread| {
            let thread = &thread[0];
            let exchange = Exchange {
                threads,
                members: threads,
                spacing: 1,
                thread: thread.clone(),
                member: thread.clone(),
                lanes: Some(lanes),
            };
            let memory = Stage::reserve(code, &exchange, &stages);
            for (number, stage) in stages.iter().enumerate() {
                let terms = Vec::from_iter((0..eights).step_by(threads).map(|first| {
                    let at = thread + first;
                    let term =
                        code.snapshot("x", Expr::call(format!("eight_terms{number}"), [at.min(eights - 1)], Type::F32));
                    if first + threads <= eights { term } else { at.less(eights).select(term, stage.identity()) }
                }));
                let own = code.snapshot("own", in_pairs(&terms, &|a, b| stage.combine(a, b)));
                stage.finish(code, &exchange, own, memory, number, false);
            }
            None
        });
    }

    /// Has the `workgroups` of a dispatch share the storing of what later kernels need of the work of `norm`.
    fn store_norm(&self, b: &mut Builder, norm: &Group, thread: Expr, workgroups: usize, len: usize) {
        let at = b.code.variable("at", Expr::builtin(Builtin::Workgroup) * self.threads + thread);
        let (end, step) = (b.weight_dim(len), b.weight_dim(workgroups * self.threads));
        let body = b.block(|b| {
            let position = b.code.snapshot("position", at.clone());
            let position = b.variable(&position, 0..norm.len);
            b.store_outputs(&norm.outputs, &position, false);
            b.code.assign(&at, &at + step);
        });
        b.code.push(Statement::While { condition: at.less(end), most_trips: len.div_ceil(self.threads) as u64, body });
    }

    fn include(
        &self,
        b: &mut Builder,
        name: &str,
        segment: &Segment<StagedShape>,
        units: Range<usize>,
        [vectors, lanes_module]: [Rc<Module>; 2],
    ) -> Rc<Module> {
        let (Segment { matrices, shape, .. }, &Self { threads, lanes, .. }) = (segment, self);
        let (Matmul { m, n, masked, routing, .. }, StagedShape { chunks, integers, share, rows, unroll, .. }) =
            (matrices.matmul, *shape);
        let (module, tiles) = (Module::new(name), segment.units.len() / m);
        let outputs = [span(&units, tiles, 1, m), span(&wrapped(&units, tiles), 1, threads / lanes * share, n)];
        let [_, weight_rows] = b.matvec_functions(&module, matrices, outputs);
        let room = [self.segments.most(|it| it.shape.staged_words()), self.segments.most(|it| it.shape.chunks)];
        let module =
            Staging { integers, lanes, lanes_module, chunks, vector_chunks: chunks, pitch: shape.pitch(), room }
                .import(b, module, matrices, weight_rows, vectors)
                .numbers([("THREADS", threads), ("ROWS", rows), ("UNROLL", unroll), ("CHUNKS", chunks)])
                .numbers([("MOST_SHARE", self.segments.most(|it| it.shape.share))])
                .flags([("MASKED", masked), ("ROUTED", routing.is_some())])
                .flags([("IS_ONE_PASS", share == rows), ("HAS_NORM", self.norm().is_some())])
                .sizes([("rows", b.weight_dim(n)), ("share", b.weight_dim(share)), ("tiles", b.weight_dim(tiles))]);
        b.include(module, &["matvec_staged"])
    }
}

impl KernelGenerator for StagedMatvec<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Self { segments, threads, lanes }, Matmul { m, k, routing, .. }) = (self, self.segments.first().matmul);
        let has_integers = segments.most(|it| it.shape.integers.into()) > 0;
        b.has_fixed_weight_dims = has_integers && m <= ONE_TOKEN_EXPERTS && units.len() == self.units();
        // wgpu's checks cost decoding 4% of its speed on an H200.
        b.go_unchecked();
        self.norm().into_iter().for_each(|norm| self.norm_function(b, norm));
        let vectors = b.computed_vectors(segments.first().vectors, routing.map_or(1, |routing| routing.sources), k);
        let imports = [vectors, b.lanes_module()];
        let included =
            segments.include(&units, |name, segment, units| self.include(b, name, segment, units, imports.clone()));

        let instructions = b.instructions();
        let cost = b.entry_point(*threads, |b| {
            let unit = b.weight_dim(units.start) + Expr::builtin(Builtin::Workgroup);
            let [subgroup, lane] = b.enter_cluster();
            included.run(b, unit, &[subgroup.clone(), lane.clone()]);
            if let Some(norm) = self.norm().filter(|norm| !norm.outputs.is_empty()) {
                self.store_norm(b, norm, subgroup * *lanes + lane, units.len(), if units.start == 0 { k } else { 0 });
            }
        });
        let rows = segments.most(|it| it.shape.share * it.matrices.weights.len()) * threads / lanes;
        Launch {
            label: segments.label(b.program, "matvec"),
            workgroups: units.len(),
            work: (units.len() * k) as u64 * (4 * rows as u64 + instructions / 8),
            iterations: (14 * segments.most(|it| it.shape.share * it.shape.chunks.div_ceil(*lanes)) + 128) as u64
                + cost.iterations,
        }
    }
}
