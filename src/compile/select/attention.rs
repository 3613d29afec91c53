//! Attention: in tiles for many queries, and split over the keys for few.

use super::Selector;
use crate::graph::{Attention, DType, Op, Type};
use crate::plan::{Caps, Target};
use crate::program::AttentionMethod::{self, Portable, Subgroups, Tiled};
use crate::program::{Algorithm, AttentionShape, Choice, Contract, Read, Value};

/// The queries and the keys of a tile, and the workgroup memory that it takes.
const TILE: usize = 64;
const TILE_BYTES: usize = 30_000;
const MAX_SPLITS: usize = 64;

impl Selector<'_> {
    pub(super) fn attention(&mut self, attention: Attention, inputs: &[Value], ty: Type) -> Value {
        let (shape @ AttentionShape { splits, .. }, each_once) =
            (shape(self.target, attention), Read::Elements { times: 1 });
        let queries = if attention.queries > 1 { Read::Memory } else { each_once };
        let others = [
            (attention.masked, each_once),
            (attention.has_sinks, each_once),
            (attention.paging.is_some(), Read::Memory),
        ];
        let others = others.into_iter().filter_map(|(exists, read)| exists.then_some(read));
        let reads = [queries, Read::Memory, Read::Memory, each_once].into_iter().chain(others).collect();
        let contract = Contract {
            reads,
            workgroup_bytes: workgroup_bytes(attention, shape.method, shape.rows),
            ..Contract::default()
        };
        let (op, choice) = (Op::Attention(attention), Choice { algorithm: Algorithm::Attention(shape), contract });
        if splits == 1 {
            return self.out.kernel(op, choice, inputs, ty);
        }
        let len = ty.len / attention.value_dim * splits * (attention.value_dim + 2);
        let parts = self.out.kernel(op.clone(), choice, inputs, Type::new(DType::F32, len));
        let contract =
            Contract { reads: [Read::Memory].into_iter().collect(), workgroup_bytes: 12 * 128, ..Contract::default() };
        self.out.kernel(op, Choice { algorithm: Algorithm::MergeAttention { splits }, contract }, &[parts], ty)
    }
}

fn method(Target { caps, profile, .. }: &Target, attention: Attention) -> AttentionMethod {
    let Attention { queries, dim, value_dim, .. } = attention;
    let fits_tiles = value_dim <= 128
        && TILE_BYTES <= caps.workgroup_bytes
        && iterations(attention, Tiled, 1) <= caps.max_iterations;
    if queries >= profile.attention_tiled_queries && fits_tiles {
        return Tiled;
    }
    // A thread has eight features.
    let threads_per_key = dim.max(value_dim).div_ceil(8).next_power_of_two();
    let in_subgroups = caps.subgroup_size().filter(|&lanes| threads_per_key <= lanes).map(|lanes| Subgroups {
        lanes,
        threads: (profile.attention_subgroups * lanes).min(Caps::MAX_SUBGROUP_THREADS),
        threads_per_key,
    });
    let portable = Portable { threads_per_key: value_dim.div_ceil(8).next_power_of_two().max(4) };
    in_subgroups.filter(|&method| workgroup_bytes(attention, method, 1) <= caps.workgroup_bytes).unwrap_or(portable)
}

fn shape(target @ Target { caps, profile, .. }: &Target, attention: Attention) -> AttentionShape {
    let (Attention { batch, heads, kv_heads, queries, dim, .. }, method) = (attention, method(target, attention));
    let keys = attention.visible_keys();
    let room = match method {
        Tiled => return AttentionShape { method, rows: TILE, splits: 1, iterations: iterations(attention, method, 1) },
        Subgroups { .. } => caps.workgroup_bytes / workgroup_bytes(attention, method, 1),
        Portable { .. } => 1024 / dim,
    };
    // Queries that share a workgroup save reading keys again, which costs little while those are few.
    let sharing = heads / kv_heads * queries;
    let rows = sharing.min((keys / 1024).clamp(1, 2)).min(room.max(1));
    let (tiles, cores) = (batch * kv_heads * sharing.div_ceil(rows), profile.round_cores());
    let to_fill_gpu = match method {
        // Up to here, a second dispatch would take longer than it saves.
        Subgroups { .. } if keys <= 512 => 1,
        Subgroups { .. } => (2 * cores / tiles).min(keys / 128),
        _ => (4 * cores / tiles).min(keys / 32),
    };
    let to_fit_cap = (2 * iterations(attention, method, 1) / caps.max_iterations).next_power_of_two() as usize;
    let splits = 1 << to_fill_gpu.max(to_fit_cap).clamp(1, MAX_SPLITS).ilog2();
    AttentionShape { method, rows, splits, iterations: iterations(attention, method, splits) }
}

fn iterations(attention: Attention, method: AttentionMethod, splits: usize) -> u64 {
    let (keys, dim) = (attention.visible_keys(), attention.dim);
    let over_keys = match method {
        Tiled => keys.div_ceil(TILE) * (26 + dim.div_ceil(32)),
        Subgroups { .. } => keys.div_ceil(8 * splits),
        Portable { .. } => keys.div_ceil(32 * splits) * 4,
    };
    over_keys as u64 + 256
}

fn workgroup_bytes(attention: Attention, method: AttentionMethod, rows: usize) -> usize {
    match method {
        Tiled => TILE_BYTES,
        Subgroups { lanes, threads, threads_per_key } => rows * (threads / lanes + 1) * (32 * threads_per_key + 16),
        Portable { .. } => rows * (4 * attention.dim.next_multiple_of(8) + 928) + 4608,
    }
}
