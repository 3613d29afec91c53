//! The kernels of sorting: one that sorts runs, and one that merges them.

use super::bindings::{Mode, element_type};
use super::builder::Launch;
use super::index::{Index, flatten, span, wrapped};
use super::{Builder, KernelGenerator};
use crate::graph::Rows;
use crate::ir::{Expr, Memory, Statement};
use crate::program::{Group, Runs, Value};
use crate::wgsl::Module;
use std::ops::Range;

const THREADS: usize = 256;
/// The consecutive pairs that one thread merges.
const ITEMS: usize = Runs::SORT_TILE / THREADS;
/// Short runs share a tile of this many pairs.
const SMALLEST_TILE: usize = 512;
/// The keys that one workgroup ranks.
const RANKED: usize = 32;
/// Roughly the instructions for one pair in one round of merging.
const MERGE_COST: u64 = 40;
const PAIR_BYTES: usize = 8;

/// The memory and the index of the pair at `place` in `pairs`, whose rows are `len` long.
fn locate_pair(b: &mut Builder, pairs: Value, mode: Mode, place: &[Index], len: usize) -> (Memory, Expr) {
    let at = flatten(place, &[len]);
    let (low, high) = b.bounds(&at);
    let bytes = low as u64 * PAIR_BYTES as u64..(high as u64 + 1) * PAIR_BYTES as u64;
    (b.access(pairs, mode, PAIR_BYTES, bytes), b.computed(&at))
}

/// Writes `store(row, position, pair)` for the rows and positions in `axes`. If the `group` wants `only_positions`, it
/// may go on to make something of them.
fn write_store(b: &mut Builder, name: String, group: &Group, axes: &[Range<usize>], len: usize, only_positions: bool) {
    let sorted = group.first_kernel().expect("a sort has a kernel");
    b.function(name, axes, &[element_type(PAIR_BYTES)], |b, place, pair| {
        if only_positions {
            b.provided.insert(sorted, pair[0].part(1));
            b.store_outputs(&group.outputs, &flatten(place, &[len]), false);
        } else {
            let (memory, index) = locate_pair(b, sorted, Mode::Write, place, len);
            b.code.push(Statement::Store { memory, index, value: pair[0].clone(), mask: None });
        }
        None
    });
}

/// A unit is one run.
pub struct SortRuns<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub by_ranks: bool,
    pub only_positions: bool,
    pub input: Value,
}

impl KernelGenerator for SortRuns<'_> {
    fn units(&self) -> usize {
        self.runs.count()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Runs { rows: Rows { outer, len, .. }, run }, per_row) = (self.runs, self.runs.per_row());
        let sizes = [("first", units.start), ("end", units.end), ("len", len), ("runs", per_row)];
        let tile = if self.by_ranks { RANKED } else { run.max(SMALLEST_TILE) };
        let module = Module::new("sort")
            .numbers([("THREADS", if self.by_ranks { THREADS } else { tile / ITEMS }), ("ITEMS", ITEMS)])
            .numbers([("TILE", tile), ("RUN", run)])
            .flags([("IS_CUT", per_row > 1)])
            .sizes(sizes.map(|(name, size)| (name, b.runtime_u32(size))));
        let axes = [span(&units, per_row, 1, outer), span(&wrapped(&units, per_row), 1, run, len)];
        b.loader(module.function("load"), self.input, &axes, &[len]);
        write_store(b, module.function("store"), self.group, &axes, len, self.only_positions);
        match self.by_ranks {
            true => b.include(module, &["sort_runs", "sort_ranks"]),
            false => b.include(module, &["sort_runs", "sort_pairs", "sort_tiles"]),
        };
        let work = (units.len() * run) as u64 * (10 * MERGE_COST + b.instructions());
        Launch {
            label: format!("sort {outer}x{len}"),
            workgroups: (units.len() * run).div_ceil(tile),
            work,
            iterations: 512,
        }
    }
}

/// A unit is one tile of the output. The last of a row may be short.
pub struct MergeRuns<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub only_positions: bool,
    pub input: Value,
}

impl MergeRuns<'_> {
    fn tiles_per_row(&self) -> usize {
        self.runs.rows.len.div_ceil(Runs::SORT_TILE)
    }
}

impl KernelGenerator for MergeRuns<'_> {
    fn units(&self) -> usize {
        self.runs.rows.outer * self.tiles_per_row()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Runs { rows: Rows { outer, len, .. }, run }, tiles) = (self.runs, self.tiles_per_row());
        let sizes = [("first", units.start), ("tiles", tiles), ("len", len), ("run", run)];
        let module = Module::new("merge")
            .numbers([("THREADS", THREADS), ("ITEMS", ITEMS), ("TILE", Runs::SORT_TILE)])
            .sizes(sizes.map(|(name, size)| (name, b.runtime_u32(size))));
        let rows = span(&units, tiles, 1, outer);
        let positions = span(&wrapped(&units, tiles), 1, Runs::SORT_TILE, len);
        let sources = [rows.clone(), span(&positions, 2 * run, 2 * run, len)];
        b.function(module.function("load"), &sources, &[], |b, place, _| {
            let (memory, index) = locate_pair(b, self.input, Mode::Read, place, len);
            Some(Expr::load(memory, index, element_type(PAIR_BYTES)))
        });
        write_store(b, module.function("store"), self.group, &[rows, positions], len, self.only_positions);
        b.include(module, &["sort_pairs", "sort_merge"]);
        let work = (units.len() * Runs::SORT_TILE) as u64 * (2 * MERGE_COST + b.instructions());
        Launch { label: format!("merge {outer}x{len}"), workgroups: units.len(), work, iterations: 64 }
    }
}
