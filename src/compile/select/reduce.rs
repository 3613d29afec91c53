//! Reductions.

use super::Selector;
use super::workload::Workload;
use crate::graph::{Op, Reduce, Reduction, Rows, Type};
use crate::plan::{Target, TuningProfile};
use crate::program::{After, Algorithm, Choice, Contract, Group, Program, Read, ReduceShape, Runs, Schedule, Value};

/// Keeps one thread's share of a row within every adapter's cap on loops.
const LONGEST_RUN: usize = 1 << 16;
/// A shorter run of a long row gives a workgroup too little to do.
const SHORTEST_RUN: usize = 1024;
/// One thread takes all of a run up to this long, if its terms come from the cache.
const LONGEST_UNSHARED_RUN: usize = 24;
/// Memory is read in sectors of this many floats, and cached in lines of so many.
const SECTOR: usize = 8;
const LINE: usize = 32;
/// The threads that a workgroup usually has, and the most.
const THREADS: usize = 256;
const MAX_THREADS: usize = 1024;
/// The most elements of one array that a thread keeps in registers, and of all arrays that a workgroup does.
const MAX_RESIDENT: usize = 32;
const MAX_RESIDENT_IN_WORKGROUP: usize = 32 * 1024;
/// The most cost of a thread's resident elements. Their code is all written out.
const MAX_RESIDENT_COST: u64 = 3072;
/// The most chunks that a thread loads in one trip of a loop.
const MAX_UNROLL: usize = 8;

impl Selector<'_> {
    /// Long rows are reduced in runs, and then the runs' totals are.
    pub(super) fn reduce(&mut self, Reduce { kind, rows }: Reduce, input: Value) -> Value {
        if rows.len == 1 {
            return input;
        }
        let runs = Runs { rows, run: run_len(&self.target.profile, rows) };
        let totals = self.reduce_runs(kind, runs, input);
        self.reduce(Reduce { kind, rows: Rows { len: runs.per_row(), ..rows } }, totals)
    }

    /// The total of each of `runs`.
    pub(super) fn reduce_runs(&mut self, kind: Reduction, runs: Runs, input: Value) -> Value {
        let contract = Contract {
            reads: [Read::InStep].into_iter().collect(),
            // Two words for each thread.
            workgroup_bytes: 8 * MAX_THREADS,
            after: After::Runs(runs),
            ..Contract::default()
        };
        let (choice, op) = (Choice { algorithm: Algorithm::Reduce(runs), contract }, Reduce { kind, rows: runs.rows });
        self.out.kernel(Op::Reduce(op), choice, &[input], Type { len: runs.count(), ..self.out.ty(input) })
    }
}

/// Rows stay whole if they are short, or enough to fill the GPU. Otherwise each core gets a few workgroups.
fn run_len(profile: &TuningProfile, Rows { outer, len, inner }: Rows) -> usize {
    // A workgroup takes a run of each of so many columns.
    let (columns, elements) = (inner.next_power_of_two().min(SECTOR), outer * len * inner);
    let fills_gpu = inner == 1 && outer >= profile.round_cores() && len <= LONGEST_RUN;
    let leaves_cores_idle =
        inner > 1 && elements >= profile.map_many_elements && outer * inner / columns < profile.cores / 2;
    if fills_gpu || len <= profile.reduce_one_stage && !leaves_cores_idle {
        return len;
    }
    let run = (elements / columns / (4 * profile.cores)).next_power_of_two().min(profile.reduce_run);
    run.max(SHORTEST_RUN / columns.div_ceil(2))
}

/// How the threads of a `group` of reductions share its `runs`.
pub fn schedule(program: &Program, target: &Target, group: &Group, runs: Runs) -> Schedule {
    let (Target { caps, profile, .. }, Runs { rows, run }) = (target, runs);
    let elements = rows.shape().iter().product();
    let work = Workload::of(program, caps, group, elements);
    let phases = group.phases(program).len();
    let is_large = elements >= profile.map_many_elements && !work.needs_windows;
    // A few long rows that are read again, as in the norm of a small batch, also gain by staying in registers.
    let is_read_again = phases > 1 || group.len == elements;
    let are_few_and_long = is_read_again && (2 * MAX_THREADS..=8 * MAX_THREADS).contains(&run);
    let has_large_rows = (is_large || are_few_and_long && !work.needs_windows) && rows.inner == 1;

    let can_be_wide = has_large_rows && !work.updates && work.cost <= profile.unroll_max_cost;
    let divides = |width: &usize| can_be_wide && rows.len.is_multiple_of(*width) && run.is_multiple_of(*width);
    let width = [work.width(), 4].into_iter().find(divides).unwrap_or(1);

    let mut wanted = wanted_threads(profile, runs, width).min((run / width).next_power_of_two());
    // Neighbouring threads share a short run only so as to load whole sectors, which arrays in the cache do not need.
    if work.long_inputs == 0 && run <= LONGEST_UNSHARED_RUN && runs.count() >= profile.busy_threads() {
        wanted = 1;
    }
    // A run that is read several times gets threads enough to hold it. If it is longer still, fewer runs are then at
    // work at once, and they stay in the cache.
    if has_large_rows && is_read_again {
        let affordable = 1 << (MAX_RESIDENT_COST / work.cost.max(1)).clamp(1, MAX_RESIDENT as u64).ilog2();
        wanted = wanted.max(run.div_ceil(affordable).next_power_of_two());
    }
    // Neighbouring columns share a workgroup, so that it uses all of each sector, or of each line if there are many.
    let has_many_columns = is_large && caps.max_threads >= MAX_THREADS && runs.count() / LINE >= profile.cores / 2;
    let columns = rows.inner.next_power_of_two().min(if has_many_columns { LINE } else { SECTOR });
    let may_grow = is_large || rows.inner == 1 || run * columns > MAX_RESIDENT * THREADS;
    let threads_per_run = wanted.min(if may_grow { caps.max_threads.min(MAX_THREADS) } else { THREADS } / columns);
    let shape = ReduceShape {
        threads: THREADS.max(threads_per_run * columns),
        threads_per_run,
        width,
        chunks: 1,
        resident: None,
    };

    let resident = as_resident(shape, runs, &work).filter(|_| has_large_rows);
    Schedule::Reduce(resident.unwrap_or_else(|| {
        // Each phase may repeat the work of those before it.
        let affordable = (2 * profile.unroll_max_cost / (work.cost * phases.div_ceil(2) as u64 + 4)) as usize;
        let unroll = affordable.min(run / threads_per_run).min(MAX_UNROLL * width.min(2)) / width;
        ReduceShape { chunks: 1 << unroll.max(1).ilog2(), ..shape }
    }))
}

/// `shape` with all of a thread's share in its registers, if there is room for that.
fn as_resident(shape: ReduceShape, runs: Runs, work: &Workload) -> Option<ReduceShape> {
    let share = (runs.run / shape.width).div_ceil(shape.threads_per_run);
    // Lengths that are near each other share a shader.
    let step = (share.next_power_of_two() / 8).max(1);
    let chunks = share.next_multiple_of(step);
    let elements = chunks * shape.width;
    let fits = elements <= MAX_RESIDENT
        && elements * shape.threads * work.long_inputs <= MAX_RESIDENT_IN_WORKGROUP
        && elements as u64 * work.cost <= MAX_RESIDENT_COST;
    let inside = if runs.per_row() == 1 { chunks - step } else { 0 };
    fits.then_some(ReduceShape { chunks, resident: Some(inside), ..shape })
}

/// The threads of a run: enough to fill the GPU and to load whole sectors, but each with work to do.
fn wanted_threads(profile: &TuningProfile, runs @ Runs { rows, run }: Runs, width: usize) -> usize {
    let fills = profile.resident_threads() / runs.count().next_power_of_two();
    let wanted = match rows.inner {
        1 if run <= SECTOR => 1,
        1 if runs.count() <= 2 * profile.round_cores() => run / 2,
        1 => (run / (4 * width).max(16)).max(SECTOR).min(run / 2).min(THREADS),
        _ if runs.count() * run <= profile.reduce_few_elements => run,
        // While the GPU has idle threads, a thread's terms are all loaded at once.
        _ if runs.count() * run <= MAX_UNROLL * profile.busy_threads() => run / MAX_UNROLL,
        _ => fills.min(run / 16).max(run / 1024),
    };
    wanted.next_power_of_two()
}
