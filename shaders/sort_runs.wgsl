// The runs that `sort_tiles.wgsl` and `sort_ranks.wgsl` sort. They are RUN long, a power of two, and the last of a row
// is padded. Each key becomes a pair of itself and its position in its row. Positions break ties, so sorting is stable.

const PADDING = 0xffffffffu;

// The row of a place among the dispatch's runs, and its position in that row.
fn locate(place: u32) -> vec2u {
    let number = size::first + place / RUN;
    let position = number % size::runs * RUN + place % RUN;
    return vec2u(number / size::runs, select(PADDING, position, number < size::end));
}

fn load_pair(place: u32) -> vec2u {
    let at = locate(place);
    if at.y >= size::len { return vec2u(PADDING); }
    return vec2u(fused::load(at.x, at.y), at.y);
}

fn store_pair(row: u32, position: u32, pair: vec2u) {
    fused::store(row, position, 0u, pair.x);
    fused::store(row, position, 1u, pair.y);
}
