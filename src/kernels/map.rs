//! Elementwise work, gathers and updates.

use super::builder::Launch;
use super::index::{flatten, span};
use super::{Builder, KernelGenerator};
use crate::graph::Op;
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::program::{Group, StencilShape};
use std::ops::Range;

/// A unit is four elements, so that no word is shared between dispatches.
const UNIT: usize = 4;
/// The side of a tile, and that of the square which neighbouring threads take of it.
const TILE: usize = 32;
const PATCH: usize = 8;

pub struct Map<'a> {
    pub group: &'a Group,
    pub threads: usize,
}

impl KernelGenerator for Map<'_> {
    fn units(&self) -> usize {
        self.group.len.div_ceil(UNIT)
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (&Self { group, threads }, elements) = (self, span(&units, 1, UNIT, self.group.len));
        let updates = |output: &usize| matches!(b.program.nodes[*output].op, Op::Update(_));
        let name = if group.outputs.iter().any(updates) { "update" } else { "map" };
        let own_words = group.outputs.iter().any(|output| !updates(output) && b.shares_words(*output));
        b.function("store".into(), std::slice::from_ref(&elements), &[], |b, at, _| {
            b.store_outputs(&group.outputs, &at[0], own_words);
            None
        });
        let store = |at: Expr| Statement::Call(Expr::call("store", [at], Type::U32));

        // A thread's items are a workgroup's width apart, so that neighbours touch neighbouring words. They are
        // consecutive where it must own all the narrow elements of a word.
        let instructions = b.instructions();
        let takes_several = group.len >= b.profile.map_many_elements && instructions <= b.profile.unroll_max_cost;
        let items = if own_words || takes_several { UNIT } else { 1 };
        let (spacing, thread_spacing) = if own_words { (1, items) } else { (threads, 1) };
        let (first, end) = (b.runtime_u32(elements.start), b.runtime_u32(elements.end));
        let cost = b.entry_point(threads, |Builder { code, .. }| {
            let [workgroup, thread] = [Builtin::Workgroup, Builtin::Thread].map(Expr::builtin);
            let own = code.snapshot("own", first + workgroup * (threads * items) + thread * thread_spacing);
            code.when((&own + (items - 1) * spacing).less(&end), |code| {
                (0..items).for_each(|item| code.push(store(&own + item * spacing)));
                code.push(Statement::Return(None));
            });
            if items > 1 {
                let at = code.variable("at", own);
                code.repeat_while(at.less(end), items, |code| {
                    code.push(store(at.clone()));
                    code.assign(&at, &at + spacing);
                });
            }
        });
        Launch {
            label: format!("{name} {}", group.len),
            workgroups: elements.len().div_ceil(threads * items),
            work: elements.len() as u64 * instructions,
            iterations: cost.iterations,
        }
    }
}

/// A unit is `width` consecutive elements, which one thread takes.
pub struct WideMap<'a> {
    pub group: &'a Group,
    pub width: usize,
}

impl KernelGenerator for WideMap<'_> {
    fn units(&self) -> usize {
        self.group.len.div_ceil(self.width)
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (&Self { group, width }, threads) = (self, b.profile.map_threads);
        let elements = span(&units, 1, width, group.len);
        if b.single_width_loads {
            return Map { group, threads }.write(b, elements.start / UNIT..elements.end.div_ceil(UNIT));
        }
        let whole = units.start..(elements.end / width).max(units.start + 1);
        b.function("store_all".into(), &[whole], &[], |b, unit, _| {
            b.store_chunks(&group.outputs, &[&unit[0] * width as i64], width);
            None
        });
        let instructions = b.instructions() / width as u64;
        // The last unit may be short.
        b.function("store".into(), std::slice::from_ref(&elements), &[], |b, at, _| {
            b.store_outputs(&group.outputs, &at[0], true);
            None
        });
        let (first, end) = (b.runtime_u32(units.start), b.runtime_u32(elements.end));
        let cost = b.entry_point(threads, |Builder { code, .. }| {
            let unit = code
                .snapshot("unit", first + Expr::builtin(Builtin::Workgroup) * threads + Expr::builtin(Builtin::Thread));
            code.when(end.at_least(&unit * width + width), |code| {
                code.push(Statement::Call(Expr::call("store_all", [unit.clone()], Type::U32)));
                code.push(Statement::Return(None));
            });
            let at = code.variable("at", unit * width);
            code.repeat_while(at.less(end), width, |code| {
                code.push(Statement::Call(Expr::call("store", [at.clone()], Type::U32)));
                code.assign(&at, &at + 1);
            });
        });
        Launch {
            label: format!("map {}", group.len),
            workgroups: units.len().div_ceil(threads),
            work: elements.len() as u64 * (1 + instructions),
            iterations: cost.iterations,
        }
    }
}

/// A unit is the block of one thread. The last down the rows overlaps the one before it, and stores the same again.
pub struct StencilMap<'a> {
    pub group: &'a Group,
    pub shape: StencilShape,
}

impl KernelGenerator for StencilMap<'_> {
    fn units(&self) -> usize {
        let StencilShape { rows, columns, height, width } = self.shape;
        self.group.len / (rows * columns) * rows.div_ceil(height) * (columns / width)
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (&Self { group, shape: StencilShape { rows, columns, height, width } }, threads) =
            (self, b.profile.map_threads);
        let sizes = [units.start, units.end, columns / width, rows.div_ceil(height), rows - height];
        let [first, end, across, down, last_top] = sizes.map(|size| b.runtime_u32(size));
        let cost = b.entry_point(threads, |b| {
            let own = Expr::builtin(Builtin::Workgroup) * threads + Expr::builtin(Builtin::Thread);
            let unit = b.code.snapshot("unit", first + own);
            b.code.return_if(unit.at_least(end));
            let band = b.code.snapshot("band", &unit / &across);
            let axes = [
                (&band / &down, group.len / (rows * columns)),
                ((&band % &down * height).min(last_top), rows - height + 1),
                (&unit % &across, columns / width),
            ];
            let [outer, top, chunk] = axes.map(|(axis, size)| {
                let axis = b.code.name(axis);
                b.variable(&axis, 0..size)
            });
            let corner = flatten(&[outer, top, &chunk * width as i64], &[rows, columns]);
            let firsts = Vec::from_iter((0..height).map(|row| corner.clone() + (row * columns) as i64));
            b.store_chunks(&group.outputs, &firsts, width);
        });
        Launch {
            label: format!("stencil map {}", group.len),
            workgroups: units.len().div_ceil(threads),
            work: units.len() as u64 * cost.instructions,
            iterations: 0,
        }
    }
}

/// A unit is a tile of rows and columns, which one workgroup takes.
///
/// Neighbouring threads take a small patch of it, so that both their loads and their stores fill whole sectors of the
/// cache. That needs no workgroup memory, and works whatever else is fused in.
pub struct TiledMap<'a> {
    pub group: &'a Group,
    /// `[outer, rows, middle, columns]`
    pub shape: [usize; 4],
}

impl KernelGenerator for TiledMap<'_> {
    fn units(&self) -> usize {
        let [outer, rows, middle, columns] = self.shape;
        outer * rows.div_ceil(TILE) * middle * columns.div_ceil(TILE)
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (&Self { group, shape: shape @ [_, rows, middle, columns] }, threads) = (self, TILE * TILE / UNIT);
        let sizes = [units.start, rows.div_ceil(TILE), middle, columns.div_ceil(TILE), rows - 1, columns - 1];
        let [first, down, middles, across, last_row, last_column] = sizes.map(|size| b.runtime_u32(size));
        let cost = b.entry_point(threads, |b| {
            let (tile, thread) =
                (b.code.snapshot("tile", first + Expr::builtin(Builtin::Workgroup)), Expr::builtin(Builtin::Thread));
            let (band, patch) = (b.code.snapshot("band", &tile / &across), &thread / (PATCH * PATCH));
            let (slab, inside) =
                (b.code.snapshot("slab", &band / &middles), b.code.snapshot("middle", &band % &middles));
            let (outer, top) =
                (b.code.snapshot("outer", &slab / &down), &slab % &down * TILE + &thread / PATCH % PATCH);
            // Threads past an edge repeat the last row or column.
            let column =
                b.code.snapshot("column", (&tile % &across * TILE + patch * PATCH + &thread % PATCH).min(last_column));
            let places = (0..UNIT).map(|item| {
                let row = b.code.snapshot("row", (&top + item * PATCH).min(&last_row));
                let axes = Vec::from_iter(
                    [&outer, &row, &inside, &column]
                        .into_iter()
                        .zip(shape)
                        .map(|(axis, size)| b.variable(axis, 0..size)),
                );
                flatten(&axes, &shape[1..])
            });
            let places = Vec::from_iter(places);
            b.store_chunks(&group.outputs, &places, 1);
        });
        Launch {
            label: format!("tiled map {}", group.len),
            workgroups: units.len(),
            work: (units.len() * threads) as u64 * cost.instructions,
            iterations: 0,
        }
    }
}
