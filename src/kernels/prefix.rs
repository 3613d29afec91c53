//! Running sums that start again at each run.
//!
//! Runs are a power of two long, and a workgroup takes as many as fill its tile. The last run of a row is padded. Each
//! thread sums four consecutive elements, and then adds what the threads before it have. That order never lets the sums
//! of non-negative values fall, and lets a zero leave them exactly as they were.

use super::builder::Launch;
use super::expression::{constant, elementwise};
use super::index::{span, wrapped};
use super::{Builder, Built, KernelGenerator};
use crate::graph::{Prim, Rows};
use crate::ir::routines::Prefix;
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::program::{Group, Runs, Value};
use std::ops::Range;

const THREADS: usize = 256;
const ITEMS: usize = Runs::TILE / THREADS;

/// A unit is one run.
pub struct SumRuns<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub input: Value,
}

impl KernelGenerator for SumRuns<'_> {
    fn units(&self) -> usize {
        self.runs.count()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Runs { rows: Rows { outer, len, .. }, run }, per_row) = (self.runs, self.runs.per_row());
        let (axes, dtype) = (
            [span(&units, per_row, 1, outer), span(&wrapped(&units, per_row), 1, run, len)],
            b.program.ty(self.input).dtype,
        );
        b.loader("load".into(), self.input, &axes, &[len]);
        b.epilogue("store".into(), self.group, &axes, &[len]);
        let [first, last, per_row, last_position] =
            [units.start, units.end - 1, per_row, len - 1].map(|size| b.runtime_u32(size));
        let instructions = b.instructions();

        let add = |a, b| elementwise(Prim::Add, dtype, [a, b]);
        // Adding -0 changes no float, not even -0.
        let nothing = constant(if dtype.is_float() { (-0f32).to_bits() } else { 0 }, dtype);
        b.entry_point(THREADS, |Builder { code, .. }| {
            let thread = Expr::builtin(Builtin::Thread);
            let own = code.snapshot("own", Expr::builtin(Builtin::Workgroup) * Runs::TILE + &thread * ITEMS);
            let (mut places, mut sums) = (Vec::new(), Vec::<Expr>::new());
            for item in 0..ITEMS {
                let wanted = code.name(&first + (&own + item / run * run) / run);
                let number = code.name(wanted.min(&last));
                let (row, start) = (code.name(&number / &per_row), code.name(&number % &per_row * run));
                let position = code.name(start + (&own + item) % run);
                let exists = code.name(wanted.equals(&number) & last_position.at_least(&position));
                let loaded = Expr::call("load", [row.clone(), position.min(&last_position)], Type::of(dtype));
                let x = code.name(exists.select(loaded, &nothing));
                sums.push(if item % run == 0 { x } else { code.name(add(sums[item - 1].clone(), x)) });
                places.push((exists, [row, position]));
            }
            let before = (run > ITEMS).then(|| {
                let start = code.reserve_words(Prefix::words(THREADS, nothing.ty()));
                Prefix::across(code, [THREADS, run / ITEMS], &thread, &sums[ITEMS - 1], &nothing, &add, start)
            });
            for ((exists, place), sum) in places.into_iter().zip(sums) {
                let earlier =
                    before.iter().flat_map(|before| [Some(&before.in_block), before.before_block.as_ref()]).flatten();
                let sum = earlier.fold(sum, |sum, earlier| code.name(add(earlier.clone(), sum)));
                code.when(exists, |code| {
                    code.push(Statement::Call(Expr::call("store", place.into_iter().chain([sum]), Type::U32)))
                });
            }
        });
        b.finish(Launch {
            label: format!("cumsum {outer}x{len}"),
            workgroups: (units.len() * run).div_ceil(Runs::TILE),
            work: (units.len() * run) as u64 * (40 + instructions),
            iterations: 0,
        })
    }
}
