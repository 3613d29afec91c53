//! Reductions, with the elementwise work before, between and after them.
//!
//! Each run is reduced in one or more stages, and then results are stored for the run or for each of its elements. A
//! stage can use the totals of those before it, so a softmax or a norm is one kernel. Stages that do not need each other
//! share a pass over the run, which is a phase.
//!
//! Several threads share a run, and a workgroup holds several runs. Neighbouring threads take neighbouring elements: of
//! one run if runs are contiguous, and of neighbouring runs if not. Threads past the last run repeat it and store
//! nothing, so that every thread reaches every barrier.
//!
//! A thread whose share of a run is short has no loop. What it has loaded or computed for one stage is then still in
//! its registers for the next, so a softmax reads each element once, and takes one exponential of it.

use super::builder::Launch;
use super::expression::constant;
use super::index::Index;
use super::share::{Chunk, Share};
use super::{Builder, KernelGenerator};
use crate::graph::{DType, Op, Reduction, Rows};
use crate::ir::routines::{Exchange, in_pairs};
use crate::ir::{Builtin, Code, Expr, Type};
use crate::plan::Caps;
use crate::program::{Group, ReduceShape, Runs, Value};
use std::ops::Range;

/// The elements whose results a thread computes before it stores any. A compiler cannot move a load past a store.
const STORED_TOGETHER: usize = 8;

/// A unit is one run.
pub struct Reduce<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub shape: ReduceShape,
}

/// One reduction of a kernel that may have several.
pub struct Stage {
    pub input: Value,
    kind: Reduction,
    dtype: DType,
    /// The variable in which each thread has the result.
    total: Expr,
}

impl Stage {
    /// Provides the result of the reduction `value` to all that is generated afterwards.
    pub fn new(b: &mut Builder, value: Value) -> Self {
        let node = &b.program.nodes[value];
        let Op::Reduce(reduce) = node.op else { unreachable!("stages are reductions") };
        let total = b.code.private("stage", Type::of(node.ty.dtype));
        b.provided.insert(value, total.clone());
        Self { input: node.inputs[0], kind: reduce.kind, dtype: node.ty.dtype, total }
    }

    pub fn identity(&self) -> Expr {
        constant(self.kind.identity(self.dtype), self.dtype)
    }

    /// It is not rounded: one operation may combine its terms in any order.
    pub fn combine(&self, a: Expr, b: Expr) -> Expr {
        Expr::primitive(self.kind.prim(), self.dtype, [a, b])
    }

    /// The total of some `terms` of one thread.
    fn total_of(&self, terms: &[Expr]) -> Expr {
        let tree =
            |name: &'static str, terms: &[Expr]| in_pairs(terms, &|a, b| Expr::call(name, [a, b], terms[0].ty()));
        let extreme = match self.kind {
            Reduction::Max if self.dtype.is_float() => tree("max", terms),
            Reduction::Min if self.dtype.is_float() => tree("min", terms),
            _ => return in_pairs(terms, &|a, b| self.combine(a, b)),
        };
        // One test for NaN serves them all.
        let magnitudes = Vec::from_iter(terms.iter().map(|term| Expr::call("magnitude", [term.clone()], Type::U32)));
        Expr::call("unless_nan", [extreme, tree("max", &magnitudes)], Type::F32)
    }

    /// Makes the result of stage `number` from each thread's `own` total.
    ///
    /// Stages take turns with two halves of the memory from `start` on, so one may begin while slower threads still
    /// read the totals of the last.
    pub fn finish(
        &self,
        code: &mut Code,
        exchange: &Exchange,
        own: Expr,
        start: usize,
        number: usize,
        only_first: bool,
    ) {
        let start = start + number % 2 * exchange.words(own.ty());
        let total = exchange.total(code, own, &|a, b| self.combine(a, b), start, only_first);
        self.set_total(code, total);
    }

    pub fn set_total(&self, code: &mut Code, total: Expr) {
        code.assign(&self.total, total.rounded(self.dtype));
    }

    /// Sets aside that memory.
    pub fn reserve<'a>(code: &mut Code, exchange: &Exchange, stages: impl IntoIterator<Item = &'a Self>) -> usize {
        let words = Vec::from_iter(stages.into_iter().map(|stage| exchange.words(stage.total.ty())));
        code.reserve_words(words.iter().max().unwrap_or(&0) * words.len().min(2))
    }
}

impl Reduce<'_> {
    /// The position in the input of the row that `run` is in, and the number of the run in that.
    fn locate(&self, b: &mut Builder, run: &Index) -> [Index; 2] {
        let Rows { len, inner, .. } = self.runs.rows;
        let (upper, column) = (b.quotient(run, inner), b.remainder(run, inner));
        let (outer, part) = (b.quotient(&upper, self.runs.per_row()), b.remainder(&upper, self.runs.per_row()));
        [&outer * (len * inner) as i64 + &column, part]
    }

    /// Combines the terms of `stage` in these `chunks` with the thread's `own` total.
    fn add_terms(&self, b: &mut Builder, stage: &Stage, own: &Expr, chunks: &[Chunk]) {
        let mut terms = vec![own.clone()];
        for Chunk { first, exists } in chunks {
            let elements = b.aligned_neighbours(stage.input, first, self.shape.width);
            terms.extend(elements.into_iter().map(|term| match exists {
                Some(exists) => b.code.name(exists.select(term, stage.identity())),
                None => term,
            }));
        }
        b.code.assign(own, stage.total_of(&terms));
    }

    /// Stores `values` for each element of `chunks`. A chunk that does not exist stores the last one again.
    fn store(&self, b: &mut Builder, values: &[Value], chunks: &[Chunk]) {
        let width = self.shape.width;
        for together in chunks.chunks(STORED_TOGETHER / width) {
            b.store_chunks(values, &Vec::from_iter(together.iter().map(|chunk| chunk.first.clone())), width);
        }
    }

    /// The chunks of `run`. The last run of a row may be short.
    fn length(&self, b: &mut Builder, run: &Index) -> Expr {
        let upper = b.quotient(run, self.runs.rows.inner);
        let start = &b.remainder(&upper, self.runs.per_row()) * self.runs.run as i64;
        let length = (b.runtime_u32(self.runs.rows.len) - b.computed(&start)).min(b.runtime_u32(self.runs.run));
        b.code.snapshot("len", length / self.shape.width)
    }

    fn exchange(&self, b: &mut Builder) -> Exchange {
        let (ReduceShape { threads, threads_per_run: members, .. }, is_contiguous) =
            (self.shape, self.runs.rows.inner == 1);
        let lanes =
            b.caps.subgroup_size().filter(|_| is_contiguous && (2..=Caps::MAX_SUBGROUP_THREADS).contains(&members));
        let in_subgroups = |lanes| Expr::builtin(Builtin::Subgroup) * lanes + Expr::builtin(Builtin::Lane);
        let thread = b.code.snapshot("own", lanes.map_or(Expr::builtin(Builtin::Thread), in_subgroups));
        let spacing = if is_contiguous { 1 } else { threads / members };
        Exchange {
            threads,
            members,
            spacing,
            member: b.code.snapshot("member", &thread / spacing % members),
            thread,
            lanes,
        }
    }
}

impl KernelGenerator for Reduce<'_> {
    fn units(&self) -> usize {
        self.runs.count()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let &Self { group, runs, shape: shape @ ReduceShape { threads, threads_per_run, .. } } = self;
        // wgpu's checks would triple the instructions with which threads add up their totals.
        b.go_unchecked();
        let phases = group.phases(b.program);
        let phases =
            Vec::from_iter(phases.iter().map(|phase| Vec::from_iter(phase.iter().map(|&it| Stage::new(b, it)))));
        let is_per_element = group.len != runs.count();

        let runs_per_workgroup = threads / threads_per_run;
        let cost = b.entry_point(threads, |b| {
            let exchange @ Exchange { thread, member, .. } = &self.exchange(b);
            let place = if runs.rows.inner == 1 { thread / threads_per_run } else { thread % runs_per_workgroup };
            let wanted = b.runtime_u32(units.start) + Expr::builtin(Builtin::Workgroup) * runs_per_workgroup + place;
            let (wanted, last) = (b.code.snapshot("wanted", wanted), b.runtime_u32(units.end - 1));
            let run = b.code.snapshot("run", wanted.min(last));
            let index = b.variable(&run, units.clone());
            let (place, len) = (self.locate(b, &index), self.length(b, &index));
            let share = Share::new(b, runs, shape, place, len, member);

            let (memory, mut finished) = (Stage::reserve(&mut b.code, exchange, phases.iter().flatten()), 0);
            for (number, phase) in phases.iter().enumerate() {
                let owns = Vec::from_iter(phase.iter().map(|stage| b.code.variable("own", stage.identity())));
                share.each(b, |b, chunks| {
                    phase.iter().zip(&owns).for_each(|(stage, own)| self.add_terms(b, stage, own, chunks));
                    self.store(b, if number + 1 == phases.len() { &group.passing } else { &[] }, chunks);
                });
                for (stage, own) in phase.iter().zip(owns) {
                    let only_first = finished + 1 == group.stages().len() && !is_per_element;
                    stage.finish(&mut b.code, exchange, own, memory, finished, only_first);
                    finished += 1;
                }
            }
            b.code.return_if(wanted.differs_from(&run));
            if is_per_element {
                share.each(b, |b, chunks| self.store(b, &group.outputs, chunks));
            }
            let of_runs = if is_per_element { &group.row_outputs } else { &group.outputs };
            if !of_runs.is_empty() {
                b.code.return_if(member.differs_from(0));
                b.store_outputs(of_runs, &index, false);
            }
        });
        Launch {
            label: format!("reduce {}x{}", runs.count(), runs.run),
            workgroups: units.len().div_ceil(runs_per_workgroup),
            work: (units.len() * threads_per_run) as u64 * cost.instructions,
            iterations: cost.iterations,
        }
    }
}
