//! Sums of ranges whose bounds are data. A thread takes one range of one column.
//!
//! It adds the terms at the two ends of its range one by one, and takes the whole blocks between them from the next
//! level, in the same way. So its work is bounded however long the range is, and each term is loaded once.

use super::builder::Launch;
use super::expression::{constant, elementwise};
use super::index::{span, wrapped};
use super::{Builder, KernelGenerator};
use crate::graph::{Prim, Reduction, Rows};
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::program::{Group, Runs, Value};
use std::ops::Range;

/// The terms that a thread has in flight.
const AHEAD: usize = 4;

/// A unit is one sum.
pub struct RangeSums<'a> {
    pub group: &'a Group,
    pub rows: Rows,
    pub inputs: &'a [Value],
}

impl KernelGenerator for RangeSums<'_> {
    fn units(&self) -> usize {
        self.group.len
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Rows { outer, inner, .. }, [starts, ends, levels @ ..]) = (self.rows, self.inputs) else {
            unreachable!("there are bounds")
        };
        let (ranges, dtype, threads) =
            (b.program.ty(*starts).len, b.program.ty(levels[0]).dtype, b.profile.map_threads);
        let (rows, columns) = (span(&units, ranges * inner, 1, outer), wrapped(&units, inner));
        let own_ranges = wrapped(&span(&units, inner, 1, outer * ranges), ranges);
        b.loader("range_start".into(), *starts, std::slice::from_ref(&own_ranges), &[]);
        b.loader("range_end".into(), *ends, std::slice::from_ref(&own_ranges), &[]);
        for (number, &level) in levels.iter().enumerate() {
            let len = b.program.ty(level).len / (outer * inner);
            b.loader(format!("load{number}"), level, &[rows.clone(), 0..len, columns.clone()], &[len, inner]);
        }
        b.epilogue("store".into(), self.group, &[rows, own_ranges, columns], &[ranges, inner]);

        let [first, last, per_row, width] = [units.start, units.end - 1, ranges, inner].map(|size| b.runtime_u32(size));
        let (instructions, nothing) = (b.instructions(), constant(Reduction::Sum.padding(dtype), dtype));
        let cost = b.entry_point(threads, |Builder { code, .. }| {
            let unit = code
                .snapshot("unit", first + Expr::builtin(Builtin::Workgroup) * threads + Expr::builtin(Builtin::Thread));
            code.return_if(last.less(&unit));
            let (column, upper) = (code.name(&unit % &width), code.name(&unit / &width));
            let (row, range) = (code.name(&upper / &per_row), code.name(&upper % &per_row));
            let [mut start, mut end] =
                ["range_start", "range_end"].map(|bound| code.name(Expr::call(bound, [range.clone()], Type::U32)));
            let total = code.variable("total", nothing.clone());
            for level in 0..levels.len() {
                // The whole blocks, which the next level has.
                let from = if level + 1 < levels.len() {
                    (&start + (Runs::BLOCK - 1)) / Runs::BLOCK * Runs::BLOCK
                } else {
                    end.clone()
                };
                let from = code.name(from.min(&end));
                let to = code.name(&end - (&end % Runs::BLOCK).min(&end - &from));
                let (head, at) = (code.name(&from - &start), code.variable("at", 0.into()));
                let count = code.name(&head + (&end - &to));
                code.repeat_while(at.less(&count), 2 * Runs::BLOCK / AHEAD, |code| {
                    let terms = (0..AHEAD).map(|ahead| {
                        let number = code.snapshot("number", (&at + ahead).min(&count - 1));
                        let position = number.less(&head).select(&start + &number, &to + (&number - &head));
                        let term =
                            Expr::call(format!("load{level}"), [row.clone(), position, column.clone()], total.ty());
                        code.snapshot("term", (&at + ahead).less(&count).select(term, &nothing))
                    });
                    for term in Vec::from_iter(terms) {
                        code.assign(&total, elementwise(Prim::Add, dtype, [total.clone(), term]));
                    }
                    code.assign(&at, &at + AHEAD);
                });
                (start, end) = (code.name(from / Runs::BLOCK), code.name(to / Runs::BLOCK));
            }
            code.push(Statement::Call(Expr::call("store", [row, range, column, total], Type::U32)));
        });
        Launch {
            label: format!("range sums {}x{inner}", outer * ranges),
            workgroups: units.len().div_ceil(threads),
            work: units.len() as u64 * instructions * (1 + self.rows.len / ranges).min(2 * Runs::BLOCK) as u64,
            iterations: cost.iterations,
        }
    }
}
