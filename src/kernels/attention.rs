//! Attention that never stores its scores: in tiles for many queries, and split over the keys for few.

use super::builder::Launch;
use super::index::span;
use super::operand::Operand;
use super::{Builder, Built, KernelGenerator};
use crate::graph::Attention;
use crate::program::AttentionMethod::{Portable, Subgroups, Tiled};
use crate::program::{AttentionShape, Group, Value};
use crate::wgsl::Module;
use std::ops::Range;

/// A unit is one workgroup.
pub struct Attend<'a> {
    pub group: &'a Group,
    pub attention: Attention,
    pub shape: AttentionShape,
    pub inputs: &'a [Value],
}

impl Attend<'_> {
    /// The tiles of the queries of one head, or of all that share a key head. Then the workgroups of a key head.
    fn tiles(&self) -> (usize, usize) {
        let (Attention { heads, kv_heads, queries, .. }, AttentionShape { method, rows, splits, .. }) =
            (self.attention, self.shape);
        match method {
            Tiled => (queries.div_ceil(rows), queries.div_ceil(rows) * heads / kv_heads),
            _ => ((heads / kv_heads * queries).div_ceil(rows), (heads / kv_heads * queries).div_ceil(rows) * splits),
        }
    }
}

impl KernelGenerator for Attend<'_> {
    fn units(&self) -> usize {
        self.attention.batch * self.attention.kv_heads * self.tiles().1
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Attention { heads, kv_heads, queries, keys, dim, value_dim, scale, causal, masked, .. } = self.attention;
        let (AttentionShape { method, rows, splits, iterations }, inputs) = (self.shape, self.inputs);
        let ((tiles, per_key_head), shared_rows) = (self.tiles(), heads / kv_heads * queries);
        let [own_rows, own_keys] = [shared_rows, keys].map(|len| span(&units, per_key_head, len, usize::MAX));
        // wgpu's checks slow these kernels, which index workgroup memory in their inner loops.
        b.go_unchecked();

        let mut module = Module::new("attention")
            .numbers([("DIM", dim), ("VALUE_DIM", value_dim), ("ROWS", rows)])
            .numbers([("SCORES", if matches!(method, Portable { .. }) { 1 } else { 4 })])
            .flags([("CAUSAL", causal), ("MASKED", masked), ("IS_SPLIT", splits > 1)])
            .import("keys", &[b.operand("keys", &Operand::dense(own_keys.clone(), dim), &inputs[1..2])])
            .import("values", &[b.operand("values", &Operand::dense(own_keys, value_dim), &inputs[2..3])]);
        let sizes =
            [("first", units.start), ("queries", queries), ("stored_keys", keys), ("tiles", tiles), ("splits", splits)];
        for (name, size) in sizes.into_iter().chain([
            ("group_size", heads / kv_heads),
            ("shared_rows", shared_rows),
            ("scale", scale as usize),
        ]) {
            module = module.sizes([(name, b.runtime_u32(size))]);
        }
        b.loader(module.function("valid_keys"), inputs[3], &[], &[]);
        if masked {
            b.loader(module.function("mask"), inputs[4], &[own_rows.clone(), 0..keys], &[keys]);
        }
        let width = value_dim + if splits > 1 { 2 } else { 0 };
        b.epilogue(module.function("store"), self.group, &[own_rows.clone(), 0..splits, 0..width], &[splits, width]);
        if method != Tiled {
            b.loader(module.function("query"), inputs[0], &[own_rows.clone(), 0..dim], &[dim]);
        }
        let (module, files): (_, &[&str]) = match method {
            Tiled => (
                module.import("queries", &[b.operand("queries", &Operand::dense(own_rows, dim), &inputs[..1])]),
                &["online_softmax", "attention_tiled"],
            ),
            Subgroups { lanes, threads, threads_per_key } => (
                module.numbers([("LANES", lanes), ("THREADS", threads), ("KEY_THREADS", threads_per_key)]),
                &["online_softmax", "attention_share", "attention_subgroups"],
            ),
            Portable { threads_per_key } => (
                module.numbers([("KEY_THREADS", threads_per_key)]),
                &["online_softmax", "attention_share", "attention_portable"],
            ),
        };
        b.include(module, files);
        b.finish(Launch {
            label: format!("attention {heads}x{queries}x{keys}x{dim}"),
            workgroups: units.len(),
            work: (units.len() * rows * keys.div_ceil(splits) * (dim + value_dim)) as u64,
            iterations,
        })
    }
}

/// A unit is one query of one head.
pub struct Merge<'a> {
    pub group: &'a Group,
    pub attention: Attention,
    pub splits: usize,
    pub input: Value,
}

impl KernelGenerator for Merge<'_> {
    fn units(&self) -> usize {
        self.attention.batch * self.attention.heads * self.attention.queries
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let &Self { group, attention: Attention { value_dim, .. }, splits, input } = self;
        let module = Module::new("merge")
            .numbers([("SPLITS", splits), ("VALUE_DIM", value_dim), ("SCORES", 1)])
            .sizes([("first", b.runtime_u32(units.start))]);
        b.loader(
            module.function("load"),
            input,
            &[units.clone(), 0..splits, 0..value_dim + 2],
            &[splits, value_dim + 2],
        );
        b.epilogue(module.function("store"), group, &[units.clone(), 0..value_dim], &[value_dim]);
        b.include(module, &["online_softmax", "attention_merge"]);
        b.finish(Launch {
            label: format!("merge {splits} parts of attention"),
            workgroups: units.len(),
            work: (units.len() * splits * value_dim) as u64 * 4,
            iterations: 8,
        })
    }
}
