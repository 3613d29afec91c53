//! The kernels of sorting: one that sorts runs, and one that merges them.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::{Builder, Built, KernelGenerator};
use crate::graph::Rows;
use crate::program::{Group, Runs, Value};
use crate::wgsl::Module;
use std::ops::Range;

const THREADS: usize = 256;
/// The keys that one workgroup ranks.
const RANKED: usize = 32;

/// A unit is one run.
pub struct SortRuns<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub by_ranks: bool,
    pub input: Value,
}

impl KernelGenerator for SortRuns<'_> {
    fn units(&self) -> usize {
        self.runs.count()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Runs { rows: Rows { outer, len, .. }, run }, per_row) = (self.runs, self.runs.per_row());
        let (file, tile) = if self.by_ranks { ("sort_ranks", RANKED) } else { ("sort_tiles", Runs::TILE) };
        let sizes = [("first", units.start), ("end", units.end), ("len", len), ("runs", per_row)];
        let module = Module::new("sort")
            .numbers([("THREADS", THREADS), ("TILE", tile), ("RUN", run)])
            .sizes(sizes.map(|(name, size)| (name, b.runtime_u32(size))));
        let axes = [span(&units, per_row, 1, outer), span(&wrapped(&units, per_row), 1, run, len), 0..2];
        b.loader(module.function("load"), self.input, &axes[..2], &[len]);
        b.epilogue(module.function("store"), self.group, &axes, &[len, 2]);
        b.include(module, &["sort_runs", file]);
        let work = (units.len() * run) as u64 * (300 + b.instructions());
        b.finish(Launch {
            label: format!("sort {outer}x{len}"),
            workgroups: (units.len() * run).div_ceil(tile),
            work,
            iterations: 512,
        })
    }
}

/// A unit is one pair of the output.
pub struct MergeRuns<'a> {
    pub group: &'a Group,
    pub runs: Runs,
    pub input: Value,
}

impl KernelGenerator for MergeRuns<'_> {
    fn units(&self) -> usize {
        self.runs.rows.outer * self.runs.rows.len
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Runs { rows: Rows { outer, len, .. }, run } = self.runs;
        let sizes = [("first", units.start), ("end", units.end), ("len", len), ("run", run)];
        let module = Module::new("merge")
            .numbers([("THREADS", THREADS)])
            .sizes(sizes.map(|(name, size)| (name, b.runtime_u32(size))));
        let (rows, positions) = (span(&units, len, 1, outer), wrapped(&units, len));
        b.loader(
            module.function("load"),
            self.input,
            &[rows.clone(), span(&positions, 2 * run, 2 * run, len), 0..2],
            &[len, 2],
        );
        b.epilogue(module.function("store"), self.group, &[rows, positions, 0..2], &[len, 2]);
        b.include(module, &["sort_merge"]);
        let work = units.len() as u64 * (400 + b.instructions());
        b.finish(Launch {
            label: format!("merge {outer}x{len}"),
            workgroups: units.len().div_ceil(THREADS),
            work,
            iterations: 32,
        })
    }
}
