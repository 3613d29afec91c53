//! The kernels of sorting and of running sums.

use super::builder::{Launch, register, span, wrapped};
use super::{Builder, Built, Job, Splittable, Value, tuning};
use crate::graph::Rows;
use minijinja::context;
use std::ops::Range;

const THREADS: usize = 256;

/// A unit is one run.
pub struct Tiles<'a> {
    pub job: &'a Job,
    pub rows: Rows,
    pub input: Value,
    pub sorts: bool,
}

impl Splittable for Tiles<'_> {
    fn units(&self) -> usize {
        self.rows.count()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (Rows { outer, len, run, .. }, runs) = (self.rows, self.rows.runs());
        let words = 1 + usize::from(self.sorts);
        let axes = [span(&units, runs, 1, outer), span(&wrapped(&units, runs), 1, run, len), 0..words];
        b.loader("load", self.input, &axes[..2], &[len]);
        b.epilogue(self.job, &axes, &[len, words]);
        let ranks = self.sorts && self.rows.count() * run * run.max(128) <= tuning::RANKED_PAIRS;
        let (template, size) = if ranks { ("ranks.wgsl", 32) } else { ("tiles.wgsl", Rows::TILE) };
        let variables = context! {
            run, size,
            step => (run / 8).clamp(1, 16),
            threads => THREADS,
            sorts => self.sorts,
            register => register(b.program.ty(self.input).dtype),
            first => b.size(units.start),
            end => b.size(units.end),
            len => b.size(len),
            runs => b.size(runs),
        };
        let launch = Launch {
            label: format!("{} {outer}x{len}", if self.sorts { "sort" } else { "cumsum" }),
            workgroups: (units.len() * run).div_ceil(size),
            work: (units.len() * run) as u64 * (300 + b.cost),
            iterations: 512,
        };
        b.finish(template, variables, launch)
    }
}

/// A unit is one pair of the output.
pub struct Merge<'a> {
    pub job: &'a Job,
    pub rows: Rows,
    pub input: Value,
}

impl Splittable for Merge<'_> {
    fn units(&self) -> usize {
        self.rows.outer * self.rows.len
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Rows { outer, len, run, .. } = self.rows;
        let (rows, positions) = (span(&units, len, 1, outer), wrapped(&units, len));
        b.loader("load", self.input, &[rows.clone(), span(&positions, 2 * run, 2 * run, len), 0..2], &[len, 2]);
        b.epilogue(self.job, &[rows, positions, 0..2], &[len, 2]);
        let variables = context! {
            threads => THREADS,
            first => b.size(units.start),
            end => b.size(units.end),
            len => b.size(len),
            run => b.size(run),
        };
        let launch = Launch {
            label: format!("merge {outer}x{len}"),
            workgroups: units.len().div_ceil(THREADS),
            work: units.len() as u64 * (400 + b.cost),
            iterations: 32,
        };
        b.finish("merge.wgsl", variables, launch)
    }
}
