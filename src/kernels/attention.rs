//! Attention that never stores its scores.

use super::builder::{Launch, span};
use super::index::Index;
use super::{Builder, Built, Job, Splittable, Value};
use crate::graph::Attention;
use minijinja::context;
use std::ops::Range;

const THREADS: usize = 64;

/// A unit is one query of one head.
pub struct Attend<'a> {
    pub job: &'a Job,
    pub attention: Attention,
    pub inputs: &'a [Value],
}

impl Splittable for Attend<'_> {
    fn units(&self) -> usize {
        self.attention.batch * self.attention.heads * self.attention.queries
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Attention { heads, kv_heads, queries, keys, dim, value_dim, scale, causal, .. } = self.attention;
        let group_size = heads / kv_heads;
        let shared = span(&units, queries * group_size, 1, usize::MAX);
        b.loader("query", self.inputs[0], &[units.clone(), 0..dim], &[dim]);
        b.loader("key", self.inputs[1], &[shared.clone(), 0..keys, 0..dim], &[keys, dim]);
        b.loader("value", self.inputs[2], &[shared, 0..keys, 0..value_dim], &[keys, value_dim]);
        b.loader_at("valid_keys", self.inputs[3], &[], |_, _| Index::default());
        if let Some(&mask) = self.inputs.get(4) {
            b.loader("mask", mask, &[units.clone(), 0..keys], &[keys]);
        }
        b.epilogue(self.job, &[units.clone(), 0..value_dim], &[value_dim]);

        let step = 1 << dim.trailing_zeros().min(4);
        let variables = context! {
            dim, value_dim, causal, step,
            threads => THREADS,
            masked => self.inputs.len() > 4,
            first => b.size(units.start),
            queries => b.size(queries),
            group_size => b.size(group_size),
            scale => b.size(scale as usize),
        };
        let per_tile = 1 + dim / step + value_dim.div_ceil(THREADS) * (1 + THREADS / 8);
        let launch = Launch {
            label: format!("attention {heads}x{queries}x{keys}x{dim}"),
            workgroups: units.len(),
            work: (units.len() * keys * (dim + value_dim)) as u64 * 4,
            iterations: (keys.div_ceil(THREADS) * per_tile + dim + value_dim) as u64,
        };
        b.finish("attention.wgsl", variables, launch)
    }
}
