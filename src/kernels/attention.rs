//! Attention that never stores its scores: in tiles for many queries, and split over the keys for few.

use super::builder::{Launch, span};
use super::index::Index;
use super::operand::Operand;
use super::{Builder, Built, Job, Splittable, Value, tuning};
use crate::graph::Attention;
use crate::plan::Caps;
use minijinja::context;
use std::ops::Range;

const TILE: usize = 64;

impl Attention {
    fn is_tiled(self, caps: &Caps) -> bool {
        self.queries >= tuning::ATTENTION_TILED_QUERIES && self.value_dim <= 128 && caps.workgroup_bytes >= 32 << 10
    }

    /// The queries that share one key head.
    fn shared_rows(self) -> usize {
        self.heads / self.kv_heads * self.queries
    }

    /// How many of those one workgroup of the split kernel takes.
    fn rows(self) -> usize {
        self.shared_rows().min(tuning::attention_rows(self.keys)).min((1024 / self.dim).max(1))
    }

    fn row_tiles(self) -> usize {
        self.batch * self.kv_heads * self.shared_rows().div_ceil(self.rows())
    }

    /// How many parts to cut the keys into, so that a few queries still fill the GPU.
    pub fn best_splits(self, caps: &Caps) -> usize {
        let wanted = (tuning::ATTENTION_WORKGROUPS / self.row_tiles()).min(self.keys / 32).clamp(1, 64);
        if self.is_tiled(caps) { 1 } else { 1 << wanted.ilog2() }
    }
}

/// A unit is one workgroup.
pub struct Attend<'a> {
    job: &'a Job,
    attention: Attention,
    inputs: &'a [Value],
    tiled: bool,
}

impl<'a> Attend<'a> {
    pub fn new(caps: &Caps, job: &'a Job, attention: Attention, inputs: &'a [Value]) -> Self {
        Self { job, attention, inputs, tiled: attention.is_tiled(caps) }
    }
}

impl Splittable for Attend<'_> {
    fn units(&self) -> usize {
        let Attention { batch, heads, queries, splits, .. } = self.attention;
        if self.tiled { batch * heads * queries.div_ceil(TILE) } else { self.attention.row_tiles() * splits }
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Attention { heads, kv_heads, queries, keys, dim, value_dim, scale, causal, splits, .. } = self.attention;
        let (inputs, group_size, shared_rows, rows) =
            (self.inputs, heads / kv_heads, self.attention.shared_rows(), self.attention.rows());
        let tiles = if self.tiled { queries.div_ceil(TILE) } else { shared_rows.div_ceil(rows) };
        let per_key_head = tiles * if self.tiled { group_size } else { splits };
        let (own_rows, own_keys) =
            (span(&units, per_key_head, shared_rows, usize::MAX), span(&units, per_key_head, keys, usize::MAX));
        let matrix = |input: usize, len| Operand { parts: &inputs[input..=input], format: None, len };

        let query_rows = self.tiled.then(|| b.operand("queries", matrix(0, dim), &own_rows, 8));
        if !self.tiled {
            b.loader("query", inputs[0], &[own_rows.clone(), 0..dim], &[dim]);
        }
        let operands = context!(keys => b.operand("keys", matrix(1, dim), &own_keys, 8), values => b.operand("values", matrix(2, value_dim), &own_keys, 8));
        b.loader_at("valid_keys", inputs[3], &[], |_, _| Index::default());
        if let Some(&mask) = inputs.get(4) {
            b.loader("mask", mask, &[own_rows.clone(), 0..keys], &[keys]);
        }
        let width = value_dim + if splits > 1 { 2 } else { 0 };
        b.epilogue(self.job, &[own_rows, 0..splits, 0..width], &[splits, width]);

        let variables = context! {
            dim, value_dim, causal, rows, query_rows,
            band => value_dim.div_ceil(8).next_power_of_two().max(4),
            masked => inputs.len() > 4,
            is_split => splits > 1,
            first => b.size(units.start),
            queries => b.size(queries),
            stored_keys => b.size(keys),
            tiles => b.size(tiles),
            splits => b.size(splits),
            group_size => b.size(group_size),
            shared_rows => b.size(shared_rows),
            scale => b.size(scale as usize),
            ..operands
        };
        let (template, own_queries, iterations) = match self.tiled {
            true => ("attention_tiled.wgsl", TILE, keys.div_ceil(TILE) * (6 + dim.div_ceil(32))),
            false => ("attention_split.wgsl", rows, keys.div_ceil(32 * splits) * 4),
        };
        let launch = Launch {
            label: format!("attention {heads}x{queries}x{keys}x{dim}"),
            workgroups: units.len(),
            work: (units.len() * own_queries * keys.div_ceil(splits) * (dim + value_dim)) as u64,
            iterations: iterations as u64 + 256,
        };
        b.finish(template, variables, launch)
    }
}

/// A unit is one query of one head.
pub struct Merge<'a> {
    pub job: &'a Job,
    pub attention: Attention,
    pub input: Value,
}

impl Splittable for Merge<'_> {
    fn units(&self) -> usize {
        self.attention.batch * self.attention.heads * self.attention.queries
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Attention { splits, value_dim, .. } = self.attention;
        b.loader("load", self.input, &[units.clone(), 0..splits, 0..value_dim + 2], &[splits, value_dim + 2]);
        b.epilogue(self.job, &[units.clone(), 0..value_dim], &[value_dim]);
        let variables = context!(splits, value_dim, first => b.size(units.start));
        let work = (units.len() * splits * value_dim) as u64 * 4;
        b.finish(
            "attention_merge.wgsl",
            variables,
            Launch {
                label: format!("merge {splits} parts of attention"),
                workgroups: units.len(),
                work,
                iterations: 8,
            },
        )
    }
}
