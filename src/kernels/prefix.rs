//! Running totals that start again at each run.
//!
//! Contiguous runs are a power of two long, and a workgroup takes as many as fill its tile. The last run of a row is
//! padded. Each thread totals four consecutive elements, and then adds what the threads before it have. Any other run
//! has one thread, and neighbouring threads take neighbouring columns. Either order never lets the sums of non-negative
//! values fall, and lets a zero leave them exactly as they were.

use super::builder::Launch;
use super::expression::{constant, elementwise};
use super::index::{span, wrapped};
use super::{Builder, Built, KernelGenerator};
use crate::graph::{Reduction, Rows};
use crate::ir::routines::{Combine, Prefix};
use crate::ir::{Builtin, Code, Expr, Statement, Type};
use crate::program::{Group, Runs, Value};
use std::ops::Range;

const THREADS: usize = 256;
const ITEMS: usize = Runs::TILE / THREADS;
/// The elements of a column that a thread loads before it stores any.
const AHEAD: usize = 8;

/// A unit is one run.
pub struct RunningTotals<'a> {
    pub group: &'a Group,
    pub kind: Reduction,
    pub runs: Runs,
    pub only_last: bool,
    pub input: Value,
}

/// The sizes that a dispatch gets.
struct Sizes {
    first_run: Expr,
    last_run: Expr,
    per_row: Expr,
    last_position: Expr,
    inner: Expr,
}

fn store(code: &mut Code, condition: Expr, place: [Expr; 3], total: Expr) {
    code.when(condition, |code| {
        code.push(Statement::Call(Expr::call("store", place.into_iter().chain([total]), Type::U32)))
    });
}

impl RunningTotals<'_> {
    fn in_tiles(&self, code: &mut Code, sizes: &Sizes, nothing: &Expr, combine: Combine) {
        let (Sizes { first_run, last_run, per_row, last_position, .. }, run) = (sizes, self.runs.run);
        let thread = Expr::builtin(Builtin::Thread);
        let own = code.snapshot("own", Expr::builtin(Builtin::Workgroup) * Runs::TILE + &thread * ITEMS);
        let (mut places, mut totals) = (Vec::new(), Vec::<Expr>::new());
        for item in 0..ITEMS {
            let wanted = code.name(first_run + (&own + item / run * run) / run);
            let number = code.name(wanted.min(last_run));
            let (row, part) = (code.name(&number / per_row), code.name(&number % per_row));
            let position = code.name(&part * run + (&own + item) % run);
            let exists = code.name(wanted.equals(&number) & last_position.at_least(&position));
            let loaded = Expr::call("load", [row.clone(), position.min(last_position), 0.into()], nothing.ty());
            let x = code.name(exists.select(loaded, nothing));
            totals.push(if item % run == 0 { x } else { code.name(combine(totals[item - 1].clone(), x)) });
            places.push(match self.only_last {
                true => (
                    exists & (position.equals(last_position) | (&position % run).equals(run - 1)),
                    [row, part, 0.into()],
                ),
                false => (exists, [row, position, 0.into()]),
            });
        }
        let before = (run > ITEMS).then(|| {
            let start = code.reserve_words(Prefix::words(THREADS, nothing.ty()));
            Prefix::across(code, [THREADS, run / ITEMS], &thread, &totals[ITEMS - 1], nothing, combine, start)
        });
        for ((is_stored, place), total) in places.into_iter().zip(totals) {
            let earlier =
                before.iter().flat_map(|before| [Some(&before.in_block), before.before_block.as_ref()]).flatten();
            let total = earlier.fold(total, |total, earlier| code.name(combine(earlier.clone(), total)));
            store(code, is_stored, place, total);
        }
    }

    fn in_columns(&self, code: &mut Code, sizes: &Sizes, nothing: &Expr, combine: Combine) {
        let (Sizes { first_run, last_run, per_row, last_position, inner }, run) = (sizes, self.runs.run);
        let number = code
            .snapshot("run", first_run + Expr::builtin(Builtin::Workgroup) * THREADS + Expr::builtin(Builtin::Thread));
        code.return_if(last_run.less(&number));
        let (column, upper) = (code.name(&number % inner), code.name(&number / inner));
        let (row, part) = (code.name(&upper / per_row), code.name(&upper % per_row));
        let last = code.name((&part * run + (run - 1)).min(last_position));
        let (total, at) = (code.variable("total", nothing.clone()), code.variable("at", &part * run));
        code.repeat_while(last.at_least(&at), run.min(self.runs.rows.len).div_ceil(AHEAD), |code| {
            let positions = Vec::from_iter((0..AHEAD).map(|ahead| code.snapshot("position", &at + ahead)));
            let load =
                |position: &Expr| Expr::call("load", [row.clone(), position.min(&last), column.clone()], nothing.ty());
            let terms = Vec::from_iter(positions.iter().map(|position| code.snapshot("x", load(position))));
            for (position, x) in positions.into_iter().zip(terms) {
                code.assign(&total, combine(total.clone(), last.at_least(&position).select(x, nothing)));
                if !self.only_last {
                    store(code, last.at_least(&position), [row.clone(), position, column.clone()], total.clone());
                }
            }
            code.assign(&at, &at + AHEAD);
        });
        if self.only_last {
            code.push(Statement::Call(Expr::call("store", [row, part, column, total], Type::U32)));
        }
    }
}

impl KernelGenerator for RunningTotals<'_> {
    fn units(&self) -> usize {
        self.runs.count()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Runs { rows: Rows { outer, len, inner }, run }, per_row) = (self.runs, self.runs.per_row());
        let (rows, columns) = (span(&units, per_row * inner, 1, outer), wrapped(&units, inner));
        let parts = wrapped(&span(&units, inner, 1, outer * per_row), per_row);
        let axes = [rows.clone(), span(&parts, 1, run, len), columns.clone()];
        b.loader("load".into(), self.input, &axes, &[len, inner]);
        match self.only_last {
            true => b.epilogue("store".into(), self.group, &[rows, parts, columns], &[per_row, inner]),
            false => b.epilogue("store".into(), self.group, &axes, &[len, inner]),
        }
        let [first_run, last_run, per_row, last_position] =
            [units.start, units.end - 1, per_row, len - 1].map(|size| b.runtime_u32(size));
        let sizes = Sizes { first_run, last_run, per_row, last_position, inner: b.runtime_u32(inner) };
        let (instructions, dtype) = (b.instructions(), b.program.ty(self.input).dtype);

        let (nothing, combine) =
            (constant(self.kind.padding(dtype), dtype), |a, b| elementwise(self.kind.prim(), dtype, [a, b]));
        let cost = b.entry_point(THREADS, |b| match inner {
            1 => self.in_tiles(&mut b.code, &sizes, &nothing, &combine),
            _ => self.in_columns(&mut b.code, &sizes, &nothing, &combine),
        });
        let runs_per_workgroup = if inner == 1 { Runs::TILE / run } else { THREADS };
        b.finish(Launch {
            label: format!("prefix {}x{len}", outer * inner),
            workgroups: units.len().div_ceil(runs_per_workgroup),
            work: (units.len() * run.min(len)) as u64 * (10 * self.kind.prim().cost() as u64 + 30 + instructions),
            iterations: cost.iterations,
        })
    }
}
