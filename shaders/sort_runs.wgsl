// The runs that `sort_tiles.wgsl` and `sort_ranks.wgsl` sort. They are RUN long, a power of two, and the last of a row
// is padded. A row IS_CUT if it has several. Each key becomes a pair of itself and its position in its row.

const PADDING = 0xffffffffu;

// The row of a place among the dispatch's runs, and its position in that row. Places past them are padding.
fn locate(place: u32) -> vec2u {
    let wanted = size::first + place / RUN;
    let number = min(wanted, size::end - 1u);
    @if(IS_CUT) let start = vec2u(number / size::runs, number % size::runs * RUN);
    @else let start = vec2u(number, 0u);
    return vec2u(start.x, select(PADDING, start.y + place % RUN, wanted == number));
}

// There is no branch, so that a thread can have several loads in flight.
fn load_pair(at: vec2u) -> vec2u {
    let key = fused::load(at.x, min(at.y, size::len - 1u));
    return select(vec2u(PADDING), vec2u(key, at.y), at.y < size::len);
}
