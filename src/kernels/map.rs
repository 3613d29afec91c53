//! Elementwise work, gathers and scatters.

use super::builder::{Launch, span};
use super::{Builder, Built, Job, Splittable, tuning};
use crate::graph::Op;
use minijinja::context;
use std::ops::Range;

/// A unit is four elements, so that no word is shared between dispatches.
const UNIT: usize = 4;

pub struct Map<'a> {
    pub job: &'a Job,
}

impl Splittable for Map<'_> {
    fn units(&self) -> usize {
        self.job.len.div_ceil(UNIT)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (job, threads) = (self.job, tuning::MAP_THREADS);
        let elements = span(&units, 1, UNIT, job.len);
        let scatters = |output: &usize| matches!(b.program.nodes[*output].op, Op::Scatter(_));
        let name = if job.outputs.iter().any(scatters) { "update" } else { "map" };
        let own_words = job.outputs.iter().any(|output| !scatters(output) && b.shares_words(*output));
        b.function("store", std::slice::from_ref(&elements), ")", |b, at| b.store_outputs(job, &at[0], own_words));

        let several = job.len >= tuning::MAP_MANY_ELEMENTS && b.cost <= tuning::UNROLL_MAX_COST;
        let items = if own_words || several { UNIT } else { 1 };
        let variables = context! {
            threads, items,
            spacing => if own_words { 1 } else { threads },
            first => b.size(elements.start),
            end => b.size(elements.end),
        };
        let launch = Launch {
            label: format!("{name} {}", job.len),
            workgroups: elements.len().div_ceil(threads * items),
            work: elements.len() as u64 * b.cost,
            iterations: items as u64,
        };
        b.finish("map.wgsl", variables, launch)
    }
}
