//! Running totals and recurrences, one run of a row at a time.
//!
//! Contiguous runs are a power of two long, and the last of a row is padded. A workgroup takes as many as fill its
//! tile, or one longer run a tile at a time. Each thread totals a few consecutive elements, and then adds what the
//! threads before it have. The elements come and go through workgroup memory, so that neighbouring threads load and
//! store neighbouring ones.
//!
//! Any other run has one thread, and neighbouring threads take neighbouring columns. Either order never lets the sums
//! of non-negative values fall, and lets a zero leave them exactly as they were.

use super::builder::Launch;
use super::index::{flatten, span, wrapped};
use super::running::{empty_state, join_states};
use super::{Builder, KernelGenerator};
use crate::graph::{DType, Prim, Reduction, Rows, Running};
use crate::ir::routines::{Combine, Prefix};
use crate::ir::{Builtin, Code, Expr, Statement, Type};
use crate::program::{Group, Runs, Value};
use std::ops::Range;

const THREADS: usize = Runs::PREFIX_THREADS;
/// A tile has a word of padding after each this many, so that the threads' first elements are in different banks.
const BANKS: usize = 32;

/// A unit is one run.
pub struct RunningTotals<'a> {
    pub group: &'a Group,
    pub kind: Running,
    pub reverse: bool,
    pub runs: Runs,
    pub items: usize,
    pub only_last: bool,
    pub inputs: &'a [Value],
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
        code.push(Statement::Call(Expr::call("store", place.into_iter().chain([total.part(0)]), Type::U32)))
    });
}

/// An element of a tile.
struct Place {
    row: Expr,
    /// The number of its run in the row, and its own position in the row.
    part: Expr,
    position: Expr,
    /// Whether its run is one of the dispatch's.
    has_run: Expr,
}

/// Where a run stands in its row.
struct Among {
    /// The running totals of the row before it and after it, and its own total.
    start: Expr,
    end: Expr,
    total: Expr,
}

fn padded(element: &Expr) -> Expr {
    element + element / BANKS
}

impl RunningTotals<'_> {
    fn tile(&self) -> usize {
        self.items * THREADS
    }

    fn runs_per_workgroup(&self) -> usize {
        if self.runs.rows.inner == 1 { (self.tile() / self.runs.run).max(1) } else { THREADS }
    }

    /// Where the element that is computed at this `position` of its row lies in memory.
    fn in_memory(&self, sizes: &Sizes, position: Expr) -> Expr {
        if self.reverse { &sizes.last_position - position } else { position }
    }

    /// Loads that for run `part` of a row, if the row has other runs to go on from.
    fn among(&self, code: &mut Code, [row, part, column]: [&Expr; 3], nothing: &Expr) -> Option<Among> {
        let nothing = nothing.part(0);
        let load = |name: &'static str, part: Expr| Expr::call(name, [row.clone(), part, column.clone()], nothing.ty());
        (self.inputs.len() > self.kind.inputs()).then(|| Among {
            start: code.name(part.equals(0).select(&nothing, load("end", part - part.min(1)))),
            end: code.name(load("end", part.clone())),
            total: code.name(load("total", part.clone())),
        })
    }

    /// The running total of a row, given the `local` one of a run.
    fn in_row(&self, code: &mut Code, among: Option<&Among>, local: Expr, combine: Combine) -> Expr {
        let Some(Among { start, end, total }) = among else { return local };
        let local = code.snapshot("local", local);
        if let Running::Recurrence(_) = self.kind {
            // No result depends on the factors of the runs before, so any number can stand for them.
            return code.name(combine(Expr::vector(&[start.clone(), start.clone()]), local));
        }
        let sum = code.name(combine(start.clone(), local.clone()));
        if local.ty() != Type::F32 || self.kind != Running::Totals(Reduction::Sum) {
            return sum;
        }
        // The sum at a run's end was rounded differently, and is where the next run starts. So an element that has
        // reached its run's total takes that sum, and one that has not may not pass it. In exact arithmetic this
        // changes nothing.
        let is = |prim, a: &Expr, b: &Expr| Expr::primitive(prim, DType::F32, [a.clone(), b.clone()]);
        let overshoots = is(Prim::Less, &local, total) & is(Prim::Less, end, &sum);
        (is(Prim::Equal, &local, total) | overshoots).select(end, sum)
    }

    /// Where `element` is, in the tile that starts at `offset` in the workgroup's first run.
    fn place(&self, code: &mut Code, sizes: &Sizes, offset: &Expr, element: Expr) -> Place {
        let (run, count) = (self.runs.run, self.runs_per_workgroup());
        let first = &sizes.first_run + Expr::builtin(Builtin::Workgroup) * count;
        let wanted = code.name(if count == 1 { first } else { first + &element / run });
        let number = code.name(wanted.min(&sizes.last_run));
        let [row, part] = match self.runs.per_row() {
            1 => [number.clone(), 0.into()],
            _ => [&number / &sizes.per_row, &number % &sizes.per_row].map(|it| code.name(it)),
        };
        let position = code.name(&part * run + offset + if count == 1 { element } else { element % run });
        Place { row, part, position, has_run: code.name(wanted.equals(number)) }
    }

    fn in_tiles(&self, code: &mut Code, sizes: &Sizes, nothing: &Expr, combine: Combine) {
        let (run, tile) = (self.runs.run, self.tile());
        let words = [(tile + tile / BANKS) * nothing.ty().words(), Prefix::words(THREADS, nothing.ty())];
        let memory = words.map(|words| code.reserve_words(words));
        if run <= tile {
            self.one_tile(code, sizes, None, memory, nothing, combine);
            return;
        }
        let (offset, carry) = (code.variable("offset", 0.into()), code.variable("carry", nothing.clone()));
        code.repeat_while(sizes.last_position.at_least(&offset), run / tile, |code| {
            let earlier = [&offset, &carry].map(|variable| code.snapshot("earlier", variable.clone()));
            let total = self.one_tile(code, sizes, Some(earlier), memory, nothing, combine);
            code.assign(&carry, combine(carry.clone(), total.expect("a whole tile has several blocks")));
            code.assign(&offset, &offset + tile);
            code.push(Statement::Barrier);
        });
    }

    /// Stores the running totals of one tile, and gives [`Prefix::total`]. If it is part of a whole row, `earlier` is
    /// the length and the total of the tiles before it.
    fn one_tile(
        &self,
        code: &mut Code,
        sizes: &Sizes,
        earlier: Option<[Expr; 2]>,
        [of_tile, of_threads]: [usize; 2],
        nothing: &Expr,
        combine: Combine,
    ) -> Option<Expr> {
        let (items, run, last) = (self.items, self.runs.run.min(self.tile()), &sizes.last_position);
        let (offset, carry) = earlier.map_or((0.into(), None), |[offset, carry]| (offset, Some(carry)));
        let thread = Expr::builtin(Builtin::Thread);
        // In workgroup memory: the elements that this thread loads and stores, and those that it totals.
        let [spread, own] = [padded(&thread), padded(&(&thread * items))].map(|first| code.name(first));
        let spread = |item: usize| &spread + item * (THREADS + THREADS / BANKS);
        let places = Vec::from_iter((0..items).map(|item| self.place(code, sizes, &offset, &thread + item * THREADS)));

        let loaded = Vec::from_iter(places.iter().map(|Place { row, position, .. }| {
            let x =
                Expr::call("load", [row.clone(), self.in_memory(sizes, position.min(last)), 0.into()], nothing.ty());
            code.snapshot("x", last.at_least(position).select(x, nothing))
        }));
        let among = self.among(code, [&places[0].row, &places[0].part, &0.into()], nothing);
        loaded.iter().enumerate().for_each(|(item, x)| code.share(of_tile, &spread(item), x));
        code.push(Statement::Barrier);

        let mut totals = Vec::<Expr>::new();
        for item in 0..items {
            let x = code.shared(of_tile, &(&own + item), nothing.ty());
            totals.push(if item % run == 0 { x } else { code.name(combine(totals[item - 1].clone(), x)) });
        }
        let before = (run > items).then(|| {
            Prefix::across(code, [THREADS, run / items], &thread, &totals[items - 1], nothing, combine, of_threads)
        });
        let before_thread = before.iter().flat_map(|it| [Some(&it.in_block), it.before_block.as_ref()]).flatten();
        let before_thread = Vec::from_iter(before_thread.chain(&carry));
        let finished = |total: &Expr| before_thread.iter().fold(total.clone(), |total, &it| combine(it.clone(), total));

        if self.only_last {
            // Such a run is one whole tile.
            let Place { row, part, .. } = &places[0];
            store(
                code,
                thread.equals(THREADS - 1),
                [row.clone(), part.clone(), 0.into()],
                finished(&totals[items - 1]),
            );
            return None;
        }
        for (item, total) in totals.iter().enumerate() {
            let total = self.in_row(code, among.as_ref(), finished(total), combine);
            code.share(of_tile, &(&own + item), &total);
        }
        code.push(Statement::Barrier);
        for (item, Place { row, position, has_run, .. }) in places.into_iter().enumerate() {
            let total = code.shared(of_tile, &spread(item), nothing.ty());
            store(code, has_run & last.at_least(&position), [row, self.in_memory(sizes, position), 0.into()], total);
        }
        before?.total
    }

    fn in_columns(&self, code: &mut Code, sizes: &Sizes, nothing: &Expr, combine: Combine) {
        let (Sizes { first_run, last_run, per_row, last_position, inner }, run) = (sizes, self.runs.run);
        let number = code
            .snapshot("run", first_run + Expr::builtin(Builtin::Workgroup) * THREADS + Expr::builtin(Builtin::Thread));
        code.return_if(last_run.less(&number));
        let (column, upper) = (code.name(&number % inner), code.name(&number / inner));
        let (row, part) = (code.name(&upper / per_row), code.name(&upper % per_row));
        let last = code.name((&part * run + (run - 1)).min(last_position));
        let among = self.among(code, [&row, &part, &column], nothing);
        let (total, at) = (code.variable("total", nothing.clone()), code.variable("at", &part * run));
        code.repeat_while(last.at_least(&at), run.min(self.runs.rows.len).div_ceil(self.items), |code| {
            let positions = Vec::from_iter((0..self.items).map(|ahead| code.snapshot("position", &at + ahead)));
            let place = |position: Expr| [row.clone(), self.in_memory(sizes, position), column.clone()];
            let load = |position: &Expr| Expr::call("load", place(position.min(&last)), nothing.ty());
            let terms = Vec::from_iter(positions.iter().map(|position| code.snapshot("x", load(position))));
            for (position, x) in positions.into_iter().zip(terms) {
                code.assign(&total, combine(total.clone(), last.at_least(&position).select(x, nothing)));
                if !self.only_last {
                    let result = self.in_row(code, among.as_ref(), total.clone(), combine);
                    store(code, last.at_least(&position), place(position), result);
                }
            }
            code.assign(&at, &at + self.items);
        });
        if self.only_last {
            code.push(Statement::Call(Expr::call("store", [row, part, column, total.part(0)], Type::U32)));
        }
    }
}

impl KernelGenerator for RunningTotals<'_> {
    fn units(&self) -> usize {
        self.runs.count()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Runs { rows: Rows { outer, len, inner }, run }, per_row) = (self.runs, self.runs.per_row());
        let (rows, columns) = (span(&units, per_row * inner, 1, outer), wrapped(&units, inner));
        let parts = wrapped(&span(&units, inner, 1, outer * per_row), per_row);
        let positions = span(&parts, 1, run, len);
        let positions = if self.reverse { len - positions.end..len - positions.start } else { positions };
        let axes = [rows.clone(), positions, columns.clone()];
        let (elements, of_runs) = self.inputs.split_at(self.kind.inputs());
        b.function("load".into(), &axes, &[], |b, at, _| Some(b.state_at(elements, &flatten(at, &[len, inner]))));
        for (name, &input) in ["total", "end"].into_iter().zip(of_runs) {
            b.loader(name.into(), input, &[rows.clone(), 0..per_row, columns.clone()], &[per_row, inner]);
        }
        match self.only_last {
            true => b.epilogue("store".into(), self.group, &[rows, parts, columns], &[per_row, inner]),
            false => b.epilogue("store".into(), self.group, &axes, &[len, inner]),
        }
        let [first_run, last_run, per_row, last_position] =
            [units.start, units.end - 1, per_row, len - 1].map(|size| b.runtime_u32(size));
        let sizes = Sizes { first_run, last_run, per_row, last_position, inner: b.runtime_u32(inner) };
        let (instructions, dtype) = (b.instructions(), b.program.ty(self.inputs[0]).dtype);

        let (nothing, combine) = (empty_state(self.kind, dtype), |a, b| join_states(self.kind, dtype, a, b));
        let cost = b.entry_point(THREADS, |b| match inner {
            1 => self.in_tiles(&mut b.code, &sizes, &nothing, &combine),
            _ => self.in_columns(&mut b.code, &sizes, &nothing, &combine),
        });
        let join_cost = match self.kind {
            Running::Totals(reduction) => reduction.prim().cost(),
            Running::Recurrence(_) => Prim::LogAddExp.cost(),
        };
        Launch {
            label: format!("prefix {}x{len}", outer * inner),
            workgroups: units.len().div_ceil(self.runs_per_workgroup()),
            work: (units.len() * run.min(len)) as u64 * (10 * join_cost as u64 + 30 + instructions),
            iterations: cost.iterations,
        }
    }
}
