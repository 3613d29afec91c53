//! Reductions, with the elementwise work before, between and after them.

use super::builder::{Launch, register};
use super::expression::{apply, constant, rounded};
use super::index::Index;
use super::{Builder, Built, Job, Splittable, Value, tuning};
use crate::graph::{Op, Rows};
use crate::plan::Caps;
use minijinja::context;
use std::ops::Range;

/// Threads in a workgroup, unless one team needs more.
const THREADS: usize = 256;

/// A unit is one run.
pub struct Reduce<'a> {
    pub job: &'a Job,
    pub rows: Rows,
    pub stages: &'a [Value],
}

impl Reduce<'_> {
    /// The threads that share a run: enough to fill the GPU and to load whole sectors, but each with work to do.
    fn team(&self, max_threads: usize) -> usize {
        let Rows { run, inner, .. } = self.rows;
        let fills = tuning::RESIDENT_THREADS / self.rows.count().next_power_of_two();
        let across = THREADS / inner.next_power_of_two().min(8);
        let (wanted, most) = match inner {
            1 if run <= 8 => (1, 1),
            1 if self.rows.count() <= tuning::FEW_ROWS => (run / 2, max_threads.min(1024)),
            1 => ((run / 16).max(8).min(run / 2), THREADS),
            _ if self.rows.count() * run <= tuning::FEW_ELEMENTS => (run, across),
            _ => (fills.min(run / 16).max(run / 1024), across),
        };
        wanted.next_power_of_two().min(most)
    }

    /// The position of element `k` of `row` in the input.
    fn locate(&self, b: &mut Builder, row: &Index, k: &Index) -> Index {
        let Rows { len, inner, run, .. } = self.rows;
        let (upper, column) = (b.quotient(row, inner), b.remainder(row, inner));
        let (outer, part) = (b.quotient(&upper, self.rows.runs()), b.remainder(&upper, self.rows.runs()));
        let along = &outer * len as i64 + &(&part * run as i64) + k;
        &along * inner as i64 + &column
    }
}

impl Splittable for Reduce<'_> {
    fn units(&self) -> usize {
        self.rows.count()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (job, rows, team, program) = (self.job, self.rows, self.team(b.caps.max_threads), b.program);
        let threads = team.max(THREADS);
        let axes = [units.clone(), 0..rows.run];
        b.function("row_length", &axes[..1], ") -> u32", |b, at| {
            let upper = b.quotient(&at[0], rows.inner);
            let start = &b.remainder(&upper, rows.runs()) * rows.run as i64;
            let length = format!("return min({} - {}, {});", b.size(rows.len), b.render(&start), b.size(rows.run));
            b.statement(&length);
        });
        let mut stages = Vec::new();
        for (number, &stage) in self.stages.iter().enumerate() {
            let node = &program.nodes[stage];
            let Op::Reduce(reduce) = node.op else { unreachable!("stages are reductions") };
            let dtype = node.ty.dtype;
            b.loader_at(&format!("load{number}"), node.inputs[0], &axes, |b, at| self.locate(b, &at[0], &at[1]));
            b.provided.insert(stage, format!("total{number}"));
            stages.push(context! {
                register => register(dtype),
                combine => apply(reduce.kind.prim().wgsl(dtype).expect("accumulators are numbers"), &["a", "b"]),
                identity => constant(reduce.kind.identity(dtype), dtype),
                finished => rounded("total".into(), dtype),
            });
        }
        let per_element = job.len != rows.count();
        b.function("store", &axes[..1 + usize::from(per_element)], ")", |b, at| {
            let at = if per_element { self.locate(b, &at[0], &at[1]) } else { at[0].clone() };
            b.store_outputs(job, &at, false);
        });

        let launch = Launch {
            label: format!("reduce {}x{}", rows.count(), rows.run),
            workgroups: units.len().div_ceil(threads / team),
            work: (units.len() * rows.run) as u64 * b.cost,
            iterations: (rows.run.div_ceil(team) * (stages.len() + 1)) as u64,
        };
        let variables = context! {
            team, stages, per_element,
            threads,
            contiguous => rows.inner == 1,
            lanes => b.caps.subgroup_size().filter(|_| rows.inner == 1 && (2..=Caps::MAX_SUBGROUP_THREADS).contains(&team)),
            unroll => 8.min((4 * tuning::UNROLL_MAX_COST / b.cost).min((rows.run / team) as u64).checked_ilog2().map_or(1, |bits| 1 << bits)),
            first => b.size(units.start),
            end => b.size(units.end),
        };
        b.finish("reduce.wgsl", variables, launch)
    }
}
