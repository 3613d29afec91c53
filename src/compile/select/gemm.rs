//! The tile of a tiled product.

use super::matmul::reads;
use crate::graph::{DType, Grouping, Matmul};
use crate::plan::{Target, TileShape, TuningProfile};
use crate::program::{Algorithm, Choice, Contract, Read, Tile};

fn workgroup_bytes(TileShape { rows, columns, depth, down, across }: TileShape, fragment: Option<usize>) -> usize {
    match fragment {
        Some(side) => (rows + columns) * (2 * depth + 24) + 4 * (rows + down * across * side * side) + 32,
        None => (rows + columns) * (4 * depth + 16) + 32,
    }
}

/// The choice for a product whose result has `dtype`. Tiles are no wider than `most_columns`, which is at least 64.
pub fn choice(
    target: &Target,
    matmul: Matmul,
    dtype: DType,
    grouping: Option<Grouping>,
    most_columns: usize,
) -> Choice {
    let (Target { caps, profile, overrides, .. }, Matmul { batch, m, n, format, routing, .. }) = (target, matmul);
    let fragment = caps.matrix_side.filter(|_| dtype != DType::F32);
    let first = if dtype == DType::F32 { profile.first_f32_tile } else { profile.first_half_tile };
    let usual = match fragment {
        Some(16) => &profile.tiles_16,
        Some(_) => &profile.tiles_8,
        None => &profile.tiles_plain,
    };
    let least_depth = format.map_or(16, |format| format.spec().aligned_values());
    let height = routing.map(|_| grouping.map_or(16, |grouping| grouping.tile_rows));
    let suits = |shape: &TileShape| {
        let has_height = height.map_or(shape.rows <= m.next_power_of_two().max(16), |rows| shape.rows == rows);
        has_height && shape.columns <= most_columns && workgroup_bytes(*shape, fragment) <= caps.workgroup_bytes
    };
    let shapes = overrides.tile.into_iter().chain(first).chain(usual.iter().copied());
    let shapes =
        Vec::from_iter(shapes.map(|shape| TileShape { depth: shape.depth.max(least_depth), ..shape }).filter(suits));

    // Smaller tiles read more, so they are worth it only to fill the GPU, and only down to 32 rows.
    let is_enough = |shape: &&TileShape| {
        let workgroups = batch * Tile::bands(matmul, shape.rows, grouping) * n.div_ceil(shape.columns);
        workgroups >= profile.busy_workgroups() || shape.rows * shape.columns <= 32 * 64
    };
    let shape = *shapes.iter().find(is_enough).or(shapes.last()).expect("the smallest tiles always fit");
    // A tile with few rows does too little in one step to hide a load, and workgroup memory leaves room for too few
    // other tiles to hide it.
    let steps_ahead = match shape.rows {
        ..=16 if format.is_some() => 4,
        ..=32 => 2,
        _ => 1,
    };
    let (reads, workgroup_bytes) =
        (reads(matmul, Read::Memory, Read::Elements { times: 1 }), workgroup_bytes(shape, fragment));
    let algorithm = Algorithm::Gemm(Tile { shape, fragment, steps_ahead }, grouping);
    Choice { algorithm, contract: Contract { reads, workgroup_bytes, ..Contract::default() } }
}

/// How many parts to cut the sums into, if the results alone are too few to fill the GPU.
pub fn parts_to_fill_gpu(profile: &TuningProfile, Matmul { m, n, k, .. }: Matmul) -> usize {
    let parts = (2 * profile.busy_workgroups() / (m.div_ceil(64) * n.div_ceil(64))).min(k / 256);
    if parts >= 4 { 1 << parts.ilog2() } else { 1 }
}
