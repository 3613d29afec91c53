//! The tile of a tiled product.

use super::matmul::{LONGEST_PRODUCT, reads};
use crate::graph::{DType, Grouping, Matmul};
use crate::plan::{Caps, Target, TileShape};
use crate::program::{Algorithm, Beside, Choice, Contract, Read, Tile};

/// The fewest terms of a part of a sum.
const LEAST_PART: usize = 256;
/// The most threads for a tile of more than 8 subgroups. More would be short of registers.
const MAX_THREADS: usize = 512;
/// Each sibling adds a copy of the shader, which is slow to compile. Only products of so few rows gain much by it.
const MAX_SIBLING_ROWS: usize = 64;

/// What one core is taken to get through in a cycle, and how long it waits for a load.
const STAGED_A_CYCLE: usize = 8;
const PRODUCTS_A_CYCLE: usize = 128;
const RESULTS_A_CYCLE: usize = 3;
const LOAD_CYCLES: usize = 1000;

fn workgroup_bytes(
    TileShape { rows, columns, depth, .. }: TileShape,
    fragment: Option<usize>,
    finishers: usize,
) -> usize {
    match fragment {
        Some(side) => (rows + columns) * (2 * depth + 24) + 4 * (rows + finishers * side * side) + 32,
        None => (rows + columns) * (4 * depth + 16) + 32,
    }
}

/// The workgroups that a core has room for. It may have no more workgroup memory than one of them can ask for.
fn resident(caps: &Caps, shape: TileShape, fragment: Option<usize>, finishers: usize) -> usize {
    (caps.workgroup_bytes / workgroup_bytes(shape, fragment, finishers)).min(4)
}

/// As many as leave room for the most workgroups.
fn finishers(caps: &Caps, shape: TileShape, fragment: Option<usize>) -> usize {
    let counts = (0..=(shape.down * shape.across).ilog2()).map(|power| 1 << power);
    counts.max_by_key(|&count| resident(caps, shape, fragment, count)).expect("there is a subgroup")
}

/// The side of the fragments for a product with the accuracy of `dtype`, and the usual tiles for that.
fn usual_shapes(Target { caps, profile, .. }: &Target, dtype: DType) -> (Option<usize>, &[TileShape]) {
    match caps.matrix_side.filter(|_| dtype != DType::F32) {
        Some(16) => (Some(16), &profile.tiles_16),
        Some(side) => (Some(side), &profile.tiles_8),
        None => (None, &profile.tiles_plain),
    }
}

/// `shape`, made deep enough for the weights of `matmul`, if the adapter can run it.
fn fitted(caps: &Caps, matmul: Matmul, fragment: Option<usize>, shape: &TileShape) -> Option<TileShape> {
    let least_depth = matmul.format.map_or(16, |format| format.spec().aligned_values());
    let shape = TileShape { depth: shape.depth.max(least_depth), ..*shape };
    let threads = shape.down * shape.across * caps.subgroups.as_ref().map_or(0, |lanes| *lanes.end()).max(32);
    let has_threads = shape.down * shape.across <= 8 || threads <= caps.max_threads.min(MAX_THREADS);
    (has_threads && resident(caps, shape, fragment, 1) > 0).then_some(shape)
}

/// The most rows that a tile can have.
pub fn most_rows(target: &Target, matmul: Matmul, dtype: DType) -> usize {
    let (fragment, usual) = usual_shapes(target, dtype);
    let shapes = usual.iter().filter_map(|shape| fitted(&target.caps, matmul, fragment, shape));
    shapes.map(|shape| shape.rows).max().expect("the smallest tiles always fit")
}

/// The best tile for a product with the accuracy of `dtype`, with at most `most_parts`.
pub fn tile(target: &Target, matmul: Matmul, dtype: DType, grouping: Option<Grouping>, most_parts: usize) -> Tile {
    let (Target { caps, profile, overrides, .. }, Matmul { m, k, format, routing, .. }) = (target, matmul);
    let (fragment, usual) = usual_shapes(target, dtype);
    let first = if dtype == DType::F32 { profile.first_f32_tile } else { profile.first_half_tile };
    let tallest = m.next_power_of_two().max(16);
    // With all the rows in one tile, weights are decoded once, and the product can have siblings.
    let is_one_band = format.is_some() && fragment.is_some() && m <= MAX_SIBLING_ROWS && overrides.tile.is_none();
    let height = match routing {
        Some(_) => Some(grouping.map_or(16, |grouping| grouping.tile_rows)),
        None => is_one_band.then(|| tallest.min(most_rows(target, matmul, dtype))),
    };
    let has_height = |shape: &TileShape| height.map_or(shape.rows <= tallest, |rows| shape.rows == rows);
    let suitable = |shape: &TileShape| fitted(caps, matmul, fragment, shape).filter(has_height);
    let fills_gpu = |shape: &TileShape| workgroups(matmul, *shape, grouping) >= profile.busy_workgroups();
    let preferred = overrides.tile.iter().chain(&first).filter_map(suitable).find(fills_gpu);
    let shapes = preferred.map_or_else(|| Vec::from_iter(usual.iter().filter_map(suitable)), |shape| vec![shape]);

    let least_parts = k.div_ceil(LONGEST_PRODUCT);
    let tiles = shapes.into_iter().flat_map(|shape| {
        // A tile with few rows does too little in one step to hide a load.
        let steps_ahead = if shape.rows <= 32 { 2 } else { 1 };
        let tile = Tile { shape, fragment, steps_ahead, finishers: finishers(caps, shape, fragment), parts: 1 };
        // No part may be empty, so there can be a few fewer than were wanted.
        let cut = move |parts| Tile { parts: k.div_ceil(shape.depth * Tile { parts, ..tile }.part_steps(k)), ..tile };
        // Each count of parts takes another shader to add them up, so only powers of two are tried.
        let most_parts = most_parts.min(k / LEAST_PART).min(8 * profile.cores / workgroups(matmul, shape, grouping));
        (0..=(most_parts / least_parts).max(1).ilog2()).map(move |power| cut(least_parts << power))
    });
    tiles.min_by_key(|&tile| cycles(target, matmul, tile, grouping)).expect("the smallest tiles always fit")
}

fn workgroups(matmul: Matmul, shape: TileShape, grouping: Option<Grouping>) -> usize {
    matmul.batch * Tile::bands(matmul, shape.rows, grouping) * matmul.n.div_ceil(shape.columns)
}

/// A rough time for the product.
fn cycles(Target { caps, profile, .. }: &Target, matmul: Matmul, tile: Tile, grouping: Option<Grouping>) -> usize {
    let Tile { shape: shape @ TileShape { rows, columns, depth, .. }, fragment, steps_ahead, parts, finishers } = tile;
    let on_core = (workgroups(matmul, shape, grouping) * parts).div_ceil(profile.cores);
    let rounds = on_core.div_ceil(resident(caps, shape, fragment, finishers));
    // Matrix units hide behind the staging of their operands. Without them, each thread also loads what it multiplies.
    let staging = (rows + columns) / STAGED_A_CYCLE;
    let busy = depth * if fragment.is_some() { staging } else { 3 * staging + rows * columns / PRODUCTS_A_CYCLE };
    let step = (on_core * busy).max(rounds * (LOAD_CYCLES / steps_ahead + busy / 2));
    let ends = on_core * rows * columns / RESULTS_A_CYCLE + rounds * 4 * LOAD_CYCLES;
    // Each partial sum is stored and loaded.
    let adding = profile.dispatch_cycles as usize
        + 2 * parts * matmul.batch * matmul.m * matmul.n / (RESULTS_A_CYCLE * profile.cores);
    tile.part_steps(matmul.k) * step + ends + if parts > 1 { adding } else { 0 }
}

pub fn choice(matmul: Matmul, tile: Tile, grouping: Option<Grouping>) -> Choice {
    let (reads, workgroup_bytes) = (
        reads(matmul, Read::Memory, Read::Elements { times: 1 }),
        workgroup_bytes(tile.shape, tile.fragment, tile.finishers),
    );
    let TileShape { rows, columns, depth, down, across } = tile.shape;
    let is_small =
        matmul.batch == 1 && matmul.m <= rows.min(MAX_SIBLING_ROWS) && matmul.routing.is_none() && !matmul.skips_zeros;
    let key = [rows, columns, depth, down, across]
        .iter()
        .fold(usize::from(tile.fragment.is_some()), |key, side| key << 9 | side);
    let beside = Beside { pair: None, siblings: is_small.then_some([2, key, matmul.k]) };
    Choice {
        algorithm: Algorithm::Gemm(tile, grouping),
        contract: Contract { reads, workgroup_bytes, beside, ..Contract::default() },
    }
}
