//! Reductions.

use super::Selector;
use crate::graph::{Op, Reduce, Rows, Type};
use crate::program::{After, Algorithm, Choice, Contract, Read, Runs, Value};

/// Keeps one thread's share of a row within every adapter's cap on loops.
const LONGEST_RUN: usize = 1 << 16;

impl Selector<'_> {
    /// Long rows are reduced in runs, and then the runs' totals are.
    pub(super) fn reduce(&mut self, reduce @ Reduce { kind, rows }: Reduce, input: Value) -> Value {
        let profile = &self.target.profile;
        let fills_gpu = rows.inner == 1 && rows.outer >= profile.round_cores() && rows.len <= LONGEST_RUN;
        let run = if rows.len <= profile.reduce_one_stage || fills_gpu { rows.len } else { profile.reduce_run };
        let runs = Runs { rows, run };
        let threads_per_run = self.threads_per_run(runs);
        let contract = Contract {
            reads: [Read::InStep].into_iter().collect(),
            // Two words for each thread.
            workgroup_bytes: 8 * threads_per_run.max(Runs::REDUCE_THREADS),
            after: After::Runs(runs),
            ..Contract::default()
        };
        let choice = Choice { algorithm: Algorithm::Reduce { runs, threads_per_run }, contract };
        let totals =
            self.out.kernel(Op::Reduce(reduce), choice, &[input], Type { len: runs.count(), ..self.out.ty(input) });
        match runs.per_row() {
            1 => totals,
            len => self.reduce(Reduce { kind, rows: Rows { len, ..rows } }, totals),
        }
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
