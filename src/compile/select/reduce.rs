//! Reductions.

use super::Selector;
use crate::graph::{Op, Reduce, Reduction, Rows, Type};
use crate::program::{After, Algorithm, Choice, Contract, Read, Runs, Value};

/// Keeps one thread's share of a row within every adapter's cap on loops.
const LONGEST_RUN: usize = 1 << 16;
/// Up to this many elements, the most that fusion adds to a reduction is within the work of one dispatch.
const MAX_JOINED: usize = 1 << 22;

impl Selector<'_> {
    /// Long rows are reduced in runs, and then the runs' totals are.
    pub(super) fn reduce(&mut self, Reduce { kind, rows }: Reduce, input: Value) -> Value {
        let (profile, ty) = (&self.target.profile, self.out.ty(input));
        let fills_gpu = rows.inner == 1 && rows.outer >= profile.round_cores() && rows.len <= LONGEST_RUN;
        let is_short = rows.len <= profile.reduce_one_stage || fills_gpu;
        // The workgroups of one dispatch can hand each other a float, so the dispatch must not have to be split.
        let is_one_dispatch = ty.len <= MAX_JOINED && self.out.largest_bytes <= self.target.caps.max_binding_bytes;
        let joins_runs = !is_short && is_one_dispatch && ty.dtype.is_float() && self.target.fuse;
        let run = match joins_runs {
            true => (ty.len / (4 * profile.cores)).next_power_of_two().min(profile.reduce_run).max(Runs::TILE),
            false if is_short => rows.len,
            false => profile.reduce_run,
        };
        let runs = Runs { rows, run };
        let totals = self.reduce_runs(kind, runs, joins_runs, input);
        match runs.per_row() {
            len if len > 1 && !joins_runs => self.reduce(Reduce { kind, rows: Rows { len, ..rows } }, totals),
            _ => totals,
        }
    }

    /// The total of each of `runs`, or if it `joins_runs` that of each row.
    pub(super) fn reduce_runs(&mut self, kind: Reduction, runs: Runs, joins_runs: bool, input: Value) -> Value {
        let threads_per_run =
            self.threads_per_run(runs).min(if joins_runs { Runs::REDUCE_THREADS } else { usize::MAX });
        let contract = Contract {
            reads: [Read::InStep].into_iter().collect(),
            extra_bindings: usize::from(joins_runs),
            // Two words for each thread.
            workgroup_bytes: 8 * threads_per_run.max(Runs::REDUCE_THREADS),
            after: if joins_runs { After::Elementwise } else { After::Runs(runs) },
            ..Contract::default()
        };
        let choice = Choice { algorithm: Algorithm::Reduce { runs, threads_per_run, joins_runs }, contract };
        let len = runs.count() / if joins_runs { runs.per_row() } else { 1 };
        self.out.kernel(
            Op::Reduce(Reduce { kind, rows: runs.rows }),
            choice,
            &[input],
            Type { len, ..self.out.ty(input) },
        )
    }

    /// Enough to fill the GPU and to load whole sectors, but each with work to do.
    fn threads_per_run(&self, runs @ Runs { rows, run }: Runs) -> usize {
        let profile = &self.target.profile;
        let fills = profile.resident_threads() / runs.count().next_power_of_two();
        let across = Runs::REDUCE_THREADS / rows.inner.next_power_of_two().min(8);
        let (wanted, most) = match rows.inner {
            1 if run <= 8 => (1, 1),
            1 if runs.count() <= 2 * profile.round_cores() => (run / 2, self.target.caps.max_threads.min(1024)),
            1 => ((run / 16).max(8).min(run / 2), Runs::REDUCE_THREADS),
            _ if runs.count() * run <= profile.reduce_few_elements => (run, across),
            _ => (fills.min(run / 16).max(run / 1024), across),
        };
        wanted.next_power_of_two().min(most)
    }
}
