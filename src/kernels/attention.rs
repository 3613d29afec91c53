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

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Tiled,
    /// Split over the keys, by teams within subgroups of this size.
    Teams(usize),
    Split,
}

impl Attention {
    fn method(self, caps: &Caps) -> Method {
        let fits_tiles = self.value_dim <= 128 && caps.workgroup_bytes >= 32 << 10;
        let is_within_cap = self.iterations(Method::Tiled) <= caps.max_iterations;
        if self.queries >= tuning::ATTENTION_TILED_QUERIES && fits_tiles && is_within_cap {
            return Method::Tiled;
        }
        let fits = |&lanes: &usize| !self.masked && self.band() <= lanes && self.team_bytes() <= caps.workgroup_bytes;
        caps.subgroup_size().filter(fits).map_or(Method::Split, Method::Teams)
    }

    /// The most loop iterations in one thread.
    fn iterations(self, method: Method) -> u64 {
        let over_keys = match method {
            Method::Tiled => self.keys.div_ceil(TILE) * (26 + self.dim.div_ceil(32)),
            Method::Teams(_) => self.keys.div_ceil(8 * self.splits),
            Method::Split => self.keys.div_ceil(32 * self.splits) * 4,
        };
        over_keys as u64 + 256
    }

    /// The lanes of a team.
    fn band(self) -> usize {
        self.dim.max(self.value_dim).div_ceil(8).next_power_of_two()
    }

    /// The workgroup memory that teams need for each row.
    fn team_bytes(self) -> usize {
        (tuning::ATTENTION_SUBGROUPS + 1) * (32 * self.band() + 16)
    }

    /// The queries that share one key head.
    fn shared_rows(self) -> usize {
        self.heads / self.kv_heads * self.queries
    }

    /// How many of those one workgroup takes, when it is split over the keys.
    fn rows(self, caps: &Caps, method: Method) -> usize {
        let room = if method == Method::Split { 1024 / self.dim } else { caps.workgroup_bytes / self.team_bytes() };
        self.shared_rows().min(tuning::attention_rows(self.keys)).min(room.max(1))
    }

    fn row_tiles(self, caps: &Caps, method: Method) -> usize {
        self.batch * self.kv_heads * self.shared_rows().div_ceil(self.rows(caps, method))
    }

    /// How many parts to cut the keys into, so that a few queries still fill the GPU, and no thread loops too long.
    pub fn best_splits(self, caps: &Caps) -> usize {
        let method = self.method(caps);
        let wanted = tuning::attention_splits(self.keys, self.row_tiles(caps, method), method != Method::Split);
        let needed = (2 * self.iterations(method) / caps.max_iterations).next_power_of_two() as usize;
        if method == Method::Tiled { 1 } else { 1 << wanted.max(needed).clamp(1, 64).ilog2() }
    }
}

/// A unit is one workgroup.
pub struct Attend<'a> {
    caps: &'a Caps,
    job: &'a Job,
    attention: Attention,
    inputs: &'a [Value],
    method: Method,
}

impl<'a> Attend<'a> {
    pub fn new(caps: &'a Caps, job: &'a Job, attention: Attention, inputs: &'a [Value]) -> Self {
        Self { caps, job, attention, inputs, method: attention.method(caps) }
    }
}

impl Splittable for Attend<'_> {
    fn units(&self) -> usize {
        let Attention { batch, heads, queries, splits, .. } = self.attention;
        match self.method {
            Method::Tiled => batch * heads * queries.div_ceil(TILE),
            method => self.attention.row_tiles(self.caps, method) * splits,
        }
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Attention { heads, kv_heads, queries, keys, dim, value_dim, scale, causal, splits, .. } = self.attention;
        let (inputs, group_size, shared_rows, rows) =
            (self.inputs, heads / kv_heads, self.attention.shared_rows(), self.attention.rows(b.caps, self.method));
        let tiled = self.method == Method::Tiled;
        let tiles = if tiled { queries.div_ceil(TILE) } else { shared_rows.div_ceil(rows) };
        let per_key_head = tiles * if tiled { group_size } else { splits };
        let (own_rows, own_keys) =
            (span(&units, per_key_head, shared_rows, usize::MAX), span(&units, per_key_head, keys, usize::MAX));
        let matrix = |input: usize, len| Operand::dense(&inputs[input], len);

        let query_rows = tiled.then(|| b.operand("queries", matrix(0, dim), &own_rows, 8));
        if !tiled {
            b.loader("query", inputs[0], &[own_rows.clone(), 0..dim], &[dim]);
        }
        let operands = context!(keys => b.operand("keys", matrix(1, dim), &own_keys, 8), values => b.operand("values", matrix(2, value_dim), &own_keys, 8));
        b.loader_at("valid_keys", inputs[3], &[], |_, _| Index::default());
        if let Some(&mask) = inputs.get(4) {
            b.loader("mask", mask, &[own_rows.clone(), 0..keys], &[keys]);
        }
        let width = value_dim + if splits > 1 { 2 } else { 0 };
        b.epilogue(self.job, &[own_rows, 0..splits, 0..width], &[splits, width]);

        // wgpu's checks slow these kernels, which index workgroup memory in their inner loops.
        b.go_unchecked();
        let variables = context! {
            dim, value_dim, causal, rows, query_rows,
            masked => self.attention.masked,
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
        let (template, own_queries, arrangement) = match self.method {
            Method::Tiled => ("attention_tiled.wgsl", TILE, context!()),
            Method::Teams(lanes) => {
                let threads = (tuning::ATTENTION_SUBGROUPS * lanes).min(Caps::MAX_SUBGROUP_THREADS);
                let teams = context!(lanes, threads, band => self.attention.band());
                ("attention_teams.wgsl", rows, teams)
            }
            Method::Split => {
                let band = value_dim.div_ceil(8).next_power_of_two().max(4);
                ("attention_split.wgsl", rows, context!(band))
            }
        };
        let launch = Launch {
            label: format!("attention {heads}x{queries}x{keys}x{dim}"),
            workgroups: units.len(),
            work: (units.len() * own_queries * keys.div_ceil(splits) * (dim + value_dim)) as u64,
            iterations: self.attention.iterations(self.method),
        };
        b.finish(template, context!(..variables, ..arrangement), launch)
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
