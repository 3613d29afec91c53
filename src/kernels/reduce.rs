//! Reductions, with the elementwise work before, between and after them.
//!
//! Each run is reduced in one or more stages, and then results are stored for the run or for each of its elements. A
//! stage can use the totals of those before it, so a softmax or a norm is one kernel.
//!
//! Several threads share a run, and a workgroup holds several runs. Neighbouring threads take neighbouring elements: of
//! one run if runs are contiguous, and of neighbouring runs if not. Threads past the last run repeat it and store
//! nothing, so that every thread reaches every barrier.
//!
//! The runs of a long row can be joined in the same dispatch, in a fixed tree. At each fork, the first thread to arrive
//! leaves its total in the scratch buffer and ends, and the second goes on with both. So none waits for another.

use super::builder::Launch;
use super::expression::constant;
use super::index::Index;
use super::{Builder, Built, KernelGenerator};
use crate::graph::{DType, Op, Reduction, Rows};
use crate::ir::routines::{Exchange, in_pairs};
use crate::ir::{Builtin, Code, Expr, Statement, Type};
use crate::plan::Caps;
use crate::program::{Core, Group, Runs, Value};
use std::ops::Range;

/// A unit is one run.
pub struct Reduce<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub threads_per_run: usize,
    pub joins_runs: bool,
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
        code.assign(&self.total, total.rounded(self.dtype));
    }

    /// Sets aside that memory.
    pub fn reserve(code: &mut Code, exchange: &Exchange, stages: &[Self]) -> usize {
        let most = stages.iter().map(|stage| exchange.words(stage.total.ty())).max().unwrap_or(0);
        code.reserve_words(most * stages.len().min(2))
    }
}

/// The elements of a run that one thread takes.
struct Share {
    first: Expr,
    len: Expr,
    step: usize,
    most: usize,
    unroll: usize,
}

impl Share {
    /// Calls `write` for the positions of each trip of a loop: `unroll` at a time while that many are left, and then
    /// one.
    fn each(&self, code: &mut Code, write: impl Fn(&mut Code, &[Expr])) {
        let at = code.variable("k", self.first.clone());
        let mut left = self.most;
        for count in [self.unroll, 1].into_iter().skip(usize::from(self.unroll == 1)) {
            let positions = Vec::from_iter((0..count).map(|item| &at + item * self.step));
            code.repeat_while(positions[count - 1].less(&self.len), left / count, |code| {
                write(code, &positions);
                code.assign(&at, &at + count * self.step);
            });
            left = count;
        }
    }
}

impl Reduce<'_> {
    /// The position of element `k` of `run` in the input.
    fn locate(&self, b: &mut Builder, run: &Index, k: &Index) -> Index {
        let Rows { len, inner, .. } = self.runs.rows;
        let (upper, column) = (b.quotient(run, inner), b.remainder(run, inner));
        let (outer, part) = (b.quotient(&upper, self.runs.per_row()), b.remainder(&upper, self.runs.per_row()));
        let along = &outer * len as i64 + &(&part * self.runs.run as i64) + k;
        &along * inner as i64 + &column
    }

    /// The last run of a row may be short.
    fn length(&self, b: &mut Builder, run: &Index) -> Expr {
        let upper = b.quotient(run, self.runs.rows.inner);
        let start = &b.remainder(&upper, self.runs.per_row()) * self.runs.run as i64;
        let length = (b.runtime_u32(self.runs.rows.len) - b.computed(&start)).min(b.runtime_u32(self.runs.run));
        b.code.snapshot("len", length)
    }

    /// Combines the total of `run` with those of the others of its row, and returns unless this thread ends up with
    /// them all. It gives the row.
    fn join_runs(&self, b: &mut Builder, stage: &Stage, run: &Expr) -> Expr {
        let (per_row, inner) = (b.runtime_u32(self.runs.per_row()), b.runtime_u32(self.runs.rows.inner));
        let (code, levels) = (&mut b.code, self.runs.per_row().next_power_of_two().ilog2() as usize);
        let (part, width) = (code.snapshot("part", run / &inner % &per_row), code.variable("width", 1.into()));
        code.repeat_while(width.less(&per_row), levels, |code| {
            // A fork is named by the first run of its right side.
            let right = code.snapshot("right", ((&part / &width) | 1) * &width);
            code.when(right.less(&per_row), |code| {
                let place = run + (&right - &part) * &inner;
                let other = code.snapshot("other", Expr::call("meet_float", [place, stage.total.clone()], Type::U32));
                code.return_if(other.equals(0));
                let (other, own) = (Expr::call("met_float", [other], Type::F32), &stage.total);
                let is_left = part.less(&right);
                let both = stage.combine(is_left.select(own, &other), is_left.select(&other, own));
                code.assign(own, both.rounded(stage.dtype));
            });
            code.assign(&width, &width * 2);
        });
        code.snapshot("row", run / (&per_row * &inner) * &inner + run % &inner)
    }

    fn exchange(&self, b: &mut Builder, threads: usize) -> Exchange {
        let (members, is_contiguous) = (self.threads_per_run, self.runs.rows.inner == 1);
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

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let &Self { group, runs, threads_per_run, joins_runs } = self;
        let stages =
            if let Core::Reductions { stages, .. } = &group.core { stages.clone() } else { group.anchors().collect() };
        let (axes, threads) = ([units.clone(), 0..runs.run], threads_per_run.max(Runs::REDUCE_THREADS));
        let stages = Vec::from_iter(stages.iter().map(|&stage| Stage::new(&mut b, stage)));
        // The last stage loads the passing values with each term. They are stored once a trip has loaded all its terms,
        // since a compiler cannot move a load past a store.
        let passing = |number: usize| if number + 1 == stages.len() { &group.passing[..] } else { &[] };
        for (number, stage) in stages.iter().enumerate() {
            b.function(format!("load{number}"), &axes, &[], |b, at, _| {
                let at = self.locate(b, &at[0], &at[1]);
                let loaded = Vec::from_iter(
                    [&stage.input].into_iter().chain(passing(number)).map(|&value| b.element(value, &at)),
                );
                Some(if let [term] = &loaded[..] {
                    term.clone()
                } else {
                    Expr::array(&Vec::from_iter(loaded.iter().flat_map(Expr::to_words)))
                })
            });
        }
        let with_passing = Type::U32.array(1 + group.passing.len());
        if !group.passing.is_empty() {
            b.function("store_passing".into(), &axes, &[with_passing], |b, at, words| {
                let at = self.locate(b, &at[0], &at[1]);
                for (number, &value) in group.passing.iter().enumerate() {
                    b.write(
                        value,
                        &at,
                        &Expr::from_words(Type::of(b.program.ty(value).dtype), &[words[0].part(1 + number)]),
                    );
                }
                None
            });
        }
        let rows = &(0..group.len);
        let is_per_element = !joins_runs && group.len != runs.count();
        let results = if joins_runs { std::slice::from_ref(rows) } else { &axes[..1 + usize::from(is_per_element)] };
        b.function("store".into(), results, &[], |b, at, _| {
            let at = if is_per_element { self.locate(b, &at[0], &at[1]) } else { at[0].clone() };
            b.store_outputs(group, &at, false);
            None
        });
        b.needs_scratch = joins_runs;

        let (instructions, runs_per_workgroup) = (b.instructions(), threads / threads_per_run);
        let unroll =
            (4 * b.profile.unroll_max_cost / instructions).min((runs.run / threads_per_run) as u64).clamp(1, 8);
        let cost = b.entry_point(threads, |b| {
            let exchange @ Exchange { thread, member, .. } = &self.exchange(b, threads);
            let place = if runs.rows.inner == 1 { thread / threads_per_run } else { thread % runs_per_workgroup };
            let wanted = b.runtime_u32(units.start) + Expr::builtin(Builtin::Workgroup) * runs_per_workgroup + place;
            let (wanted, last) = (b.code.snapshot("wanted", wanted), b.runtime_u32(units.end - 1));
            let run = b.code.snapshot("run", wanted.min(last));
            let index = b.variable(&run, units.clone());
            let (len, most) = (self.length(b, &index), runs.run.div_ceil(threads_per_run));
            let share = Share { first: member.clone(), len, step: threads_per_run, most, unroll: 1 << unroll.ilog2() };

            let code = &mut b.code;
            let memory = Stage::reserve(code, exchange, &stages);
            for (number, stage) in stages.iter().enumerate() {
                let own = code.variable("own", stage.identity());
                share.each(code, |code, positions| {
                    let ty = if passing(number).is_empty() { own.ty() } else { with_passing };
                    let load = |k: &Expr| Expr::call(format!("load{number}"), [run.clone(), k.clone()], ty);
                    let mut terms = Vec::from_iter(positions.iter().map(|k| code.snapshot("x", load(k))));
                    for (k, term) in positions.iter().zip(&mut terms).filter(|_| ty == with_passing) {
                        code.push(Statement::Call(Expr::call(
                            "store_passing",
                            [run.clone(), k.clone(), term.clone()],
                            Type::U32,
                        )));
                        *term = Expr::from_words(own.ty(), &[term.part(0)]);
                    }
                    for pair in terms.chunks(2) {
                        code.assign(&own, stage.combine(own.clone(), in_pairs(pair, &|a, b| stage.combine(a, b))));
                    }
                });
                stage.finish(code, exchange, own, memory, number, number + 1 == stages.len() && !is_per_element);
            }
            code.return_if(wanted.differs_from(&run));
            let store = |at: &[&Expr]| Statement::Call(Expr::call("store", at.iter().copied().cloned(), Type::U32));
            if is_per_element {
                return share.each(code, |code, positions| positions.iter().for_each(|k| code.push(store(&[&run, k]))));
            }
            code.return_if(member.differs_from(0));
            let result = if joins_runs { self.join_runs(b, &stages[0], &run) } else { run };
            b.code.push(store(&[&result]));
        });
        b.finish(Launch {
            label: format!("reduce {}x{}", runs.count(), runs.run),
            workgroups: units.len().div_ceil(runs_per_workgroup),
            work: (units.len() * runs.run) as u64 * instructions,
            iterations: cost.iterations,
        })
    }
}
