//! One vector times dense or quantized matrices, with the vector in workgroup memory. This is decoding's kernel.

use super::builder::Launch;
use super::index::{Index, span, wrapped};
use super::operand::Operand;
use super::reduce::Stage;
use super::segments::{Segment, Segments, Sibling};
use super::staging::Staging;
use super::{Builder, KernelGenerator};
use crate::graph::{Matmul, Op};
use crate::ir::routines::{Exchange, in_pairs};
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::program::{Group, Matrices, Program, StagedShape, Value, chunk_values, run_chunks, staged_pitch};
use crate::wgsl::Module;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

/// Up to this many routed vectors are taken to be one token's experts, whose number is the same at every step.
const ONE_TOKEN_EXPERTS: usize = 8;

/// The most bytes that a thread loads for a norm before it needs them.
const MAX_EARLY_BYTES: usize = 192;

/// How the shader gets its vector.
struct Vector {
    module: Rc<Module>,
    /// The floats that it loads early for each eight values.
    loaded: usize,
    /// A module for each sum of its norm.
    sums: Vec<Rc<Module>>,
}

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

    /// The chunks of a row of `segment`.
    fn chunks(segment: &Segment<StagedShape>) -> usize {
        segment.shape.runs * run_chunks(segment.matrices.matmul.format)
    }

    /// The group that makes the vector, if this kernel has to.
    fn norm(&self) -> Option<&'a Group> {
        self.segments.first().group.prologues.first()
    }

    /// The stored arrays or parts of them that the vector is made of element by element, if a thread has registers for its part of them.
    fn early_loads(&self, program: &Program) -> Vec<Value> {
        let Matrices { vectors, matmul: Matmul { k, .. }, .. } = *self.segments.first();
        let Some(norm) = self.norm() else { return vec![vectors] };
        let (mut seen, mut pending) = (BTreeSet::new(), vec![vectors]);
        let array_of = |value: Value| program.aligned(value).map_or(value, |aligned| aligned.base);
        let is_made_here = |value: Value| !program.stored[array_of(value)] || norm.outputs.contains(&array_of(value));
        while let Some(value) = pending.pop() {
            let is_in_step = matches!(program.nodes[value].op, Op::Elementwise(_) | Op::Cast);
            if program.ty(value).len == k && seen.insert(value) && is_made_here(value) && is_in_step {
                pending.extend(&program.nodes[value].inputs);
            }
        }
        seen.retain(|&value| !is_made_here(value) && program.ty(value).dtype.is_float());
        let bytes: u64 = seen.iter().map(|&value| program.ty(value).bytes()).sum();
        if bytes as usize <= MAX_EARLY_BYTES * self.threads { Vec::from_iter(seen) } else { Vec::new() }
    }

    /// Writes the functions that give the vector, eight values at a time, and that work out the sums of its norm.
    ///
    /// `load` gives eight elements of each of the [`Self::early_loads`], and the others take those as an argument.
    fn vector_functions(&self, b: &mut Builder) -> Vector {
        let (&Matrices { vectors, matmul: Matmul { k, routing, .. }, .. }, &Self { threads, lanes, .. }) =
            (self.segments.first(), self);
        let (early, axes) = (self.early_loads(b.program), [0..routing.map_or(1, |routing| routing.sources), 0..k / 8]);
        let loaded = (8 * early.len()).max(1);
        let position = |at: &[Index]| &at[0] * k as i64 + &(&at[1] * 8);
        let eight = |b: &mut Builder, value: Value, at: &[Index], given: &[Expr]| {
            for (number, (&array, i)) in early.iter().flat_map(|array| (0..8).map(move |i| (array, i))).enumerate() {
                b.remember((array, position(at) + i), given[0].part(number));
            }
            b.neighbours(value, &position(at), 8)
        };

        let stages =
            self.norm().map_or(Vec::new(), |norm| Vec::from_iter(norm.stages().iter().map(|&it| Stage::new(b, it))));
        let exchange = |thread: &Expr| Exchange {
            threads,
            members: threads,
            spacing: 1,
            thread: thread.clone(),
            member: thread.clone(),
            lanes: Some(lanes),
        };
        let memory = Stage::reserve(&mut b.code, &exchange(&0.into()), &stages);
        let sums = Vec::from_iter(stages.iter().enumerate().map(|(number, stage)| {
            let module = Module::new(&format!("norm{number}"));
            b.function(module.function("terms"), &axes, &[Type::F32.array(loaded)], |b, at, given| {
                Some(in_pairs(&eight(b, stage.input, at, given), &|a, b| stage.combine(a, b)))
            });
            b.function(module.function("finish"), &[], &[Type::U32, Type::F32], |b, _, given| {
                stage.finish(&mut b.code, &exchange(&given[0]), given[1].clone(), memory, number, false);
                None
            });
            Rc::new(module)
        }));

        let module = Module::new("vectors").numbers([("CHUNK", 8), ("CHUNK_WORDS", 8), ("BITS", 32)]);
        b.function(module.function("load"), &axes, &[], |b, at, _| {
            let mut elements = Vec::from_iter(early.iter().flat_map(|&array| b.neighbours(array, &position(at), 8)));
            elements.resize(loaded, Expr::literal(0, Type::F32));
            Some(Expr::array(&elements))
        });
        b.function(module.function("from_loaded"), &axes, &[Type::F32.array(loaded)], |b, at, given| {
            Some(Expr::array(&Expr::array(&eight(b, vectors, at, given)).to_words()))
        });
        b.function(module.function("fetch"), &[], &[Type::U32; 2], |_, _, at| {
            let load = Expr::call(module.function("load"), at.to_vec(), Type::F32.array(loaded));
            Some(Expr::call(module.function("from_loaded"), [at, &[load]].concat(), Type::U32.array(8)))
        });
        Vector { module: b.include(module, &["dense"]), loaded, sums }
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
        siblings: &[Sibling<StagedShape>],
        vector: &Vector,
        lanes_module: Rc<Module>,
    ) -> Rc<Module> {
        let (Segment { matrices, shape, units }, &Self { threads, lanes, .. }) = (siblings[0].segment, self);
        let (
            matmul @ Matmul { m, masked, routing, .. },
            StagedShape { runs, integers, share, rows, unroll, partner_gap, .. },
        ) = (matrices.matmul, *shape);
        let (results, run) =
            (matrices.weights.len() + usize::from(partner_gap.is_some()), partner_gap.map_or(1, |gap| 2 * gap));
        let operands = Vec::from_iter(siblings.iter().map(|Sibling { module, segment, units }| {
            let (matmul, tiles) = (segment.matrices.matmul, segment.units.len() / m);
            let rows = span(&wrapped(units, tiles), 1, threads / lanes * share, matmul.n);
            let outputs = [span(units, tiles, 1, m), span(&rows, run, run, matmul.n)];
            let [_, weight_rows] = b.matvec_functions(module, &segment.matrices, outputs, results);
            Operand {
                never_waits: true,
                run: run_chunks(matmul.format),
                ..Staging::operand(matmul, integers, weight_rows)
            }
        }));
        let (module, weights) = b.include_siblings(
            Module::new(name).numbers([("RESULTS", results), ("PARTNER_GAP", partner_gap.unwrap_or(0))]),
            siblings,
            &operands,
        );
        let (piece, chunks) = (chunk_values(matmul.format, 8), runs * run_chunks(matmul.format));
        let room = [self.segments.most(|it| it.shape.staged_words()), self.segments.most(Self::chunks)];
        let module = Staging {
            integers,
            piece,
            lanes,
            lanes_module,
            chunks,
            vector_chunks: chunks,
            pitch: staged_pitch(runs),
            room,
        }
        .import(b, module, matmul, &weights, vector.module.clone())
        .import("norm_sums", &vector.sums)
        .numbers([("THREADS", threads), ("ROWS", rows), ("UNROLL", unroll), ("RUNS", runs)])
        .numbers([("MOST_SHARE", self.segments.most(|it| it.shape.share))])
        .numbers([("LOADED", vector.loaded), ("NORM_SUMS", vector.sums.len())])
        .flags([("MASKED", masked), ("ROUTED", routing.is_some()), ("IS_ONE_PASS", share == rows)])
        .sizes([("share", b.weight_dim(share)), ("tiles", b.weight_dim(units.len() / m))]);
        b.include(module, &["lines", "matvec_staged"])
    }
}

impl KernelGenerator for StagedMatvec<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Self { segments, threads, lanes }, Matmul { m, k, .. }) = (self, self.segments.first().matmul);
        let has_integers = segments.most(|it| it.shape.integers.into()) > 0;
        b.has_fixed_weight_dims = has_integers && m <= ONE_TOKEN_EXPERTS && units.len() == self.units();
        // wgpu's checks cost decoding 4% of its speed on an H200.
        b.go_unchecked();
        let (vector, lanes_module) = (self.vector_functions(b), b.lanes_module());
        let included = segments.include_siblings(b.program, &units, |name, siblings| {
            self.include(b, name, siblings, &vector, lanes_module.clone())
        });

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
            iterations: (14 * segments.most(|it| it.shape.share * Self::chunks(it).div_ceil(*lanes)) + 128) as u64
                + cost.iterations,
        }
    }
}
