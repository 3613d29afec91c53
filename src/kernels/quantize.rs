//! Quantizing on the GPU.

use super::builder::Launch;
use super::index::flatten;
use super::{Builder, Built, Context, Job, Splittable, Value};
use crate::graph::Op;
use crate::quant::{Format, Stored};
use minijinja::context;
use std::ops::Range;

const THREADS: usize = 64;

/// A unit is one group of values.
pub struct Quantize<'a> {
    job: &'a Job,
    format: Format,
    input: Value,
    groups: usize,
}

impl<'a> Quantize<'a> {
    pub fn new(context: Context, job: &'a Job, format: Format, input: Value) -> Self {
        Self { job, format, input, groups: context.program.ty(input).len / format.group_size() }
    }
}

impl Splittable for Quantize<'_> {
    fn units(&self) -> usize {
        self.groups
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (spec, program) = (self.format.spec(), b.program);
        let words = spec.group_size * spec.bits / 32;
        b.loader("load", self.input, &[units.clone(), 0..spec.group_size], &[spec.group_size]);
        let axes = [units.clone(), 0..words];
        for part in 0..=spec.parts.len() {
            let output = self.job.outputs.iter().find(|&&output| program.nodes[output].op == Op::Part(part));
            let is_word = part == 0 || spec.parts[part - 1].0 == Stored::U8;
            let argument = if is_word { "x: u32)" } else { "x: f32)" };
            b.function(&format!("store{part}"), &axes[..if part == 0 { 2 } else { 1 }], argument, |b, at| {
                output.into_iter().for_each(|&output| b.write(output, &flatten(at, &[words]), "x"));
            });
        }

        let variables = context! {
            threads => THREADS,
            bits => spec.bits,
            top => (1u32 << spec.bits) - 1,
            group_size => spec.group_size,
            rule => spec.rule.map(|rule| format!("{rule:?}")),
            first => b.size(units.start),
            end => b.size(units.end),
        };
        let launch = Launch {
            label: format!("quantize {}", self.format),
            workgroups: units.len().div_ceil(THREADS),
            work: (units.len() * spec.group_size) as u64 * (60 + 2 * b.cost),
            iterations: 3 * spec.group_size as u64,
        };
        b.finish("quantize.wgsl", variables, launch)
    }
}
