//! Attention that never stores its scores: in tiles for many queries and for gradients, and split over the keys for
//! few.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::operand::Operand;
use super::{Builder, KernelGenerator};
use crate::graph::{Attention, AttentionResult};
use crate::ir::Expr;
use crate::program::AttentionMethod::{Fragments, Portable, Subgroups, Tiled};
use crate::program::{AttentionShape, FragmentTile, Group, Value};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// A unit is one workgroup.
pub struct Attend<'a> {
    pub group: &'a Group,
    pub attention: Attention,
    pub shape: AttentionShape,
    pub inputs: &'a [Value],
}

/// The operands of a tile that go with its own rows, and those that go with the rows that it walks.
struct Operands {
    owns: Vec<Rc<Module>>,
    others: Vec<Rc<Module>>,
}

impl Attend<'_> {
    /// The tiles of a key head's rows, and all its workgroups.
    fn tiles(&self) -> (usize, usize) {
        let AttentionShape { rows, width, splits, .. } = self.shape;
        let tiles = self.attention.own_and_other_rows().0.div_ceil(rows);
        (tiles, tiles * self.attention.result_dim().div_ceil(width) * splits)
    }

    /// A size that follows from the numbers of heads and queries. With one query, as in generating a token, it is
    /// written into the shader, because dividing by parameters would take much of the kernel's time.
    fn head_size(&self, b: &mut Builder, size: usize) -> Expr {
        if self.attention.queries == 1 { Expr::from(size).at_run_time() } else { b.runtime_u32(size) }
    }

    /// The rows of the queries of some `key_heads`.
    fn query_rows(&self, key_heads: &Range<usize>) -> Range<usize> {
        span(key_heads, 1, self.attention.shared_rows(), usize::MAX)
    }

    /// The keys of some `key_heads`, or with `are_values` their values.
    fn stored_operand(&self, b: &mut Builder, key_heads: &Range<usize>, are_values: bool) -> Rc<Module> {
        let (attention, inputs) = (self.attention, self.attention.inputs(self.inputs));
        let stores =
            if attention.paging.is_some() { wrapped(key_heads, attention.kv_heads) } else { key_heads.clone() };
        let (name, value, dim) = match are_values {
            true => ("values", inputs.values, attention.value_dim),
            false => ("keys", inputs.keys, attention.dim),
        };
        let operand = Operand::dense(span(&stores, 1, attention.stored_keys(), usize::MAX), dim);
        let follows_views = matches!(self.shape.method, Tiled { .. } | Fragments(_));
        b.operand(name, &Operand { follows_views, ..operand }, &[*value])
    }

    /// What `shaders/attention_keys.wgsl` needs for these `key_heads`.
    fn keys_module(&self, b: &mut Builder, key_heads: &Range<usize>) -> Module {
        let attention @ Attention { heads, kv_heads, queries, keys, soft_cap, window, paging, result, .. } =
            self.attention;
        let (inputs, splits) = (attention.inputs(self.inputs), self.shape.splits);
        let page_size = paging.map_or(0, |paging| paging.page_size as usize);
        let mut module = Module::new("attention")
            .numbers([
                ("DIM", attention.dim),
                ("VALUE_DIM", attention.value_dim),
                ("RESULT_DIM", attention.result_dim()),
            ])
            .numbers([("PAGE_SIZE", page_size)])
            .flags([("CAUSAL", attention.causal), ("HAS_WINDOW", window.is_some()), ("MASKED", attention.masked)])
            .flags([("IS_CAPPED", soft_cap.is_some()), ("HAS_SINKS", attention.has_sinks), ("IS_SPLIT", splits > 1)])
            .flags([("IS_GRADIENT", result != AttentionResult::Output), ("BY_KEYS", result.is_by_keys())]);
        let optional = [("window", window), ("cap", soft_cap)].map(|(name, size)| Some((name, size? as usize)));
        module = module.sizes([("queries", self.head_size(b, queries)), ("kv_heads", self.head_size(b, kv_heads))]);
        let sizes = [("keys", keys), ("stored_keys", attention.stored_keys())];
        for (name, size) in sizes.into_iter().chain(optional.into_iter().flatten()) {
            module = module.sizes([(name, b.runtime_u32(size))]);
        }

        let sequences = span(key_heads, kv_heads, 1, usize::MAX);
        b.loader(module.function("valid_keys"), *inputs.lengths, std::slice::from_ref(&sequences), &[]);
        if let Some(&mask) = inputs.mask {
            b.loader(module.function("mask"), mask, &[self.query_rows(key_heads), 0..keys], &[keys]);
        }
        if let Some(&sinks) = inputs.sinks {
            b.loader(module.function("sink"), sinks, &[span(key_heads, 1, heads / kv_heads, usize::MAX)], &[]);
        }
        if let Some(&table) = inputs.page_table {
            b.loader(module.function("page"), table, &[sequences, 0..keys / page_size], &[keys / page_size]);
        }
        let rows = span(key_heads, 1, attention.own_and_other_rows().0, usize::MAX);
        let width =
            if splits > 1 && !result.is_by_keys() { attention.result_dim() + 2 } else { attention.result_width() };
        b.epilogue(module.function("store"), self.group, &[rows, 0..splits, 0..width], &[splits, width]);
        module
    }

    /// Adds `shaders/attention_share.wgsl` and the kernel in `files`, for a few queries.
    fn include_share(&self, b: &mut Builder, module: Module, key_heads: &Range<usize>, files: &[&str]) {
        let (dim, queries) = (self.attention.dim, *self.attention.inputs(self.inputs).queries);
        if self.group.prologues.is_empty() {
            b.loader(module.function("query"), queries, &[self.query_rows(key_heads), 0..dim], &[dim]);
        }
        let [keys, values] = [false, true].map(|are_values| [self.stored_operand(b, key_heads, are_values)]);
        let module = module.import("keys", &keys).import("values", &values);
        b.include(module, &[&["online_softmax", "attention_keys", "attention_share"], files].concat());
    }

    /// Adds `shaders/attention_tiles.wgsl`, and gives it with its operands.
    fn include_tiles(&self, b: &mut Builder, module: Module, key_heads: &Range<usize>) -> (Module, Operands) {
        let attention @ Attention { heads, kv_heads, dim, value_dim, result, .. } = self.attention;
        let (inputs, rows) = (attention.inputs(self.inputs), self.query_rows(key_heads));
        let of_queries = [("queries", Some(inputs.queries), dim), ("cotangents", inputs.cotangent, value_dim)];
        let of_queries = Vec::from_iter(of_queries.into_iter().filter_map(|(name, value, dim)| {
            Some(b.operand(name, &Operand { follows_views: true, ..Operand::dense(rows.clone(), dim) }, &[*value?]))
        }));
        let are_values = &[false, true][..if result == AttentionResult::ValueGradient { 1 } else { 2 }];
        let of_keys =
            Vec::from_iter(are_values.iter().map(|&are_values| self.stored_operand(b, key_heads, are_values)));
        let (owns, others) = if result.is_by_keys() { (of_keys, of_queries) } else { (of_queries, of_keys) };
        if let Some(&statistics) = inputs.statistics {
            let count = if result.is_by_keys() { 3 } else { 1 };
            b.loader(module.function("statistic"), statistics, &[rows, 0..count], &[count]);
        }
        let module =
            module.numbers([("GROUP", heads / kv_heads), ("PRODUCTS", result.products()), ("WIDTH", self.shape.width)]);
        let module = b.include(module, &["online_softmax", "attention_keys", "attention_tiles"]);
        (Rc::unwrap_or_clone(module), Operands { owns, others })
    }

    /// Adds the kernel for matrix units to the module of `tiles`.
    fn include_fragments(&self, b: &mut Builder, tiles: Module, operands: Operands, tile: FragmentTile) {
        let FragmentTile { fragment, lanes, subgroups, own, step, features } = tile;
        let (Attention { dim, value_dim, result, .. }, quads) = (self.attention, tile.staged_quads());
        let (summed, shape) =
            (2 - result.products(), [("THREADS", subgroups * lanes), ("STEP", step), ("FRAGMENT", fragment)]);
        b.enable_fragments();
        let tiles =
            tiles.numbers(shape).numbers([("LANES", lanes), ("OWN", own)]).flags([("IS_SOFTWARE", b.caps.is_software)]);
        let tiles = [b.include(tiles, &["fragments"])];
        let mut with_halves = |operands: Vec<Rc<Module>>, summed: Option<usize>| {
            Vec::from_iter(operands.into_iter().enumerate().map(|(number, operand)| {
                b.include(Rc::unwrap_or_clone(operand).flags([("IS_SUMMED", summed == Some(number))]), &["halves"])
            }))
        };
        let (owns, others) = (with_halves(operands.owns, None), with_halves(operands.others, Some(summed)));
        let stages = [0, 1].map(|number| {
            let stage = Module::new(&format!("stage{number}"))
                .numbers(shape)
                .numbers([("FEATURES", features[number]), ("CHUNKS", [dim, value_dim][number].div_ceil(8))])
                .numbers([("FIRST", number * quads[0]), ("STAGED_QUADS", quads[0] + quads[1])])
                .flags([("IS_SLICED", number >= result.products())]);
            b.include(stage.import("tiles", &tiles).import("operand", &others[number..]), &["attention_operand"])
        });
        let module = Module::clone(&tiles[0]).import("owns", &owns).import("others", &others).import("stages", &stages);
        b.include(module, &["attention_rows", "attention_fragments"]);
    }
}

impl KernelGenerator for Attend<'_> {
    fn units(&self) -> usize {
        self.attention.batch * self.attention.kv_heads * self.tiles().1
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let attention @ Attention { heads, queries, keys, dim, value_dim, result, .. } = self.attention;
        let (AttentionShape { method, rows, width, splits, steps_ahead, iterations }, (tiles, per_key_head)) =
            (self.shape, self.tiles());
        let key_heads = span(&units, per_key_head, 1, usize::MAX);
        // wgpu's checks slow these kernels, which index workgroup memory in their inner loops.
        b.go_unchecked();

        let scores = if matches!(method, Portable { .. }) { 1 } else { 4 };
        let mut module = self.keys_module(b, &key_heads).numbers([("ROWS", rows), ("SCORES", scores)]);
        module = module.numbers([("NORMS", self.group.prologues.len())]);
        module = module.flags([("HAS_HALF_WEIGHTS", matches!(method, Fragments(_)))]);
        for (name, size) in [("first", units.start), ("splits", splits), ("scale", attention.scale as usize)] {
            module = module.sizes([(name, b.runtime_u32(size))]);
        }
        for (name, size) in [("tiles", tiles), ("shared_rows", attention.shared_rows())] {
            module = module.sizes([(name, self.head_size(b, size))]);
        }
        match method {
            Tiled { side } => {
                let (module, Operands { owns, others }) = self.include_tiles(b, module, &key_heads);
                b.include(
                    module.numbers([("SIDE", side)]).import("owns", &owns).import("others", &others),
                    &["attention_tiled"],
                );
            }
            Fragments(tile) => {
                let (module, operands) = self.include_tiles(b, module, &key_heads);
                self.include_fragments(b, module, operands, tile);
            }
            Subgroups { lanes, threads, threads_per_key } => {
                let module = module.numbers([("LANES", lanes), ("THREADS", threads), ("KEY_THREADS", threads_per_key)]);
                let module = module.numbers([("AHEAD", steps_ahead)]);
                let totals = b.totals_module(&module, 4, threads_per_key, 1);
                let lanes = b.lanes_module();
                let module = b.import_head_norms(module, self.group, attention, self.inputs, &lanes);
                let module = module.import("lanes", &[lanes]).import("totals", &[totals]);
                self.include_share(b, module, &key_heads, &["attention_own_rows", "attention_subgroups"]);
            }
            Portable { threads_per_key } => {
                self.include_share(
                    b,
                    module.numbers([("KEY_THREADS", threads_per_key)]),
                    &key_heads,
                    &["attention_portable"],
                );
            }
        }
        let name = match result {
            AttentionResult::Output => "attention",
            AttentionResult::QueryGradient => "gradient of attention's queries",
            AttentionResult::KeyGradient => "gradient of attention's keys",
            AttentionResult::ValueGradient => "gradient of attention's values",
        };
        // A tile walks all that any of its rows meets.
        let walk = attention.own_and_other_rows().1.min(attention.mean_partners() + rows);
        let pairs = units.len() * rows * walk.div_ceil(splits);
        let per_pair =
            (dim + (result.products() - 1) * value_dim + width).div_ceil(if let Fragments(_) = method { 4 } else { 1 });
        Launch {
            label: format!("{name} {heads}x{queries}x{keys}x{dim}"),
            workgroups: units.len(),
            work: (pairs * per_pair) as u64,
            iterations,
        }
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

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let &Self { group, attention, splits, input } = self;
        let (dim, width) = (attention.result_dim(), attention.result_width());
        let module = Module::new("merge")
            .numbers([("SPLITS", splits), ("RESULT_DIM", dim), ("SCORES", 1)])
            .flags([("IS_GRADIENT", attention.result != AttentionResult::Output), ("HAS_HALF_WEIGHTS", false)])
            .sizes([("first", b.runtime_u32(units.start))]);
        b.loader(module.function("load"), input, &[units.clone(), 0..splits, 0..dim + 2], &[splits, dim + 2]);
        b.epilogue(module.function("store"), group, &[units.clone(), 0..width], &[width]);
        b.include(module, &["online_softmax", "attention_merge"]);
        Launch {
            label: format!("merge {splits} parts of attention"),
            workgroups: units.len(),
            work: (units.len() * splits * dim) as u64 * 4,
            iterations: 8,
        }
    }
}
