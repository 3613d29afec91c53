//! Attention that never stores its scores: in tiles for many queries, and split over the keys for few.

use super::builder::Launch;
use super::index::{span, wrapped};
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

    /// What `shaders/attention_keys.wgsl` needs for these `key_heads`, and the operands `keys` and `values`.
    fn keys_module(&self, b: &mut Builder, key_heads: &Range<usize>) -> Module {
        let attention @ Attention { heads, kv_heads, queries, keys, soft_cap, window, paging, .. } = self.attention;
        let (inputs, stored_keys) = (attention.inputs(self.inputs), attention.stored_keys());
        let stores = if paging.is_some() { wrapped(key_heads, kv_heads) } else { key_heads.clone() };
        let page_size = paging.map_or(0, |paging| paging.page_size as usize);
        let mut module = Module::new("attention")
            .numbers([("PAGE_SIZE", page_size)])
            .flags([("CAUSAL", attention.causal), ("HAS_WINDOW", window.is_some()), ("MASKED", attention.masked)])
            .flags([("IS_CAPPED", soft_cap.is_some()), ("HAS_SINKS", attention.has_sinks)]);
        for (name, value, dim) in [("keys", inputs.keys, attention.dim), ("values", inputs.values, attention.value_dim)]
        {
            let operand = Operand::dense(span(&stores, 1, stored_keys, usize::MAX), dim);
            module = module.import(name, &[b.operand(name, &operand, &[*value])]);
        }
        let optional = [("window", window), ("cap", soft_cap)].map(|(name, size)| Some((name, size? as usize)));
        let sizes = [("queries", queries), ("kv_heads", kv_heads), ("stored_keys", stored_keys)];
        for (name, size) in sizes.into_iter().chain(optional.into_iter().flatten()) {
            module = module.sizes([(name, b.runtime_u32(size))]);
        }

        let sequences = span(key_heads, kv_heads, 1, usize::MAX);
        let own_heads = span(key_heads, 1, heads / kv_heads, usize::MAX);
        b.loader(module.function("valid_keys"), *inputs.lengths, std::slice::from_ref(&sequences), &[]);
        if let Some(&mask) = inputs.mask {
            b.loader(module.function("mask"), mask, &[span(&own_heads, 1, queries, usize::MAX), 0..keys], &[keys]);
        }
        if let Some(&sinks) = inputs.sinks {
            b.loader(module.function("sink"), sinks, &[own_heads], &[]);
        }
        if let Some(&table) = inputs.page_table {
            b.loader(module.function("page"), table, &[sequences, 0..keys / page_size], &[keys / page_size]);
        }
        module
    }
}

impl KernelGenerator for Attend<'_> {
    fn units(&self) -> usize {
        self.attention.batch * self.attention.kv_heads * self.tiles().1
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let attention @ Attention { heads, kv_heads, queries, keys, dim, value_dim, .. } = self.attention;
        let (AttentionShape { method, rows, splits, iterations }, inputs) = (self.shape, attention.inputs(self.inputs));
        let ((tiles, per_key_head), shared_rows) = (self.tiles(), heads / kv_heads * queries);
        let key_heads = span(&units, per_key_head, 1, usize::MAX);
        let own_rows = span(&key_heads, 1, shared_rows, usize::MAX);
        // wgpu's checks slow these kernels, which index workgroup memory in their inner loops.
        b.go_unchecked();

        let mut module = self
            .keys_module(&mut b, &key_heads)
            .numbers([("DIM", dim), ("VALUE_DIM", value_dim), ("ROWS", rows)])
            .numbers([("SCORES", if matches!(method, Portable { .. }) { 1 } else { 4 })])
            .flags([("IS_SPLIT", splits > 1)]);
        for (name, size) in [
            ("first", units.start),
            ("tiles", tiles),
            ("splits", splits),
            ("group_size", heads / kv_heads),
            ("shared_rows", shared_rows),
            ("scale", attention.scale as usize),
        ] {
            module = module.sizes([(name, b.runtime_u32(size))]);
        }
        let width = value_dim + if splits > 1 { 2 } else { 0 };
        b.epilogue(module.function("store"), self.group, &[own_rows.clone(), 0..splits, 0..width], &[splits, width]);
        if method != Tiled {
            b.loader(module.function("query"), *inputs.queries, &[own_rows.clone(), 0..dim], &[dim]);
        }
        let (module, files): (_, &[&str]) = match method {
            Tiled => (
                module.import("queries", &[b.operand("queries", &Operand::dense(own_rows, dim), &[*inputs.queries])]),
                &["attention_tiled"],
            ),
            Subgroups { lanes, threads, threads_per_key } => (
                module.numbers([("LANES", lanes), ("THREADS", threads), ("KEY_THREADS", threads_per_key)]),
                &["attention_share", "attention_subgroups"],
            ),
            Portable { threads_per_key } => {
                (module.numbers([("KEY_THREADS", threads_per_key)]), &["attention_share", "attention_portable"])
            }
        };
        b.include(module, &[&["online_softmax", "attention_keys"], files].concat());
        b.finish(Launch {
            label: format!("attention {heads}x{queries}x{keys}x{dim}"),
            workgroups: units.len(),
            work: (units.len() * rows * attention.visible_keys().div_ceil(splits) * (dim + value_dim)) as u64,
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
