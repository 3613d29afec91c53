//! Attention: in tiles for many queries and for gradients, and split over the keys for few.

use super::Selector;
use crate::graph::{Attention, AttentionResult, DType, Op, Reduce, Reduction, Rows, Type};
use crate::plan::{AttentionTile, Caps, Target};
use crate::program::AttentionMethod::{self, Fragments, Portable, Subgroups, Tiled};
use crate::program::{Algorithm, AttentionShape, Before, Choice, Contract, FragmentTile, Read, Value};
use rustc_hash::FxHashSet;

/// How many operations back to look for a norm. Its scaling, its weight and RoPE take about half as many.
const MAX_NORM_DEPTH: usize = 24;
const MAX_SPLITS: usize = 64;
/// The most columns of the result whose sums the threads of a tile have registers for.
const MAX_WIDTH: usize = 128;
/// The registers that a core is taken to have, and those that a thread of a tile needs beside its fragments.
const CORE_REGISTERS: usize = 1 << 16;
const OTHER_REGISTERS: usize = 80;

impl Selector<'_> {
    pub(super) fn attention(&mut self, attention: Attention, inputs: &[Value], ty: Type) -> Value {
        let are_halves = inputs[..3].iter().all(|&input| self.out.ty(input).dtype != DType::F32);
        let shape @ AttentionShape { method, rows, splits, .. } = shape(self.target, attention, are_halves);
        let (each_once, is_gradient) = (Read::Elements { times: 1 }, attention.result != AttentionResult::Output);
        let is_tiled = matches!(method, Tiled { .. } | Fragments(_));
        let is_one_token = attention.batch * attention.queries == 1 && matches!(method, Subgroups { .. });
        let has_norms = is_one_token && attention.dim.is_multiple_of(8) && self.has_norm(inputs[0], attention.dim);
        let queries = if attention.queries > 1 || is_tiled || has_norms { Read::Memory } else { each_once };
        let others = [
            (attention.masked, each_once),
            (attention.has_sinks, each_once),
            (attention.paging.is_some(), Read::Memory),
            (is_gradient, Read::Memory),
            (is_gradient, Read::Memory),
        ];
        let others = others.into_iter().filter_map(|(exists, read)| exists.then_some(read));
        let reads = [queries, Read::Memory, Read::Memory, each_once].into_iter().chain(others).collect();
        let before = if has_norms { Before::HeadNorms } else { Before::Nothing };
        let contract = Contract {
            reads,
            workgroup_bytes: workgroup_bytes(attention, method, rows),
            before,
            ..Contract::default()
        };
        let (op, choice) = (Op::Attention(attention), Choice { algorithm: Algorithm::Attention(shape), contract });
        if splits == 1 {
            return self.out.kernel(op, choice, inputs, ty);
        }
        let (results, dim) = (ty.len / attention.result_width(), attention.result_dim());
        if attention.result.is_by_keys() {
            let parts = self.out.kernel(op, choice, inputs, Type { len: splits * ty.len, ..ty });
            return self.reduce(Reduce { kind: Reduction::Sum, rows: Rows::new(results, splits, dim) }, parts);
        }
        let parts = self.out.kernel(op.clone(), choice, inputs, Type::new(DType::F32, results * splits * (dim + 2)));
        let contract =
            Contract { reads: [Read::Memory].into_iter().collect(), workgroup_bytes: 12 * 128, ..Contract::default() };
        self.out.kernel(op, Choice { algorithm: Algorithm::MergeAttention { splits }, contract }, &[parts], ty)
    }

    /// Whether `queries` are light work on a reduction of each `dim` features.
    fn has_norm(&self, queries: Value, dim: usize) -> bool {
        let nodes = &self.out.program.nodes;
        let mut reached = FxHashSet::from_iter([queries]);
        for _ in 0..MAX_NORM_DEPTH {
            let light = reached.iter().filter(|&&value| nodes[value].choice.is_none());
            reached = light.flat_map(|&value| nodes[value].inputs.iter().copied()).collect();
            if reached.iter().any(|&value| matches!(nodes[value].op, Op::Reduce(reduce) if reduce.rows.len == dim)) {
                return true;
            }
        }
        false
    }
}

/// The columns of each of the fewest equal slices of the result that have at most `most`: a multiple of `unit`.
fn slice_width(attention: Attention, most: usize, unit: usize) -> usize {
    attention.result_dim().div_ceil(attention.result_dim().div_ceil(most)).next_multiple_of(unit)
}

/// The best tile on matrix units that fits, and its width.
fn fragment_tile(Target { caps, profile, .. }: &Target, attention: Attention) -> Option<(FragmentTile, usize)> {
    let (fragment, lanes) = caps.matrix_side.zip(caps.subgroup_size())?;
    let width = slice_width(attention, MAX_WIDTH.min(8 * lanes), fragment);
    let [keys, values] = [attention.dim, attention.value_dim].map(|dim| dim.next_multiple_of(fragment));
    let features = match attention.result.products() {
        1 => [keys, width],
        _ => [keys.next_multiple_of(width), values],
    };
    let tiles = profile.attention_tiles.iter().map(|&AttentionTile { subgroups, rows, step }| FragmentTile {
        fragment,
        lanes,
        subgroups,
        own: rows.clamp(lanes / 2, lanes),
        step,
        features,
    });
    let rows = |tile: &FragmentTile| tile.subgroups * tile.own;
    let resident =
        |tile: &FragmentTile| caps.workgroup_bytes / workgroup_bytes(attention, Fragments(*tile), rows(tile));
    let has_threads =
        |tile: &FragmentTile| (tile.step..=Caps::MAX_SUBGROUP_THREADS).contains(&(tile.subgroups * lanes));
    let fitting = tiles.filter(|tile| tile.own >= fragment && has_threads(tile) && resident(tile) > 0);
    // The fragments of a row are its operands in f16 and its sums in f32.
    let row_registers = (keys + (attention.result.products() - 1) * values) / 2 + width;
    let with_registers = |tile: &FragmentTile| {
        (CORE_REGISTERS / (rows(tile) * row_registers + tile.subgroups * lanes * OTHER_REGISTERS)).clamp(1, 2)
    };
    // The best keeps the most rows at work on a core. Of equal ones it is the first.
    let at_work = |tile: &FragmentTile| {
        resident(tile).min(with_registers(tile)) * rows(tile).min(attention.own_and_other_rows().0)
    };
    Some((fitting.rev().max_by_key(at_work)?, width))
}

/// The method, with the rows and the columns of a workgroup.
fn method(target: &Target, attention: Attention, are_halves: bool) -> (AttentionMethod, usize, usize) {
    let (Target { caps, profile, .. }, Attention { queries, dim, value_dim, result, .. }) = (target, attention);
    let (sharing, keys) = (attention.shared_rows(), attention.visible_keys());
    let is_many = queries >= profile.attention_tiled_queries || result != AttentionResult::Output;
    if let Some((tile, width)) = fragment_tile(target, attention).filter(|_| are_halves && is_many) {
        return (Fragments(tile), tile.subgroups * tile.own, width);
    }
    if is_many {
        let side = if workgroup_bytes(attention, Tiled { side: 16 }, 64) <= caps.workgroup_bytes { 16 } else { 8 };
        return (Tiled { side }, 4 * side, slice_width(attention, 8 * side, 8));
    }
    // A thread has eight features.
    let threads_per_key = dim.max(value_dim).div_ceil(8).next_power_of_two().max(4);
    let in_subgroups = (caps.lanes().zip(caps.threads_in_clusters(profile.attention_subgroups)))
        .filter(|&(lanes, _)| threads_per_key <= lanes)
        .map(|(lanes, threads)| Subgroups { lanes, threads, threads_per_key });
    let (method, room) = match in_subgroups.map(|it| (it, caps.workgroup_bytes / workgroup_bytes(attention, it, 1))) {
        Some((method, room @ 1..)) => (method, room),
        _ => (Portable { threads_per_key: value_dim.div_ceil(8).next_power_of_two().max(4) }, 1024 / dim),
    };
    // Queries that share a workgroup save reading keys again, which costs little while keys and workgroups are few.
    let is_much = keys >= 2048 || attention.batch * attention.kv_heads * sharing >= 2 * profile.cores;
    let is_long = keys >= 4096 && matches!(method, Subgroups { .. });
    let most = room.min(if is_long { 4 } else { 1 + usize::from(is_much) });
    (method, sharing.div_ceil(sharing.div_ceil(most)), value_dim)
}

fn shape(target @ Target { caps, profile, .. }: &Target, attention: Attention, are_halves: bool) -> AttentionShape {
    let ((method, rows, width), (own, others)) =
        (method(target, attention, are_halves), attention.own_and_other_rows());
    let tiles = attention.batch * attention.kv_heads * own.div_ceil(rows) * attention.result_dim().div_ceil(width);
    let cores = profile.round_cores();
    let to_fill_gpu = match method {
        // Up to here, a second dispatch would take longer than it saves.
        Subgroups { .. } if others <= 512 => 1,
        Fragments(_) if others <= 128 => 1,
        // A core has registers for only one workgroup with so many rows.
        Subgroups { .. } if rows > 2 => (cores / tiles).min(others / 128),
        Subgroups { .. } | Tiled { .. } => (2 * cores / tiles).min(others / 128),
        Fragments(_) => (cores / tiles).min(others / 64),
        Portable { .. } => (4 * cores / tiles).min(others / 32),
    };
    let to_fit_cap = (2 * iterations(attention, method, 1) / caps.max_iterations).next_power_of_two() as usize;
    let splits = 1 << to_fill_gpu.max(to_fit_cap).clamp(1, MAX_SPLITS).ilog2();
    // A workgroup that has a core to itself has registers to spare, and no other hides its waiting.
    let steps_ahead = if tiles * splits <= profile.cores { 2 } else { 1 };
    AttentionShape { method, rows, width, splits, steps_ahead, iterations: iterations(attention, method, splits) }
}

fn iterations(attention: Attention, method: AttentionMethod, splits: usize) -> u64 {
    let (others, features) = (attention.own_and_other_rows().1, attention.dim + attention.value_dim);
    let over_others = match method {
        Tiled { side } => others.div_ceil(4 * side * splits) * (28 + features.div_ceil(2 * side)),
        // No adapter with matrix units has a real cap, so this leaves out tiles that have to be done again.
        Fragments(tile) => others.div_ceil(tile.step * splits),
        Subgroups { .. } => others.div_ceil(8 * splits),
        Portable { .. } => others.div_ceil(32 * splits) * 4,
    };
    over_others as u64 + 256
}

fn workgroup_bytes(attention: Attention, method: AttentionMethod, rows: usize) -> usize {
    match method {
        Tiled { side } => 20 * rows * (side + 1) + 32 * side * side + 16,
        Fragments(tile @ FragmentTile { step, .. }) => {
            8 * tile.staged_quads().iter().sum::<usize>() + rows * (6 * step + 48) + 12 * step + 16
        }
        Subgroups { lanes, threads, threads_per_key } => {
            (rows * (threads / lanes + 1) + 1) * (32 * threads_per_key + 16)
        }
        Portable { .. } => rows * (4 * attention.dim.next_multiple_of(8) + 928) + 4608,
    }
}
